"""A method that trains as FedWIN does, but dies or stalls when a file tells it to."""

import os
import threading
import time
from pathlib import Path

from fedwin.methods.fedwin import METHOD


def arguments(folder):
    """Each file `die*` or `stall*` in `folder` is obeyed by one training job, and renamed `<name>.<pid>`."""
    folder.mkdir(exist_ok=True)
    return ["method._target_=runtime.faults.Faulty", f"method.args.orders='{folder}'"]


def takers(folder):
    return [int(path.suffix[1:]) for path in folder.glob("*.*")]


def eventually(condition, seconds=300):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return bool(condition())


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Faulty(METHOD):
    def __init__(self, settings, orders):
        super().__init__(settings)
        self.orders = Path(orders)

    def start_round(self, model):
        super().start_round(model)
        for order in sorted(path for path in self.orders.iterdir() if not path.suffix):
            try:
                order.rename(order.with_suffix(f".{os.getpid()}"))
            except FileNotFoundError:
                continue
            if order.name.startswith("stall"):
                threading.Event().wait(900)
            os._exit(9)
