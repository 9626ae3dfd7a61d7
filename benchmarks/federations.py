"""Real servers and nodes as processes on loopback, for the deployment benchmark and tests. Linux only."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

import fedwin  # noqa: F401  (switches off Flower's calls home, for child processes too)

PATIENCE = 300  # seconds
BIN = Path(sys.executable).parent


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], object], about: Callable[[], str]) -> None:
    limit = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > limit:
            raise TimeoutError(about())
        time.sleep(0.05)


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the command's name, or none if the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


class Process:
    """A command whose output goes to `log`."""

    def __init__(self, command: Iterable[object], log: Path, **environment: str) -> None:
        self.log = log
        own = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        own |= {"PATH": f"{BIN}{os.pathsep}{own.get('PATH', '')}", "OMP_NUM_THREADS": "1", **environment}
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=own
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def expect(self, pattern: str, count: int = 1) -> None:
        """Wait until the output has matched `pattern` that many times."""

        def seen() -> bool:
            ended = self.popen.poll() is not None
            if len(re.findall(pattern, self.output)) >= count:
                return True
            if ended:
                raise RuntimeError(f"{self.log.name} ended without {pattern!r}:\n{self.output}")
            return False

        wait_until(seen, lambda: f"{self.log.name} has no {pattern!r}:\n{self.output}")

    def wait(self) -> int:
        wait_until(lambda: self.popen.poll() is not None, lambda: f"{self.log.name} hangs:\n{self.output}")
        return self.popen.returncode

    def family(self) -> list[int]:
        """The process and its descendants."""
        if self.popen.poll() is not None:
            return []
        pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
        parents = {pid: int(fields[1]) for pid in pids if (fields := _status(pid))}
        found = [self.popen.pid]
        for pid in found:
            found += [child for child, parent in parents.items() if parent == pid]
        return found

    def kill(self) -> None:
        for pid in self.family():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.popen.wait()


class Processes:
    """Starts processes with their logs in `folder`, and kills whatever is left of them on exit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.started:
            process.kill()

    def start(self, name: str, *command: object, **environment: str) -> Process:
        self.started.append(Process(command, self.folder / f"{len(self.started)}-{name}.log", **environment))
        return self.started[-1]

    def fedwin(self, command: str, *arguments: object) -> Process:
        return self.start(command, sys.executable, "-m", f"fedwin.{command}", *arguments)


class StockFederation:
    """Flower's own `flower-superlink`, `flower-supernode` and `flwr`, with the keys in fedwin's kits."""

    def __init__(self, processes: Processes, kits: Path, port: int) -> None:
        self.processes, self.kits, self.address = processes, kits, f"127.0.0.1:{port}"
        self.home, control, server = processes.folder / "flwr", free_port(), kits / "server"
        self.home.mkdir()
        self.http_address = f"127.0.0.1:{control}"  # for `flwr` and SuperNodes; `fedwin node` speaks gRPC
        (self.home / "config.toml").write_text(
            f"[superlink.hospitals]\naddress = '{self.http_address}'\n"
            f"root-certificates = '{server / 'ca.crt'}'\n"
        )
        self.superlink = processes.start(
            "superlink",
            *(BIN / "flower-superlink", "--host", "127.0.0.1", "--port", control),
            *("--fleet-api-address", self.address, "--enable-supernode-auth"),
            *("--ssl-ca-certfile", server / "ca.crt", "--ssl-certfile", server / "server.crt"),
            *("--ssl-keyfile", server / "server.key", "--disable-runtime-dependency-installation"),
            FLWR_HOME=str(self.home),
            FLWR_INTERNAL_GRPC_FLEET_API="1",
        )
        self.superlink.expect("Uvicorn running")

    def flwr(self, *arguments: object) -> str:
        command = self.processes.start("flwr", BIN / "flwr", *arguments, FLWR_HOME=str(self.home))
        if command.wait():
            raise RuntimeError(command.output)
        return command.output

    def register(self, name: str) -> None:
        self.flwr(
            "supernode", "register", self.kits / "sites" / name / "site.pub", "hospitals", "--name", name
        )

    def supernode(self, name: str, *node_config: str) -> Process:
        kit = self.kits / "sites" / name
        return self.processes.start(
            "supernode",
            *(BIN / "flower-supernode", "--superlink", self.http_address),
            *("--root-certificates", kit / "ca.crt"),
            *("--auth-supernode-private-key", kit / "site.key", "--host", "127.0.0.1", "--port", free_port()),
            *("--node-config", " ".join([f"name='{name}'", f"folder='{kit}'", *node_config])),
            FLWR_HOME=str(self.processes.folder / f"flwr-{name}"),
        )
