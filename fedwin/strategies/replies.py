"""Why a site's reply cannot be used."""

from collections.abc import Collection

import torch

from fedwin import __version__
from fedwin.federation.aggregators import Terms
from fedwin.federation.protocol import DataReport, Evaluation
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.release import compatible
from fedwin.tasks.metrics import LABELS, largest

LARGEST_STATISTIC = 1e30  # sums of such values still fit in float32
LARGEST_COUNT = 10**9


def description_problem(description: DataReport, sites: list[str] | None) -> str | None:
    """Without `sites`, it may describe any one."""
    if not compatible(description.version):
        return f"it runs fedwin {description.version!r}, and the server {__version__}"
    if sites is None:
        return None if len(description.sites) == 1 else "it does not describe one site"
    return None if sorted(description.sites) == sorted(sites) else "it describes another site"


def terms_problem(terms: Terms, expected: Terms) -> str | None:
    if terms.keys() != expected.keys():
        return f"it did not send the method's terms, which are {sorted(expected)}"
    problems = ((name, mismatch(terms[name], expected[name])) for name in expected)
    return next((f"in its {name}, {problem}" for name, problem in problems if problem), None)


def summaries_problem(summaries: Tensors, sites: list[str], shape: tuple[int, int]) -> str | None:
    for site, summary in summaries.items():
        if site not in sites:
            return "it sent a summary for a site that is not its own"
        if summary.shape != shape or summary.dtype != torch.float32:
            return f"its summary is {summary.dtype} {list(summary.shape)}, not float32 {list(shape)}"
        variance = (summary[2] + summary[3] ** 2 / 2).exp() + summary[1] ** 2
        if not (summary.abs().max() < LARGEST_STATISTIC and variance.max() < LARGEST_STATISTIC):
            return "its summary holds NaN or infinity"
        if (summary[[1, 3]] < 0).any():
            return "its summary holds a negative deviation"
    return None


def evaluation_problem(evaluation: Evaluation, sites: list[str], layers: Collection[str] = ()) -> str | None:
    if sorted(evaluation.sites) != sorted(sites):
        return "it sent scores for a site that is not its own"
    for site in evaluation.sites.values():
        if any(layer not in layers or not 0 <= value <= 1.001 for layer, value in site.own_weight.items()):
            return "it sent a DCN weight outside 0 to 1, or for an unknown layer"
        for scores in filter(None, (site.site, site.unseen)):
            values = [("", scores.score), ("", scores.patient_score), *scores.metrics.items()]
            if not all(0 <= (value or 0) <= min(largest(name), LARGEST_COUNT) for name, value in values):
                return "it sent a score outside 0 to 1"
            counted = 0 <= (scores.patients or 0) <= scores.images <= LARGEST_COUNT
            if not counted or abs(scores.loss or 0) > LARGEST_STATISTIC:
                return "it sent an impossible count or loss"
            if any(name.partition("/")[0] not in LABELS for name in scores.metrics):
                return "it sent an unknown metric"
        if site.tuning and (problem := site.tuning.problem()):
            return problem
    return None
