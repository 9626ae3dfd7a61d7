"""Keeping freed memory in a process that trains."""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
LARGEST_REUSED = 32 << 20  # glibc's own limit
MOST_KEPT = 512 << 20


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands a step's feature maps back to the kernel, and the next step faults each page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, LARGEST_REUSED)
        mallopt(_TRIM_THRESHOLD, MOST_KEPT)
