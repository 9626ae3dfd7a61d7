"""Runs a function of tensors as a CUDA graph, once it has shown that the graph does the same."""

import functools
import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedwin.devices import is_gpu
from fedwin.devices.memory import is_out_of_memory
from fedwin.devices.streams import own_stream, same_draws, wait
from fedwin.devices.trace import Trace

logger = logging.getLogger(__name__)

TRACED, CHECKED = (2, 3), (4, 5)  # of the calls with one key; the first makes whatever is made lazily
TOLERANCE = 0.05  # of what a call changes in a tensor
NOISY_SHARE = 0.1  # some gradients are rounding alone

Work = Callable[[], Sequence[Tensor]]


@dataclass
class _Graph:
    inputs: list[Tensor]
    calls: int = 0
    trace: Trace | None = None
    state: list[Tensor] = field(default_factory=list)  # all that it reads or writes of what outlasts it
    captured: "torch.cuda.CUDAGraph | None" = None
    outputs: Sequence[Tensor] = ()


class Replayer:
    """A graph for each key and shape of inputs. They run one at a time, so they share their memory.

    Every call has its effect exactly once, be it eager, traced, checked or replayed. The graphs belong to
    the first thread that calls; any other runs eagerly.
    """

    def __init__(self, what: str, device: torch.device, watched: Iterable[object] = ()) -> None:
        """`what` begins the line that says why there is no graph. For `watched`, see `Trace`."""
        self.what, self.device, self.watched = what, device, list(watched)
        self.enabled = is_gpu(device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._thread: int | None = None

    def run(
        self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor, key: Hashable = None
    ) -> Sequence[Tensor]:
        """`function(*inputs)`. `key` stands for whatever else decides its operations or its buffers."""
        self._thread = self._thread or threading.get_ident()
        if not self.enabled or self._thread != threading.get_ident():
            return function(*inputs)
        key = key, torch.is_inference_mode_enabled(), *((tensor.shape, tensor.dtype) for tensor in inputs)
        with own_stream(self.device):
            if key not in self._graphs:
                self._graphs[key] = _Graph([*map(torch.empty_like, inputs)])
            graph = self._graphs[key]
            for buffer, tensor in zip(graph.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            graph.calls += 1
            work = functools.partial(function, *graph.inputs)
            if graph.calls in TRACED:
                return self._traced(graph, work)
            if graph.calls in CHECKED:
                return self._checked(graph, work)
            if graph.captured is None:
                return work()
            graph.captured.replay()
            return [output.clone() for output in graph.outputs]  # the next graph may write there

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on. `reason` completes "It ..."."""
        if self.enabled:
            _warn_once(f"{self.what} runs without a CUDA graph, which is slower: it {reason}.")
            if self._graphs:
                wait(self.device)  # a graph must outlive its replays
            self.enabled, self._graphs = False, {}

    def _traced(self, graph: _Graph, work: Work) -> Sequence[Tensor]:
        trace = Trace(work, self.device, self.watched)
        if graph.trace is None:
            graph.trace = trace
        elif reason := trace.difference(graph.trace):
            self.give_up(reason)
        else:
            graph.trace, graph.state = None, [*map(_whole, trace.lasting.values())]
        return trace.result

    def _checked(self, graph: _Graph, work: Work) -> Sequence[Tensor]:
        """Run it eagerly, go back, and replay it: twice, since a GPU's sums have no fixed order."""
        before = [tensor.clone() for tensor in graph.state]
        with same_draws(self.device):
            outputs = work()
        after = [tensor.clone() for tensor in graph.state]
        try:
            captured = graph.captured or self._capture(graph, work)
            _restore(graph.state, before)
            with same_draws(self.device):
                captured.replay()
            state, results = ([tensor.clone() for tensor in part] for part in (graph.state, graph.outputs))
            _restore(graph.state, before)
            captured.replay()
            agrees = _agree(zip(before, after, state, graph.state, strict=True), NOISY_SHARE)
            agrees &= _agree(
                zip(map(torch.zeros_like, outputs), outputs, results, graph.outputs, strict=True), 0
            )
            reason = None if agrees else "gives another result when it is replayed"
        except Exception as error:  # a user's code, PyTorch and the driver each raise their own
            if is_out_of_memory(error):
                raise
            reason = (
                f"cannot be captured ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
            )
        if reason:
            _restore(graph.state, after)
            self.give_up(reason)
        return outputs

    def _capture(self, graph: _Graph, work: Work) -> "torch.cuda.CUDAGraph":
        pool = next((other.captured.pool() for other in self._graphs.values() if other.captured), None)
        captured, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        # Freeing any graph frees its stream's cuBLAS workspace, so each must have one in its own pool.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            # Other threads wait for their own streams meanwhile, which the default mode forbids.
            with same_draws(self.device), torch.cuda.graph(captured, pool, stream, "thread_local"):
                graph.outputs = work()
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if collecting:
                gc.enable()
        graph.captured = captured
        return captured


@functools.cache
def _warn_once(line: str) -> None:
    logger.warning(line)


def _whole(tensor: Tensor) -> Tensor:
    """All of the memory that a tensor is a view of."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _restore(state: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.copy_(value)


def _agree(values: Iterable[tuple[Tensor, Tensor, Tensor, Tensor]], spared: float) -> bool:
    """Each tensor before a call, after an eager one, and after each of two replays.

    Whole numbers must be equal, and the rest close but for a share, `spared`, of those that changed.
    """
    counts = []
    for versions in values:
        if versions[0].is_floating_point():
            start, wanted, got, again = (part.detach().float().nan_to_num(0, 0, 0) for part in versions)
            change, noise = (wanted - start).norm(), (got - again).norm()
            differs = (got - wanted).norm() > TOLERANCE * change + 3 * noise + 1e-6 * wanted.norm()
            counts.append(differs.float() - spared * (change > 0))
        else:
            counts.append(torch.where((versions[1] != versions[2]).any(), torch.inf, 0.0))
    return not counts or torch.stack(counts).sum().item() <= 0
