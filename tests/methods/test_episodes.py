import copy
import dataclasses

import pytest
import torch

from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, open_federation, to_tensor
from fedwin.federation.bank import Bank, by_layer, layer_widths, load_bank
from fedwin.federation.episodes import moment_spread, run_episodes
from fedwin.methods import build_method, build_model
from fedwin.nn import (
    Conditioning,
    FedWinNorm2d,
    record_conditioning,
    set_view,
    standardisation_error,
    summary_row,
)
from fedwin.store.checkpoint import load_checkpoint

SITES = 5


@pytest.fixture(scope="module")
def trained(simulate, tmp_path_factory):
    """A model trained with no episodes, from a poor w, and its sites' summaries."""
    folder = simulate(
        tmp_path_factory.mktemp("run"),
        f"num_clients={SITES}",
        "method.episodes.every=0",
        "method.dcn.start_weight=0.2",
    )
    config, state = folder.config(), load_checkpoint(folder.path)
    model = build_model(Plan.of(config, state.classes), build_method(config.method))
    model.load_state_dict(state.latest.weights, strict=False)
    return config, model, state.latest.summaries


def test_episodes_lower_the_error_at_a_site_left_out_of_them(trained):
    """The error is measured on the left-out site's own images, not on moments drawn from its summary."""
    config, model, summaries = trained
    keys = dataclasses.replace(
        config.method, episodes=dataclasses.replace(config.method.episodes, steps=150, lr=0.01)
    )
    sites = open_federation(config.data, seed=config.seed, num_clients=SITES, held_out=[]).train

    @torch.no_grad()
    def error(model, name, bank):
        load_bank(model, bank)
        set_view(model, "unseen")
        with record_conditioning(model.eval()) as seen:
            model(to_tensor(sites[name].images(Preprocessing.of(config.data)), torch.device("cpu")))
        # The stem's input is the same in both views, so there the site's summary is the truth.
        stem = next(iter(layer_widths(model)))
        source, truth = (
            by_layer(layer_widths(model), rows)[stem] for rows in (bank, summary_row(summaries[name]))
        )
        inferred = model.get_submodule(stem).unseen.standardiser(
            seen[stem].mean, seen[stem].var, *source.unbind(1)
        )
        return standardisation_error(*inferred, *truth).item()

    before, after = [], []
    for name in summaries:
        others = {site: summary for site, summary in summaries.items() if site != name}
        bank, fitted = Bank(others, "pooled").without(None), copy.deepcopy(model)
        run_episodes(fitted, others, keys, seed=0)
        before.append(error(model, name, bank))
        after.append(error(fitted, name, bank))
    assert sum(after) < 0.9 * sum(before)


def test_episodes_change_the_standardisers_and_nothing_else(trained):
    config, model, summaries = trained
    fitted = copy.deepcopy(model)
    run_episodes(fitted, summaries, config.method, seed=0)
    changed = [
        name for name, tensor in fitted.state_dict().items() if not tensor.equal(model.state_dict()[name])
    ]
    assert changed
    assert all("standardiser" in name for name in changed)


def test_episodes_run_every_so_many_rounds(simulate, tmp_path):
    history = load_checkpoint(simulate(tmp_path, "rounds=5").path).history
    assert [row.round for row in history if row.metric == "episode_loss"] == [2, 4]


def test_the_spread_joins_that_between_sites_and_that_within():
    summaries = {"a": torch.tensor([[0.0], [1], [5], [2]]), "b": torch.tensor([[4.0], [1], [5], [2]])}
    assert moment_spread(summaries).tolist() == [[3], [2]]


@pytest.mark.parametrize("start", [0.2, 0.8])
def test_w_comes_from_the_summaries_and_not_from_its_start(start):
    """The first two channels differ between sites far more than within them, and the others not at all."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(FedWinNorm2d(4, conditioning=Conditioning(start_weight=start)))
    within, apart = torch.full((4,), 0.1), torch.tensor([0.5, 0.5, 0, 0])
    summaries = {str(k): torch.stack([k * apart, within, k * apart, within]) for k in (-1, 0, 1)}
    config = compose(RunConfig)
    for number in range(config.rounds // config.method.episodes.every):
        run_episodes(model, summaries, config.method, seed=number)
    moments = torch.tensor([[0.5, 0.5, 0.1, 0.1]]), torch.ones(1, 4)
    standardiser = model[0].unseen.standardiser
    weight = standardiser.weigh(standardiser.distance(*moments, torch.zeros(1, 4), torch.ones(1, 4)))[0, 0]
    assert weight[:2].min() > 0.85 and weight[2:].min() > 0.55 and weight[2:].max() < weight[:2].min() - 0.05
