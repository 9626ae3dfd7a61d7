import json
import shutil
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, RecordDict
from support import local_message

from fedwin import provision
from fedwin.clients.app import app as client_app
from fedwin.clients.setup import Setup
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.federation import protocol
from fedwin.runtime.grpc.kits import ServerKit, SiteKit

pytestmark = pytest.mark.usefixtures("released")


def describe(epochs):
    config = compose(
        RunConfig, ["config=interrupted/config.yaml", "data.path=data/a", f"train.epochs={epochs}"]
    )
    request = protocol.Request(nonce="n", run="0" * 16, round=0, plan=Plan.of(config).to_json())
    setup = Setup("a", str(Path("site").absolute()), config.data, device="cpu")
    message = local_message(protocol.encode(request), protocol.DESCRIBE)
    return client_app(message, Context(0, 0, setup.node_config(), RecordDict(), {}))


def test_a_site_enforces_its_policy_and_appends_to_its_log():
    earlier = Path("site/audit.jsonl").read_text()
    assert describe(epochs=4).error.reason == "max_epochs"
    assert describe(epochs=3).has_content()
    log = Path("site/audit.jsonl").read_text()
    assert log.startswith(earlier)
    assert ["error" in json.loads(line) for line in log.removeprefix(earlier).splitlines()] == [True, False]


def test_kits_open_and_can_be_changed():
    assert provision.main(["sites=[a,b]", "host=127.0.0.1", "out=made"]) == 0
    for name in (
        "authority/ca.key",
        "server/ca.crt",
        "server/server.crt",
        "server/server.key",
        "sites/a/ca.crt",
    ):
        Path("kits", name).parent.mkdir(exist_ok=True)
        shutil.copy(Path("made", name), Path("kits", name))
    key, path = ec.generate_private_key(ec.SECP384R1()), Path("kits/sites/a/site.key")
    path.touch(0o600)
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    path.write_bytes(key.private_bytes(*encoding))

    site, server = SiteKit.open("kits/sites/a"), ServerKit.open("kits/server")
    assert (site.name, site.address, site.key.public_key()) == ("a", server.listen, key.public_key())
    assert server.identity()[1] == Path("made/server/server.crt").read_bytes()
    assert provision.main(["out=kits", "add=[c]", "revoke=[b]"]) == 0
    assert server.registry().names == ["a", "c"]
