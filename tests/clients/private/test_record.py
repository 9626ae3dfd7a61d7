"""The record of a site's budget, when it is lost, rolled back, short of room, or of the first format."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict
from private_node import exact_epsilon
from support import identical

from fedwin.clients.folder import Budget, SiteFolder
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.errors import os_errors
from fedwin.federation.protocol import DESCRIBE, SCORE, TRAIN, VALIDATE
from fedwin.flower import Hospital
from fedwin.workflows.run import run_simulation

RELEASED = Path(__file__).resolve().parents[2] / "released" / "9f60e15"
WITNESSES = ["ledger.json", "audit.jsonl", "the mark"]


@pytest.fixture(autouse=True)
def marks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize("witness", [*WITNESSES, "the server"])
def test_any_one_witness_shows_a_rollback(node, marks, witness):
    node.ask(DESCRIBE)
    backup = {path: path.read_bytes() for path in node.folder.iterdir() if path.name != witness}
    node.ask(TRAIN, 1)
    for path, content in backup.items():
        path.write_bytes(content)
    if witness != "the mark":
        shutil.rmtree(marks)
    assert node.ask(TRAIN, 2, state_round=1 if witness == "the server" else None) == "privacy_record"
    assert "privacy.json is lost or rolled back" in node.log()


def test_a_lost_record_stops_every_run_until_it_is_back(node):
    node.ask(DESCRIBE)
    first, record = node.ask(TRAIN, 1), node.folder / "privacy.json"
    latest = record.read_bytes()
    record.unlink()
    assert node.ask(TRAIN, 1) == node.ask(DESCRIBE) == node.ask(DESCRIBE, run=1) == "privacy_record"
    assert node.ask(DESCRIBE, run=1, epsilon=None) == node.ask(SCORE, run=1, unseen=True) == "privacy_record"
    node.agrees(consents=["expose_private_images"])
    assert node.ask(DESCRIBE, run=1, epsilon=None).header.sites
    assert node.ask(DESCRIBE, run=2) == "privacy_record"

    record.write_text('{"format": 2, "runs": 3}')
    assert node.ask(TRAIN, 1) == "see the site's log" and "privacy.json is damaged" in node.log()
    record.write_bytes(latest)
    assert identical(node.ask(TRAIN, 1).weights, first.weights)


@pytest.mark.parametrize("file", ["round-1.safetensors", "privacy.json", "ledger.json", "audit.jsonl"])
def test_a_full_disk_is_named_and_costs_no_round(node, monkeypatch, file):
    def short_of_room(method):
        def write(store, name, content):
            with os_errors("Cannot write"):
                if name.endswith(file):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            method(store, name, content)

        return write

    node.ask(DESCRIBE)
    with monkeypatch.context() as patch:
        for method in ("write", "append"):
            patch.setattr(SiteFolder, method, short_of_room(getattr(SiteFolder, method)))
        assert node.ask(TRAIN, 1) == node.ask(TRAIN, 1) == "the site's disk is full"
    first = node.ask(TRAIN, 1).weights
    assert node.accounts()[0]["rounds"] == 1
    assert not identical(node.ask(TRAIN, 2, weights=first).weights, first)


def test_runs_that_are_answered_at_once_lose_no_payment(node):
    with ThreadPoolExecutor(3) as pool:
        assert all(
            reply.header.sites for reply in pool.map(lambda run: node.ask(DESCRIBE, run=run), range(3))
        )
    assert len(node.accounts()) == 3


def test_a_hospital_without_a_folder_joins_no_private_run(node, images):
    hospital = Hospital("a", [(image, image.parent.name) for image in images.glob("*/*.png")])
    reply = hospital.answer(node.message(DESCRIBE), Context(0, 0, {}, RecordDict(), {}))
    assert reply.error.reason == "folder"


def test_a_record_of_the_first_format_keeps_its_noise_and_its_unit(node):
    """The numbers are those that release 0.1.0 stored."""
    settings = {"privacy.epsilon": 8.0, "privacy.delta": 1e-05, "seed": 0, "data.val_fraction": 0.4}
    settings |= {"rounds": 4, "train.epochs": 1, "train.batch_size": 64}
    old = {"settings": settings, "data": ["91"], "images": {"a": 11}, "rounds": 1, "epsilon": 3.83371951}
    (node.folder / "privacy.json").write_text(json.dumps({"format": 1, "runs": {"9" * 16: old}}))
    (account,) = SiteFolder(node.folder).load(Budget).runs.values()
    used = account.mechanism
    assert (account.units, account.rounds, used.sample_rate, used.count_noise) == (
        {"a": "image"},
        1,
        1,
        3.125,
    )
    assert used.noise_multiplier == pytest.approx(1.3044, abs=1e-3)

    node.agrees(max_epsilon=5.0)
    assert node.ask(DESCRIBE) == "max_epsilon"
    assert f"spent {exact_epsilon(used.noise_multiplier, 3.125):.4g}" in node.log()


def test_a_migration_takes_no_unpaid_reply_for_a_paid_one(node):
    node.ask(DESCRIBE)
    (account,) = node.accounts()
    node.ask(TRAIN, 1)
    old = {key: account[key] for key in ("settings", "data", "images", "rounds", "epsilon")}
    (node.folder / "privacy.json").write_text(json.dumps({"format": 1, "runs": {"0" * 16: old}}))
    migrated = SiteFolder(node.folder).load(Budget).runs["0" * 16]
    assert (migrated.last_round, migrated.replies) == (0, {})


def test_a_log_of_the_first_release_shows_a_lost_record(node):
    line = {"run": "9" * 16, "kind": VALIDATE, "header": {"sites": {"a": {"paid_rounds": 3}}}}
    (node.folder / "audit.jsonl").write_text(json.dumps(line) + "\n" + '{"kind":"train"}\n' * 5000)
    assert node.ask(DESCRIBE) == "privacy_record"
    assert "has made 4" in node.log()


def test_the_first_releases_private_run_resumes(tmp_path):
    run = shutil.copytree(
        RELEASED / "interrupted" / "private", tmp_path / "run", copy_function=shutil.copyfile
    )
    for folder, _, _ in os.walk(run):
        Path(folder).chmod(0o700)
    # Round 1 is then asked for again, and must come from the reply that the release kept.
    (run / "checkpoint.previous.safetensors").replace(run / "checkpoint.safetensors")
    log = (run / "sites" / "a" / "audit.jsonl").read_bytes()
    config = compose_run(RunConfig, {"resume": str(run), "data.path": str(RELEASED / "data")})
    sites = run_simulation(config, plots=False).summary()["sites"]
    for name in "abc":
        spent = sites[name]["privacy"]
        assert (spent["unit"], spent["steps"]) == ("image", 4) and 7 < spent["epsilon"] < 8
    assert (run / "sites" / "a" / "audit.jsonl").read_bytes().startswith(log)
