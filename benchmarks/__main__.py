"""A device's benchmarks: the layers, then whole runs. Each has further options of its own."""

import argparse
import subprocess
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", nargs="+", help="default: each benchmark's own")
    options = parser.parse_args()
    arguments, modules = ["--device", options.device], ["benchmarks.gpu"]
    if not options.device.startswith("cuda"):
        arguments += ["--threads", *options.threads] if options.threads else []
        modules = ["benchmarks.layers", "benchmarks.runs"]
    for module in modules:
        if status := subprocess.call([sys.executable, "-m", module, *arguments]):
            return status
        print(flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
