"""Under a head that learns alone, an image's features never change, so they are computed once."""

import torch
from torch import Tensor, nn

from fedwin.configs.data_schema import AugmentConfig

MOST_BYTES = 2**30  # of remembered features, in each worker
_HARMLESS = {"crop", "fixed_crop", "twice", "second_gamma"}


def changes_images(augment: AugmentConfig) -> bool:
    others = augment.used(*vars(augment).keys() - _HARMLESS)
    return augment.crop < 1 or bool(others) or bool(augment.twice and augment.second_gamma)


class RememberedFeatures:
    """Takes the place of `model.forward` under a head that learns alone, where features never change.

    Each image's are computed once. An image is known by a hash of its values.
    """

    def __init__(self, model: nn.Module, head: nn.Linear, *, in_training: bool) -> None:
        self.model, self.head, self.whole, self.in_training = model, head, model.forward, in_training
        self._features: dict[tuple[bool, int, int], Tensor] = {}
        self._multipliers: Tensor | None = None
        self._usable = True

    def __call__(self, images: Tensor) -> Tensor:
        if not self._usable or (self.model.training and not self.in_training):
            return self.whole(images)
        keys = self._keys(images)
        rows = list({key: row for row, key in enumerate(keys) if key not in self._features}.values())
        fresh = {}
        if rows:
            if (features := self._compute(images[rows])) is None:
                self._usable = False
                return self.whole(images)
            fresh = {keys[row]: found for row, found in zip(rows, features, strict=True)}
            if len(self._features) * features[0].nbytes < MOST_BYTES:
                self._features |= fresh
        return self.head(torch.stack([fresh[key] if key in fresh else self._features[key] for key in keys]))

    @torch.no_grad()
    def _compute(self, images: Tensor) -> Tensor | None:
        """What the head reads, if the logits are just the head's output."""
        calls: list[tuple[Tensor, Tensor]] = []
        with self.head.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
            logits = self.whole(images)
        return calls[0][0].clone() if len(calls) == 1 and calls[0][1] is logits else None

    def _keys(self, images: Tensor) -> list[tuple[bool, int, int]]:
        """Two sums of the values' bits times random odd numbers, modulo 2^64."""
        bits = images.float().flatten(1).contiguous().view(torch.int32).long()
        if self._multipliers is None or self._multipliers.shape[1] != bits.shape[1]:
            drawn = torch.randint(2**62, (2, bits.shape[1]), generator=torch.Generator().manual_seed(0))
            self._multipliers = (2 * drawn + 1).to(bits.device)
        first, second = ((bits * multipliers).sum(1).tolist() for multipliers in self._multipliers)
        rounded = torch.is_autocast_enabled(images.device.type)
        return [(rounded, *pair) for pair in zip(first, second, strict=True)]


def remember_features(model: nn.Module, learning: set[str], augment: AugmentConfig) -> bool:
    """Cache the head's input if only one linear layer is `learning`. Returns whether training uses it."""
    paths = {name.rpartition(".")[0] for name in learning}
    if len(paths) != 1 or not isinstance(head := model.get_submodule(paths.pop()), nn.Linear):
        return False
    in_training = not changes_images(augment)
    vars(model)["forward"] = RememberedFeatures(model, head, in_training=in_training)
    return in_training
