"""Running a network: on which device, and over images in batches."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.data import to_tensor
from fedwin.data.bags import BagBatches, Bags, Pool
from fedwin.data.volumes.volume import VolumeBatches, Volumes
from fedwin.devices import DeviceRows
from fedwin.errors import UserError
from fedwin.words import counted

logger = logging.getLogger(__name__)

Collect = Callable[[Iterable[Tensor]], np.ndarray]  # from batches of logits to what is kept of them


def pick_device(name: str) -> torch.device:
    """Return the named device, or raise if it is absent. `auto` is the first GPU that works, or the CPU."""
    if name == "auto":
        name = next(working_gpus(), "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device={name}: PyTorch sees {counted(torch.cuda.device_count(), 'CUDA device')}. "
            "Use device=auto."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("device=mps: PyTorch sees no such device. Use device=auto.")
    return device


def working_gpus() -> Iterator[str]:
    """Yield the CUDA devices that can compute, the current one first. Each is tried as it is reached."""
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return filter(_works, (f"cuda:{index}" for index in sorted(indices, key=lambda index: index != current)))


@functools.cache
def _works(gpu: str) -> bool:
    """Try one small operation, since PyTorch also counts the cards for which it has no kernels."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        logger.warning(f"{gpu} cannot compute ({cause}), so device=auto takes another GPU, or else the CPU.")
        return False
    return True


def batches_of(
    images: np.ndarray | DeviceRows | Volumes, rows: np.ndarray, device: torch.device, size: int = 64
) -> Iterable[Tensor]:
    """The unaugmented `images[rows]`, in batches of near-equal size."""
    if isinstance(images, Volumes):
        return VolumeBatches(images[rows], device)
    return _image_batches(images, rows, device, size)


def bag_batches(bags: Bags, device: torch.device, pool: Pool, size: int = 64) -> BagBatches:
    """The unaugmented pictures of the `bags`, whose logits `pool` joins."""
    return BagBatches(bags.members, lambda rows: to_tensor(bags.pictures[rows], device), pool, size)


def _image_batches(
    images: np.ndarray | DeviceRows, rows: np.ndarray, device: torch.device, size: int
) -> Iterator[Tensor]:
    parts = np.array_split(rows, -(-len(rows) // size)) if len(rows) else []
    for batch in images.batches(parts) if isinstance(images, DeviceRows) else map(images.__getitem__, parts):
        yield to_tensor(batch, device)


def joined(logits: Iterable[Tensor]) -> np.ndarray:
    return torch.cat(list(logits)).cpu().numpy()


def predictions_of(
    predict: Callable[[Tensor], Sequence[Tensor]], batches: Iterable[Tensor]
) -> Iterator[Sequence[Tensor]]:
    """`predict` of each batch of images, or of each whole volume or bag."""
    return (
        batches.whole(predict) if isinstance(batches, VolumeBatches | BagBatches) else map(predict, batches)
    )


@torch.no_grad()
def logits_of(model: nn.Module, batches: Iterable[Tensor], collect: Collect = joined) -> np.ndarray:
    return collect(logits for (logits,) in predictions_of(lambda batch: [model(batch).float()], batches))
