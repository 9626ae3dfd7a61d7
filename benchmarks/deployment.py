"""A ResNet-18 round on fedwin's server and resident nodes, against stock Flower processes.

    python -m benchmarks.deployment [--sites 2] [--rounds 2]

Both sides run the same ServerApp and ClientApp over TLS on loopback. A site trains on one batch of
32-pixel images, so a round (from one checkpoint to the next) is nearly all overhead. The little
computing that remains is the same on both sides and is not subtracted, so the ratio errs high.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.federations import Processes, StockFederation, free_port, wait_until
from fedwin.clients.policy import POLICY, Policy
from fedwin.configs.command_schema import ProvisionConfig
from fedwin.workflows.provision import provision

TARGET = 0.5
TRAINING = ["model=resnet18", "data.image_size=32", "method.episodes.every=0", "min_contributors=2"]
SITE = ["data.synthetic.min_images=16", "data.synthetic.max_images=16"]


def time_rounds(processes: Processes, run: Path, rounds: int) -> tuple[float, float]:
    """The median wall seconds of a round, and the median CPU seconds of all processes."""
    checkpoint, marks, written = run / "checkpoint.safetensors", [], [0]

    def rewritten() -> bool:
        try:
            written.append(checkpoint.stat().st_mtime_ns)
        except FileNotFoundError:
            return False
        return written[-1] != written[-2]

    for _ in range(rounds + 1):  # the first checkpoint follows calibration
        wait_until(rewritten, lambda: "\n".join(process.output[-2000:] for process in processes.started))
        marks.append((time.perf_counter(), processes.cpu_seconds()))
    steps = [(end[0] - start[0], end[1] - start[1]) for start, end in itertools.pairwise(marks)]
    return statistics.median(step[0] for step in steps), statistics.median(step[1] for step in steps)


def measure(names: list[str], rounds: int, *, stock: bool) -> tuple[float, float]:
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
        return time_rounds(processes, run, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sites", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    names = [f"site_{number}" for number in range(options.sites)]
    print(f"{options.sites} sites, {options.rounds} rounds, {os.cpu_count()} cores")
    print(f"{'a round':<20}{'wall s':>10}{'CPU s':>10}{'load':>8}")
    results = []
    for label, stock in (("fedwin.node", False), ("flower-supernode", True)):
        results.append(measure(names, options.rounds, stock=stock))
        print(
            f"{label:<20}{results[-1][0]:>10.1f}{results[-1][1]:>10.1f}{os.getloadavg()[0]:>8.1f}", flush=True
        )
    wall, cpu = (own / theirs for own, theirs in zip(*results, strict=True))
    met = max(wall, cpu) <= TARGET
    print(f"{'ratio':<20}{wall:>10.2f}{cpu:>10.2f}    at most {TARGET}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
