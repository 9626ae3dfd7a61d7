"""Threads that share a GPU take turns on the host.

Only the thread whose turn it is runs model code, so PyTorch's global generators and a graph's capture
have one user at a time. Python would allow little more. A thread gives its turn up while it waits for
the GPU or the disk, and its kernels run meanwhile.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_turn = threading.Lock()
_thread = threading.local()


@contextmanager
def turn(away: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Hold the turn. `away` surrounds each `off_turn`, to put back what other threads change."""
    with _turn:
        _thread.away = away
        try:
            yield
        finally:
            _thread.away = None


@contextmanager
def off_turn() -> Iterator[None]:
    """Let other threads work. It does nothing in a thread that takes no turns.

    Hold no lock meanwhile, not even a `cached_property`'s: whoever has the turn might wait for it.
    """
    if (away := getattr(_thread, "away", None)) is None:
        yield
        return
    with away():
        _thread.away = None
        _turn.release()
        try:
            yield
        finally:
            _turn.acquire()
            _thread.away = away
