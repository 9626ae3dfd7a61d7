"""Keeping a client's model and images from one request to the next."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


def latest_by_thread(make: Callable[..., T]) -> Callable[..., T]:
    """Each thread holds on to its latest result. Threads that give equal arguments share one."""
    thread = threading.local()
    held: WeakValueDictionary[Hashable, T] = WeakValueDictionary()

    @functools.wraps(make)
    def get(*arguments: Hashable) -> T:
        thread.latest = held.get(arguments)  # which frees the last before the next is made
        if thread.latest is None:
            thread.latest = held[arguments] = make(*arguments)
        return thread.latest

    return get
