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
    """PyTorch's allocator raises one kind, and the driver another."""
    from_driver = (
        isinstance(error, torch.AcceleratorError) and getattr(error, "error_code", 0) == _ALLOCATION_FAILED
    )
    return from_driver or isinstance(error, torch.OutOfMemoryError | OutOfMemory)


@contextmanager
def short_of_memory(circumstances: str) -> Iterator[None]:
    """`circumstances` complete "The GPU ran out of memory", and replace any that were given further in."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(circumstances) from error
        raise
