"""`fedwin <command>`: the same as `python -m fedwin.<command>`."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from fedwin import __version__

COMMANDS = {
    "simulate": "train across simulated hospitals and score the unseen ones",
    "study": "compare methods over held-out hospitals and seeds",
    "check": "show what would be trained on, and the problems in the data",
    "predict": "predict images with a model bundle",
    "provision": "make the certificates and keys of a real federation",
    "serve": "train across real hospitals' nodes",
    "status": "show what a server is doing",
    "stop": "stop a server so that its run can be resumed",
    "node": "run a hospital's node",
    "audit": "verify a hospital's audit log",
    "evaluate": "measure a model bundle on a hospital's labelled images, and refit it to them",
    "adapt": "fit a model bundle to a hospital's few labelled images",
    "export": "turn a model bundle into one ONNX file",
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in COMMANDS:
        # As `python -m` does, so that a `_target_` finds a module in the working folder.
        sys.path.append(str(Path.cwd()))
        if arguments is None:  # the command then knows that the process is its own
            del sys.argv[1]
        return importlib.import_module(f"fedwin.{name}").main(None if arguments is None else rest)
    if name == "--version":
        print(__version__)
        return 0
    if name in ("--help", "-h"):
        print("Usage: fedwin <command> [key=value ...]     (fedwin <command> --help shows how)\n")
        print("\n".join(f"  {command:<10} {text}" for command, text in COMMANDS.items()))
        return 0
    print(f"Error: {name} is not a command. Choose from {', '.join(COMMANDS)}.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
