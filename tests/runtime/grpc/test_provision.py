"""Making kits, and changing who is in a federation."""

import json
import re
import shutil
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from fedwin import __main__, provision, serve
from fedwin.errors import UserError
from fedwin.runtime.grpc import keys as certificates
from fedwin.runtime.grpc.keys import Authority, write_secret
from fedwin.runtime.grpc.kits import ServerKit, SiteKit


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_key_is_in_one_kit_and_only_its_owner_reads_it(kits):
    keys = {path.relative_to(kits.root).as_posix(): path for path in kits.root.rglob("*.key")}
    assert sorted(keys) == ["authority/ca.key", "server/server.key", "sites/a/site.key", "sites/b/site.key"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys.values()} == {0o600}
    assert len({path.read_bytes() for path in keys.values()}) == 4
    assert SiteKit.open(kits.site("a")).address == f"127.0.0.1:{kits.port}"


def test_a_copy_of_the_kits_cannot_sign(kits, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="passphrase"):
        certificates.read_private_key(kits.root / "authority/ca.key")
    own, before = Authority.of(kits.root, None).passphrase_file, files(kits.root)
    assert not any(own.read_bytes().strip() in content for content in before.values())
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    write_secret(tmp_path / "wrong", b"guess")
    for keys in (["renew=true"], ["add=[c]"], ["add=[c]", f"passphrase_file={tmp_path / 'wrong'}"]):
        with pytest.raises(UserError, match="passphrase_file="):
            kits.change(*keys)
    assert files(kits.root) == before
    kits.change("add=[c]", "renew=true", f"passphrase_file={own}")


def test_the_passphrase_is_not_put_among_the_kits(tmp_path, capsys):
    assert provision.main(["sites=[a]", "host=localhost", f"out={tmp_path}", f"passphrase_file={tmp_path}/p"])
    assert "would travel with the kits" in capsys.readouterr().err and not files(tmp_path)


def test_kits_whose_ca_key_has_no_passphrase_are_renewed(kits, tmp_path, monkeypatch):
    authority = Authority.of(kits.root, None)
    authority.key_file.write_bytes(certificates.private_bytes(authority.key()))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    kits.change("add=[c]", "renew=true")


def test_a_site_can_keep_its_own_key(kits, tmp_path):
    assert provision.main([f"new_key={tmp_path / 'own'}"]) == 0
    kits.change("add=[c]", f"public_keys.c={tmp_path / 'own/site.pub'}")
    with pytest.raises(UserError, match=r"has no site\.key"):
        SiteKit.open(kits.site("c"))
    shutil.copytree(kits.site("c"), tmp_path / "own", dirs_exist_ok=True)
    registered = ServerKit.open(kits.server).registry().active[-1]
    assert (registered.name, registered.key) == ("c", SiteKit.open(tmp_path / "own").key.public_key())


def test_a_key_can_be_replaced_and_the_old_one_stays_revoked(kits):
    old = files(kits.site("a"))
    kits.change("revoke=[a]", "add=[a]")
    registry = ServerKit.open(kits.server).registry()
    assert [(site.name, site.revoked) for site in registry.sites] == [("a", True), ("b", False), ("a", False)]
    assert files(kits.site("a")) == old
    with pytest.raises(UserError, match="was revoked"):
        kits.change("add=[c]", f"public_keys.c={kits.site('a') / 'site.pub'}")


def test_a_name_stays_text(make_kits, tmp_path):
    kits = make_kits(tmp_path / "kits", "../up", "St Mary's")
    assert {SiteKit.open(path).name for path in (kits.root / "sites").iterdir()} == {"../up", "St Mary's"}


def test_an_expired_certificate_is_named_and_can_be_renewed(kits, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(UTC) + timedelta(days=1000)

    monkeypatch.setattr(certificates, "datetime", Later)
    with pytest.raises(UserError, match="renew=true"):
        ServerKit.open(kits.server).identity()
    kits.change("renew=true")
    assert b"CERTIFICATE" in ServerKit.open(kits.server).identity()[1]


def test_a_newer_kit_is_refused(kits):
    path = kits.site("a") / "kit.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match="Upgrade fedwin"):
        SiteKit.open(kits.site("a"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sites=[c]", "host=localhost"], "is not empty"),
        (["sites=[c]"], "host= is needed"),
        (["sites=[c]", "host=localhost:9092"], "with the port in port="),
        (["add=[A]"], "already"),
        (["add=[c]", "public_keys.c=absent.pub"], "Cannot read absent.pub"),
        (["revoke=[c]"], "but the sites are a, b"),
        ([], "give one of"),
    ],
)
def test_a_mistake_in_provisioning_changes_nothing(kits, arguments, cause, capsys):
    before = files(kits.root)
    assert provision.main([f"out={kits.root}", *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert files(kits.root) == before


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("held_out=[c]", "c: no such site"),
        ("held_out=[a,b]", "No site is left"),
        ("min_sites=3", "more than the 2 that train"),
        ("start_with=3", "more than the 2 that train"),
        ("start_with=1", "needs min_sites=2"),
        ("method=dcn", "needs min_contributors=3"),
        ("model._target_=own.Net", "entry point"),
        ("pooled=true", "simulation only"),
        ("kit=absent", "not a server's kit"),
    ],
)
def test_a_mistake_in_serving_is_named_before_anything_starts(kits, argument, cause, tmp_path, capsys):
    assert serve.main([f"kit={kits.server}", argument, "wait=0", f"out={tmp_path / 'run'}"]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_compose_files_commands_are_valid(capsys):
    text = (Path(__file__).parents[3] / "docker/compose.yaml").read_text()
    services = yaml.safe_load(re.sub(r"\$\{RUN:-(.*?)\}", r"\1", text))["services"]
    for service in services.values():
        assert __main__.main([*service["command"], "--cfg", "job"]) == 0, capsys.readouterr().err
    assert f"sites=[{','.join(list(services)[2:])}]" in services["provision"]["command"]
