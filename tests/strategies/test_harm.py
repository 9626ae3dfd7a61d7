"""A harmful or missing site does not go unnoticed."""

import dataclasses

import pytest
import torch
from safetensors.torch import save_file
from support import tap, weights_of, write_sites

import fedwin
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.models.small import SmallNet
from fedwin.strategies.checks import outsized_updates

SITE = "hospital_02"


def unanswered(exchanged):
    header = exchanged.reply.header.model_copy(update={"nonce": "stale"})
    return dataclasses.replace(exchanged.reply, header=header)


def with_site(exchanged, **changes):
    header, name = exchanged.reply.header, exchanged.client
    return protocol.Packet(
        header.model_copy(update={"sites": {name: header.sites[name].model_copy(update=changes)}})
    )


@pytest.mark.parametrize("kind", [protocol.TUNE, protocol.SCORE])
def test_the_last_steps_need_a_quorum_too(simulate, tmp_path, monkeypatch, kind):
    with monkeypatch.context() as patch:
        tap(patch, lambda one: unanswered(one) if (one.client, one.kind) == (SITE, kind) else None)
        with pytest.raises(UserError, match=rf"(?s)has 2 usable replies.*{SITE}.*resume="):
            simulate(tmp_path / "all", "method=fedavg", "min_sites=3", "rounds=1")
        card = (simulate(tmp_path / "any", "method=fedavg", "rounds=1").bundle / "MODEL_CARD.md").read_text()
        assert (f"No image was scored at `{SITE}`" in card) == (kind == protocol.SCORE)
    assert fedwin.run(resume=tmp_path / "all").summary["sites"][SITE]["images"] > 0


@pytest.mark.parametrize(("third", "selected"), [(1.0, 3), (0.9, 2)])
def test_rounds_are_compared_at_the_same_sites(simulate, tmp_path, monkeypatch, third, selected):
    """The weak site misses round 2, in which the others score 1."""

    def rescore(one):
        if one.kind != protocol.VALIDATE:
            return None
        number = one.request.header.round
        if (one.client, number) == (SITE, 2):
            return unanswered(one)
        score = 0.5 if one.client == SITE else (0.95, 1.0, third)[number - 1]
        return with_site(
            one, unseen=dataclasses.replace(one.reply.header.sites[one.client].unseen, score=score)
        )

    tap(monkeypatch, rescore)
    assert (
        simulate(tmp_path, "method=fedavg", "rounds=3", "select=best").summary()["selected_round"] == selected
    )


def test_an_outsized_update_on_three_numbers():
    start, images = {"w": torch.tensor([3.0, 0.0])}, dict.fromkeys("abc", 10)
    model = torch.nn.ParameterDict({"w": torch.full([2], 99.0), "held": torch.tensor([4.0])})

    def rejected(step, images):
        moves = {"a": 0.1, "b": 0.5, "c": step}
        updates = {name: {"w": start["w"] + torch.tensor([move, 0])} for name, move in moves.items()}
        return [*outsized_updates(updates, start, model, images)]

    assert rejected(6.1, images) == ["c"]  # over the model's 5, and over 20 x 0.3
    assert rejected(5.9, images) == rejected(6.1, images | {"c": 11}) == []


def test_a_scaled_update_is_rejected(simulate, tmp_path, monkeypatch):
    def scale(one):
        if (one.client, one.kind) != (SITE, protocol.TRAIN):
            return None
        return dataclasses.replace(one.reply, weights={k: 1000 * v for k, v in one.reply.weights.items()})

    tap(monkeypatch, scale)
    [note] = simulate(tmp_path, "method=fedavg", "rounds=1").summary()["notes"]
    assert note.startswith(f"Round 1 goes on without {SITE}: its update's norm is")


@pytest.mark.parametrize("secure", [False, True])
def test_a_head_that_starts_at_zero_is_not_taken_for_harm(simulate, tmp_path, secure):
    """Warm-up gives a site with one batch a rate of zero, so the third moves infinitely further."""
    save_file(
        {name: tensor for name, tensor in SmallNet(2, [8, 8, 12]).state_dict().items() if "head" not in name},
        start := tmp_path / "start.safetensors",
    )
    few, many = {"ill": 3, "well": 3}, {"ill": 9, "well": 9}
    root = write_sites(tmp_path / "data", {"a": few, "b": few, "c": many})
    keys = [f"data.path={root}", f"model.pretrained={start}", "model.tune=head", "train.batch_size=6"]
    keys += ["method=fedavg", "rounds=1", "train.warmup=0.1", f"privacy.secure_aggregation={secure}"]
    folder = simulate(tmp_path / "run", *keys)
    assert not [note for note in folder.summary()["notes"] if "norm" in note]
    assert weights_of(folder)["head.weight"].any()


def test_a_finite_divergence_is_noted_once(simulate, tmp_path):
    notes = simulate(tmp_path, "method=fedavg", "train.optimizer=sgd", "train.lr=1000").summary()["notes"]
    assert sum("training has diverged. Lower train.lr" in note for note in notes) == 1


def describing(monkeypatch, **facts):
    tap(
        monkeypatch,
        lambda one: with_site(one, **facts) if (one.client, one.kind) == (SITE, protocol.DESCRIBE) else None,
    )


def test_a_count_that_decides_the_average_is_noted(simulate, tmp_path, monkeypatch):
    describing(monkeypatch, train_images=10**9)
    [note] = simulate(tmp_path, "method=fedavg", "rounds=1").summary()["notes"]
    assert note.startswith(f"{SITE} reports 1,000,000,000 training images") and "weighting=equal" in note


def test_synthetic_and_real_sites_do_not_mix(simulate, tmp_path, monkeypatch):
    describing(monkeypatch, synthetic=False)
    with pytest.raises(UserError, match="hospital_01, hospital_03 would train on synthetic images"):
        simulate(tmp_path)
