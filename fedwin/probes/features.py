"""A site's features, cached in a private file for each image, under the digest of its pixels."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fedwin.configs.plan import Plan
from fedwin.data import Preprocessing, Site, to_tensor
from fedwin.data.cache import Cache, cache_folder, digest, progress
from fedwin.errors import UserError, os_errors, raise_problems
from fedwin.files import make_folder
from fedwin.probes import backbone
from fedwin.probes.backbone import Backbone
from fedwin.probes.model import input_steps, resized

CPU_BATCH, GPU_BATCH = 4, 32  # more would not stay in a CPU's cache
CPU_BLOCK, GPU_BLOCK = 16, 512  # images that one worker claims at a time, and decodes ahead within
CHUNK = 128  # images whose features are in memory at a time


class Features:
    """`open_backbone` is called only if some image is not in the cache. Workers share the work on a site.

    `on_gpu` says where that network is. Features in float16 are cached apart, so no CPU's run reads them.
    """

    def __init__(
        self, site: Site, plan: Plan, open_backbone: Callable[[], Backbone], on_gpu: bool = False
    ) -> None:
        self.site, self.steps, self.open_backbone = site, input_steps(plan), open_backbone
        self.batch, self.block = (GPU_BATCH, GPU_BLOCK) if on_gpu else (CPU_BATCH, CPU_BLOCK)
        self.half = on_gpu and plan.train.precision != "float32"
        self.width = sum(backbone.widths_of(plan.probe).values())
        readout = [backbone.DEPTHS, backbone.CENTRE, backbone.STATISTICS, *["float16"] * self.half]
        name = digest([backbone.identity(plan.probe), self.steps.shape, *readout])[:32]
        self.folder = cache_folder(site.data.cache) / "features" / name
        self.digests = _pixel_digests(site, self.steps)

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Some of the `rows` at a time, with the backbone's output for each: [N, width]."""
        with os_errors(f"Cannot use the feature cache {self.folder}", "Choose another with data.cache."):
            self._fill(rows)
            for start in range(0, len(rows), CHUNK):
                part = rows[start : start + CHUNK]
                yield part, torch.from_numpy(np.stack([self._read(row) for row in part]))

    def _fill(self, rows: np.ndarray) -> None:
        """Compute what is missing. A block that another worker holds is left until the rest are done."""
        missing = np.array([row for row in np.sort(rows) if not self._file(row).exists()], int)
        if not len(missing):
            return
        make_folder(self.folder)
        blocks = np.split(missing, np.flatnonzero(np.diff(missing // self.block)) + 1)
        report, done = progress(f"Computing the features of {self.site.name}", len(missing)), 0
        for waits in (False, True):
            for block in blocks:
                claim = self._file(block[0] // self.block * self.block).parent.with_suffix(".lock")
                with suppress(Timeout), FileLock(claim, mode=0o600).acquire(blocking=waits):
                    self._compute([row for row in block if not self._file(row).exists()])
                if not waits:
                    report(done := done + len(block))

    @torch.no_grad()
    def _compute(self, rows: list[int]) -> None:
        if not rows:
            return
        network = self.open_backbone()
        device = next(network.parameters()).device
        batches = [rows[start : start + self.batch] for start in range(0, len(rows), self.batch)]
        for batch, pixels in zip(batches, self.site.read_batches(batches, self.steps), strict=True):
            images = resized(to_tensor(pixels, device), (network.size, network.size))
            found = (network.in_half(images) if self.half else network(images)).cpu().numpy()
            for row, image, features in zip(batch, pixels, found, strict=True):
                if _digest_of(image).tobytes() != self.digests[row].tobytes():
                    raise UserError(f"{self.site.table['path'].iat[row]} has changed during the run.")
                self._write(self._file(row), features.tobytes())

    def _write(self, file: Path, content: bytes) -> None:
        """Not atomically: the checksum tells a file that is cut short, which is then computed again."""
        file.parent.mkdir(mode=0o700, exist_ok=True)
        file.touch(0o600)
        with file.open("r+b") as opened:
            opened.write(_checksum(file, content) + content)
            opened.truncate()

    def _read(self, row: int) -> np.ndarray:
        file = self._file(row)
        for _ in range(2):
            stored = file.read_bytes()
            if len(stored) == 4 + 4 * self.width and stored[:4] == _checksum(file, stored[4:]):
                return np.frombuffer(stored, np.float32, offset=4)
            self._compute([row])
        raise UserError(f"{file} does not keep what is written to it. Choose another folder with data.cache.")

    def _file(self, row: int) -> Path:
        name = self.digests[row].tobytes().hex()
        return self.folder / name[:2] / name[2:]


def _checksum(file: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(file.name.encode())).to_bytes(4, "little")


def _digest_of(pixels: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(pixels.tobytes()).digest(), np.uint8)


def _pixel_digests(site: Site, steps: Preprocessing) -> np.ndarray:
    """[N, 32]: each image's SHA-256, as decoded. They are cached for as long as the site's pixels are."""
    decoded = site.decoded
    if not decoded.state:  # the images are in memory
        return np.stack([_digest_of(site.read(row, steps)) for row in range(len(site))])
    found = Cache(site.data.cache, site.data.decode_threads).get(
        slot=digest([decoded.slot, "digests", steps]),
        state=digest([decoded.state, len(site)]),
        rows=len(site),
        shape=(32,),
        decode=lambda row: _digest_of(site.read(row, steps)),
        title=f"Reading {site.name}",
    )
    raise_problems(f"Site {site.name} has images that cannot be read", found.failures.values())
    return found.pixels
