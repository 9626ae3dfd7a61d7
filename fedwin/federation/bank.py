"""Summaries and banks as they travel and are stored: one tensor, with all layers' channels end to end.

A summary has four rows: the mean and deviation of per-image means, and of per-image log-variances.
With `bank=per_site` two more follow, the site's scale and shift. A bank is [sources, 2, channels]
(mean and variance), or [sources, 4, channels] with scale and shift.
"""

import torch
from torch import Tensor, nn

from fedwin.nn import conditioned_layers, set_bank, summary_row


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


class Bank:
    """The rows of the sites that sent `summaries`, pooled or one by one, as `kind` says."""

    def __init__(self, summaries: dict[str, Tensor], kind: str) -> None:
        self.sites = sorted(summaries)
        self.kind = kind
        rows = [torch.cat([summary_row(summaries[site][:4]), summaries[site][4:]]) for site in self.sites]
        self.rows = torch.stack(rows) if rows else torch.empty(0)
        self._total = self.rows.double().sum(0)

    def without(self, site: str | None = None) -> Tensor | None:
        """The bank of every site but this one, or None if there is no other."""
        others = [index for index, name in enumerate(self.sites) if name != site]
        if not others:
            return None
        if self.kind == "per_site":
            return self.rows[others]
        total = self._total - self.rows[self.sites.index(site)] if site in self.sites else self._total
        return (total / len(others)).float()[None]
