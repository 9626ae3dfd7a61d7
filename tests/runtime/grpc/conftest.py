import contextlib
import json
import select
import signal
import socket
import socketserver
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from benchmarks.federations import free_port
from fedwin.configs.command_schema import ProvisionConfig
from fedwin.configs.compose import compose
from fedwin.federation.protocol import DESCRIBE
from fedwin.runtime.grpc.connection import Connection
from fedwin.runtime.grpc.kits import ServerKit, SiteKit
from fedwin.runtime.grpc.superlink import open_superlink
from fedwin.strategies.exchange import Exchange
from fedwin.workflows.provision import provision


@dataclass
class Kits:
    root: Path
    port: int
    plain: bool  # whether each new site allows runs without secure aggregation

    @property
    def server(self):
        return self.root / "server"

    def site(self, name):
        return self.root / "sites" / name

    def change(self, *arguments):
        config = compose(ProvisionConfig, [f"out={self.root}", *arguments])
        done = provision(config)
        for name in (config.sites or config.add) if self.plain else ():
            self.set_policy(name, require_secure_aggregation=False)
        return done

    def set_policy(self, name, **keys):
        path = self.site(name) / "policy.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))

    def audit(self, name):
        return [json.loads(line) for line in (self.site(name) / "audit.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def make_kits():
    def make(root, *names, plain=False):
        kits = Kits(root, free_port(), plain)
        kits.change(f"sites=[{','.join(names)}]", "host=127.0.0.1", f"port={kits.port}")
        return kits

    return make


@pytest.fixture
def kits(make_kits, tmp_path):
    return make_kits(tmp_path / "kits", "a", "b")


@pytest.fixture
def grid(kits):
    kit = ServerKit.open(kits.server)
    with open_superlink(kit, kit.listen) as opened:
        yield opened


@pytest.fixture
def connect(kits, grid):
    with contextlib.ExitStack() as stack:

        def join(name):
            kit = SiteKit.open(kits.site(name))
            return stack.enter_context(contextlib.closing(Connection(kit, kit.address, None, 10)))

        yield join


@pytest.fixture(scope="session")
def ask():
    def describe(grid, *names):
        exchange = Exchange(grid, "0" * 16, None)
        return exchange, exchange.requests(DESCRIBE, 0, {name: {"plan": "{}"} for name in names})

    return describe


class Tunnel(socketserver.BaseRequestHandler):
    """An HTTP CONNECT proxy that leads only to the test's own server. `stalled` connections carry nothing."""

    def handle(self):
        number = len(self.server.asked)
        self.server.asked.append(self.request.recv(4096).split()[:2])
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as far:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (source := select.select([self.request, far], [], [])[0][0]).recv(2**16):
                if number not in self.server.stalled:
                    (far if source is self.request else self.request).sendall(data)


@pytest.fixture(scope="session")
def tunnel():
    @contextlib.contextmanager
    def towards(port):
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
            proxy.daemon_threads, proxy.target, proxy.asked, proxy.stalled = (
                True,
                ("127.0.0.1", port),
                [],
                set(),
            )
            proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
            threading.Thread(target=proxy.serve_forever, args=[0.1], daemon=True).start()
            try:
                yield proxy
            finally:
                proxy.shutdown()

    return towards


@pytest.fixture(scope="session")
def site_keys(tiny):
    """The part of `tiny` that each node sets for itself."""
    return [key for key in tiny if key.startswith(("data.synthetic.m", "device="))]


@pytest.fixture(scope="session")
def server_keys(tiny):
    return [key for key in tiny if not key.startswith(("data.synthetic", "num_clients="))]


@pytest.fixture(scope="session")
def same_weights():
    def check(run, other):
        found, expected = (safetensors.torch.load_file(r / "model/weights.safetensors") for r in (run, other))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)

    return check


@pytest.fixture(autouse=True)
def own_signal_handler():
    """`serve` and `node` take over SIGTERM, also when a test calls them in this process."""
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)
