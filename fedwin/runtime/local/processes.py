"""Resident worker processes on this machine, from the driver's side."""

import pickle
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from flwr.app import Context, Message

from fedwin.errors import UserError
from fedwin.runtime.local.in_process import answer_on
from fedwin.runtime.local.launch import Fork, spawn
from fedwin.runtime.local.worker import read_frame, write_frame
from fedwin.runtime.pool import WorkerLost


class ProcessWorker:
    """A `Worker`, for sites or for whole runs. A thread waits on its pipes, so that the driver never does."""

    def __init__(self, device: str, fork: bool, kernel_lock: str) -> None:
        self.device, self._kernel_lock = device, kernel_lock
        self._launch(fork)

    def await_ready(self) -> None:
        try:
            self._receive()
        except EOFError as error:
            raise UserError(
                f"A worker {self._ending()} as it started. If memory ran out, lower workers=."
            ) from error

    def start(self, message: Message, context: Context) -> Future:
        return self.call(answer_on, self.device, message, context)

    def call(self, function: Callable, *arguments: Any, report: Callable | None = None) -> Future:
        """Begin `function(*arguments)`. With `report`, a further argument passes values on to it."""
        return self._thread.submit(self._call, (function, arguments, bool(report)), report)

    def result(self, future: Future) -> Any:
        try:
            return future.result()
        except (EOFError, OSError) as error:
            raise WorkerLost(self._ending()) from error

    def restart(self) -> None:
        self.close()
        self._launch(fork=False)  # by now the driver has threads
        self.await_ready()

    def close(self) -> None:
        """A worker holds nothing that needs saving, and a site's files are replaced atomically."""
        self._process.kill()
        self._process.wait()
        self._thread.shutdown()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()

    def _launch(self, fork: bool) -> None:
        try:
            self._process: Fork | subprocess.Popen[bytes] = (Fork if fork else spawn)(self._kernel_lock)
        except OSError as error:
            raise UserError(f"Cannot start a worker: {error.strerror}. Lower workers=.") from error
        self._thread = ThreadPoolExecutor(1, "fedwin-worker")

    def _call(self, request: object, report: Any) -> Any:
        assert self._process.stdin is not None
        write_frame(self._process.stdin, request)
        while True:
            is_result, value = self._receive()
            if is_result:
                return value
            report(value)

    def _receive(self) -> Any:
        assert self._process.stdout is not None
        return pickle.loads(read_frame(self._process.stdout))

    def _ending(self) -> str:
        status = self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


@contextmanager
def local_workers(devices: list[str], fork: bool, kernel_lock: str = "") -> Iterator[list[ProcessWorker]]:
    """A ready worker for each device. They end with the block."""
    with ExitStack() as stack:
        workers = []
        for device in devices:
            workers.append(ProcessWorker(device, fork, kernel_lock))
            stack.callback(workers[-1].close)
        for worker in workers:
            worker.await_ready()
        yield workers
