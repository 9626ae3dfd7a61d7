"""Style normalisation and restitution (Jin et al., 2020), in its authors' form for classification.

After each stage but the last `method.keep_last`: y = IN(x) + a (x - IN(x)), where a is a channel attention
on the residual. A loss asks that the part given back lower a linear classifier's entropy, and that the
rest raise it.
"""

from contextlib import ExitStack

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.methods.base import ON_BATCH_NORM, Method
from fedwin.models.parts import find_classifier, require_batch_norm, require_one_class, residual_stages
from fedwin.nn.base import AnyBatchNorm
from fedwin.nn.blended import over_map, own_moments
from fedwin.tasks import Criterion
from fedwin.tasks.base import apart

REDUCTION, NARROWEST = 16, 4  # of the attention's hidden layer


class Restitution(nn.Module):
    def __init__(self, channels: int, classes: int, eps: float = 1e-5) -> None:
        super().__init__()
        hidden, self.eps = max(channels // REDUCTION, NARROWEST), eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))  # which is also the mean of IN(x)
        self.attention = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid()
        )
        self.judge = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        mean, var = own_moments(x)
        kept, scale = self.attention(mean - self.bias).float(), self.weight * (var + self.eps).rsqrt()
        a, b = kept + (1 - kept) * scale, (1 - kept) * (self.bias - mean * scale)
        return torch.addcmul(over_map(b, x), x, over_map(a, x)).to(x.dtype)

    def judged(self, x: Tensor) -> Tensor:
        """[3, N, classes]: logits of the pooled IN(x), alone, with the part given back and with the rest."""
        residual = x.float().mean(tuple(range(2, x.dim()))) - self.bias
        kept = self.attention(residual) * residual
        return self.judge(self.bias + torch.stack([torch.zeros_like(kept), kept, residual - kept])).float()


def restitution_loss(logits: Tensor) -> Tensor:
    """The dual loss, on the batch's mean entropies."""
    alone, restored, spoilt = -(logits.softmax(2) * logits.log_softmax(2)).sum(2).mean(1)
    return softplus(restored - alone) + softplus(alone - spoilt)


class Snr(Method):
    dp_obstacle = ON_BATCH_NORM, "win"
    reads = ("keep_last",)

    def __init__(self, settings: MethodConfig, weight: NonNegativeFloat = 0.01) -> None:
        super().__init__(settings)
        self.weight = weight

    def check(self, config: RunConfig, sites: int) -> None:
        super().check(config, sites)
        require_one_class(config, "compares the entropies of one class an image", "ibn_b")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(
            network, "snr", "is built for residual blocks with batch norm", "method=instance_norm"
        )
        stages = residual_stages(network, image_size)
        classes = find_classifier(network, "snr")[1].out_features
        for *_, block in self.early_stages(stages):
            channels = [bn for bn in block.children() if isinstance(bn, AnyBatchNorm)][-1].num_features
            block.restitution = Restitution(channels, classes)
            block.register_forward_hook(lambda block, _, x: block.get_submodule("restitution")(x))
        return network

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        judged: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in (layer for layer in model.modules() if isinstance(layer, Restitution)):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda layer, x: judged.append(layer.judged(*x)))
                )
            loss = super().loss(model, images, criterion)
        first, labels = apart(images, criterion)
        labelled = sum(labels(logits[1, : len(first)]) for logits in judged[-1:])  # the last one's
        return loss + self.weight * (sum(map(restitution_loss, judged)) + labelled)


METHOD = Snr
PRINTED_NAME = "SNR"
