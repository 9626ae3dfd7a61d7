"""Doing once what every worker would otherwise do: slow imports, and compiling kernels."""

import gc
import importlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedwin.configs.schema import RunConfig
from fedwin.data.cache import cache_folder
from fedwin.methods import Method, build_method

# Each takes over a second, in the first optimiser and in the first AUC.
LATE_IMPORTS = ("torch._dynamo", "sklearn.metrics")
LONGEST_COMPILATION = 120  # seconds; after that a worker stops waiting for its turn


def preload() -> None:
    """Import what forked workers will need. Imports leave no garbage, so looking for it is time lost."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        for name in LATE_IMPORTS:
            importlib.import_module(name)
    finally:
        if collecting:
            gc.enable()


def kernel_lock(config: RunConfig, device: str) -> str:
    """The file by which workers take turns to compile, or "" if the run has no CPU kernels."""
    converts = type(build_method(config.method)).convert is not Method.convert
    return str(cache_folder(config.data.cache) / "kernels.lock") if converts and device == "cpu" else ""


def compile_in_turn(lock: Path) -> None:
    """Extend Numba's compiler lock across processes: one compiles a kernel, and the rest find it on disk."""
    from numba.core import event, registry

    class Turns(event.Listener):
        depth, file = 0, FileLock(lock, mode=0o600)

        def on_start(self, _: Any) -> None:
            self.depth += 1
            if self.depth == 1:
                with suppress(OSError):  # a timeout is one
                    self.file.acquire(LONGEST_COMPILATION, 0.01)

        def on_end(self, _: Any) -> None:
            self.depth -= 1
            if not self.depth:
                self.file.release()

    registry.cpu_target.target_context.refresh()  # Numba's own start-up need not wait for a turn
    event.register("numba:compiler_lock", Turns())
