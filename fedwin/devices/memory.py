"""Running out of a GPU's memory, as an error that a user can put right."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedwin.errors import UserError

_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation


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
