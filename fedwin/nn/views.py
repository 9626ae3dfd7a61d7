"""Runs both views of a FedWIN model in one pass."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.nn.base import JointPass, evaluating
from fedwin.nn.two_view import FedWinNorm2d
from fedwin.nn.window import WindowNorm2d

Layers = list[FedWinNorm2d | WindowNorm2d]

_stem_is_shared: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def forward_views(
    model: nn.Module, images: Tensor, for_unseen: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The site view's logits, the unseen view's, and DCN Eq. 9 + Eq. 12 averaged over layers.

    The views run as one batch of 2N, so an ordinary BN sees both and updates once. What comes before
    the first two-view or WIN layer runs once, unless some path goes round that layer, or the unseen view
    gets images of its own, `for_unseen`.
    """
    layers: Layers = [layer for layer in model.modules() if isinstance(layer, FedWinNorm2d | WindowNorm2d)]
    if not any(isinstance(layer, FedWinNorm2d) for layer in layers):
        raise UserError("This model has no two-view layer: call convert(model, 'fedwin') first.")
    if for_unseen is None and model not in _stem_is_shared:
        _stem_is_shared[model] = _can_share_stem(model, layers, images)
    if for_unseen is None and not _stem_is_shared[model]:
        for_unseen = images
    logits, errors = _joint_pass(model, layers, images, for_unseen)
    site, unseen = logits.chunk(2)
    return site, unseen, torch.stack(errors).mean() if errors else images.new_zeros(())


def _joint_pass(
    model: nn.Module, layers: Layers, images: Tensor, for_unseen: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Without `for_unseen` the views share the stem."""
    joint = JointPass(len(images) if for_unseen is None else None)
    for layer in layers:
        layer.joint = joint
    try:
        return model(images if for_unseen is None else torch.cat([images, for_unseen])), joint.errors
    finally:
        for layer in layers:
            layer.joint = None


def _can_share_stem(model: nn.Module, layers: Layers, images: Tensor) -> bool:
    """Try it on two images of noise: a path round the first layer fails, or changes the result."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(2, *images.shape[1:], generator=generator).to(images)
    with evaluating(model), torch.no_grad():
        expected, _ = _joint_pass(model, layers, probe, probe)
        try:
            shared, _ = _joint_pass(model, layers, probe, None)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return False
    if shared.shape != expected.shape:
        return False
    return bool((shared - expected).abs().max() <= 0.01 * expected.abs().max())
