"""A worker process on this machine, as one of loky's executors.

Importing this module is cheap, so that a new worker watches its driver while it loads PyTorch.
loky internals used: `_adjust_process_count`, `_processes`, `_result_queue` and `_MAX_MEMORY_LEAK_SIZE`.
"""

import gc
import logging
import multiprocessing.util
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor, process_executor

from fedwin.errors import os_errors
from fedwin.runtime.pool import Worker, WorkerLost, load_training_code


class ProcessWorker(Worker):
    """A copy of this process, with `fork`, or else a new interpreter that never runs the caller's script.

    Each has an executor to itself, since a death fails every job of an executor.
    """

    def __init__(self, device: str, fork: bool) -> None:
        super().__init__(device)
        self._launch(fork)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Future:
        # An executor whose process died while idle raises at once. That must fail the job, not the pool.
        try:
            return self._executor.submit(function, *arguments, **keys)
        except BrokenExecutor as error:
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def result(self, future: Future) -> Any:
        try:
            return future.result()
        except BrokenExecutor as error:
            self.shutdown()
            status = self._process.exitcode
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise WorkerLost(ending) from error

    def records(self) -> Iterator[logging.LogRecord]:
        with suppress(EOFError, OSError):  # the worker has died, which its job will tell
            while self._pipe.poll():
                yield self._pipe.recv()

    def restart(self) -> None:
        self.shutdown()
        self._launch(fork=False)  # by now the driver has threads
        self.submit(load_training_code).exception()  # a failure here fails the next job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the process. It holds nothing to save, and a site's files are replaced atomically."""
        self._executor.shutdown(kill_workers=True)
        self._pipe.close()
        self._process.join()

    def _launch(self, fork: bool) -> None:
        with os_errors("Cannot start a worker", "Lower workers=."):
            self._pipe, far_end = multiprocessing.Pipe()
            multiprocessing.util.register_after_fork(self._pipe, lambda pipe: pipe.close())
            context = multiprocessing.get_context("fork" if fork else "loky")
            self._executor = ProcessPoolExecutor(1, context=context, initializer=_set_up, initargs=(far_end,))
            # `submit` would start threads too, and no thread may run until every worker is forked.
            with far_end, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._executor._adjust_process_count()
        (self._process,) = self._executor._processes.values()
        # While the driver holds this end too, it would wait for ever for the rest of a dead worker's reply.
        self._executor._result_queue._writer.close()


class _ToDriver(QueueHandler):
    queue: Any

    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.send(record)


def _set_up(driver: Connection) -> None:
    """Make this process a worker, which sends its log to the driver and ends with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(driver,), daemon=True).start()
    gc.freeze()  # collecting the driver's objects would copy every page that they lie in
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # loky takes a resident model for a leak
    sys.stdout = sys.stderr = sys.__stderr__
    if torch := sys.modules.get("torch"):  # a copy lacks the driver's OpenMP threads
        torch.set_num_threads(1)
    logger = logging.getLogger("fedwin")
    logger.handlers, logger.propagate = [_ToDriver(driver)], False  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)


def _end_with(driver: Connection) -> None:
    """Exit, even in mid-job, once the pipe closes. It does so however the driver ends."""
    with suppress(OSError):
        driver.poll(None)
    os._exit(0)
