"""A method from outside the package. From the repository's root:

python -m fedwin.simulate method=fedavg method._target_=examples.own_method.QuietLogits
"""

from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.methods import Method
from fedwin.tasks import Criterion


class QuietLogits(Method):
    """FedAvg with a penalty on large logits."""

    def __init__(self, settings: MethodConfig, penalty: float = 0.01) -> None:
        super().__init__(settings)
        self.penalty = penalty

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        logits = model(images)  # of both draws, where a run has two
        return criterion(logits) + self.penalty * logits.square().mean()
