"""AdaBN (Li et al., 2016): FedAvg, whose batch norm an unseen site re-estimates on its unlabelled images."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from fedwin.federation.rounds import ServerRound, State
from fedwin.methods.base import ON_BATCH_NORM, Batches, Method
from fedwin.models.parts import require_batch_norm

MOST_IMAGES = 1024
BATCH = 64


class AdaBn(Method):
    dp_obstacle = ON_BATCH_NORM, "win"
    single_image = False

    def server_start(self, state: State, server: ServerRound) -> State:
        purpose = "fits batch norm to an unseen site's images"
        nearest = "method=fedwin, which adapts to each image"
        require_batch_norm(server.model, self.settings.name, purpose, nearest, _BatchNorm)
        return super().server_start(state, server)

    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        return estimate_statistics(copy.deepcopy(model), mixed_batches(batches))


def mixed_batches(batches: Batches) -> list[Tensor]:
    """A fixed random sample of the images, in batches. Files lie class by class, which would bias a batch."""
    count = sum(len(batch) for batch in batches())
    places = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    sample, start = [], 0
    for batch in batches():
        sample.append(batch[places[start : start + len(batch)] < MOST_IMAGES])
        start += len(batch)
    images = torch.cat(sample)[places[places < MOST_IMAGES].argsort()]
    return list(images.tensor_split(-(-len(images) // BATCH)))


def estimate_statistics(model: nn.Module, batches: list[Tensor]) -> nn.Module:
    """Set batch norm's running values to their mean over `batches`, in place."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for dropout, if the network has any
        update_bn(batches, model)
    return model.eval()


METHOD = AdaBn
PRINTED_NAME = "AdaBN"
