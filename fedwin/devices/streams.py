"""A stream for each thread, and waiting for it while other threads work."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from fedwin.devices import is_gpu
from fedwin.turns import off_turn

STEPS_AHEAD = 16  # enough to keep a stream busy while other threads have their turns

_thread = threading.local()


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Compute on this thread's stream, after what came before and before what follows."""
    if not is_gpu(device):
        yield
        return
    outer = torch.cuda.current_stream(device)
    streams = vars(_thread).setdefault("streams", {})
    if outer.device not in streams:
        streams[outer.device] = torch.cuda.Stream(outer.device)
    own = streams[outer.device]
    if own == outer:
        yield
        return
    own.wait_stream(outer)
    try:
        with torch.cuda.device(outer.device), torch.cuda.stream(own):
            yield
    finally:
        outer.wait_stream(own)


def same_draws(device: torch.device) -> AbstractContextManager[object]:
    """Put PyTorch's global generators back afterwards."""
    return torch.random.fork_rng([device] if is_gpu(device) else [], device_type="cuda")


class Pace:
    """Lets the host run ahead of a stream, but by no more than so many steps."""

    def __init__(self, device: torch.device, ahead: int = STEPS_AHEAD) -> None:
        self._device, self._ahead = device, ahead
        self._marks: deque[torch.cuda.Event] = deque()

    def step(self) -> None:
        if is_gpu(self._device):
            self._marks.append(torch.cuda.current_stream(self._device).record_event())
        if len(self._marks) > self._ahead:
            with off_turn():
                self._marks.popleft().synchronize()


def wait(device: torch.device) -> None:
    """Until the current stream has done all that it was given."""
    Pace(device, ahead=0).step()


def to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies, for which the host waits once."""
    copies = {
        name: tensor.to(
            "cpu", non_blocking=is_gpu(tensor.device), memory_format=torch.contiguous_format, copy=True
        )
        for name, tensor in tensors.items()
    }
    for device in {tensor.device for tensor in tensors.values()}:
        wait(device)
    return copies
