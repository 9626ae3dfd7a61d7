"""Why a reply cannot be used: it is malformed, or it would harm the model if it were believed."""

from collections.abc import Collection, Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from fedwin import __version__
from fedwin.configs.schema import RunConfig
from fedwin.federation.aggregators import Terms, norm, update_norm
from fedwin.federation.bank import ROW
from fedwin.federation.concerns import DIVERGED, NOT_FINITE
from fedwin.federation.protocol import DataReport, Evaluation, compatible
from fedwin.federation.rounds import ServerRound
from fedwin.federation.secure.messages import Breach
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.store.checkpoint import Measurement
from fedwin.tasks.metrics import LABELS, is_possible

LARGEST_STATISTIC = 1e30  # sums of such values still fit in float32
LARGEST_COUNT = 10**9
LARGEST_LOG_VARIANCE = 80.0  # its exponential still fits in float32
LARGE_UPDATE = 2  # times the norm of the whole model
OUTLIER = 20  # times the other sites' median
DIVERGED_LOSS = 100.0  # guessing among 10,000 classes gives a cross-entropy of 9.2
LARGEST_SHARE = 0.99


def version_problem(version: str) -> str | None:
    return None if compatible(version) else f"it runs fedwin {version!r}, and the server {__version__}"


def description_problem(description: DataReport, sites: list[str] | None) -> str | None:
    """What is wrong with a client's report of these `sites`. Without them, it may describe any one."""
    if problem := version_problem(description.version):
        return problem
    if sites is None:
        return None if len(description.sites) == 1 else "it does not describe one site"
    return None if sorted(description.sites) == sorted(sites) else "it describes another site"


def terms_problem(terms: Terms, expected: Terms) -> str | None:
    if terms.keys() != expected.keys():
        return f"it did not send the method's terms, which are {sorted(expected)}"
    problems = ((name, mismatch(terms[name], expected[name])) for name in expected)
    return next((f"in its {name}, {problem}" for name, problem in problems if problem), None)


def summary_problem(summary: Tensor, shape: tuple[int, int]) -> str | None:
    if summary.shape != shape or summary.dtype != torch.float32:
        return f"its summary is {summary.dtype} {list(summary.shape)}, not float32 {list(shape)}"
    variance = (summary[2] + summary[3] ** 2 / 2).exp() + summary[1] ** 2
    if not ((summary.abs() < LARGEST_STATISTIC).all() and (variance < LARGEST_STATISTIC).all()):
        return f"its summary {NOT_FINITE}"
    return "its summary holds a negative deviation" if (summary[[1, 3]] < 0).any() else None


def moments_problem(total: Tensor, sites: list[str]) -> str | None:
    """What is wrong with the sum of these sites' `moments`."""
    squares = total[ROW + 1 :]
    possible = (
        (total.abs() < LARGEST_STATISTIC).all()
        and (total[1] >= 0).all()
        and (squares >= 0).all()
        and (squares[2:] <= len(sites) * LARGEST_LOG_VARIANCE**2).all()
    )
    return None if possible else "the sum of the summaries is impossible"


def evaluation_problem(
    evaluation: Evaluation, sites: list[str], layers: Collection[str] = (), metric: str = "auc"
) -> str | None:
    """What is wrong with a client's scores of these `sites`, whose headline is `metric`."""
    if sorted(evaluation.sites) != sorted(sites):
        return "it sent scores for a site that is not its own"
    for site in evaluation.sites.values():
        if any(layer not in layers or not 0 <= value <= 1.001 for layer, value in site.own_weight.items()):
            return "it sent a DCN weight outside 0 to 1, or for an unknown layer"
        for scores in filter(None, (site.site, site.unseen)):
            values = [(metric, scores.score), (metric, scores.patient_score), *scores.metrics.items()]
            if not all(is_possible(name, value or 0) for name, value in values):
                return "it sent a score outside its metric's range"
            counted = 0 <= (scores.patients or 0) <= scores.images <= LARGEST_COUNT
            if not counted or abs(scores.loss or 0) > LARGEST_STATISTIC:
                return "it sent an impossible count or loss"
            if any(name.partition("/")[0] not in LABELS for name in scores.metrics):
                return "it sent an unknown metric"
        if site.tuning and (problem := site.tuning.problem()):
            return problem
    return None


def model_norm(model: nn.Module, start: Tensors) -> float:
    """The norm of `start` and of the frozen parameters that it lacks. Adapters and a head begin at zero."""
    return norm(start.get(name, held.detach()) for name, held in model.named_parameters())


def outsized_updates(
    updates: dict[str, Tensors], start: Tensors, model: nn.Module, images: dict[str, int]
) -> dict[str, str]:
    """Why to reject each client whose update is larger than the model, and far larger than the others'.

    A site with more images takes more steps, and may move that much further.
    """
    sizes = {client: update_norm(weights, start, model) for client, weights in updates.items()}
    whole, reasons = model_norm(model, start), {}
    for client, size in sizes.items():
        if size > whole and (others := sizes.keys() - {client}):
            usual = median(sizes[other] * max(images[client] / max(images[other], 1), 1) for other in others)
            if size > OUTLIER * usual:
                reasons[client] = f"its update's norm is {size:.3g}, against {whole:.3g} for the whole model"
    return reasons


def check_mean_update(weights: Tensors, start: Tensors, server: ServerRound) -> None:
    """Raise a `Breach` if a secure sum's weights are broken or outsized, and note if they are large."""
    if not weights:
        return
    if problem := mismatch(weights, {name: start[name] for name in weights}):
        raise Breach(f"in the sum, {problem}")
    size, whole = update_norm(weights, start, server.model), model_norm(server.model, start)
    text = f"the mean update's norm is {size:.3g}, against {whole:.3g} for the whole model"
    if size > OUTLIER * whole:
        raise Breach(text)
    if size > LARGE_UPDATE * whole:
        server.note(f"In round {server.number} {text}. Secure aggregation hides which site is the cause.")


def divergence(number: int, losses: dict[str, float | None], history: list[Measurement]) -> Iterator[str]:
    """A warning that training has diverged, in the first round whose losses show it."""
    earlier = (row.value or 0 for row in history if row.metric == "train_loss" and row.round < number)
    worst = max(losses, key=lambda client: losses[client] or 0)
    if (losses[worst] or 0) > DIVERGED_LOSS >= max(earlier, default=0):
        yield (
            f"In round {number} the loss at {worst} is {losses[worst]:.3g}: "
            f"training {DIVERGED}. Lower train.lr."
        )


def doubtful_counts(config: RunConfig, sites: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Warnings of a site whose count of images, which nobody can check, makes it the whole average."""
    keys = config.aggregation
    if config.weighting != "images" or keys.rule != "mean" or (keys.max_share or 1) <= LARGEST_SHARE:
        return
    total = sum(facts["train_images"] for facts in sites.values())
    for name, facts in sites.items():
        if len(sites) > 1 and facts["train_images"] > LARGEST_SHARE * total:
            yield (
                f"{name} reports {facts['train_images']:,} training images and "
                f"{facts['validation_images']:,} to validate on, which is over {LARGEST_SHARE:.0%} of the "
                "average. If that count is wrong, or the others should matter, use weighting=equal "
                "or aggregation.max_share."
            )
