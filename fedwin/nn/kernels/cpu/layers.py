"""The DCN and FedWIN layers on the kernels. Each returns the maps and the regression error, if any."""

from torch import Tensor

from fedwin.nn.draws import Mix
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.kernels.cpu.functions import normalise_views
from fedwin.nn.kernels.cpu.rules import Batch, Inferred, Own, Rule
from fedwin.nn.kernels.inference import Inference
from fedwin.nn.kernels.reference import planar, shaped_like


def unseen_view(
    x: Tensor, mix: Mix | None, inference: Inference, observe: bool
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """DCN's maps and any regression error. With `observe`, also the fields of `Conditioned`."""
    rule = Inferred(inference)
    y, error, moments = normalise_views(planar(x), x.shape[0], [rule], mix, inference.eps)
    return shaped_like(x, y), error, rule.observed(moments) if observe else []


def both_views(
    x: Tensor, images: int, mix: Mix | None, site: DomainBatchNorm2d, unseen: Inference | list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Both views' maps and any regression error. Without a bank, `unseen` is a scale and a shift."""
    rule: Rule = Inferred(unseen) if isinstance(unseen, Inference) else Own(*unseen)
    y, error, _ = normalise_views(planar(x), images, [Batch(site, x.shape[2:].numel()), rule], mix, site.eps)
    return shaped_like(x, y), error
