"""The inside of a worker process: it makes the driver's calls until the driver's pipe closes.

Importing this module is cheap, so that a new worker watches its pipe while it loads torch. The pipes
join a process to its own child, which is why they may carry pickles.
"""

import os
import pickle
import queue
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, NoReturn


def write_frame(pipe: IO[bytes], value: object) -> None:
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    pipe.write(len(content).to_bytes(8, "little"))
    pipe.write(content)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    head = pipe.read(8)
    length = int.from_bytes(head, "little")
    if len(head) < 8 or len(content := pipe.read(length)) < length:
        raise EOFError
    return content


def main(kernel_lock: str) -> NoReturn:
    """Serve over standard input and output. What a plug-in prints goes to standard error."""
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    serve(requests, replies, kernel_lock)


def serve(requests: int, replies: int, kernel_lock: str) -> NoReturn:
    """Send a frame once ready, and then for each call its progress, if that is wanted, and its result."""
    try:
        inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(os.fdopen(requests, "rb"), inbox), daemon=True).start()
        from fedwin.runtime.local.warm_up import compile_in_turn

        if kernel_lock:
            compile_in_turn(Path(kernel_lock))
        pipe = os.fdopen(replies, "wb")
        write_frame(pipe, None)
        while True:
            function, arguments, reports = pickle.loads(inbox.get())
            result = function(*arguments, *[lambda step: write_frame(pipe, (False, step))] * reports)
            sys.stdout.flush()
            write_frame(pipe, (True, result))
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _listen(pipe: IO[bytes], inbox: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes however the driver ends, and the worker then ends too, even in mid-job."""
    try:
        while True:
            inbox.put(read_frame(pipe))
    finally:
        os._exit(0)
