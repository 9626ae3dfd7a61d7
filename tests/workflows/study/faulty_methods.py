"""Methods that go wrong, for a study's workers to import."""

import os
import signal
import time
from pathlib import Path

from fedwin.methods import Method


class Faulty(Method):
    """FedAvg, until its `after`-th training round in a process. Then it does `fault`, if `marker` exists."""

    rounds = 0

    def __init__(self, settings, fault, marker, after=1):
        super().__init__(settings)
        self.fault, self.marker, self.after = fault, Path(marker), after

    def start_round(self, model):
        Faulty.rounds += 1
        if not self.marker.exists() or Faulty.rounds < self.after:
            return
        if self.fault == "raise":
            raise RuntimeError("a fault on purpose")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        self.marker.with_suffix(".pid").write_text(f"{os.getpid()}\n")
        time.sleep(600)
