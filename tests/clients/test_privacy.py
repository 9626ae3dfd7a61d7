"""What leaves a hospital, seen in every message of a run with the default method, model and hospitals."""

import json

import pytest
import torch
from support import identical, tap, weights_of, write_sites

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.federation import protocol, tensors
from fedwin.nn import summary_row
from fedwin.store.image_scores import scores_name
from fedwin.workflows.run import run_simulation


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The run's length and the hospitals' sizes are reduced, and DSBN reaches a shortcut too."""
    shorter = [
        "method.keep_last=2",
        "rounds=2",
        "method.episodes.every=2",
        "data.synthetic.min_images=55",
        "data.synthetic.max_images=65",
    ]
    config = compose(
        RunConfig, ["num_clients=7", "workers=1", *shorter, f"out={tmp_path_factory.mktemp('run')}"]
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        seen = tap(monkeypatch)
        return run_simulation(config, plots=False), seen


def private_tensors(folder):
    for path in folder.path.glob("sites/*/state/*/*.safetensors"):
        if not path.name.startswith("round-0"):  # before training, scale and shift are the shared ones
            yield from tensors.load(path.read_bytes(), 1, path)[1].items()


def everything_sent(seen):
    for exchanged in seen:
        for packet in (exchanged.request, exchanged.reply):
            yield from (packet.weights | packet.statistics).items()


def test_no_dsbn_tensor_is_in_a_message_or_the_bundle(recorded):
    folder, seen = recorded
    private = list(private_tensors(folder))
    names = {name for name, _ in private}
    assert len(names) == 4 * 6  # the stem, two stages of two layers, and a shortcut
    assert sum("shortcut" in name for name in names) == 4

    sent = [*everything_sent(seen), *weights_of(folder).items()]
    assert not names & {name for name, _ in sent}
    # Nor do their values travel under another name: no run of four of them is in any tensor.
    runs = {tensor[:4].numpy().tobytes() for _, tensor in private}
    content = b"".join({tensor.numpy().tobytes() for _, tensor in sent if tensor.dim() in (1, 2, 3)})
    assert not any(run in content for run in runs)


def test_a_hospital_gets_only_the_pool_of_the_others(recorded):
    _, seen = recorded
    summaries = {
        exchanged.client: exchanged.reply.statistics[exchanged.client]
        for exchanged in seen
        if exchanged.kind == protocol.TRAIN and exchanged.request.header.round == 1
    }
    requests = [e for e in seen if e.kind == protocol.TRAIN and e.request.header.round == 2]
    assert len(requests) == len(summaries) == 7
    for exchanged in requests:
        others = [summary_row(summary) for name, summary in summaries.items() if name != exchanged.client]
        torch.testing.assert_close(
            exchanged.request.statistics[exchanged.client], torch.stack(others).mean(0)[None]
        )

    channels = next(iter(summaries.values())).shape[1]
    every_row = [summary_row(s) for e in seen for s in e.reply.statistics.values()]
    for exchanged in seen:
        assert set(exchanged.request.statistics) <= {exchanged.client}
        for bank in exchanged.request.statistics.values():
            assert bank.shape == (1, 2, channels)
            assert not any(torch.allclose(bank[0], row) for row in every_row)


def test_nothing_per_image_is_in_a_message(recorded):
    folder, seen = recorded
    weights = {name: tensor.shape for name, tensor in weights_of(folder).items()}
    channels = weights["/bank"][2]
    for exchanged in seen:
        assert all(weights[name] == tensor.shape for name, tensor in exchanged.reply.weights.items())
        assert all(summary.shape == (4, channels) for summary in exchanged.reply.statistics.values())

    text = "".join(packet.header.model_dump_json() for e in seen for packet in (e.request, e.reply))
    for name in folder.summary()["sites"]:
        header, *rows = (folder.site(name) / scores_name(name, name)).read_text().splitlines()
        columns = header.split(",")
        assert len(rows) >= 10
        for cells in (row.split(",") for row in rows):
            assert cells[columns.index("path")] not in text
            assert cells[columns.index("p_glaucoma")][:14] not in text

    def lengths(value):
        if isinstance(value, list):
            yield len(value)
        for item in value.values() if isinstance(value, dict) else []:
            yield from lengths(item)

    # The only lists in replies are the classes and the fixed grids of candidates.
    assert {n for e in seen for n in lengths(json.loads(e.reply.header.model_dump_json()))} <= {0, 2, 17}


def test_unseen_hospitals_hear_only_of_the_finished_model(recorded):
    folder, seen = recorded
    unseen = folder.roster().unseen
    assert len(unseen) == 2
    assert [e.kind for e in seen if e.client in unseen] == [protocol.SCORE] * 2


def test_a_held_out_site_changes_nothing_that_is_trained(simulate, tmp_path):
    training = {"a": {"benign": 14, "tumour": 14}, "b": {"benign": 16, "tumour": 12}}
    bundles = []
    for seed, held_out in enumerate([{"benign": 9, "tumour": 9}, {"Benign": 3, "abscess": 5, "tumour": 20}]):
        root = write_sites(tmp_path / f"data{seed}", training)
        write_sites(root, {"c": held_out}, seed=10 + seed)
        folder = simulate(tmp_path / f"run{seed}", f"data.path={root}", "num_clients=2", "held_out=[c]")
        bundles.append((weights_of(folder), json.loads((folder.bundle / "bundle.json").read_text())))
    (first, described), (second, described_again) = bundles
    assert identical(first, second)
    for key in ("classes", "decision"):
        assert described[key] == described_again[key]
    assert folder.summary()["sites"]["c"]["images"] == 23
    assert any("5 images of a class that no training site has" in note for note in folder.summary()["notes"])


def test_a_site_below_min_images_sends_no_summary_or_score(simulate, tmp_path, monkeypatch):
    sites = {"a": {"x": 15, "y": 15}, "b": {"x": 15, "y": 15}, "tiny": {"x": 4, "y": 4}}
    seen = tap(monkeypatch)
    folder = simulate(tmp_path / "run", f"data.path={write_sites(tmp_path / 'data', sites)}")
    replies = [e.reply for e in seen if e.client == "tiny"]
    assert any(reply.weights for reply in replies)
    assert not any(reply.statistics or getattr(reply.header, "train_loss", None) for reply in replies)
    site = folder.summary()["sites"]["tiny"]
    assert (site["score"], site["reason"], site["metrics"]) == (None, "too few images", {})


def test_per_site_bank_is_the_papers_form_and_only_on_request(simulate, tmp_path):
    assert weights_of(simulate(tmp_path / "a", "bank=per_site"))["/bank"].shape[:2] == (3, 4)
    assert weights_of(simulate(tmp_path / "b", "method=dcn"))["/bank"].shape[:2] == (1, 2)
