"""Resident worker processes on this machine, from the driver's side."""

import pickle
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from flwr.app import Context, Message, RecordDict

from fedwin.errors import UserError
from fedwin.runtime.local.launch import Fork, spawn
from fedwin.runtime.local.worker import read_frame, write_frame
from fedwin.runtime.pool import Worker, WorkerLost


class ProcessWorker:
    """A `Worker`. A thread waits on its pipes, so that the driver never does."""

    def __init__(self, device: str, fork: bool, kernel_lock: str) -> None:
        self._arguments = device, kernel_lock
        self._launch(fork)

    def await_ready(self) -> None:
        try:
            self._receive()
        except EOFError as error:
            raise UserError(
                f"A worker {self._ending()} as it started. If memory ran out, lower workers=. "
                "workers=1 runs in this process."
            ) from error

    def start(self, message: Message, context: Context) -> Future:
        return self._thread.submit(self._call, message, context)

    def result(self, future: Future) -> tuple[Message, RecordDict]:
        try:
            return pickle.loads(future.result())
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
            self._process: Fork | subprocess.Popen[bytes] = (Fork if fork else spawn)(*self._arguments)
        except OSError as error:
            raise UserError(f"Cannot start a worker: {error.strerror}. Lower workers=.") from error
        self._thread = ThreadPoolExecutor(1, "fedwin-worker")

    def _call(self, message: Message, context: Context) -> bytes:
        assert self._process.stdin is not None
        write_frame(self._process.stdin, pickle.dumps((message, context), pickle.HIGHEST_PROTOCOL))
        return self._receive()

    def _receive(self) -> bytes:
        assert self._process.stdout is not None
        return read_frame(self._process.stdout)

    def _ending(self) -> str:
        status = self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


@contextmanager
def local_workers(devices: list[str], fork: bool, kernel_lock: str = "") -> Iterator[list[Worker]]:
    """A ready worker for each device. They end with the block."""
    with ExitStack() as stack:
        workers = []
        for device in devices:
            workers.append(ProcessWorker(device, fork, kernel_lock))
            stack.callback(workers[-1].close)
        for worker in workers:
            worker.await_ready()
        yield list(workers)
