"""What the server does for DCN layers after each combination: it pools the bank and holds meta-episodes.

Episodes fit DCN's standardisation auto-encoders from the sites' summaries alone (DCN Eq. 6-9). In each, one
site is the meta-target and the others are the meta-source. Per-image moments are drawn from the target's
summary, and the auto-encoders learn to recover the target's statistics from them.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.federation.bank import Bank, by_layer, episode_summaries, episodes_due, layer_widths
from fedwin.federation.rounds import ServerRound, State, copies
from fedwin.federation.tensors import Tensors
from fedwin.nn import conditioned_layers, draw_shift, gated_layers, standardisation_error, summary_row, widen
from fedwin.seeding import derive_seed

REACH = 3.5  # of an episode's shift, in spreads: where sites do not differ, the best constant w is then 0.8
LARGEST_LOG_SHIFT = 10.0  # a channel that is dead in some images has a spread that would overflow a variance


def conditioned(state: State, bank: Bank, keys: MethodConfig, server: ServerRound) -> State:
    """The state with its inserted layers pointed at the bank, after any episodes that are due."""
    state = replace(state, weights=state.weights | _references(server.model, bank))
    if not episodes_due(keys, server.number):
        return state
    sites = episode_summaries(state.summaries, derive_seed(server.config.seed, "sites", server.number))
    if not sites:
        return state
    server.model.load_state_dict(state.weights, strict=False)
    seed = derive_seed(server.config.seed, "episodes", server.number)
    server.record("episode_loss", run_episodes(server.model, sites, keys, seed))
    return replace(state, weights=copies(server.model.state_dict(), state.weights))


def _references(model: nn.Module, bank: Bank) -> Tensors:
    """Each inserted layer's reference: the pool of all sites, which tells a site no more than its bank."""
    gated = gated_layers(model)
    if not gated or (pool := bank.without()) is None:
        return {}
    rows = by_layer(layer_widths(model), pool[:, :2].mean(0))
    return {f"{name}.reference": rows[f"{name}.norm"] for name in gated if f"{name}.norm" in rows}


def run_episodes(model: nn.Module, summaries: Tensors, keys: MethodConfig, seed: int) -> float:
    """Train the model's standardisers in place on two summaries or more, and return the mean loss."""
    generator = torch.Generator().manual_seed(seed)
    bank = Bank(summaries, keys.bank)
    standardisers = nn.ModuleList(layer.unseen.standardiser for layer in conditioned_layers(model).values())
    optimiser = torch.optim.Adam(standardisers.parameters(), keys.episodes.lr, fused=True)
    spread = moment_spread(summaries) if keys.episodes.shift == "spread" else None
    total = 0.0
    for _ in range(keys.episodes.steps):
        target = bank.sites[int(torch.randint(len(bank.sites), (), generator=generator))]
        source = bank.without(target)
        assert source is not None
        loss = episode_loss(model, summaries[target], source, keys, generator, spread)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item()
    return total / keys.episodes.steps


def moment_spread(summaries: Tensors) -> Tensor:
    """The deviation of per-image means and log-variances, between and within sites together: [2, C]."""
    sites = torch.stack([summaries[name] for name in sorted(summaries)]).double()
    return (sites[:, [0, 2]].var(0) + sites[:, [1, 3]].square().mean(0)).sqrt().float()


def episode_loss(
    model: nn.Module,
    summary: Tensor,
    source: Tensor,
    keys: MethodConfig,
    generator: torch.Generator,
    spread: Tensor | None = None,
) -> Tensor:
    """The error of the statistics inferred for images drawn from `summary`, given the bank `source`.

    The training sites differ less than an unseen one may, so each image moves, with its target, by a
    random shift of strength `episodes.widen`: in units of `spread` if given, or else of a fixed size.
    """
    count, channels = keys.episodes.images, summary.shape[1]
    normal = torch.randn(2, count, channels, generator=generator)
    mean, var = summary[0] + summary[1] * normal[0], (summary[2] + summary[3] * normal[1]).exp()
    target_mean, target_var = summary_row(summary[:4])
    if spread is None:
        shift, unit_var = draw_shift(count, channels, keys.episodes.widen, generator), target_var
    else:
        reach = REACH * keys.episodes.widen * torch.rand(count, 1, generator=generator)
        shift = reach * spread[:, None] * torch.randn(2, count, channels, generator=generator)
        shift[1].clamp_(-LARGEST_LOG_SHIFT, LARGEST_LOG_SHIFT)
        unit_var = torch.ones(channels)
    mean, var = widen(mean, var, shift, unit_var)
    target_mean, target_var = widen(target_mean, target_var, shift, unit_var)

    widths = list(layer_widths(model).values())
    columns = (part.split(widths, dim=-1) for part in (mean, var, source[:, 0], source[:, 1]))
    layers = conditioned_layers(model).values()
    inferred = [layer.unseen.standardiser(*inputs) for layer, *inputs in zip(layers, *columns, strict=True)]
    inferred_mean, inferred_var = (torch.cat(parts, dim=-1) for parts in zip(*inferred, strict=True))
    return standardisation_error(inferred_mean, inferred_var, target_mean, target_var, keys.dcn.scale_free)
