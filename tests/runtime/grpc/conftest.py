import json
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from benchmarks.federations import free_port
from fedwin.configs.compose import compose
from fedwin.configs.provision_schema import ProvisionConfig
from fedwin.workflows.provision import provision


@dataclass
class Kits:
    root: Path
    port: int

    @property
    def server(self):
        return self.root / "server"

    def site(self, name):
        return self.root / "sites" / name

    def change(self, *arguments):
        return provision(compose(ProvisionConfig, [f"out={self.root}", *arguments]))

    def set_policy(self, name, **keys):
        path = self.site(name) / "policy.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))

    def audit(self, name):
        return [json.loads(line) for line in (self.site(name) / "audit.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def make_kits():
    def make(root, *names):
        kits = Kits(root, free_port())
        kits.change(f"sites=[{','.join(names)}]", "host=127.0.0.1", f"port={kits.port}")
        return kits

    return make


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
