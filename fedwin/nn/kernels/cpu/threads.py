"""Shares a kernel's images among torch's own OpenMP threads."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

VALUES_PER_THREAD = 1 << 18  # a smaller share costs more to hand over than to compute

_Body = ctypes.CFUNCTYPE(None, ctypes.py_object)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # GNU OpenMP would wait for ever for its parent's threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def _parallel_region() -> Callable[..., None] | None:
    """`GOMP_parallel` of the OpenMP library that torch is linked to, if it has one."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [_Body, ctypes.py_object, ctypes.c_uint, ctypes.c_uint], None
    return function


_call = _Body(lambda work: work())


def over_images(kernel: Any, images: int, values: int, *args: Any) -> None:
    """Call `kernel(start, stop, *args)` on ranges that cover `images`, which hold `values` in all.

    It uses torch's own OpenMP threads, as a second pool would compete with them: they keep spinning after
    each convolution. One thread computes an image from start to end, so no result depends on their number.
    """
    budget = torch.get_num_threads()
    parts = min(budget, images, values // VALUES_PER_THREAD)
    region = _parallel_region() if parts > 1 and not _forked and kernel.overloads else None
    if region is None:
        kernel(0, images, *args)
        return
    waiting, finished = iter(range(parts)), set()

    def work() -> None:
        for part in waiting:
            kernel(part * images // parts, (part + 1) * images // parts, *args)
            finished.add(part)

    region(_call, work, budget, 0)  # a smaller team would make OpenMP end its other threads
    if len(finished) < parts:  # ctypes prints an exception in a callback, and goes on
        raise RuntimeError("A normalisation kernel was interrupted.")
