"""Summaries and banks as they travel and are stored: one tensor, with all layers' channels end to end.

A summary has four rows: the mean and deviation of per-image means, and of per-image log-variances.
With `bank=per_site` two more follow, the site's scale and shift. A bank is [sources, 2, channels]
(mean and variance), or [sources, 4, channels] with scale and shift.

Under secure aggregation the server has no summaries, only the sum of their `moments`. It keeps that under
the name `SUM`, and under each contributing site's name the round in which it was made.
"""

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
    """The spread between sites is summed only in the rounds that use it."""
    return ROW + SPREAD * episodes_due(settings, number), sum(layer_widths(model).values())


def moments(summary: Tensor) -> Tensor:
    """A site's terms of the sum: its row, its mean log-variance, and the square of its summary."""
    return torch.cat([summary_row(summary).double(), summary[2:3].double(), summary.double().square()])


def summed(total: Tensor, sites: list[str], number: int) -> dict[str, Tensor]:
    """What stands in the place of these sites' summaries, given the sum of their moments."""
    return {SUM: total} | {site: torch.tensor(number) for site in sites}


def is_summed(summaries: dict[str, Tensor]) -> bool:
    return SUM in summaries and summaries[SUM].dtype == torch.float64


def contributors(summaries: dict[str, Tensor]) -> list[str]:
    return sorted(summaries.keys() - ({SUM} if is_summed(summaries) else set()))


def episode_summaries(summaries: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """The summaries themselves or, of a sum, as many invented ones with the same mean and spread.

    Each channel is drawn on its own, as a sum cannot tell which channels move together between sites.
    """
    if not is_summed(summaries):
        return summaries
    if len(summaries[SUM]) == ROW:
        return {}
    count = len(contributors(summaries))
    mean = summaries[SUM] / count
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
        self.sites, self.kind = contributors(summaries), kind
        self.summed_in = int(summaries[self.sites[0]]) if is_summed(summaries) else None
        known = [summaries[site] for site in self.sites if self.summed_in is None]
        rows = [torch.cat([summary_row(summary[:4]), summary[4:]]) for summary in known]
        self.rows = torch.stack(rows) if rows else torch.empty(0)
        self._total = self.rows.double().sum(0) if self.summed_in is None else summaries[SUM][:ROW]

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
        return {} if self.summed_in is None else summed(self._total, self.sites, self.summed_in)

    def sent_to(self, sites: list[str], *, whole: bool = False) -> dict[str, Tensor]:
        """A client's banks, by site. Unless they are `whole`, each leaves that site out.

        A site whose row is in a sum gets that, and leaves itself out.
        """
        if self.summed_in is not None and not whole and sites[0] in self.sites:
            return self.as_sum()
        return {site: rows for site in sites if (rows := self.without(None if whole else site)) is not None}
