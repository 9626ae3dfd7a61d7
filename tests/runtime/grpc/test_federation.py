"""Real processes over TLS. Four resident nodes serve one run after another, plain unless it says so."""

import contextlib
import csv
import errno
import json
import os
import re
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Context, Message, RecordDict
from forking import Forks
from support import identical, weights_of

from benchmarks.federations import wait_until
from fedwin import serve, status, stop
from fedwin.clients import handlers
from fedwin.clients.app import app as client_app
from fedwin.clients.setup import Setup
from fedwin.configs.command_schema import NodeConfig
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.federation import protocol
from fedwin.federation.protocol import Request, Update, decode, encode, pack
from fedwin.runtime.grpc.connection import Connection, Disconnected, Dropped
from fedwin.runtime.grpc.kits import ServerKit, SiteKit
from fedwin.runtime.grpc.vouching import CERTIFICATES
from fedwin.store.bundle.predictor import Bundle
from fedwin.store.checkpoint import load_checkpoint
from fedwin.store.run_folder import RunFolder, ServerFiles
from fedwin.workflows.run import run_simulation

A, B, C, D = NAMES = [f"hospital_0{number}" for number in range(1, 5)]
FOUR = f"data.sites=[{','.join(NAMES)}]"
SECURE, PLAIN = "privacy.secure_aggregation=true", "privacy.secure_aggregation=false"


def listening(process):
    """The local addresses on which a process and its descendants accept connections."""
    own = set()
    for path in (path for pid in process.family() for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            own.add(str(path.readlink()))
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def received(run):
    return [json.loads(line) for line in (run / "received.jsonl").read_text().splitlines()]


def agreed_summary(folder):
    """Less its concerns, as only a simulation can read each image's prediction."""
    return {key: value for key, value in folder.summary().items() if key != "concerns"}


def status_of(run):
    return ServerFiles(run).status()


def rounds_trained(run, name):
    with (run / "metrics.csv").open() as file:
        return [
            int(r["round"]) for r in csv.DictReader(file) if (r["site"], r["metric"]) == (name, "train_loss")
        ]


@pytest.fixture(scope="module")
def federation(tmp_path_factory, make_kits, site_keys, server_keys, tunnel):
    folder = tmp_path_factory.mktemp("federation")
    kits = make_kits(folder / "kits", *NAMES, plain=True)
    with tunnel(kits.port) as proxy, Forks(folder) as processes:

        def node(name, *more):
            return processes.fedwin("node", f"kit={kits.site(name)}", "heartbeat=10", *site_keys, *more)

        keys = [f"kit={kits.server}", *server_keys, PLAIN, "wait=300", "deadline=300"]

        nodes = {name: node(name) for name in (B, C, D)}
        nodes[A] = node(A, f"proxy={proxy.url}")
        yield SimpleNamespace(
            kits=kits,
            nodes=nodes,
            node=node,
            proxy=proxy,
            serve=lambda *more, **how: processes.fedwin("serve", *keys, *more, **how),
            serve_here=lambda *more: serve.main([*keys, *more]),
        )


@pytest.fixture(scope="module")
def first_run(federation, tmp_path_factory):
    run = tmp_path_factory.mktemp("first") / "run"
    server = federation.serve(SECURE, f"held_out=[{D}]", f"out={run}")
    server.expect("Listening on")
    ports, family = listening(server), server.family()
    assert server.wait() == 0, server.output
    return SimpleNamespace(path=run, server=server, ports=ports, family=family)


def test_three_training_nodes_and_an_unseen_one_match_the_simulation(
    first_run, simulate, same_weights, tmp_path
):
    simulated = simulate(tmp_path / "simulated", SECURE)
    same_weights(first_run.path, simulated.path)
    assert agreed_summary(RunFolder(first_run.path)) == agreed_summary(simulated)
    files = {path.name for path in first_run.path.iterdir()}
    assert {"config.yaml", "metrics.csv", "report.html", "learning_curve.png"} <= files
    assert "sites" not in files
    assert status.main([f"run={first_run.path}"]) == 0
    assert (status_of(first_run.path)["state"], status_of(first_run.path)["round"]) == ("finished", 2)
    assert re.search(
        r"^[\d-]{10}T[\d:]{8}Z INFO Round 2/2", (first_run.path / "server.log").read_text(), re.M
    )


@pytest.mark.slow
def test_nodes_segment_as_the_simulation_does(federation, simulate, same_weights, tmp_path):
    keys = "task=segmentation", "rounds=1"
    assert federation.serve_here(*keys, f"held_out=[{D}]", f"out={tmp_path / 'served'}") == 0
    simulated = simulate(tmp_path / "simulated", *keys)
    same_weights(tmp_path / "served", simulated.path)
    assert agreed_summary(RunFolder(tmp_path / "served")) == agreed_summary(simulated)


def test_the_server_is_one_process_on_one_port_and_nodes_listen_on_none(first_run, federation):
    assert len(first_run.family) == 1
    assert [port[-13:] for port in first_run.ports] == [f"0100007F:{federation.kits.port:04X}"]
    assert [listening(node) for node in federation.nodes.values()] == [[]] * 4
    assert "Connected: hospital_" in first_run.server.output
    assert [b"CONNECT", f"127.0.0.1:{federation.kits.port}".encode()] in federation.proxy.asked


def test_the_unseen_site_hears_at_the_end_and_keeps_the_model(first_run, federation):
    run = RunFolder(first_run.path).roster().run_id
    heard = [entry["kind"] for entry in federation.kits.audit(D) if entry["run"] == run]
    assert heard == [protocol.SCORE, protocol.BUNDLE]
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    kept, original = federation.kits.site(D) / "models" / run, first_run.path / "model"
    assert Bundle(kept).predict(image) == Bundle(original).predict(image)


def test_further_terms_cross_the_wire_and_the_logs_agree(federation, simulate, same_weights, tmp_path):
    run, keys = tmp_path / "run", [FOUR, "method=scaffold"]
    for name in NAMES:
        federation.kits.set_policy(name, consents=["control_variates"])
    assert federation.serve_here(*keys, f"out={run}") == 0
    left = [
        entry["sha256"] for entry in federation.kits.audit(A) if "control_variates" in entry.get("terms", {})
    ]
    assert left == [e["sha256"] for e in received(run) if (e["site"], e["kind"]) == (A, "train")]
    same_weights(run, simulate(tmp_path / "simulated", *keys, "num_clients=4").path)


@pytest.mark.slow
def test_a_server_draws_the_simulations_sites_and_tracks_them(federation, simulate, same_weights, tmp_path):
    keys, run = ("method=fedavg", "sites_per_round=2", "patience=5"), tmp_path / "run"
    assert federation.serve_here(*keys, "track=tensorboard", f"held_out=[{D}]", f"out={run}") == 0
    same_weights(run, simulate(tmp_path / "simulated", *keys).path)
    assert sum(len(rounds_trained(run, name)) for name in NAMES) == 4
    events = b"".join(path.read_bytes() for path in (run / "tensorboard").iterdir())
    assert f"final/unseen/{D}".encode() in events


def test_kits_without_signed_keys_are_renewed_and_then_sum_securely(federation, simulate, tmp_path, capsys):
    """Release 0.1.0 signed no site's key."""
    keys, run = [FOUR, SECURE], tmp_path / "run"
    (federation.kits.server / CERTIFICATES).unlink()
    assert federation.serve_here(*keys, f"out={run}") == 1
    assert re.search(f"renew=true.*{PLAIN}", capsys.readouterr().err) and not run.exists()
    federation.kits.change("renew=true")
    assert federation.serve_here(*keys, f"out={run}") == 0
    assert identical(
        weights_of(RunFolder(run)), weights_of(simulate(tmp_path / "local", *keys, "num_clients=4"))
    )
    unmasking = RunFolder(run).roster().run_id, protocol.UNMASK
    left = [e["sha256"] for e in federation.kits.audit(A) if (e["run"], e["kind"]) == unmasking]
    assert (
        left == [e["sha256"] for e in received(run) if (e["site"], e["kind"]) == (A, protocol.UNMASK)] != []
    )


@pytest.mark.slow
def test_a_secure_run_survives_a_server_killed_in_mid_sum(federation, simulate, tmp_path):
    keys, run = [FOUR, SECURE, "rounds=3"], tmp_path / "run"
    answered = federation.nodes[A].output.count("Answered query.confirm")
    server = federation.serve(*keys, f"out={run}")
    federation.nodes[A].expect("Answered query.confirm", answered + 3)
    server.popen.send_signal(signal.SIGKILL)
    server.wait()
    assert federation.serve_here(*keys, f"resume={run}") == 0
    assert identical(
        weights_of(RunFolder(run)), weights_of(simulate(tmp_path / "local", *keys, "num_clients=4"))
    )


@pytest.mark.slow
def test_a_private_and_secure_run_pays_once_for_a_round_that_a_kill_repeats(federation, tmp_path):
    run, node, kits = tmp_path / "run", federation.nodes[A], federation.kits
    keys = [FOUR, "method=win", "privacy.epsilon=8", SECURE, "rounds=3"]
    kits.set_policy(A, max_epsilon=10)
    try:
        answered = node.output.count("Answered train")
        server = federation.serve(*keys, f"out={run}")
        node.expect("Answered train", answered + 2)
        server.popen.send_signal(signal.SIGKILL)
        server.wait()
        assert federation.serve_here(*keys, f"resume={run}") == 0
        assert federation.serve_here(*keys, f"out={tmp_path / 'second'}") == 1
    finally:
        kits.set_policy(A, max_epsilon=None)
        for name in federation.nodes:  # later tests use the same nodes, without noise
            kits.set_policy(name, consents=["expose_private_images"])
    assert kits.audit(A)[-1]["error"]["reason"] == "max_epsilon"
    folder = RunFolder(run)
    sent = [e["round"] for e in kits.audit(A) if (e["run"], e["kind"]) == (folder.roster().run_id, "train")]
    (account,) = json.loads((kits.site(A) / "privacy.json").read_text())["runs"].values()
    assert (set(sent), account["rounds"]) == ({1, 2, 3}, 3)
    assert "untrained" not in node.output
    assert 7.99 < account["epsilon"] == folder.summary()["sites"][A]["privacy"]["epsilon"] <= 8


def test_a_site_that_withholds_summaries_trains_and_its_log_agrees(
    federation, simulate, same_weights, tmp_path
):
    run = tmp_path / "run"
    federation.kits.set_policy(B, summaries=False)
    code = federation.serve_here(FOUR, f"out={run}")
    federation.kits.set_policy(B, summaries=True)
    assert code == 0

    assert rounds_trained(run, B) == [1, 2]
    assert sorted(load_checkpoint(run).latest.summaries) == [A, C, D]
    run_id = RunFolder(run).roster().run_id
    for name in NAMES:
        left = [entry for entry in federation.kits.audit(name) if entry["run"] == run_id]
        came = [entry for entry in received(run) if entry["site"] == name]
        assert len(left) == 10
        assert any(entry["statistics"] for entry in left) == (name != B)
        for sent, got in zip(left, came, strict=True):
            assert all(sent[key] == got[key] for key in ("round", "kind", "bytes", "sha256"))
            assert all(len(sent[key]) == got[key] for key in ("weights", "statistics"))
    simulated = simulate(tmp_path / "simulated", FOUR, "num_clients=4", f"policies.{B}.summaries=false")
    same_weights(run, simulated.path)


def misbehave(kit, setup, done):
    """A site that answers honestly, except that each round's update is bad in another way."""
    context = Context(0, 0, setup.node_config(), RecordDict(), {})

    def reply_to(request):
        reply, number = client_app(request, context), decode(request.content, Request).header.round
        if request.metadata.message_type != protocol.TRAIN:
            return reply
        update = decode(reply.content, Update)
        weights = {
            1: {"padding": torch.rand(3_000_000)},
            2: {"repeated chunks": torch.zeros(8_000_000)},
            3: {name: tensor * float("nan") for name, tensor in update.weights.items()},
            4: update.weights,
        }[number]
        content = encode(update.header, pack(weights))
        if number == 4:
            content["weights"]["flat"].data = b"not safetensors"
        return Message(content, reply_to=request)

    while not done.wait(0.2):
        with (
            contextlib.suppress(Disconnected),
            contextlib.closing(Connection(kit, kit.address, None, 10)) as connection,
        ):
            while not done.is_set():
                with contextlib.suppress(Dropped):
                    if found := connection.poll():
                        connection.send(reply_to(connection.fetch(*found, 2**30)))


def test_the_server_rejects_oversized_and_malformed_updates_and_goes_on(federation, site_keys, tmp_path):
    kits, run, done = federation.kits, tmp_path / "run", threading.Event()
    kits.change("add=[faulty]")
    data = compose(NodeConfig, ["kit=unused", *site_keys]).data
    setup = Setup("faulty", str(kits.site("faulty")), data, device="cpu")
    threading.Thread(
        target=misbehave, args=(SiteKit.open(kits.site("faulty")), setup, done), daemon=True
    ).start()
    try:
        server = federation.serve(f"data.sites=[{A},{B},{C},faulty]", "rounds=4", f"out={run}")
        assert server.wait() == 0, server.output
    finally:
        done.set()
        kits.change("revoke=[faulty]")
    notes = RunFolder(run).summary()["notes"]
    causes = ["larger than the request", "larger than the request", "NaN|type", "tensors cannot be read"]
    for number, cause in enumerate(causes, 1):
        (note,) = [note for note in notes if note.startswith(f"Round {number} goes on without faulty")]
        assert any(part in note for part in cause.split("|")), note
    assert rounds_trained(run, A) == [1, 2, 3, 4]
    assert rounds_trained(run, "faulty") == []


def test_a_run_survives_a_killed_node_and_a_killed_server(
    federation, simulate, same_weights, tmp_path, monkeypatch, capsys
):
    run, nodes, keys = tmp_path / "run", federation.nodes, [FOUR, "rounds=9", "select=last"]
    # The killed node counts as lost after 6 seconds, and not after 20.
    patience = {"flwr.server.superlink.linkstate.in_memory_linkstate:HEARTBEAT_PATIENCE": 0.6}
    server = federation.serve(*keys, f"out={run}", constants=patience)
    server.expect("Round 1/")
    nodes[C].kill()
    nodes[C] = federation.node(C)
    server.expect(f"goes on without {C}: its connection was lost")
    # A paused node holds the run back until the restarted one has joined.
    nodes[D].popen.send_signal(signal.SIGSTOP)
    try:
        nodes[C].expect("Connected to")
    finally:
        nodes[D].popen.send_signal(signal.SIGCONT)
    nodes[C].expect("Answered train", 2)
    server.popen.send_signal(signal.SIGKILL)
    server.wait()
    assert status_of(run)["state"] == "killed"
    committed = load_checkpoint(run).latest.round
    assert max(entry["round"] for entry in received(run)) <= committed + 1 <= 9

    # Neither a checkpoint that is cut short nor a full disk costs the last good one.
    checkpoint, resume = run / "checkpoint.safetensors", [*keys, f"resume={run}"]
    good = checkpoint.read_bytes()
    checkpoint.write_bytes(good[:-100])
    assert federation.serve_here(*resume) == 1
    assert "checkpoint.safetensors is damaged or cut short" in capsys.readouterr().err
    checkpoint.write_bytes(good)

    def no_room(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").readlink().name == ".checkpoint.safetensors.partial":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room)
        assert federation.serve_here(*resume) == 1
    assert "checkpoint.safetensors: No space left on device" in capsys.readouterr().err
    assert checkpoint.read_bytes() == good

    server = federation.serve(*resume)
    assert server.wait() == 0, server.output
    assert f"Starting round {committed + 1}" in server.output
    trained = {name: rounds_trained(run, name) for name in NAMES}
    assert trained[A] == list(range(1, 10))
    assert (trained[C][0], trained[C][-1]) == (1, 9)

    # The same absences in a simulation give the same weights only if the site came back with its DSBN.
    def train(job, honest=handlers.train):
        if job.request.round not in trained[job.setup.name]:
            raise ConnectionError
        return honest(job)

    monkeypatch.setitem(handlers.HANDLERS, "train", train)
    same_weights(run, simulate(tmp_path / "simulated", *keys, "num_clients=4", "min_contributors=3").path)


def test_a_run_starts_without_a_site_stops_cleanly_and_takes_the_site_in(federation, tmp_path, capsys):
    run, late, held = tmp_path / "run", "hospital_07", federation.nodes[A].popen
    federation.kits.change(f"add=[{late}]")
    keys = [f"data.sites=[{A},{B},{C},{late}]", "rounds=5", "select=last"]
    server = federation.serve(*keys, "start_with=3", "grace=0", f"out={run}")
    server.expect("Round 1/")
    held.send_signal(signal.SIGSTOP)  # holds the round open
    try:
        wait_until(lambda: status_of(run)["round"] and status_of(run)["sites"][A]["doing"] != "idle", str)
        assert status.main([f"run={run}"]) == 0
        assert re.search(
            rf"running, after round \d of 5.*{late} +train +absent", capsys.readouterr().out, re.S
        )
        stopper = threading.Thread(target=stop.main, args=[[f"run={run}"]])
        stopper.start()
        wait_until(lambda: status_of(run)["state"] != "running", str)
    finally:
        held.send_signal(signal.SIGCONT)
    assert server.wait() == 130, server.output
    node = federation.node(late)
    stopper.join()
    closed = load_checkpoint(run).latest.round
    assert max(entry["round"] for entry in received(run)) == closed == status_of(run)["round"] < 5
    assert status_of(run)["state"] == "stopped"

    assert federation.serve_here(*keys, f"resume={run}") == 0
    assert rounds_trained(run, A) == [1, 2, 3, 4, 5]
    assert rounds_trained(run, late) == list(range(closed + 1, 6))
    assert late in load_checkpoint(run).latest.summaries
    summary = RunFolder(run).summary()
    assert (summary["sites"][late]["role"], summary["sites"][late]["score"] is None) == ("train", False)
    assert f"{late} was absent at the start, and takes part from round {closed + 1}." in summary["notes"]
    federation.kits.change(f"revoke=[{late}]")
    node.kill()


def test_a_site_that_joins_after_training_is_scored_and_added(first_run, federation, simulate, tmp_path):
    before, late = RunFolder(first_run.path).summary(), "hospital_05"
    federation.kits.change(f"add=[{late}]")
    node = federation.node(late)
    assert federation.serve_here(SECURE, f"resume={first_run.path}") == 0
    after = agreed_summary(RunFolder(first_run.path))
    assert after == agreed_summary(simulate(tmp_path / "simulated", SECURE, "data.synthetic.unseen=2"))
    assert after["sites"].keys() - before["sites"].keys() == {late}
    assert late in (first_run.path / "report.html").read_text()
    node.popen.terminate()
    assert node.wait() == 0


@pytest.mark.slow
def test_a_site_that_joins_during_training_is_scored_at_the_end(federation, tmp_path):
    run, late, held = tmp_path / "run", "hospital_06", federation.nodes[A].popen
    others = sorted(set(ServerKit.open(federation.kits.server).registry().names) - set(NAMES))
    if others:
        federation.kits.change(f"revoke=[{','.join(others)}]")
    server = federation.serve("rounds=8", f"out={run}")
    server.expect("Round 1/")
    held.send_signal(signal.SIGSTOP)  # holds the round open
    try:
        federation.kits.change(f"add=[{late}]")
        node = federation.node(late)
        server.expect(f"Connected: .*{late}")
    finally:
        held.send_signal(signal.SIGCONT)
    assert server.wait() == 0, server.output
    site = RunFolder(run).summary()["sites"][late]
    assert (site["role"], site["score"] is not None) == ("unseen", True)
    assert [entry["kind"] for entry in federation.kits.audit(late)] == [protocol.SCORE, protocol.BUNDLE]
    node.popen.terminate()
    assert node.wait() == 0


def test_revoking_a_site_ends_its_node_at_once_and_a_stopped_server_says_so(federation, tmp_path):
    federation.kits.change("add=[absent]")
    server = federation.serve(f"data.sites=[{A},{D},absent]", f"out={tmp_path / 'run'}")
    server.expect(f"Connected: .*{D}")
    federation.kits.change(f"revoke=[{D}]")
    node = federation.nodes[D]
    assert node.wait() == 1
    assert "its key was revoked" in node.output.splitlines()[-1]
    server.expect(f"Refused {D}: its key was revoked")
    wait_until(lambda: status_of(tmp_path / "run")["sites"][D]["doing"] == "revoked", str)
    server.popen.terminate()
    assert (server.wait(), status_of(tmp_path / "run")["state"]) == (130, "stopped")
    assert "Traceback" not in server.output + node.output


@pytest.mark.slow
def test_four_nodes_on_real_images_match_the_simulation(real_data, make_kits, same_weights, tmp_path):
    images, names = real_data("wbc"), ["barcelona", "bccd", "cellavision", "tecom"]
    kits = make_kits(tmp_path / "kits", *names)
    keys = ["held_out=[tecom]", "rounds=1", "data.image_size=32", "model.args.widths=[8,8,12]", "device=cpu"]
    keys += [SECURE, "train.batch_size=64", "method.episodes.every=1", "method.episodes.steps=2"]
    with Forks(tmp_path) as processes:
        for name in names:
            processes.fedwin("node", f"kit={kits.site(name)}", f"data.path={images / name}", "device=cpu")
        server = processes.fedwin("serve", f"kit={kits.server}", *keys, f"out={tmp_path / 'run'}")
        assert server.wait() == 0, server.output
    config = compose(RunConfig, [*keys, f"data.path={images}", "workers=1", f"out={tmp_path / 'simulated'}"])
    simulated = run_simulation(config, plots=False)
    same_weights(tmp_path / "run", simulated.path)
    assert RunFolder(tmp_path / "run").summary()["sites"] == simulated.summary()["sites"]
