"""Who is let in. The SuperLink listens on loopback, with TLS, in this process."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from flwr.app import Error, Message

from fedwin import node, serve, status
from fedwin.federation.protocol import DESCRIBE, TRAIN, DataReport, Failure, Request, encode
from fedwin.runtime import grid as simulated
from fedwin.runtime.grpc import connection, flower
from fedwin.runtime.grpc.connection import Disconnected, Dropped
from fedwin.runtime.grpc.kits import SiteKit
from fedwin.store.run_folder import RunFolder
from fedwin.strategies.exchange import send


@pytest.fixture
def refusal(kits, site_keys, capsys, monkeypatch):
    """The last line that `fedwin.node` prints as it gives up."""

    def retries(seconds):
        pytest.fail(f"the node would try again: {capsys.readouterr().err}")

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("fedwin.runtime.grpc.resident.time", type("Clock", (), {"sleep": retries}))
            assert node.main([f"kit={kits.site('a')}", *site_keys, *arguments]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return run


def test_an_unregistered_key_is_refused(kits, grid, make_kits, tmp_path, refusal, caplog):
    shutil.copy(make_kits(tmp_path / "other", "a").site("a") / "site.key", kits.site("a"))
    assert "its key is not registered" in refusal()
    assert "Refused a node at" in caplog.text
    assert grid.get_nodes() == []


def test_a_wrong_ca_is_refused(kits, grid, make_kits, tmp_path, refusal):
    shutil.copy(make_kits(tmp_path / "other", "a").server / "ca.crt", kits.site("a"))
    assert "not signed by the CA in this kit" in refusal()


def test_a_certificate_for_another_host_is_refused(kits, grid, refusal):
    assert "for another host name" in refusal(f"address=localhost:{kits.port}")


def test_a_node_refuses_a_plaintext_server(kits, refusal):
    server = grpc.server(ThreadPoolExecutor(1))
    server.add_insecure_port(f"127.0.0.1:{kits.port}")
    server.start()
    try:
        assert "answers in plaintext" in refusal()
    finally:
        server.stop(None).wait()


def test_the_server_refuses_a_plaintext_node(kits, grid):
    kit = SiteKit.open(kits.site("a"))
    key = flower.public_key_to_bytes(kit.key.public_key())
    with grpc.insecure_channel(kit.address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = flower.fleet.ActivateNodeRequest(public_key=key, heartbeat_interval=10)
        with pytest.raises(grpc.RpcError) as caught:
            flower.signed_stub(channel, kit.key).ActivateNode(request, timeout=60)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert grid.get_nodes() == []


def test_a_wrong_clock_is_named(grid, refusal, monkeypatch):
    monkeypatch.setattr(flower, "now", lambda: datetime.now(UTC) + timedelta(hours=1))
    assert "clock" in refusal()


@pytest.mark.parametrize("version", ["0.1.0", "99.0.0"])
def test_another_release_is_named(grid, refusal, monkeypatch, version):
    monkeypatch.setattr(connection, "__version__", version)
    assert f"the node runs fedwin '{version}'" in refusal()


def test_a_name_comes_from_the_key(kits, grid, refusal):
    shutil.copy(kits.site("b") / "site.key", kits.site("a"))
    assert "is registered as 'b'" in refusal()


def test_a_node_checks_its_key_policy_and_data_before_it_connects(kits, refusal, tmp_path):
    assert "does not exist" in refusal(f"data.path={tmp_path / 'absent'}")
    kits.set_policy("a", summarys=False)
    assert "did you mean summaries?" in refusal()
    (kits.site("a") / "site.key").chmod(0o644)
    assert "chmod 600" in refusal()


def test_a_key_serves_one_connection(connect):
    connect("a")
    with pytest.raises(Disconnected, match="another connection with this key"):
        connect("a")


def test_a_taken_port_stops_the_server_before_it_makes_a_folder(kits, grid, server_keys, tmp_path, capsys):
    assert serve.main([f"kit={kits.server}", *server_keys, f"out={tmp_path / 'run'}"]) == 1
    assert "Cannot listen on" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_server_names_the_sites_that_never_came(kits, server_keys, tmp_path, capsys):
    assert serve.main([f"kit={kits.server}", *server_keys, "wait=0", f"out={tmp_path / 'run'}"]) == 1
    assert "not connected: a, b" in capsys.readouterr().err
    assert "ERROR After wait=0 seconds" in (tmp_path / "run/server.log").read_text()
    assert status.main([f"run={tmp_path / 'run'}"]) == 3
    assert "run: failed" in (shown := capsys.readouterr().out) and "not connected: a, b" in shown


def test_a_reply_after_the_deadline_is_dropped(grid, connect, ask):
    site = connect("a")
    exchange, requests = ask(grid, "a")
    found = exchange.sort(send(grid, requests, 0.01), DataReport, lambda *_: None)
    assert found.reasons() == ["a: it did not reply before the deadline"]
    request = site.fetch(*site.poll(), 2**20)
    grid.push_messages(ask(grid, "a")[1])
    with pytest.raises(Dropped, match="has closed"):
        site.send(Message(request.content, reply_to=request))


def test_a_site_cannot_answer_for_another(grid, connect, ask):
    first, second = connect("a"), connect("b")
    ids = grid.push_messages(ask(grid, "a", "b")[1])
    request = first.fetch(*first.poll(), 2**20)
    with pytest.raises(Dropped):
        second.send(Message(request.content, reply_to=request))
    assert grid.pull_messages(ids) == []


def test_a_node_that_dropped_its_request_does_not_hold_the_round_open(grid, connect, ask, monkeypatch):
    monkeypatch.setattr("fedwin.runtime.grpc.superlink.LONG_POLL", 0.01)
    site = connect("a")
    ids = grid.push_messages(ask(grid, "a")[1])
    assert site.poll() and not site.poll()
    assert [reply.error.code for reply in grid.pull_messages(ids)] == [Failure.LOST]


def test_a_node_stops_reading_a_request_that_is_too_large(grid, connect):
    site = connect("a")
    request = Request(nonce="", run="0" * 16, round=0, plan="x" * 5000)
    grid.push_messages([Message(encode(request), site.node.node_id, DESCRIBE)])
    with pytest.raises(flower.TooLarge):
        site.fetch(*site.poll(), 1000)


def test_a_round_that_loses_its_quorum_is_held_again(simulate, same_weights, tmp_path, monkeypatch, caplog):
    """The run is marked as deployed, and a simulated site's connection breaks once."""
    undisturbed = simulate(tmp_path / "whole", "min_sites=3", "rounds=1")
    roster, app, broken = RunFolder.roster, simulated.client_app, []

    def unreliable(message, context):
        reply = app(message, context)
        if message.metadata.message_type == TRAIN and not broken:
            broken.append(context)
            return Message(Error(int(Failure.LOST)), reply_to=message)
        return reply

    monkeypatch.setattr(RunFolder, "roster", lambda self: dataclasses.replace(roster(self), simulated=False))
    monkeypatch.setattr(simulated, "client_app", unreliable)
    same_weights(simulate(tmp_path / "broken", "min_sites=3", "rounds=1").path, undisturbed.path)
    assert "It will be held again" in caplog.text
