"""`sites_per_round` and `patience`: who trains, when a run ends, which round is kept, and resuming."""

import dataclasses
import logging
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import identical, tap, weights_of

from fedwin.configs.compose import compose
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.methods.scaffold import CONTROL
from fedwin.store.checkpoint import Measurement, Snapshot, load_checkpoint
from fedwin.strategies import rounds
from fedwin.strategies.progress import RoundLog
from fedwin.strategies.selection import Selection, sample
from fedwin.workflows.run import run_simulation

SITES = list("abcde")


def interrupted_and_resumed(simulate, out, monkeypatch, after, *keys):
    write = rounds.write_metrics

    def interrupt(folder, state):
        if state.latest.round == after:
            raise KeyboardInterrupt
        write(folder, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounds, "write_metrics", interrupt)
        simulate(out, *keys)
    return run_simulation(compose_run(RunConfig, {"resume": str(out)}), plots=False)


def test_sites_are_drawn_evenly_by_the_seed_and_an_absent_one_has_a_stand_in():
    config = RunConfig(sites_per_round=2)
    draws = [sample(config, number, SITES, SITES) for number in range(500)]
    assert {len(set(drawn)) for drawn in draws} == {2}
    assert all(160 < count < 240 for count in Counter(site for drawn in draws for site in drawn).values())
    assert sorted(sample(config, 7, SITES[::-1], SITES)) == draws[7]
    assert [sample(RunConfig(sites_per_round=2, seed=1), n, SITES, SITES) for n in range(9)] != draws[:9]
    absent, other = draws[7]
    stood_in = sample(config, 7, SITES, set(SITES) - {absent})
    assert len(stood_in) == 2 and other in stood_in and absent not in stood_in


def test_the_drawn_sites_train_and_fill_the_bank_and_all_validate(simulate, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    folder = simulate(tmp_path, "num_clients=4", "sites_per_round=2", "rounds=1")
    trained = {e.client for e in seen if e.kind == protocol.TRAIN}
    states = {e.client: e.request.header.state_round for e in seen if e.kind == protocol.VALIDATE}
    assert (len(trained), len(states)) == (2, 4)
    assert set(load_checkpoint(tmp_path).latest.summaries) == trained
    assert states == {site: 1 if site in trained else None for site in states}  # the others calibrate anew
    summary = folder.summary()
    assert all(site["score"] is not None for site in summary["sites"].values())
    [note] = [note for note in summary["notes"] if "without" in note or "had not trained" in note]
    assert ", ".join(sorted(states.keys() - trained)) in note


@pytest.mark.parametrize("method", ["fedwin", "ga"])
def test_a_sampled_run_resumes_to_the_same_bits(simulate, tmp_path, monkeypatch, method):
    keys = (f"method={method}", "sites_per_round=2", "rounds=3", "select=last")
    resumed = interrupted_and_resumed(simulate, tmp_path / "cut", monkeypatch, 1, *keys)
    assert identical(weights_of(resumed), weights_of(simulate(tmp_path / "whole", *keys)))


def test_scaffolds_control_stays_the_mean_of_all_sites_own(simulate, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    keys = ("method=scaffold", "sites_per_round=1", "rounds=3", "weighting=equal")
    interrupted_and_resumed(simulate, tmp_path, monkeypatch, 2, *keys)
    changes = [e.reply.terms[CONTROL]["head.bias"] for e in seen if e.kind == protocol.TRAIN]
    assert len(changes) == 3
    control = load_checkpoint(tmp_path).latest.tensors[f"{CONTROL}/head.bias"]
    torch.testing.assert_close(control, sum(changes) / 3)  # three sites, each of which starts from zero


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["sites_per_round=4"], "more than the 3 training sites"),
        (["sites_per_round=1"], "its bank pools a round's sites"),
        (["sites_per_round=2", "min_sites=3"], "min_sites=3 is more than sites_per_round=2"),
    ],
)
def test_a_draw_that_cannot_work_is_refused_before_the_start(simulate, tmp_path, keys, cause):
    with pytest.raises(UserError, match=cause):
        simulate(tmp_path / "run", *keys)
    assert not (tmp_path / "run").exists()


def played(scores, **keys):
    """The last round and the kept one, of a run whose one site gives these scores."""
    config, history, best = RunConfig(rounds=len(scores), **keys), [], Snapshot(round=0, weights={})
    for number, score in enumerate(scores, 1):
        history.append(Measurement(number, "a", "unseen", "auc", score))
        selection, latest = Selection(config, history, "auc"), Snapshot(round=number, weights={}, score=score)
        best = latest if selection.replaces(latest, best) else best
        if number >= selection.last_round(number):
            return number, best.round


def test_stopping_by_hand():
    scores = [0.5, 0.9, 0.6, 0.7, 0.65, 0.6, 1.0, 1.0]
    assert played(scores, patience=3, select="best") == (5, 2)
    assert played(scores, patience=3, select="late") == (5, 4)
    assert played(scores, patience=3, select="last") == (5, 5)
    assert played([0.5] * 8, patience=2, select="best") == (3, 3)  # to equal is not to improve
    assert played([0.9, None, None, 0.5, 0.6, 1.0], patience=2, select="best") == (5, 1)
    assert played([None] * 4, patience=1) == (4, 4)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=24), st.integers(1, 8))
def test_late_keeps_the_best_of_the_last_quarter_of_the_rounds_that_ran(scores, patience):
    last, kept = played(scores, patience=patience, select="late")
    assert kept == max(range(last - last // 4, last + 1), key=lambda number: (scores[number - 1], number))


@pytest.mark.parametrize("after", [2, 3])
def test_a_resumed_run_stops_where_it_would_have(simulate, tmp_path, monkeypatch, after):
    def rescore(exchanged):
        if exchanged.kind != protocol.VALIDATE:
            return None
        header = exchanged.reply.header
        site, score = header.sites[exchanged.client], 1 / exchanged.request.header.round
        site = site.model_copy(update={"unseen": dataclasses.replace(site.unseen, score=score)})
        return protocol.Packet(header.model_copy(update={"sites": {exchanged.client: site}}))

    tap(monkeypatch, rescore)
    keys = ("method=fedavg", "rounds=9", "patience=2", "select=best")
    summary = interrupted_and_resumed(simulate, tmp_path, monkeypatch, after, *keys).summary()
    assert (summary["last_round"], summary["selected_round"]) == (3, 1)


@pytest.mark.parametrize(
    ("moments", "said"),
    [
        ([0, 9, 9, 13, 13, 20, 20], "Round 2 took 4.0 s, so the rest should take about 36 s."),
        ([0, 60, 60, 70, 70, 80, 80], "Round 1 took 60.0 s, so the rest should take about 10 min."),
    ],
)
def test_the_time_left_is_said_once_and_not_from_a_short_first_round(caplog, moments, said):
    log = RoundLog(compose(RunConfig, ["rounds=10"]), "auc", 0, iter(moments).__next__)
    with caplog.at_level(logging.INFO, "fedwin"):
        for number in (1, 2, 3):
            log.ended(number, 0.5, None)
    assert [text for text in caplog.messages if "took" in text] == [said]
