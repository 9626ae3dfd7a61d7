"""A second device that needs no hardware, with CUDA's rules. Installing it changes the process for good.

Its tensors hold real values, which the CPU computes. As on a GPU:

- an operation that mixes its tensors with the host's is refused, and NumPy cannot see them;
- a copy to the host that does not block is garbage until its stream has been waited for;
- a graph replays the recorded operations on the recorded buffers, with their numbers frozen and no Python
  between them;
- a capture changes no tensor, and nothing may touch the host during it.

It says nothing of speed, of races between streams, or of the Triton kernels, which do not run on it.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils, backend_registration

aten = torch.ops.aten
NAME = "simulated"
COPIES = (aten.copy_.default, aten._to_copy.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
READS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)

counts = Counter()  # "reads" and "bytes up"
_capture = []


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **shape, device=f"{NAME}:0")
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"Simulated({self.held})"

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))


def _leaves(value):
    """PyTorch's own pytree takes longer than the operations."""
    values = value if isinstance(value, list | tuple) else [value]
    return [leaf for item in values for leaf in (item if isinstance(item, list | tuple) else [item])]


def _map(function, value):
    return (
        type(value)([_map(function, item) for item in value])
        if type(value) in (list, tuple)
        else function(value)
    )


def _held(value):
    return value.held if isinstance(value, Simulated) else value


def _run(operation, *args, **kwargs):
    tensors = [leaf for leaf in _leaves((*args, *kwargs.values())) if isinstance(leaf, torch.Tensor)]
    ours = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, Simulated)}
    hosts = [one for one in tensors if not isinstance(one, Simulated) and (one.ndim or operation in COPIES)]
    if hosts and operation not in COPIES and not (operation in INDEXING and isinstance(args[0], Simulated)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    to_host = str(kwargs.get("device")) == "cpu" or (
        operation is COPIES[0] and type(args[0]) is not Simulated
    )
    masked = operation in INDEXING and any(index.dtype == torch.bool for index in tensors[1:])
    reads = to_host or masked or operation in READS
    if _capture and (reads or hosts):
        raise RuntimeError(f"{operation} is not permitted when a stream is capturing")
    deferred = to_host and kwargs.pop("non_blocking", False)
    counts["reads"] += reads and not deferred
    counts["bytes up"] += 0 if to_host else sum(tensor.nbytes for tensor in hosts)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    args, kwargs = _map(_held, args), {key: _map(_held, value) for key, value in kwargs.items()}
    if _capture:
        _capture[0].remember(tensor.held for tensor in ours.values())
    result = operation(*args, **kwargs)
    if deferred:
        _stream().pending.append((result, result.clone()))
        return result.fill_(torch.nan if result.is_floating_point() else 1)
    if _capture and not operation.is_view:
        _capture[0].operations.append((operation, args, kwargs, result))
    if to_host:
        return result
    fresh = operation.is_view

    def wrapped(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return ours[id(leaf)] if id(leaf) in ours and not fresh else Simulated(leaf)

    return _map(wrapped, result)


class Stream:
    def __init__(self, device=None):
        self.pending = []

    @property
    def device(self):
        return torch.device(NAME, 0)

    def wait_stream(self, other):
        pass

    def synchronize(self):
        while self.pending:
            torch.Tensor.copy_(*self.pending.pop())


_streams = [Stream()]


def _stream(device=None):
    return _streams[-1]


@contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


class Graph:
    def __init__(self):
        self.operations, self.before = [], {}

    def remember(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()

    def replay(self):
        for operation, args, kwargs, recorded in self.operations:
            result = operation(*args, **kwargs)
            for buffer, values in zip(_leaves(recorded), _leaves(result), strict=True):
                if isinstance(buffer, torch.Tensor) and buffer is not values:
                    buffer.copy_(values)


@contextmanager
def _capturing(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    assert stream is _stream() is not _streams[0], "a capture needs a stream of its own"
    draws = torch.get_rng_state()
    _capture.append(cuda_graph)
    try:
        yield
    finally:
        _capture.clear()
        torch.set_rng_state(draws)
        for storage, values in cuda_graph.before.values():
            storage.copy_(values)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16]

    def current_stream(self, device=None):
        return _stream()


_libraries = []


def install():
    """Make `device=auto` choose it, and put it behind the parts of `torch.cuda` that fedwin calls."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    _libraries.extend([torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(_run, "PrivateUse1")
    for operation in (
        *COPIES,
        aten.arange.start_step,
        aten.arange.start,
        aten.arange.default,
        aten.eye.default,
    ):
        _libraries[1].impl(
            operation, lambda *a, operation=operation, **k: _run(operation, *a, **k), "PrivateUse1"
        )
    for types in (_foreach_utils._foreach_supported_types, optimizer._foreach_supported_types):
        types.append(Simulated)
    optimizer.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    vars(torch.cuda).update(
        Stream=Stream,
        current_stream=_stream,
        stream=_on_stream,
        device=nullcontext,
        CUDAGraph=Graph,
        graph=_capturing,
        graph_pool_handle=object,
        mem_get_info=lambda device: (1 << 34, 1 << 34),
        get_device_capability=lambda device: (7, 0),
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
    )

    import fedwin.workflows.run
    import fedwin.workflows.study
    from fedwin.models.running import pick_device

    def pick(name):
        return torch.device(NAME, 0) if name in ("auto", "cuda:0") else pick_device(name)

    for name, module in list(sys.modules.items()):
        if name.startswith("fedwin.") and vars(module).get("pick_device") is pick_device:
            module.pick_device = pick
    fedwin.devices.GPU = NAME
