"""Importing PyTorch and the other large libraries with less delay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

FROZEN_BY_PYTHON = 10_000  # some releases start with a few hundred frozen objects


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would take a fifth of the time and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() < FROZEN_BY_PYTHON:  # else the program keeps some frozen on purpose
            gc.freeze()
            gc.unfreeze()  # all is now in the oldest generation, which is seldom searched
        if was_enabled:
            gc.enable()
