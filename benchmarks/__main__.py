"""Time fedwin's features, each as a ratio to a peer or a floor. It needs an idle Linux machine.

Every input is synthetic. docs/performance.md says what each row compares.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import deployment, growth, layers, predicting, rounds, runs
from benchmarks.bench import Bench
from benchmarks.timing import HEADING

GROUPS = {
    "run": runs.against_flower,
    "study": runs.studies,
    "probes": runs.probes,
    "layers": layers.against_batch_norm,
    "one_image": predicting.one_image,
    "photographs": predicting.photographs,
    "volumes": predicting.volumes,
    "private": rounds.private,
    "secure": rounds.secure,
    "deployment": deployment.against_stock,
    "growth": growth.ten_times,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--turns", type=int, default=1, help="how often each side of a slow row runs")
    parser.add_argument("--device", default="cpu", help="cuda runs benchmarks.gpu in place of these rows")
    options = parser.parse_args()
    if options.device != "cpu":
        os.execv(sys.executable, [sys.executable, "-m", "benchmarks.gpu", "--device", options.device])
    print(HEADING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEDWIN_CACHE"] = str(Path(folder, "cache"))
        bench = Bench(Path(folder), options.turns)
        for name in options.only:
            for line in GROUPS[name](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
