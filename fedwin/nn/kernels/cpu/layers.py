"""The DCN and FedWIN layers on the kernels. Each returns the maps and the regression error, if any."""

from torch import Tensor

from fedwin.nn.conditioned import Conditioned, DomainConditionedNorm2d
from fedwin.nn.draws import Mix
from fedwin.nn.dsbn import DomainBatchNorm2d, DomainValues
from fedwin.nn.kernels.cpu.functions import normalise_views
from fedwin.nn.kernels.cpu.rules import Batch, Inferred, Own, Rule


def unseen_view(
    layer: DomainConditionedNorm2d,
    bank: Tensor,
    x: Tensor,
    mix: Mix | None,
    noise: Tensor | None,
    target: DomainValues | None,
    relu: bool,
) -> tuple[Tensor, Tensor | None]:
    rule = Inferred(layer, bank, noise, target)
    y, error, moments = normalise_views(x, x.shape[0], [rule], mix, layer.eps, relu)
    if layer.recorder is not None:
        layer.recorder(Conditioned(*rule.observed(moments)))
    return y, error


def both_views(
    site: DomainBatchNorm2d,
    unseen: DomainConditionedNorm2d,
    x: Tensor,
    images: int,
    mix: Mix | None,
    noise: Tensor | None,
    relu: bool,
) -> tuple[Tensor, Tensor | None]:
    bank, batch = unseen.bank, Batch(site, x.shape[2] * x.shape[3])
    rule: Rule = (
        Own(unseen.weight, unseen.bias) if bank is None else Inferred(unseen, bank, noise, batch.values)
    )
    y, error, _ = normalise_views(x, images, [batch, rule], mix, unseen.eps, relu)
    return y, error
