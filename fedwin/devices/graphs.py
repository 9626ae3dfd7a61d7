"""Runs a function of tensors as a CUDA graph: it warms up, captures, and replays.

A graph replays kernels at fixed addresses, and none of the Python between them. The caller vouches that
the function does the same each time: nothing here checks it.
"""

import functools
import gc
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwin.devices import is_out_of_memory

logger = logging.getLogger(__name__)

OLDEST_TORCH = "2.14"  # before it, a failed capture spoils the process's later captures and draws
WARM_UP = 3  # eager calls, which make whatever is made lazily


@dataclass
class _Graph:
    inputs: list[Tensor]
    calls: int = 0
    captured: tuple["torch.cuda.CUDAGraph", Tensor] | None = None  # with the buffer of its result


class Replayer:
    """Keeps a graph for each key and shape of inputs. They run one at a time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.failed = device, False
        self._stream = torch.cuda.Stream(device)  # the default stream cannot capture
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, function: Callable[..., Tensor], *inputs: Tensor, key: Hashable = None) -> Tensor:
        """Return `function(*inputs)`. `key` stands for whatever else decides its operations or buffers."""
        if self.failed:
            return function(*inputs)
        key = key, *((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._graphs:
            self._graphs[key] = _Graph([torch.empty_like(tensor) for tensor in inputs])
        graph, outer = self._graphs[key], torch.cuda.current_stream(self.device)
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                return self._call(graph, function)
        finally:
            outer.wait_stream(self._stream)

    def _call(self, graph: _Graph, function: Callable[..., Tensor]) -> Tensor:
        graph.calls += 1
        if graph.captured is None and graph.calls > WARM_UP:
            self._capture(graph, function)
        if graph.captured is None:
            return function(*graph.inputs)
        captured, result = graph.captured
        captured.replay()
        return result.clone()  # the next graph may write there

    def _capture(self, graph: _Graph, function: Callable[..., Tensor]) -> None:
        """Record a call, which computes nothing. If that fails, all later calls run eagerly."""
        gc.collect()  # freeing an earlier model's graph would spoil the capture
        captured = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(captured, self._pool, self._stream, capture_error_mode="thread_local"):
                result = function(*graph.inputs)
            graph.captured = captured, result
        except Exception as error:  # a user's code, PyTorch and the driver each raise their own
            self.failed, self._graphs = True, {}
            first = error.__context__ or error  # ending a spoilt capture raises a second error
            if is_out_of_memory(first):
                raise first from None
            line = str(first).strip().partition("\n")[0]
            warn_eager(f"its capture failed ({type(first).__name__}: {line})")


@functools.cache
def warn_eager(reason: str) -> None:
    """Say once why there is no graph."""
    logger.warning(f"The training step runs without a CUDA graph, which is slower: {reason}.")
