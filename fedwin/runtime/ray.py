"""Workers as Ray's actors, on a private Ray or a cluster, with Ray's calls to the outside switched off.

Internals used: Ray's `Node`, since `ray.init` takes no ports for its agents, and Flower's
`pool_size_from_resources`. Flower's own pool never replaces a dead actor, and waits for ever for resources.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import joblib
import ray
from flwr.simulation.ray_transport.ray_actor import pool_size_from_resources
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]
from ray.exceptions import RayError

from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.runtime.pool import Pool, Worker, WorkerLost, load_training_code
from fedwin.words import counted

logger = logging.getLogger(__name__)

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A cluster's head reports once that its statistics are off. This scheme opens no connection.
    "RAY_USAGE_STATS_REPORT_URL": "off://127.0.0.1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray warns that this will be its default
}
# With these arguments Ray looks for no TPU, whose type it would ask Google's metadata server for.
PRIVATE: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
HOMES = ("HOME", "USERPROFILE")


class _Actor:
    def call(self, function: Callable[..., Any], *arguments: Any, **keys: Any) -> Any:
        return function(*arguments, **keys)


class ActorWorker(Worker):
    """An actor that reserves `options`. Ray shows it only its own GPU."""

    def __init__(self, device: str, options: dict[str, Any], timeout: float) -> None:
        super().__init__(device)
        self._options, self._timeout = options, timeout
        self._launch()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Future:
        return self._actor.call.remote(function, *arguments, **keys).future()

    def result(self, future: Future) -> Any:
        try:
            return future.result()
        except RayError as error:
            raise WorkerLost(f"ended on Ray with {type(error).__name__}") from error

    def restart(self) -> None:
        self.shutdown()
        self._launch()
        self.await_ready(self._timeout)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        ray.kill(self._actor)

    def await_ready(self, timeout: float) -> None:
        try:
            self.ready.result(timeout)
        except TimeoutError as error:
            raise UserError(
                f"Ray started no worker with {_needs(self._options)} in {self._timeout:g} s. If the cluster "
                "is busy or has lost a node, lower workers= or raise runtime.timeout=."
            ) from error
        except RayError as error:
            raise UserError(
                f"A Ray worker failed as it started: {str(error).strip().splitlines()[-1][:300]}\n"
                "Every node needs the same fedwin, with its ray extra."
            ) from error

    def _launch(self) -> None:
        self._actor: Any = ray.remote(_Actor).options(**self._options).remote()
        self.ready = self.submit(load_training_code)


@contextmanager
def ray_pool(config: RunConfig, clients: int) -> Iterator[Pool]:
    """Give a pool of ready actors, as many as `workers` says or as fit. They end with the block."""
    # A private Ray declares the CPUs that `workers` and `threads` ask for, as the local runtime would use.
    asked = config.threads * (1 if config.workers == "auto" else min(int(config.workers), clients))
    cpus, timeout = max(joblib.cpu_count(), asked), config.runtime.timeout
    with ray_session(config.runtime.address, cpus, timeout) as variables, ExitStack() as stack:
        resources, count = demand(config, clients)
        device = "cuda" if resources["num_gpus"] else config.device.replace("auto", "cpu")
        options = {**resources, "runtime_env": {"env_vars": variables}}
        workers = [stack.enter_context(ActorWorker(device, options, timeout)) for _ in range(count)]
        wait([worker.ready for worker in workers], timeout)
        started = [worker for worker in workers if worker.ready.done()]
        for worker in started or workers:
            worker.await_ready(0)
        if len(started) < count:
            logger.warning(f"The cluster is busy: going on with {len(started)} of {count} workers.")
            for worker in set(workers) - set(started):
                worker.shutdown()
        yield Pool(started)


def demand(config: RunConfig, clients: int) -> tuple[dict[str, float], int]:
    """Return what each actor reserves, and how many actors to start."""
    cluster, gpus = ray.cluster_resources(), config.runtime.gpus
    if gpus is None:
        gpus = float(config.device == "cuda" or (config.device == "auto" and cluster.get("GPU", 0) > 0))
    resources = {"num_cpus": config.threads, "num_gpus": gpus}
    try:
        room = pool_size_from_resources(resources)
    except ValueError:
        room = 0
    count = min(clients, max(room, 1) if config.workers == "auto" else int(config.workers))
    if count > room:
        raise UserError(
            f"Ray's nodes have {cluster.get('CPU', 0):g} CPUs and {cluster.get('GPU', 0):g} GPUs in all: "
            f"room for {counted(room, 'worker')} with {_needs(resources)} each, not {count}. "
            "Lower threads=, runtime.gpus= or workers=, or use device=auto."
        )
    return resources, count


def _needs(resources: dict[str, Any]) -> str:
    return f"{resources['num_cpus']} CPU and {resources['num_gpus']:g} GPU"


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables within the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def on_loopback() -> Iterator[None]:
    """Within the block, Ray takes 127.0.0.1 for this machine, and looks up no route to a public address."""
    # Ray read the variable when it was imported. The processes that it starts read it again.
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with environment(SWITCHES | {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def head_environment() -> Iterator[dict[str, str]]:
    """Give the variables under which to start a head node. They are valid until the block ends.

    A head asks the clouds' metadata servers where it runs, even with statistics off, unless its home
    folder holds `ray_bootstrap_config.yaml`. So it gets a home of its own.
    """
    with tempfile.TemporaryDirectory(prefix="fedwin-ray-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield dict.fromkeys(HOMES, home) | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the workers
        }


class PatientNode(Node):
    """A node that waits `timeout` seconds for each of its processes. Without a `gcs_address` it is a head.

    Ray's own gives its agents a fixed 15 s to say which ports they chose, too little on a busy machine.
    With ports chosen here it need not wait.
    """

    def __init__(self, timeout: float, **parameters: Any) -> None:
        head, seconds = "gcs_address" not in parameters, max(int(timeout), 60)  # Ray's own is the least
        limits = {"agent_register_timeout_ms": 1000 * seconds, "worker_register_timeout_seconds": seconds}
        ensure_token_if_auth_enabled(create_token_if_missing=head)
        with environment({f"RAY_{name}": str(limit) for name, limit in limits.items()}):
            # A head that passes for `ray.init`'s own sends no report that its statistics are off.
            super().__init__(
                RayParams(**parameters, **PRIVATE), head, shutdown_at_exit=False, ray_init_cluster=head
            )

    def start_raylet(self, *arguments: Any, **keys: Any) -> None:
        with ExitStack() as held:
            for name in AGENT_PORTS:
                free = held.enter_context(socket.create_server(("127.0.0.1", 0)))
                setattr(self._ray_params, name, free.getsockname()[1])
        port = self.dashboard_agent_listen_port  # the raylet learns this one from a file alone
        persist_port(self.get_session_dir_path(), self.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        super().start_raylet(*arguments, **keys)


@contextmanager
def ray_session(address: str | None, cpus: int, timeout: float) -> Iterator[dict[str, str]]:
    """Connect to `address`, or start a private Ray with `cpus`, and give the variables for its actors.

    A caller's own connection to Ray is used as it is, and left open.
    """
    with on_loopback(), ExitStack() as stack:
        if ray.is_initialized():
            if address not in (None, "auto"):
                raise UserError("This process is connected to Ray already. Leave runtime.address out.")
            yield SWITCHES
        elif address is None:
            variables = stack.enter_context(head_environment())
            with environment(variables), _explained("Ray did not start", "Use runtime=local."):
                head = PatientNode(timeout, num_cpus=cpus)
                stack.callback(head.kill_all_processes, check_alive=False, allow_graceful=True)
                _connect(head.address, stack)
            yield SWITCHES | dict.fromkeys(HOMES, str(Path.home()))
        else:
            _require_listener(address, timeout)
            advice = "Run on one of its nodes, with the same versions of Ray and Python."
            with _explained(f"Cannot join runtime.address={address} from this machine", advice):
                _connect(address, stack)
            yield SWITCHES


def _connect(address: str, stack: ExitStack) -> None:
    """Join the Ray at `address` until `stack` closes, and keep this process's handler of SIGTERM."""
    stack.callback(ray.shutdown)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # Under `uv run`, Ray's hook would upload the working folder, images and all, and install packages.
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, _skip_env_hook=True)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _explained(failure: str, advice: str) -> Iterator[None]:
    """Raise any error of the block as a `UserError`. Ray raises plain `Exception` too."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise UserError(f"{failure}: {cause}\n{advice}") from error


def _require_listener(address: str, timeout: float) -> None:
    """Raise unless something listens at `address`. Ray itself would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout).close()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Nothing answers at runtime.address={address}: {error}. "
            "Give the address that `ray start --head` printed, or none for a private Ray."
        ) from error
