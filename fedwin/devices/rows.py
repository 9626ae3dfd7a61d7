"""A site's pixels or targets, served to a device a batch at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from fedwin.devices import is_gpu
from fedwin.turns import off_turn

RESIDENT_SHARE = 0.25  # of a GPU's memory, for all sites together
UPLOAD_BYTES = 64 << 20
PREFETCHED = 2

_resident: WeakSet["DeviceRows"] = WeakSet()


class DeviceRows:
    """An array's rows. They stay on a GPU while they fit, and are otherwise read ahead of their use."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = array, device
        self.tensor: Tensor | None = None
        if is_gpu(device) and len(array):
            self._upload()

    def batches(self, parts: Sequence[np.ndarray]) -> Iterator[Tensor]:
        """`array[part]` for each part in turn."""
        if self.tensor is not None and parts:
            rows = torch.from_numpy(np.concatenate(parts)).to(self.device, non_blocking=True)
            return map(self.tensor.__getitem__, rows.split([*map(len, parts)]))
        if is_gpu(self.device):
            return (batch.pin_memory().to(self.device, non_blocking=True) for batch in self._ahead(parts))
        return (self._read(part).to(self.device) for part in parts)

    def _read(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.array[rows]))

    def _upload(self) -> None:
        first = self._read(np.arange(1))
        size = first.nbytes * len(self.array)
        taken = sum(
            rows.tensor.nbytes for rows in _resident if rows.tensor is not None and rows.device == self.device
        )
        free, total = torch.cuda.mem_get_info(self.device)
        if taken + size <= RESIDENT_SHARE * total and 2 * size <= free:
            self.tensor = torch.empty(
                (len(self.array), *first.shape[1:]), dtype=first.dtype, device=self.device
            )
            _resident.add(self)
            for part in np.array_split(
                np.arange(len(self.array)), min(len(self.array), 1 + size // UPLOAD_BYTES)
            ):
                self.tensor[part[0] : part[-1] + 1].copy_(self._read(part))

    def _ahead(self, parts: Sequence[np.ndarray]) -> Iterator[Tensor]:
        with ThreadPoolExecutor(1, "fedwin-prefetch") as reader:
            reading: deque[Future[Tensor]] = deque(reader.submit(self._read, p) for p in parts[:PREFETCHED])
            for index in range(len(parts)):
                reading += [reader.submit(self._read, p) for p in parts[index + PREFETCHED :][:1]]
                with off_turn():
                    batch = reading.popleft().result()
                yield batch
