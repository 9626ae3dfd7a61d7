"""The card and the summary tell what happened."""

import shutil

import numpy as np
import pytest
from support import tap, write_sites

import fedwin
from fedwin.analysis.evidence import evidence_of
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.federation import protocol
from fedwin.federation.protocol import Packet
from fedwin.store.image_scores import store_evidence
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.store.summary import concerns, concerns_by_site, site_entry
from fedwin.tasks import Decision
from fedwin.tasks.classification import Classification


def card_of(run):
    return (run.bundle / "MODEL_CARD.md").read_text()


def top_of(run):
    return card_of(run).partition("\n## Model\n")[0]


def test_a_site_that_failed_every_round_is_not_called_trained(simulate, tmp_path, monkeypatch):
    def spoil(each):
        if (each.client, each.kind) == ("hospital_02", protocol.TRAIN):
            return Packet(
                each.reply.header, {name: t * float("nan") for name, t in each.reply.weights.items()}
            )

    tap(monkeypatch, spoil)
    run = simulate(tmp_path, "method=fedavg")
    summary = run.summary()
    assert [*summary][:2] == ["format", "concerns"]
    assert [site.get("rounds_trained") for site in summary["sites"].values()] == [2, 0, 2, None]
    assert "hospital_02 failed or was absent in: round 1, round 2." in summary["concerns"]
    assert "learnt nothing from hospital_02" in top_of(run)
    assert "idle_site" in concerns_by_site(summary, run)["hospital_01"]
    assert "| `hospital_02` | asked, but never trained | 0 |" in card_of(run)


def test_the_card_has_the_rounds_levels_and_groups_of_the_run(simulate, tmp_path):
    keys = "method=fedavg rounds=20 patience=1 train.lr=1e-9 group_by=label model.mean=[0.5,0.5,0.5]"
    run = simulate(tmp_path, *keys.split())
    card, last = card_of(run), run.summary()["last_round"]
    assert last < 20 and f"| {last} (it stopped before the planned 20), of which" in card
    assert "the means 0.5, 0.5, 0.5" in card and "ImageNet" not in card and "down by `label`" in card


def test_copies_of_a_held_out_site_head_the_card_and_keep_a_study_from_ranking(tmp_path):
    root = write_sites(tmp_path / "data", {name: {"healthy": 10, "ill": 10} for name in "ab"})
    shutil.copytree(root / "a", root / "<b>copy")
    keys = f"data.path={root} data.image_size=16 rounds=1 workers=1 seeds=[0] resamples=100"
    study = fedwin.run_study(*keys.split(), methods=["fedavg"], held_out=["<b>copy"], out=tmp_path / "study")
    run = study.run("fedavg", "<b>copy")
    assert "no independent test" in top_of(run) and "<b>" not in top_of(run)
    assert "fedavg is not ranked" in study.verdict


@pytest.mark.parametrize(
    ("notes", "metrics", "expected"),
    [
        ([], {"balanced_accuracy": 0.5, "sensitivity": 0.5, "specificity": 0.5}, []),
        (
            [],
            {"balanced_accuracy": 0.5, "sensitivity": 1, "specificity": 0},
            ["one answer for every image at a"],
        ),
        (["In round 2 the loss at a is 1e9: training has diverged."], {}, ["Training diverged"]),
        (["Round 3 leaves the model as it is: the masks do not cancel."], {}, ["1 round left the model"]),
    ],
)
def test_a_servers_aggregates_and_notes_show_the_concerns(notes, metrics, expected):
    sites = {"a": {"role": "train", "score": 0.6, "metrics": metrics}}
    found = concerns({"metric": "auc", "classes": ["x", "y"], "sites": sites, "notes": notes})
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected))


@pytest.mark.parametrize(
    ("counts", "said", "warned"),
    [
        ([20, 20, 20, 20], [1, 1, 1, 1], True),
        ([20, 20, 20, 20], [4, 4, 4, 4], True),  # the class that it lacks
        ([30, 20, 4, 3], [0, 0, 0, 0], True),  # all rows but the first are withheld
        ([30, 20, 4, 3], [3, 3, 3, 3], True),
        ([20, 20, 20, 20], [0, 2, 3, 1], False),  # its balanced accuracy is 0.25 too
        ([30, 5, 5, 5], [0, 1, 0, 0], False),  # the one stated row has one answer
    ],
)
def test_one_answer_is_found_at_a_real_site_that_lacks_a_class(tmp_path, counts, said, warned):
    task, folder = Classification([*"vwxyz"]), RunFolder(tmp_path)
    folder.start(compose(RunConfig, []), Roster({"b": ["b"]}, ["a"], simulated=False))
    outputs, targets = np.eye(5)[np.repeat(said, counts)], np.repeat(range(4), counts)
    table = task.table(outputs, targets, Decision(), {"patient": np.full(len(targets), "")})
    store_evidence(folder, {"a": evidence_of(table, "auc", least=10, secret="s", pairing="0" * 32)})
    sites = {"a": site_entry("unseen", task.score(outputs, targets, Decision(), min_images=10))}
    found = concerns({"metric": "auc", "classes": task.classes, "sites": sites, "notes": []}, folder)
    assert found == ["The model gives one answer for every image at a."] * warned
