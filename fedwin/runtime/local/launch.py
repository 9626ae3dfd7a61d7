"""Starting a worker process: as a copy of this one where that is safe, or else as a new interpreter.

Neither way uses `multiprocessing`, which runs the caller's script again and refuses to start a process
from within its own pools. loky shares that refusal, and its workers outlive a killed driver.
"""

import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import torch

from fedwin.runtime.local.worker import serve

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {serve.__module__} import main; main(sys.argv[1])"


def may_fork(threads: int) -> bool:
    """A copy skips seconds of imports. It cannot use a GPU's driver or OpenMP's threads, and may find
    a lock held by a thread that it lacks. The progress bar's thread holds none that a worker takes.
    """
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return (
        sys.platform == "linux"
        and threads == 1
        and all(type(thread).__module__ == "rich.live" for thread in others)
        and not torch.accelerator.is_available()
    )


def spawn(kernel_lock: str) -> "subprocess.Popen[bytes]":
    """A new interpreter, in a process group of its own so that Ctrl-C reaches the driver alone."""
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, kernel_lock, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


class Fork:
    """A copy of this process that serves as a worker, with the part of `Popen` that the driver uses."""

    def __init__(self, kernel_lock: str) -> None:
        requests, replies = os.pipe(), os.pipe()
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            stream.flush()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # for good, in the copy
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # see `may_fork`
                self.pid = os.fork()
            if not self.pid:
                try:
                    _leave_driver(keep={0, 1, 2, requests[0], replies[1]})
                    serve(requests[0], replies[1], kernel_lock)
                finally:
                    os._exit(1)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(requests[0])
        os.close(replies[1])
        self.stdin, self.stdout = os.fdopen(requests[1], "wb"), os.fdopen(replies[0], "rb")
        self.returncode: int | None = None

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


def _leave_driver(keep: set[int]) -> None:
    """Let go of the driver's terminal and files: the run's lock and other workers' pipes among them."""
    gc.freeze()  # collecting the driver's objects would copy every page that they lie in
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout = sys.stderr = sys.__stderr__
    logging.getLogger("fedwin").handlers.clear()
    # The numbers stay taken, since objects copied from the driver may yet close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - keep - {nothing}:
        with contextlib.suppress(OSError):
            # If the driver has used gRPC, its poller starts again in a copy, and aborts without these.
            if not str(Path(f"/proc/self/fd/{number}").readlink()).startswith("anon_inode:"):
                os.dup2(nothing, number)
