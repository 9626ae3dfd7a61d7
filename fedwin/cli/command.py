"""Running a command: its help, its configuration, its signals, and an exit without a traceback."""

import argparse
import atexit
import gc
import io
import itertools
import os
import re
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fedwin.configs.compose import compose_values, group_options, groups_of, read_arguments, sweep
from fedwin.configs.typed import Key, describe
from fedwin.errors import UserError
from fedwin.trees import to_yaml

T = TypeVar("T")

_NO_MEMORY = "Memory ran out. Lower the size of the images, the batch or model.args, or workers=."
_FLAGS = """Hydra's flags:
  --cfg job                        print the configuration, and run nothing
  --multirun seed=0,1 ...          run every combination, one after another
  --config-dir DIR                 your own groups and files, searched before the built-in ones
  --config-name NAME               start from DIR/NAME.yaml"""
# `--help` shows these keys and those in a command's examples, unless the command has only a few.
_COMMON_KEYS = {"task", "seed", "rounds", "held_out", "device", "out", "privacy.epsilon"}
_COMMON_KEYS |= {"data.pattern", "data.positive_class", "data.image_size"}
_FEW_KEYS = 16


def run_command(
    schema: type[T],
    action: Callable[[T], int | None],
    usage: str | None,
    arguments: Sequence[str] | None = None,
    configure: Callable[[type[T], dict[str, Any]], T] = compose_values,
) -> int:
    """Call `action` with the configuration that `arguments` describe, and return the exit status."""
    if arguments is None:  # a last collection of PyTorch's objects would delay the exit by a second
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a site's name
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        flags, keys = _read_flags(arguments)
        if flags.help or flags.help_all:
            print(_help(schema, usage or "", flags.config_dir, everything=flags.help_all))
            return 0
        jobs = sweep(keys, flags.config_dir) if flags.multirun else [tuple(keys)]
        configs = [configure(schema, read_arguments(schema, job)) for job in jobs]
        _separate_outputs(configs)
        if flags.cfg:
            print("---\n".join(map(to_yaml, configs)), end="")
            return 0
        for number, (job, config) in enumerate(zip(jobs, configs, strict=True)):
            if flags.multirun:
                print(f"#{number} of {len(jobs)} jobs: {' '.join(job)}", file=sys.stderr)
            _check_threads(config)
            if status := action(config):
                return status
        return 0
    except UserError as error:
        if os.environ.get("FEDWIN_TRACEBACK"):
            raise
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no kind of error for the CPU's memory.
        short = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not short or os.environ.get("FEDWIN_TRACEBACK"):
            raise
        print(f"Error: {_NO_MEMORY}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `--help | head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _read_flags(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags, and the other arguments, among which are the keys that the flags stand for."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in (["--help", "-h"], ["--help-all"], ["--multirun", "-m"], ["--run", "-r"], ["--resolve"]):
        parser.add_argument(*names, action="store_true")
    parser.add_argument("--cfg", "-c", nargs="?", const="job")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    # Hydra's --cfg takes a word, and ours may stand bare before a key.
    pairs = itertools.pairwise([*arguments, ""])
    arguments = ["--cfg=job" if now == "--cfg" and "=" in then else now for now, then in pairs]
    try:
        flags, keys = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}.") from error
    if flags.cfg not in (None, "job"):
        raise UserError(f"--cfg {flags.cfg}: only the job's keys have any effect here. Use --cfg job.")
    if flags.config_dir:
        keys.insert(0, f"config_dir={flags.config_dir}")
    if flags.config_name:
        keys.insert(0, f"config={Path(flags.config_dir or '', flags.config_name.removesuffix('.yaml'))}.yaml")
    return flags, keys


def _check_threads(config: Any) -> None:
    """Refuse threads that OpenMP might fail to start. A cluster, or a stored run, keeps its count."""
    is_fixed = getattr(config, "resume", None) or getattr(getattr(config, "runtime", None), "address", None)
    cores, threads = os.cpu_count() or 1, getattr(config, "threads", 1)
    if threads > max(16, 2 * cores) and not is_fixed:
        raise UserError(f"threads={threads} is far more than this machine has cores. Set threads={cores}.")


def _separate_outputs(configs: list[Any]) -> None:
    """Number the jobs that share an `out`: `OUT/0`, or `predictions_0.csv`."""
    outs = [getattr(config, "out", None) for config in configs]
    for number, (config, out) in enumerate(zip(configs, outs, strict=True)):
        if out and outs.count(out) > 1:
            path = Path(out)
            is_file = path.suffix[1:].isalpha()
            config.out = str(path.with_stem(f"{path.stem}_{number}") if is_file else path / str(number))


def _help(schema: type, usage: str, folder: str | None, *, everything: bool) -> str:
    """Return the examples and the keys that most people need, or with `everything` all keys and flags."""
    keys = list(describe(schema()))
    common = _COMMON_KEYS | set(re.findall(r"([\w.]+)=", usage))
    shown = [key for key in keys if everything or len(keys) <= _FEW_KEYS or key.name in common]
    parts = [
        usage.strip(),
        "\n".join(["Keys and their defaults (set one as a.b=value):", *map(_key_help, shown)]),
    ]
    if groups := groups_of(schema):
        lines = (f"{group}= {', '.join(group_options(group, folder))}" for group in groups)
        wrapped = (
            textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="      ") for line in lines
        )
        parts.append("Groups of settings:\n" + "\n".join(wrapped))
    parts.append(_FLAGS if everything else f"--help-all lists all {len(keys)} keys, and Hydra's flags.")
    return "\n\n".join(parts)


def _key_help(key: Key) -> str:
    meaning = key.meaning + (f" One of {', '.join(key.choices)}." if key.choices else "")
    lines = textwrap.wrap(meaning.replace("`", ""), 94)
    return "\n      ".join([f"  {key.name}: {key.default}", *lines])


def as_service() -> None:
    """Treat SIGTERM as Ctrl-C, and keep gRPC's own log out of the terminal. Call it before gRPC loads."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
