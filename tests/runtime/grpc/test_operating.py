"""Keeping a federation going: a node's preflight, certificates that end, slow links and revoked sites."""

import contextlib
import json
import re
import socket
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from flwr.app import Context, Message, RecordDict
from flwr.supercore.corestate import in_memory_corestate

from benchmarks.federations import wait_until
from fedwin import node, serve, status, stop
from fedwin.clients.setup import Setup
from fedwin.errors import UserError
from fedwin.federation.protocol import DESCRIBE, Failure
from fedwin.runtime.grpc import connection, flower, preflight, resident
from fedwin.runtime.grpc import keys as certificates
from fedwin.runtime.grpc import kits as expiry
from fedwin.runtime.grpc.connection import Connection, Disconnected, Dropped
from fedwin.runtime.grpc.kits import ServerKit, SiteKit
from fedwin.runtime.grpc.superlink import GuardedFleet
from fedwin.store.run_folder import ServerFiles
from fedwin.strategies import attendance
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.exchange import Exchange


def in_days(days):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(UTC) + timedelta(days=days)

    return Later


@pytest.fixture
def try_node(kits, site_keys, capsys):
    """The exit status of a preflight, and each step's verdict with its text."""

    def run(*more):
        code = node.main([f"kit={kits.site('a')}", *site_keys, "preflight=true", *more])
        lines = (line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
        return code, {step: " ".join(rest.split()) for step, rest in lines}

    return run


def test_a_preflight_passes_beside_a_running_node_and_joins_nothing(kits, grid, connect, try_node):
    code, steps = try_node()
    assert code == 0 and all(text.startswith("ok") for text in steps.values())
    assert " ".join(steps) == "kit policy device host port certificate clock name version data"
    assert steps["name"] == "ok the key is registered as a"
    assert f"{datetime.now(UTC) + timedelta(days=825):%Y-%m-%d}" in steps["certificate"]
    assert grid.get_nodes() == [] and not (kits.site("a") / "audit.jsonl").exists()
    connect("a")
    assert try_node()[0] == 0
    assert [one.name for one in grid.get_nodes()] == ["a"]


@pytest.mark.parametrize("step", ["host", "certificate", "clock", "name", "version"])
def test_a_preflight_names_each_fault(kits, grid, try_node, step, tmp_path, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(-2, "Name or service not known")

    if step == "host":
        monkeypatch.setattr(socket, "getaddrinfo", unknown)
    elif step == "certificate":
        (kits.site("a") / "ca.crt").write_bytes(certificates.authority_certificate(certificates.new_key()))
    elif step == "clock":
        monkeypatch.setattr(flower, "now", lambda: in_days(1).now(UTC))
    elif step == "name":
        (kits.site("a") / "site.key").write_bytes((kits.site("b") / "site.key").read_bytes())
    else:
        monkeypatch.setattr(connection, "__version__", "99.0.0")
    code, steps = try_node(f"data.path={tmp_path / 'absent'}")
    place = preflight.STEPS.index(step)
    expected = ["ok"] * place + ["failed"] + ["not"] * (len(preflight.STEPS) - place - 1) + ["failed"]
    assert (code, [steps[name].split()[0] for name in (*preflight.STEPS, "data")]) == (1, expected)


def test_a_preflight_names_a_closed_port_and_no_password(kits, try_node):
    kits.set_policy("a", roles=["predict"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, steps = try_node(f"proxy=http://user:secret@127.0.0.1:{closed.getsockname()[1]}")
    assert code == 1 and steps["port"].startswith("failed Cannot reach the proxy 127.0.0.1")
    assert "secret" not in str(steps) and steps["data"] == "ok these roles need none"


def test_a_preflight_measures_the_clock_through_a_proxy(kits, grid, tunnel, monkeypatch):
    kit = SiteKit.open(kits.site("a"))
    monkeypatch.setattr(preflight, "datetime", in_days(-200 / 86400))
    with tunnel(kits.port) as proxy:
        found = {one.step: one for one in preflight.try_server(kit, kit.address, proxy.url)}
    assert found["clock"].verdict == "warning" and 190 < float(found["clock"].text.split()[0]) <= 200
    assert found["version"].verdict == "ok"


def test_a_warning_comes_from_30_days_before_the_end_and_once_a_day(kits, monkeypatch, caplog):
    kit, reminder = ServerKit.open(kits.server), expiry.Reminder()
    for days in (794, 795, 795, 796, 826):
        monkeypatch.setattr(expiry, "datetime", in_days(days + 1e-4))
        reminder.remind(kit.endings())
    found = [text.partition("server.crt ")[2].partition(" on ")[0] for text in caplog.messages]
    assert found == ["ends in 29 days,", "ends in 28 days,", "ended"]
    monkeypatch.setattr(expiry, "datetime", in_days(3630))
    assert "ca.crt ends in 19 days" in SiteKit.open(kits.site("a")).endings()[0]


def test_a_secure_run_warns_of_a_sites_certificate(kits, server_keys, tmp_path, capsys):
    kits.change("add=[c]", "days=10")
    keys = [f"kit={kits.server}", *server_keys, "wait=0"]
    assert serve.main([*keys, f"out={tmp_path / 'run'}"]) == 1
    assert re.findall(r"The certificate of (\w) ends in 9 days", capsys.readouterr().err) == ["c"]
    kits.change("renew=true")
    assert serve.main([*keys, f"resume={tmp_path / 'run'}"]) == 1
    assert "ends in" not in (shown := capsys.readouterr().err) and "not connected" in shown


def test_an_ending_ca_is_renewed_with_its_key_and_both_certificates_serve(kits, request, monkeypatch):
    old = (kits.server / "ca.crt").read_bytes()
    kits.change("renew=true")
    assert (kits.server / "ca.crt").read_bytes() == old
    monkeypatch.setattr(certificates, "AUTHORITY_DAYS", 5000)
    assert "Each site must put it in" in kits.change("renew=true", "days=3640")[0]
    assert (kits.site("a") / "ca.crt").read_bytes() == (kits.server / "ca.crt").read_bytes() != old
    (kits.site("b") / "ca.crt").write_bytes(old)
    connect = request.getfixturevalue("connect")
    assert connect("a").certificate_ends == connect("b").certificate_ends > in_days(3639).now(UTC)


def test_another_federations_key_renews_nothing(kits):
    before = (kits.server / "server.crt").read_bytes()
    (kits.root / "authority/ca.key").write_bytes(certificates.private_bytes(certificates.new_key()))
    with pytest.raises(UserError, match="is not the key of"):
        kits.change("renew=true")
    assert (kits.server / "server.crt").read_bytes() == before


def test_a_waiting_server_warns_takes_a_renewed_certificate_and_stops(
    kits, server_keys, try_node, tmp_path, capsys, monkeypatch
):
    run, codes = tmp_path / "run", []
    monkeypatch.setattr(connection, "BEATS", 100)
    kits.change("renew=true", "days=10")
    keys = [f"kit={kits.server}", *server_keys, f"out={run}"]
    server = threading.Thread(target=lambda: codes.append(serve.main(keys)), daemon=True)

    def logged(text):
        path = run / "server.log"
        wait_until(lambda: codes or (path.exists() and text in path.read_text()), lambda: text)
        assert text in path.read_text()

    server.start()
    logged("INFO Waiting for a, b")
    logged("WARNING 2 sites are under min_contributors")  # said before the run had a folder
    logged("server.crt ends in 9 days")
    assert try_node()[1]["certificate"].startswith("warning The server's certificate ends in 9 days")
    kit = SiteKit.open(kits.site("a"))
    with contextlib.closing(Connection(kit, kit.address, None, 10)) as site:
        assert kit.endings(site.certificate_ends)
        kits.change("renew=true")
        logged("The renewed certificate is in use")
        wait_until(lambda: not kit.endings(site.certificate_ends), lambda: "the node still warns")
    monkeypatch.setattr(certificates, "datetime", in_days(-100))
    kits.change("renew=true", "days=1")  # one that has ended is never put to use
    monkeypatch.undo()
    logged("is valid from")
    assert try_node()[0] == 0

    assert stop.main([f"run={run}"]) == 0
    server.join()
    capsys.readouterr()
    assert (codes, status.main([f"run={run}", "format=json"])) == ([130], 3)
    assert json.loads(capsys.readouterr().out)["state"] == "stopped"
    assert not (run / "stop").exists()


def test_a_new_connection_gets_the_certificate_that_is_now_in_use(kits, grid, connect):
    key = certificates.new_key()
    forged = certificates.server_certificate(key.public_key(), key, "127.0.0.1", 10)
    connect("a")
    grid.certify(certificates.private_bytes(key), forged)
    with pytest.raises(UserError, match="not signed by the CA"):
        connect("b")


def test_a_request_that_hangs_can_be_given_up(kits, server_keys, tmp_path):
    run, codes, kit = tmp_path / "run", [], SiteKit.open(kits.site("a"))
    keys = [
        f"kit={kits.server}",
        *server_keys,
        "data.sites=[a]",
        "privacy.secure_aggregation=false",
        f"out={run}",
    ]
    server = threading.Thread(target=lambda: codes.append(serve.main(keys)), daemon=True)
    server.start()
    wait_until((run / "status.json").exists, str)
    with contextlib.closing(Connection(kit, kit.address, None, 10)):
        wait_until(lambda: ServerFiles(run).status()["sites"]["a"]["doing"] == f"working on {DESCRIBE}", str)
        assert stop.main([f"run={run}", "now=true"]) == 0
    server.join()
    assert (codes, ServerFiles(run).status()["state"]) == ([130], "stopped")


def test_status_and_stop_name_a_folder_that_no_server_used(tmp_path, capsys):
    for command in (status, stop):
        assert command.main([f"run={tmp_path}"]) == 1
        assert "No server has worked in" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_nobody_waits_for_a_revoked_site(kits, grid, connect, monkeypatch):
    def revoke(seconds):
        kits.change("revoke=[b]")  # a second wait would fail here
        grid.admit(ServerKit.open(kits.server).registry())

    connect("a")
    monkeypatch.setattr(attendance, "time", SimpleNamespace(monotonic=lambda: 0, sleep=revoke))
    patience = Attendance(wait=86400, grace=120)
    exchange = Exchange(grid, "0" * 16, None)
    assert patience.gather(exchange, ["a", "b"], 1, patient=True) == ["a"]
    assert patience.gather_first(exchange, ["a", "b"], 1) == ["a"]
    with pytest.raises(UserError, match=r"needs 2 of its sites, and 1 .* revoked: b"):
        patience.gather(exchange, ["a", "b"], 2)


@pytest.fixture
def asked(grid, ask):
    """The id of a request to the site, and a reply to it."""

    def fetch(site):
        ids = grid.push_messages(ask(grid, "a")[1])
        request = site.fetch(*site.poll(), 2**20)
        return ids, Message(request.content, reply_to=request)

    return fetch


def test_an_upload_may_outlast_flowers_session(grid, connect, asked, monkeypatch):
    site, hours = connect("a"), iter(range(1000))
    ids, reply = asked(site)
    monkeypatch.setattr(in_memory_corestate, "now", lambda: in_days(next(hours) / 24).now(UTC))
    site.send(reply)
    assert [one.has_content() for one in grid.pull_messages(ids)] == [True]


def test_a_site_is_told_why_flowers_own_superlink_did_not_store(kits, ask, tmp_path, request, monkeypatch):
    monkeypatch.setattr(GuardedFleet, "PushObject", flower.FleetServicer.PushObject)
    monkeypatch.setattr(flower.SuperLinkState, "end_sessions", lambda self: None)
    monkeypatch.setattr(in_memory_corestate, "OBJECT_PUSH_SESSION_TTL_SECONDS", 0)
    monkeypatch.setattr(resident, "POLL", 0)
    grid, site = request.getfixturevalue("grid"), request.getfixturevalue("connect")("a")
    grid.push_messages(ask(grid, "a")[1])
    resident.answer_next(site, Context(0, 0, Setup("a", str(tmp_path)).node_config(), RecordDict(), {}))
    assert "gives each 5 MB only 180 s" in (tmp_path / "site.log").read_text()


def test_both_sides_name_an_upload_that_outlasts_the_deadline(grid, connect, asked, monkeypatch, caplog):
    site, content = connect("a"), flower.Parcel.content
    _, reply = asked(site)
    monkeypatch.setattr(flower.Parcel, "content", lambda *about: grid.push_messages([]) or content(*about))
    with pytest.raises(Dropped, match=r"the server's deadline=; 0\.0 MB had taken \d+ s"):
        site.send(reply)
    assert f"a was still sending its reply to {DESCRIBE}" in caplog.text


def test_a_piece_with_another_hash_makes_the_reply_malformed(grid, connect, asked, monkeypatch):
    site = connect("a")
    ids, reply = asked(site)
    monkeypatch.setattr(flower.Parcel, "content", lambda *_: b"damaged on the way")
    with pytest.raises(Dropped, match="malformed"):
        site.send(reply)
    assert [one.error.code for one in grid.pull_messages(ids)] == [Failure.MALFORMED]


def test_heartbeats_pass_a_stalled_upload_which_is_then_named(kits, grid, asked, tunnel, monkeypatch):
    kit, content = SiteKit.open(kits.site("a")), flower.Parcel.content
    monkeypatch.setattr(connection, "BEATS", 100)
    monkeypatch.setattr(connection, "leave", lambda *_: None)
    with tunnel(kits.port) as proxy, contextlib.closing(Connection(kit, kit.address, proxy.url, 10)) as site:
        _, reply = asked(site)
        monkeypatch.setattr(connection, "OBJECT_TIMEOUT", 0.3)
        monkeypatch.setattr(flower.Parcel, "content", lambda *about: proxy.stalled.add(0) or content(*about))
        with pytest.raises(Disconnected, match="the link is down, or slower than"):
            site.send(reply)
        before = grid.get_nodes()[0].online_until
        wait_until(lambda: grid.get_nodes()[0].online_until > before, lambda: "no heartbeat came")
