"""Copies between the host and a device, which spare the host from waiting for a GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from fedwin.errors import UserError

GPU = "cuda"
RESIDENT_SHARE = 0.25  # of a GPU's memory, for all sites together
UPLOAD_BYTES = 64 << 20

_resident: WeakSet["DeviceRows"] = WeakSet()

_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without blocking only to CUDA, which stages the values. MPS would read them once freed."""
    return tensor.to(device, non_blocking=is_gpu(device))


def to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies, for which the host waits once."""
    copies = {
        name: tensor.to(
            "cpu", non_blocking=is_gpu(tensor.device), memory_format=torch.contiguous_format, copy=True
        )
        for name, tensor in tensors.items()
    }
    for device in filter(is_gpu, {tensor.device for tensor in tensors.values()}):
        torch.cuda.current_stream(device).synchronize()
    return copies


def constant(make: Callable[..., Any]) -> Callable[..., Tensor]:
    """Turn `make(*key)`, which gives an array, into `get(device, *key)`, which copies it there once.

    The tensor is never freed, since a graph may hold its address.
    """

    @cache
    @wraps(make)
    def get(device: torch.device, *key: Any) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(np.asarray(make(*key))).to(device)

    return get


class DeviceRows:
    """A site's pixels or targets, served to a device a batch at a time.

    They stay on a GPU while they fit. Otherwise the host reads a batch while the GPU works on the last.
    """

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = array, device
        self.tensor: Tensor | None = None
        if is_gpu(device) and len(array):
            self._upload()

    def batches(self, parts: Sequence[np.ndarray]) -> Iterator[Tensor]:
        """Yield `array[part]` for each part in turn."""
        if self.tensor is None or not parts:
            return (self._read(part).to(self.device) for part in parts)
        rows = to_device(torch.from_numpy(np.concatenate(parts)), self.device)
        return map(self.tensor.__getitem__, rows.split([len(part) for part in parts]))

    def _read(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.array[rows]))

    def _upload(self) -> None:
        count, first = len(self.array), self._read(np.arange(1))
        size = first.nbytes * count
        taken = sum(
            rows.tensor.nbytes for rows in _resident if rows.tensor is not None and rows.device == self.device
        )
        free, total = torch.cuda.mem_get_info(self.device)
        if taken + size <= RESIDENT_SHARE * total and 2 * size <= free:
            self.tensor = torch.empty((count, *first.shape[1:]), dtype=first.dtype, device=self.device)
            _resident.add(self)
            for part in np.array_split(np.arange(count), min(count, 1 + size // UPLOAD_BYTES)):
                self.tensor[part[0] : part[-1] + 1].copy_(self._read(part))


class OutOfMemory(UserError):
    """Its argument completes the sentence."""

    def __str__(self) -> str:
        return f"The GPU ran out of memory {self.args[0]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that a GPU is full. PyTorch's allocator, the driver and cuBLAS each have a way."""
    if isinstance(error, torch.OutOfMemoryError | OutOfMemory):
        return True
    if isinstance(error, torch.AcceleratorError) and getattr(error, "error_code", 0) == _ALLOCATION_FAILED:
        return True
    return isinstance(error, RuntimeError) and "CUBLAS_STATUS_ALLOC_FAILED" in str(error)


@contextmanager
def short_of_memory(circumstances: str) -> Iterator[None]:
    """Raise the block's lack of GPU memory as `OutOfMemory(circumstances)`, in place of any inner one."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(circumstances) from error
        raise
