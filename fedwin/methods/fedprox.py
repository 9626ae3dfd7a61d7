"""FedProx (Li et al., 2020): FedAvg with (mu / 2) |w - w_server|^2 added to the local loss."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method
from fedwin.tasks import Criterion


class FedProx(Method):
    def __init__(self, settings: MethodConfig, mu: NonNegativeFloat = 0.01) -> None:
        super().__init__(settings)
        self.mu = mu
        self._anchor: Tensor | None = None

    def start_round(self, model: nn.Module) -> None:
        weights = _flat(model).detach()
        self._anchor = weights if self._anchor is None else self._anchor.copy_(weights)

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        assert self._anchor is not None
        drift = (_flat(model) - self._anchor).square().sum()
        return super().loss(model, images, criterion) + self.mu / 2 * drift


def _flat(model: nn.Module) -> Tensor:
    learning = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return parameters_to_vector(parameter.contiguous() for parameter in learning)


METHOD = FedProx
PRINTED_NAME = "FedProx"
