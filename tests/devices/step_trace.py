"""Watches a step run, to learn whether a graph of it would do the same each time.

A graph replays kernels at fixed addresses with fixed arguments, and none of the Python between them.
"""

import random
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._to_copy.default)
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_LIBRARY = (str(Path(torch.__file__).parent), __file__)


class Trace(TorchDispatchMode):
    """The operations of one call of `work`, forwards and backwards.

    Attributes:
        result: what the call returned.
        lasting: the device's tensors that it used and did not make: its inputs and its state.
        obstacle: the first thing that it did which a graph cannot, completing "It ...".
    """

    def __init__(self, work: Callable[[], Any], device: torch.device, watched: Iterable[object] = ()) -> None:
        """The numbers among the attributes of `watched` objects must stay as they are."""
        super().__init__()
        self.operations: list[tuple[Any, list[Any]]] = []
        self.lasting: dict[StorageWeakRef, Tensor] = {}
        self.obstacle: str | None = None
        self._made: set[StorageWeakRef] = set()
        self._device = device.type
        watched = list(watched)
        generators, numbers = _host_generators(), _numbers(watched)
        with self:
            self.result = work()
        if _host_generators() != generators:
            self.obstacle = self.obstacle or "draws random numbers in Python or NumPy"
        if changed := sorted(name for _, name, _ in _numbers(watched) - numbers):
            self.obstacle = self.obstacle or f"changes the Python attribute {changed[0]}"

    def difference(self, earlier: "Trace") -> str | None:
        """Why one graph cannot stand for both calls."""
        if obstacle := earlier.obstacle or self.obstacle:
            return obstacle
        if [name for name, _ in self.operations] != [name for name, _ in earlier.operations]:
            return "runs other operations from one step to the next"
        for own, other in zip(self.operations, earlier.operations, strict=True):
            if own != other:
                return f"gives {own[0]} other numbers, shapes or buffers from one step to the next"
        return None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_leaves((args, kwargs))
        self.operations.append((operation, [*map(self._describe, arguments)]))
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = (
            [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            for leaves in (arguments, tree_leaves(result))
        )
        self._made |= {*map(_storage, outputs)} - self.lasting.keys()
        if not self.obstacle and (found := self._obstacle(operation, inputs, outputs)):
            frames = (frame for frame in reversed(traceback.extract_stack()))
            frame = next((frame for frame in frames if not frame.filename.startswith(_LIBRARY)), None)
            self.obstacle = found + (f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else "")
        return result

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str | torch.dtype) else type(value)
        if value.device.type != self._device:
            # Memory-efficient attention hands its backward pass scalars that it never fills in.
            outside = value.numel() == 1 and _storage(value) not in self._made
            return repr(value.item()) if outside else value.shape
        if (storage := _storage(value)) in self._made:
            return value.shape, value.storage_offset()
        self.lasting.setdefault(storage, value)
        return value.shape, value.storage_offset(), storage

    def _obstacle(self, operation: Any, inputs: list[Tensor], outputs: list[Tensor]) -> str | None:
        def here(tensors: list[Tensor]) -> bool:
            return any(tensor.device.type == self._device for tensor in tensors)

        reads = bool(_READS & {*operation.tags})
        if operation is aten.index.Tensor:  # only a mask makes its shape depend on values
            reads = any(index.dtype == torch.bool for index in inputs[1:])
        if here(inputs) and (reads or (outputs and not here(outputs))):
            return "reads a value back to the host"
        if not here(outputs):
            drawn = torch.Tag.nondeterministic_seeded in operation.tags
            return "draws random numbers on the host" if drawn else None
        from_host = (one for one in inputs if not here([one]) and (one.ndim or operation in _COPIES))
        return "copies a tensor from the host" if any(one.numel() for one in from_host) else None


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _host_generators() -> object:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def _numbers(watched: list[object]) -> set[tuple[int, str, str]]:
    return {
        (id(owner), f"{type(owner).__name__}.{name}", repr(value))
        for owner in watched
        for name, value in vars(owner).items()
        if isinstance(value, int | float)
    }
