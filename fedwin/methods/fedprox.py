"""FedProx (Li et al., 2020): FedAvg with (mu / 2) |w - w_server|^2 added to the local loss."""

from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method, number
from fedwin.tasks import Criterion


class FedProx(Method):
    def __init__(self, settings: MethodConfig, mu: float = 0.01) -> None:
        super().__init__(settings)
        self.mu = number("mu", mu, 0)

    def start_round(self, model: nn.Module) -> None:
        self._anchor = _flat(model).detach()

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        return criterion(model(images)) + self.mu / 2 * (_flat(model) - self._anchor).square().sum()


def _flat(model: nn.Module) -> Tensor:
    return parameters_to_vector(parameter.contiguous() for parameter in model.parameters())


METHOD = FedProx
