"""A lane: a thread with its own stream. Lanes share a GPU far better than processes do."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from fedwin.devices.streams import own_stream, same_draws
from fedwin.turns import turn

THREAD_NAME = "fedwin-lane"


class Stopped(BaseException):
    """Ends the job of a lane that is closing. It is no failure of the site, so nothing catches it."""


class Lane:
    """It does its jobs in order, taking turns on the host with the other lanes."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._thread = ThreadPoolExecutor(1, THREAD_NAME)
        self._closing = False

    def submit(self, job: Callable[..., Any], *arguments: Any) -> Future:
        return self._thread.submit(self._do, job, arguments)

    def _do(self, job: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with turn(self._away), own_stream(torch.device(self.device)):
            if self._closing:
                raise CancelledError
            return job(*arguments)

    @contextmanager
    def _away(self) -> Iterator[None]:
        with same_draws(torch.device(self.device)):
            yield
        if self._closing:
            raise Stopped


@contextmanager
def open_lanes(devices: list[str]) -> Iterator[list[Lane]]:
    """A lane for each entry. With the block, their jobs end at their next wait."""
    lanes = [Lane(device) for device in devices]
    try:
        yield lanes
    finally:
        for lane in lanes:
            lane._closing = True
        for lane in lanes:
            lane._thread.shutdown(cancel_futures=True)
