"""A ResNet-18 round on fedwin's server and resident nodes, against stock Flower processes.

Both sides run the same ServerApp and ClientApp over TLS on loopback. A site trains on one batch of
32-pixel images, so a round (from one checkpoint to the next) is nearly all overhead. The little
computing that remains is the same on both sides and is not subtracted, so the ratio errs high.
"""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Cost, anonymous_memory, watching_memory
from benchmarks.federations import Processes, StockFederation, free_port, wait_until
from benchmarks.timing import format_row
from fedwin.clients.policy import POLICY, Policy
from fedwin.configs.command_schema import ProvisionConfig
from fedwin.workflows.provision import provision

TRAINING = ["model=resnet18", "data.image_size=32", "method.episodes.every=0", "min_contributors=2"]
SITE = ["data.synthetic.min_images=16", "data.synthetic.max_images=16"]


def time_rounds(processes: Processes, run: Path, rounds: int) -> float:
    """The median seconds of a round."""
    checkpoint, marks, written = run / "checkpoint.safetensors", [], [0]

    def rewritten() -> bool:
        try:
            written.append(checkpoint.stat().st_mtime_ns)
        except FileNotFoundError:
            return False
        return written[-1] != written[-2]

    for _ in range(rounds + 1):  # the first checkpoint follows calibration
        wait_until(rewritten, lambda: "\n".join(process.output[-2000:] for process in processes.started))
        marks.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def measure(names: list[str], rounds: int, *, stock: bool) -> Cost:
    own = anonymous_memory(os.getpid())
    with tempfile.TemporaryDirectory() as place, Processes(Path(place)) as processes:
        kits, run, port = Path(place, "kits"), Path(place, "run"), free_port()
        provision(ProvisionConfig(str(kits), names, "127.0.0.1", port, passphrase_file=f"{place}/passphrase"))
        keys = [f"kit={kits / 'server'}", f"out={run}", f"rounds={rounds}", *TRAINING]
        keys += ["privacy.secure_aggregation=false"]  # masks' steps would each cost a stock node a process
        for name in names:
            (kits / "sites" / name / POLICY).write_text(Policy().to_yaml())
        server = processes.fedwin("serve", *keys, f"flower_app={stock}")
        if stock:
            federation = StockFederation(processes, kits, port)
            for name in names:
                federation.register(name)
                federation.supernode(name, *SITE, "device='cpu'")
            server.expect("flwr run")
            federation.flwr("run", run / "flower", "hospitals")
        else:
            for name in names:
                processes.fedwin("node", f"kit={kits / 'sites' / name}", *SITE, "device=cpu")
        with watching_memory(os.getpid()) as samples:
            return Cost(time_rounds(processes, run, rounds), max(samples) - own)


def against_stock(bench: Bench) -> Iterator[str]:
    names = ["north", "south"]
    ratio = bench.ratio(partial(measure, names, 2, stock=False), partial(measure, names, 2, stock=True))
    yield format_row("Deployed round, ResNet-18, 2 sites / Flower's own programs", ratio, 0.5)
