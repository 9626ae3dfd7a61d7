"""Meta-episodes: the server fits DCN's standardisation auto-encoders from summaries alone (DCN Eq. 6-9).

In each, one site is the meta-target and the others are the meta-source. Per-image moments are drawn
from the target's summary, and the auto-encoders learn to recover the target's statistics from them.
"""

import torch
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.federation.bank import Bank, layer_widths
from fedwin.federation.tensors import Tensors
from fedwin.nn import conditioned_layers, draw_shift, standardisation_error, summary_row, widen


def run_episodes(model: nn.Module, summaries: Tensors, keys: MethodConfig, seed: int) -> float:
    """Train the model's standardisers in place on two summaries or more, and return the mean loss."""
    generator = torch.Generator().manual_seed(seed)
    bank = Bank(summaries, keys.bank)
    standardisers = nn.ModuleList(layer.unseen.standardiser for layer in conditioned_layers(model).values())
    optimiser = torch.optim.Adam(standardisers.parameters(), keys.episodes.lr, fused=True)
    total = 0.0
    for _ in range(keys.episodes.steps):
        target = bank.sites[int(torch.randint(len(bank.sites), (), generator=generator))]
        source = bank.without(target)
        assert source is not None
        loss = episode_loss(model, summaries[target], source, keys, generator)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item()
    return total / keys.episodes.steps


def episode_loss(
    model: nn.Module, summary: Tensor, source: Tensor, keys: MethodConfig, generator: torch.Generator
) -> Tensor:
    """The error of the statistics inferred for images drawn from `summary`, given the bank `source`.

    The training sites differ less than an unseen one may, so each image moves, with its target, by a
    random shift of strength `episodes.widen`.
    """
    count, channels = keys.episodes.images, summary.shape[1]
    normal = torch.randn(2, count, channels, generator=generator)
    mean, var = summary[0] + summary[1] * normal[0], (summary[2] + summary[3] * normal[1]).exp()
    target_mean, target_var = summary_row(summary[:4])
    shift = draw_shift(count, channels, keys.episodes.widen, generator)
    mean, var = widen(mean, var, shift, target_var)
    target_mean, target_var = widen(target_mean, target_var, shift)

    widths = list(layer_widths(model).values())
    columns = (part.split(widths, dim=-1) for part in (mean, var, source[:, 0], source[:, 1]))
    layers = conditioned_layers(model).values()
    inferred = [layer.unseen.standardiser(*inputs) for layer, *inputs in zip(layers, *columns, strict=True)]
    inferred_mean, inferred_var = (torch.cat(parts, dim=-1) for parts in zip(*inferred, strict=True))
    return standardisation_error(inferred_mean, inferred_var, target_mean, target_var, keys.dcn.scale_free)
