"""A network's last linear layer, for methods that work on the features that it reads."""

from torch import nn

from fedwin.configs.data_schema import BLENDS
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError


def find_classifier(network: nn.Module, method: str) -> tuple[str, nn.Linear]:
    """Its path, and the layer."""
    linear = [(path, module) for path, module in network.named_modules() if isinstance(module, nn.Linear)]
    if not linear:
        raise UserError(
            f"method={method} works on the input of a network's last nn.Linear, and this one has none. "
            "method=fedavg takes any network."
        )
    return linear[-1]


def require_one_class(config: RunConfig, cause: str, nearest: str) -> None:
    """Refuse findings, masks and mixed labels. `cause` completes "It ..."."""
    unfit = config.data.augment.used(*BLENDS) if config.task == "classification" else [f"task={config.task}"]
    if unfit:
        raise UserError(
            f"method={config.method.name} {cause}, so it cannot serve {unfit[0]}. "
            f"The nearest that can is method={nearest}."
        )
