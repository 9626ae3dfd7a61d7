"""Summaries and banks as they travel and are stored: one tensor, with all layers' channels end to end.

A summary has four rows: the mean and deviation of per-image means, and of per-image log-variances.
With `bank=per_site` two more follow, the site's scale and shift. A bank is [sources, 2, channels]
(mean and variance), or [sources, 4, channels] with scale and shift.

Under secure aggregation the server has no summaries, only the sum of their `moments`: a `SummedRows`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.errors import UserError
from fedwin.nn import conditioned_layers, set_bank, summary_row

SUM = "/sum"  # no site's folder has such a name
ROW, SPREAD = 2, 5  # how many of the moments make the bank, and how many more the episodes need


def layer_widths(model: nn.Module) -> dict[str, int]:
    return {name: len(layer.unseen.weight) for name, layer in conditioned_layers(model).items()}


def by_layer(widths: dict[str, int], tensor: Tensor) -> dict[str, Tensor]:
    parts = tensor.split(list(widths.values()), dim=-1)
    return {name: part.contiguous() for name, part in zip(widths, parts, strict=True)}


def summary_shape(model: nn.Module, kind: str) -> tuple[int, int]:
    return {"pooled": 4, "per_site": 6}[kind], sum(layer_widths(model).values())


def joined_summary(model: nn.Module, layers: dict[str, Tensor], kind: str) -> Tensor:
    """The summary that travels, from each layer's, for the site to which the model is turned."""
    conditioned = conditioned_layers(model)
    summary = torch.cat([layers[name] for name in conditioned], dim=1)
    if kind == "per_site":
        norms = [layer.site.current for layer in conditioned.values()]
        affine = torch.cat([torch.stack([norm.weight, norm.bias]) for norm in norms], dim=1)
        summary = torch.cat([summary.cpu(), affine.detach().cpu()])
    return summary.float().cpu()


def load_bank(model: nn.Module, bank: Tensor | None) -> None:
    set_bank(model, None if bank is None else by_layer(layer_widths(model), bank))


def episodes_due(settings: MethodConfig, number: int) -> bool:
    every = settings.episodes.every
    return bool(every and number and number % every == 0 and settings.dcn.standardise)


def moments_shape(model: nn.Module, settings: MethodConfig, number: int) -> tuple[int, int]:
    """The shape of a round's sum. The spread between sites is summed only in the rounds that use it."""
    return ROW + SPREAD if episodes_due(settings, number) else ROW, sum(layer_widths(model).values())


def moments(summary: Tensor) -> Tensor:
    """A site's terms of the sum: its row, its mean log-variance, and the square of its summary."""
    return torch.cat([summary_row(summary).double(), summary[2:3].double(), summary.double().square()])


class SummedRows(NamedTuple):
    """What stands in the place of these sites' summaries: the sum of their moments, made in that round."""

    total: Tensor
    sites: list[str]
    round: int

    @classmethod
    def read(cls, summaries: dict[str, Tensor]) -> "SummedRows | None":
        """Undo `tensors`. It gives None for summaries by site, which are float32 whatever their names."""
        if SUM not in summaries or summaries[SUM].dtype != torch.float64:
            return None
        sites = sorted(summaries.keys() - {SUM})
        return cls(summaries[SUM], sites, int(summaries[sites[0]]) if sites else 0)

    def tensors(self) -> dict[str, Tensor]:
        """As it travels and is stored: the total under `SUM`, and the round under each site's name."""
        return {SUM: self.total} | {site: torch.tensor(self.round) for site in self.sites}


def is_summed(summaries: dict[str, Tensor]) -> bool:
    return SummedRows.read(summaries) is not None


def contributors(summaries: dict[str, Tensor]) -> list[str]:
    return summed.sites if (summed := SummedRows.read(summaries)) else sorted(summaries)


def total_of(statistics: dict[str, Tensor]) -> Tensor:
    """The sum of the sites' statistics, added in the order of their names unless it came as a sum."""
    if summed := SummedRows.read(statistics):
        return summed.total
    return sum((statistics[site] for site in sorted(statistics)), torch.zeros((), dtype=torch.float64))


def episode_summaries(summaries: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """The summaries themselves or, of a sum, as many invented ones with the same mean and spread.

    Each channel is drawn on its own, as a sum cannot tell which channels move together between sites.
    """
    if (summed := SummedRows.read(summaries)) is None:
        return summaries
    if len(summed.total) == ROW:
        return {}
    count = len(summed.sites)
    mean = summed.total / count
    centre, squares = mean[[0, ROW]], mean[ROW + 1 :]
    between, within = (squares[[0, 2]] - centre.square()).clamp(min=0).sqrt(), squares[[1, 3]].sqrt()
    draws = torch.randn(count, *centre.shape, generator=torch.Generator().manual_seed(seed)).double()
    draws = (draws - draws.mean(0)) / draws.std(0, correction=0)
    return {
        str(index): torch.stack([centre + between * draw, within], 1).flatten(0, 1).float()
        for index, draw in enumerate(draws)
    }


def others_bank(total: Tensor, own: Tensor, sites: int) -> Tensor:
    """The pool of the other sites, from the sum of all rows and a site's own."""
    mean, var = (total - own) / (sites - 1)
    return torch.stack([mean, var.clamp(min=0)]).float()[None]


class Bank:
    """The rows of the sites that sent `summaries`, pooled or one by one, as `kind` says."""

    def __init__(self, summaries: dict[str, Tensor], kind: str) -> None:
        self.sites, self.kind, summed = contributors(summaries), kind, SummedRows.read(summaries)
        self.summed_in = summed.round if summed else None
        known = [] if summed else [summaries[site] for site in self.sites]
        rows = [torch.cat([summary_row(summary[:4]), summary[4:]]) for summary in known]
        self.rows = torch.stack(rows) if rows else torch.empty(0)
        self._total = summed.total[:ROW] if summed else self.rows.double().sum(0)

    def without(self, site: str | None = None) -> Tensor | None:
        """The bank of every site but this one, or None if there is no other."""
        others = [index for index, name in enumerate(self.sites) if name != site]
        if not others:
            return None
        if self.kind == "per_site":
            return self.rows[others]
        if site in self.sites and self.summed_in is not None:
            raise UserError("This method needs one site's row of the bank, which secure aggregation hides.")
        total = self._total - self.rows[self.sites.index(site)] if site in self.sites else self._total
        return (total / len(others)).float()[None]

    def as_sum(self) -> dict[str, Tensor]:
        """The sum of the rows and whose they are, from which each site makes its own bank. Empty if none."""
        return {} if self.summed_in is None else SummedRows(self._total, self.sites, self.summed_in).tensors()

    def sent_to(self, sites: list[str], *, whole: bool = False) -> dict[str, Tensor]:
        """A client's banks, by site. Unless they are `whole`, each leaves that site out.

        A site whose row is in a sum gets that, and leaves itself out.
        """
        if self.summed_in is not None and not whole and sites[0] in self.sites:
            return self.as_sum()
        return {site: rows for site in sites if (rows := self.without(None if whole else site)) is not None}
