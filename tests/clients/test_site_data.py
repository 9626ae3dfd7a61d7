"""What a site keeps to itself, and what it notices of its own files."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import write_sites

from fedwin.clients import audit
from fedwin.clients.client import Refusal
from fedwin.clients.disclosure import check_unchanged
from fedwin.clients.folder import Budget, Ledger, SecureSumRecord, SiteFolder, SiteState
from fedwin.clients.policy import Policy, read_policy
from fedwin.clients.setup import Setup
from fedwin.clients.sources import latest, load_source
from fedwin.configs.data_schema import DataConfig
from fedwin.data import open_site
from fedwin.errors import UserError
from fedwin.federation import tensors
from fedwin.store.checkpoint import LATEST, ServerState, Snapshot, load_checkpoint, save_checkpoint
from fedwin.tasks import Classification, Decision, Multilabel

TWO = {"ill": 12, "well": 12}


def run_on(simulate, folder, sites, *keys):
    root = folder / "data" if (folder / "data").exists() else write_sites(folder / "data", sites)
    return simulate(
        folder / f"run{len(keys)}",
        f"data.path={root}",
        "num_clients=null",
        "method=fedavg",
        "rounds=1",
        *keys,
    )


def test_one_patients_result_does_not_leave(simulate, tmp_path):
    sites = {"a": TWO, "b": TWO, "c": {"ill": 1, "well": 19}}
    found = run_on(simulate, tmp_path, sites, "held_out=[c]", "data.positive_class=ill").summary()["sites"][
        "c"
    ]
    assert {name for name, value in found["metrics"].items() if value is None} == {
        "sensitivity",
        "accuracy",
        "balanced_accuracy",
    }


@pytest.mark.parametrize(
    ("positives", "negatives", "withheld"),
    [
        (10, 10, ""),
        (10, 9, "specificity accuracy balanced_accuracy"),
        (5, 5, "sensitivity specificity"),
        (2, 8, "sensitivity specificity accuracy balanced_accuracy"),
    ],
)
def test_a_findings_metrics_count_its_own_images(positives, negatives, withheld):
    task, targets = Multilabel(["f"]), np.repeat([[1], [0]], [positives, negatives], axis=0)
    scores = task.score(targets - 0.5, targets, Decision(), min_images=10)
    missing = {name for name, value in scores.metrics.items() if value is None}
    assert missing == {f"{name}{part}" for name in withheld.split() for part in ("", "/f")}


def test_one_of_several_classes_gives_no_score():
    scores = Classification(["a", "b", "c"]).score(np.eye(3)[[1] * 12], np.ones(12, int), Decision())
    assert (scores.score, scores.reason, scores.metrics["accuracy"]) == (None, "one class only", 1)


def test_a_node_refuses_to_go_on_with_other_images(tmp_path):
    store = SiteFolder(tmp_path / "kit")

    def ask(folder, run, **keys):
        data = replace(DataConfig(), path=str(tmp_path / folder), **keys)
        sources = [load_source(open_site(data, "a"), data, 0)]
        check_unchanged(
            SimpleNamespace(sources=sources, setup=Setup(), store=store, request=SimpleNamespace(run=run))
        )

    write_sites(tmp_path, {"first": TWO, "other": {"ill": 12, "well": 13}})
    ask("first", "1")
    (tmp_path / "first").rename(tmp_path / "moved")
    ask("moved", "1")
    ask("other", "2")
    with pytest.raises(Refusal, match="changed_data"):
        ask("other", "1")
    with pytest.raises(Refusal, match=r'changed_data.*"bit_depth": null'):
        ask("moved", "1", bit_depth=12)


def test_any_flipped_bit_of_a_stored_tensor_or_value_is_found():
    content = tensors.dump({"format": 1, "round": 7}, {"w": torch.arange(4.0)})
    assert tensors.load(content, 1, "file")[0] == {"round": 7}
    for place in (content.index(b"7}"), *range(len(content) - 16, len(content))):
        damaged = bytearray(content)
        damaged[place] ^= 1
        with pytest.raises(UserError, match="file is damaged"):
            tensors.load(bytes(damaged), 1, "file")


def test_a_flipped_bit_in_a_checkpoint_or_a_sites_state_is_named(tmp_path):
    store, weights = SiteFolder(tmp_path), {"w": torch.arange(4.0)}
    start = Snapshot(round=0, weights=weights)
    save_checkpoint(tmp_path, ServerState(["ill", "well"], {}, start, start), set())
    store.save_state("run", 1, SiteState(weights, {}))
    for name, load in (
        (LATEST, lambda: load_checkpoint(tmp_path)),
        ("state/run/round-1.safetensors", lambda: store.state("run", 1)),
    ):
        content = store.read(name)
        store.write(name, content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(UserError, match=f"{name} is damaged"):
            load()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ledger.json", Ledger),
        ("privacy.json", Budget),
        ("secure/run/promises.json", SecureSumRecord),
    ],
)
def test_a_record_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, name, kind):
    store = SiteFolder(tmp_path)
    for content in (b"", b"[]", b'{"format": 1}', b'{"format": 1, "runs": 3, "roles": 3, "sums": 3}'):
        store.write(name, content)
        with pytest.raises(UserError, match=f"{name} is damaged"):
            store.load(kind, "run")
    store.write(name, b'{"format": 3}')
    with pytest.raises(UserError, match="Upgrade fedwin"):
        store.load(kind, "run")


@pytest.mark.parametrize(
    ("record", "name", "text"),
    [
        (
            Ledger(2, {"r": "train"}, 1),
            "ledger.json",
            '"updates_sent": 2, "roles": {"r": "train"}, "paid": 1',
        ),
        (
            SecureSumRecord(3, {"1": "ab"}, ["cd"]),
            "secure/r/promises.json",
            '"threshold": 3, "sums": {"1": "ab"}, "episodes": ["cd"]',
        ),
    ],
)
def test_a_record_keeps_its_file_and_its_format(tmp_path, record, name, text):
    SiteFolder(tmp_path).save(record, "r")
    assert (tmp_path / name).read_text() == f'{{"format": 1, {text}}}'
    assert SiteFolder(tmp_path).load(type(record), "r") == record


def test_a_thread_keeps_its_latest_value_until_the_key_changes():
    first = latest("test", {"run": 1}, object)
    assert latest("test", {"run": 1}, object) is first
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(latest, "test", {"run": 1}, object).result() is not first
    assert latest("test", {"run": 2}, object) is not first


def test_a_policy_may_not_give_a_key_twice():
    with pytest.raises(UserError, match=r"policy\.yaml .* summaries is given twice"):
        read_policy(f"summaries: false\n{Policy().to_yaml()}".encode())


def test_a_torn_line_spoils_no_later_record(tmp_path):
    store = SiteFolder(tmp_path)
    store.write(audit.AUDIT, b'{"kind":"train"}\n{"kind":"tr')
    for _ in range(2):
        audit.record_error(store, "evaluate", None, SimpleNamespace(code=100, reason=""))
    lines = store.read(audit.AUDIT).splitlines()
    assert lines[1] == b'{"kind":"tr' and len(lines) == 4 and json.loads(lines[2])["kind"] == "evaluate"
    assert [entry["kind"] for entry in audit.read_audit(store)] == ["train", "evaluate", "evaluate"]
