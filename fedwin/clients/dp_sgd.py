"""DP-SGD's gradient rule, and the secret draws from the operating system that it needs.

A patient's gradient is the mean of their images'. It is computed in float32, and without a CUDA graph.
"""

import math
import os
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from fedwin.clients.step import Batch, augmented
from fedwin.configs.schema import ModelConfig
from fedwin.federation.accounting import load_opacus
from fedwin.models.tuning import start_training
from fedwin.recipe import Recipe
from fedwin.tasks import Criterion

# A batch is worked through in chunks, so that memory does not follow its size.
CHUNK_PIXELS, CHUNK_VALUES = 1 << 18, 1 << 26
ROUND_SIZE = 8

# A ResNet's last pooling has no batching rule, and PyTorch would say so at every step.
warnings.filterwarnings("ignore", "There is a performance drop .* aten::as_strided_", UserWarning)


def uniform(count: int) -> np.ndarray:
    """Of 52 bits each, strictly between 0 and 1."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52


def normal(shape: tuple[int, ...]) -> Tensor:
    """In float64, so that rounding a noisy sum to float32 hides the gaps between the possible draws."""
    return torch.special.ndtri(torch.from_numpy(uniform(int(np.prod(shape))))).view(shape)


def poisson_sample(rows: np.ndarray, rate: float) -> np.ndarray:
    """Each row with the chance `rate`, whatever becomes of the others, in a random order."""
    draws = uniform(len(rows))
    taken = draws < rate
    return rows[taken][draws[taken].argsort()]


class DpSgd:
    """Its batches hold unit after unit, of so many images as `sizes` says."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self.recipe, self.plan, self.model = recipe, recipe.plan, model
        self.learnt = list(trainable(model).values())
        values = sum(parameter.numel() for parameter in self.learnt)
        pixels = math.prod(self.plan.data.input_shape[1:])
        self.chunk = max(min(CHUNK_VALUES // values, CHUNK_PIXELS // pixels), 1)
        # Opacus clips and sums. Its noise would come from a generator with a 32-bit seed.
        self.clipper = load_opacus().optimizers.DPOptimizer(
            torch.optim.SGD(self.learnt),
            noise_multiplier=0,
            max_grad_norm=self.plan.privacy.clip,
            expected_batch_size=self.plan.train.batch_size,
        )

    def __call__(self, batch: Batch | None, sizes: list[int], noise_multiplier: float) -> Tensor:
        """Set the noisy gradients, of an empty batch too, and return NaN: a loss would carry no noise.

        The divisor is the batch's expected size, since its real one is secret.
        """
        deviation, divisor = noise_multiplier * self.plan.privacy.clip, self.plan.train.batch_size
        for parameter, total in zip(self.learnt, self.clipped_sums(batch, sizes), strict=True):
            noisy = normal(tuple(total.shape)).mul_(deviation).add_(total.cpu())
            parameter.grad = torch.empty_like(parameter).copy_(noisy.div_(divisor).float())
        return torch.tensor(math.nan)

    def clipped_sums(self, batch: Batch | None, sizes: list[int]) -> list[Tensor]:
        """Sum the gradients. A unit changes that by at most `privacy.clip`, even if its own is not finite."""
        if batch is None:
            return [torch.zeros_like(parameter) for parameter in self.learnt]
        try:
            for means in self._unit_gradients(batch, torch.tensor(sizes)):
                finite = bool(torch.stack([each.sum() for each in means]).isfinite().all())
                for parameter, gradients in zip(self.learnt, means, strict=True):
                    vars(parameter)["grad_sample"] = gradients if finite else gradients.nan_to_num(0, 0, 0)
                self.clipper.clip_and_accumulate()
            return [vars(parameter)["summed_grad"] for parameter in self.learnt]
        finally:
            self.clipper.zero_grad(set_to_none=True)

    def _unit_gradients(self, batch: Batch, sizes: Tensor) -> Iterator[list[Tensor]]:
        """Yield the mean gradients of some whole units at a time: [units, *shape] for each parameter."""
        owners, ends, done = torch.repeat_interleave(sizes), sizes.cumsum(0), 0
        begun: list[Tensor] = []  # the sums of a unit that the last chunk cut
        parts = (part.split(self.chunk) for part in (owners, batch.pixels, batch.targets, batch.changes))
        for units, *chunk in zip(*parts, strict=True):
            first, last, done = int(units[0]), int(units[-1]), done + len(units)
            found = self._each_gradient(chunk)
            if sizes[first : last + 1].max() == 1:
                yield found
                continue
            places = (units - first).to(batch.pixels.device)
            sums = [
                one.new_zeros(last - first + 1, *one.shape[1:]).index_add_(0, places, one) for one in found
            ]
            for total, earlier in zip(sums, begun, strict=False):
                total[0] += earlier
            cut = ends[last] > done
            begun = [total[-1] for total in sums] if cut else []
            whole = sizes[first : last if cut else last + 1].to(places.device)
            if len(whole):
                yield [total[: len(whole)].div_(whole.view(-1, *[1] * (total.dim() - 1))) for total in sums]

    def _each_gradient(self, chunk: list[Tensor]) -> list[Tensor]:
        """The last image is repeated up to a round number, as each new size costs new convolution code."""
        count = len(chunk[0])
        rows = torch.arange(min(count + -count % ROUND_SIZE, self.chunk)).clamp(max=count - 1)
        images = augmented(self.plan, *(part[rows.to(part.device)] for part in chunk))
        return [each[:count] for each in image_gradients(self.recipe, self.model, *images)]


def training_mode(model: nn.Module, settings: ModelConfig) -> None:
    """Start training, but leave frozen batch norm its statistics: it is then a fixed scale and shift."""
    start_training(model, settings)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.affine and not trainable(layer):
            layer.eval()


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class _Loss(nn.Module):
    """A method's loss as a module, which is all that `functional_call` can call."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Tensor, Criterion], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, images: Tensor, criterion: Criterion) -> Tensor:
        return self.loss(self.model, images, criterion)


def image_gradients(
    recipe: Recipe, model: nn.Module, images: Tensor, targets: Tensor, second: Tensor | None = None
) -> list[Tensor]:
    """Return each image's own gradient: [images, *shape] for each of `trainable(model)`.

    `vmap` hands the loss one image at a time, with its second draw and its target. So both views are in one
    gradient, and no layer or loss can reach another image. A class prior would let every label into each.
    """
    whole, task = _Loss(model, recipe.method.loss), recipe.task
    task_loss = task.loss_with(images.new_zeros(1, len(task.classes)), recipe.plan.train.balance)
    parameters = {name: tensor.detach().contiguous() for name, tensor in trainable(whole).items()}

    def gradients(image: Tensor, target: Tensor, other: Tensor | None) -> dict[str, Tensor]:
        criterion = Criterion(
            task_loss, task.consistency, target[None], None if other is None else other[None]
        )
        # `torch.func.grad` would also record the backward pass, to differentiate it again.
        loss, backward, *_ = vjp(
            lambda own: functional_call(whole, own, (image[None], criterion)), parameters
        )
        return backward(torch.ones_like(loss), retain_graph=False, create_graph=False)[0]

    each = vmap(gradients, (0, 0, None if second is None else 0), randomness="different")
    with sdpa_kernel(SDPBackend.MATH), torch.no_grad():  # `vmap` has no rule for the fused attentions
        return list(each(images.contiguous(), targets, second).values())  # it would copy channels-last maps
