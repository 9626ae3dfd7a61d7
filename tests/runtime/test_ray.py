import contextlib
import ipaddress
import os
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from runtime import faults

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at Ray's processes in /proc")

from fedwin.runtime.ray import (  # noqa: E402
    PatientNode,
    demand,
    environment,
    head_environment,
    on_loopback,
    ray_session,
)

STALLED_AGENTS = """
import pathlib, sys, time
if any(part.endswith(("dashboard/agent.py", "agent/main.py")) for part in sys.orig_argv[:3]):
    pathlib.Path(__file__).with_name("stalled").touch()
    time.sleep(60)
"""


@pytest.fixture(scope="module", autouse=True)
def ray_folder():
    """Ray's sockets need a short path."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        environment({"RAY_TMPDIR": folder}),
    ):
        yield


@pytest.fixture(scope="class")
def cluster():
    """One CPU a node. The second declares a GPU that it does not have."""
    with on_loopback(), head_environment() as variables, contextlib.ExitStack() as stack:
        nodes = []
        for gpus in (0, 1):
            head = {"gcs_address": nodes[0].address} if nodes else {}
            with environment(variables):
                nodes.append(PatientNode(300, num_cpus=1, num_gpus=gpus, **head))
            stack.callback(nodes[-1].kill_all_processes, check_alive=False, allow_graceful=True)
        yield SimpleNamespace(address=nodes[0].address, nodes=nodes)


def configured(*arguments):
    return compose(RunConfig, ["runtime=ray", *arguments])


@pytest.mark.slow
def test_a_private_ray_saves_all_that_a_local_resume_needs(first_round, resume, assert_same, tmp_path):
    before = dict(os.environ)
    first_round(tmp_path / "run", "runtime=ray")
    assert {name: os.environ.get(name) for name in before} == before
    assert_same(resume(tmp_path / "run", "runtime=local"))


def test_a_private_ray_starts_before_its_agents_do(tmp_path, monkeypatch):
    """On a busy machine they take longer than the 15 s that Ray would wait."""
    from ray._common.usage import usage_lib

    (tmp_path / "sitecustomize.py").write_text(STALLED_AGENTS)
    monkeypatch.syspath_prepend(tmp_path)
    with ray_session(None, 1, 300):
        assert ray.cluster_resources()["CPU"] == 1
        assert usage_lib.is_ray_init_cluster(ray.experimental.internal_kv.internal_kv_get_gcs_client())
        assert faults.eventually((tmp_path / "stalled").exists)


class TestTwoNodes:
    def test_a_resumed_run_survives_a_dead_actor_and_gives_the_same_weights(
        self, cluster, first_round, resume, assert_same, tmp_path, caplog
    ):
        first_round(tmp_path / "run", *faults.arguments(tmp_path / "orders"))
        (tmp_path / "orders" / "die").touch()
        assert_same(
            resume(tmp_path / "run", "runtime=ray", f"runtime.address={cluster.address}", "workers=2")
        )
        assert "ended on Ray with ActorDiedError. A new one repeats its job" in caplog.text

    def test_it_listens_on_loopback_only(self, cluster):
        started = [info.process.pid for node in cluster.nodes for info in processes_of(node)]
        addresses = listening(started)
        assert addresses
        assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)

    def test_workers_are_counted_node_by_node(self, cluster):
        with ray_session(cluster.address, 1, 60):
            assert demand(configured("device=cpu"), 7) == ({"num_cpus": 1, "num_gpus": 0}, 2)
            assert demand(configured("device=cpu"), 1)[1] == 1
            assert demand(configured(), 7) == ({"num_cpus": 1, "num_gpus": 1}, 1)
            assert demand(configured("runtime.gpus=0.25"), 7) == ({"num_cpus": 1, "num_gpus": 0.25}, 1)
            with pytest.raises(UserError, match="room for 0 workers with 2 CPU and 0 GPU each, not 1"):
                demand(configured("device=cpu", "threads=2"), 7)
            with pytest.raises(UserError, match=r"room for 2 workers .* not 3"):
                demand(configured("device=cpu", "workers=3"), 7)

    def test_a_busy_cluster_is_an_error(self, cluster, simulate, tmp_path):
        with ray_session(cluster.address, 1, 60):
            assert ray.util.placement_group([{"CPU": 1}] * 2).wait(300)
            with pytest.raises(UserError, match="Ray started no worker with 1 CPU and 0 GPU in 1 s"):
                simulate(tmp_path / "run", "runtime=ray", "runtime.timeout=1")
            assert ray.is_initialized()


def processes_of(node):
    return [info for infos in node.all_processes.values() for info in infos]


def listening(pids):
    """The addresses on which these processes and their descendants accept connections."""
    sockets = set()
    for pid in pids:
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            pids += map(int, path.read_text().split())
        sockets |= {path.resolve().name for path in Path(f"/proc/{pid}/fd").glob("*")}
    rows = [
        line.split() for path in Path("/proc/net").glob("tcp*") for line in path.read_text().splitlines()[1:]
    ]
    hosts = [
        bytes.fromhex(row[1].split(":")[0])
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    ]
    return [
        ipaddress.ip_address(b"".join(host[i : i + 4][::-1] for i in range(0, len(host), 4)))
        for host in hosts
    ]


def test_a_head_asks_no_metadata_server_and_looks_up_no_route(monkeypatch):
    with on_loopback(), head_environment() as variables, environment(variables):
        from ray._common.usage import usage_lib
        from ray._private import services

        monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")
        monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "looked up")
        found = usage_lib.get_cluster_config_to_report(str(Path("~/ray_bootstrap_config.yaml").expanduser()))
        assert found.cloud_provider is None
        assert services.get_node_ip_address() == "127.0.0.1"
        assert not usage_lib.usage_stats_enabled()


def test_an_address_where_nothing_listens_is_an_error(simulate, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"Nothing answers at runtime\.address"):
            simulate(tmp_path / "run", "runtime=ray", f"runtime.address=127.0.0.1:{closed.getsockname()[1]}")


def test_a_plug_in_that_actors_cannot_import_is_refused(simulate, tmp_path):
    with pytest.raises(UserError, match=r"Workers cannot import __main__\.Own"):
        simulate(tmp_path / "run", "runtime=ray", "model._target_=__main__.Own")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runtime.address=auto"], "need runtime=ray"),
        (["runtime=ray", "runtime.address=ray://127.0.0.1:10001"], "HOST:PORT"),
        (["runtime=ray", "runtime.address=127.0.0.1:70000"], "HOST:PORT"),
        (["runtime=ray", "runtime.gpus=1.5"], "must be at most 1"),
        (["runtime=ray", "runtime.gpus=0.5", "device=cpu"], "would go unused"),
        (["runtime=ray", "device=cuda:1"], "use device=cuda"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        compose(RunConfig, arguments)
