"""Records when each process of a run does what.

A run with `model._target_=benchmarks.probe.SmallNet` imports this module in the server and in every
worker. Each then appends `kind start end` lines to its own file in the folder $BENCHMARK_PROBE.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedwin.clients import evaluation, handlers
from fedwin.models.small import SmallNet
from fedwin.strategies.server import Server

__all__ = ["SmallNet"]


def _record(owner: Any, name: str, kind: str) -> None:
    function: Callable[..., Any] = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.time()
        result = function(*args, **kwargs)
        line = f"{kind} {start} {time.time()}\n"
        with Path(os.environ["BENCHMARK_PROBE"], str(os.getpid())).open("a") as file:
            file.write(line)
        return result

    setattr(owner, name, timed)


_record(Server, "configure_train", "round")
_record(handlers, "train_round", "train")
_record(handlers, "_summaries", "summarise")
_record(evaluation, "logits_of", "evaluate")
_record(evaluation, "_both_views", "evaluate")
