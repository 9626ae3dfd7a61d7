"""What a run says as it goes, in words for someone who is new to it."""

import logging
import time
from collections.abc import Callable

from torch import nn

from fedwin.configs.schema import RunConfig
from fedwin.methods import printed_name
from fedwin.store.checkpoint import ServerState
from fedwin.tasks.metrics import LABELS
from fedwin.words import counted, duration_text

logger = logging.getLogger(__name__)

AIMS = {"classification": "tell apart", "multilabel": "detect", "segmentation": "outline"}
MOST_NAMED = 8
LONG_ROUND = 30.0  # seconds: after a first round as long as this, an estimate should not wait for a second


def introduction(config: RunConfig, state: ServerState, unseen: list[str], model: nn.Module) -> str:
    """What is trained, on what, and how."""
    sites = list(state.sites.values())
    train, validation = (sum(site[key] for site in sites) for key in ("train_images", "validation_images"))
    unit = "volume" if config.data.volumes.enabled else "image"
    kind = f"synthetic {unit}" if any(site["synthetic"] for site in sites) else unit
    weights = counted(sum(parameter.numel() for parameter in model.parameters()), "parameter")
    start = "pretrained" if config.model.pretrained else "from scratch"
    classes = config.data.findings or list(config.data.structures or state.classes[config.data.masks :])
    method = printed_name(config.method._target_ or config.method.name)
    passes = counted(config.train.epochs, "pass", "passes")
    if config.pooled:
        each = f"In each, the network makes {passes} over all sites' {unit}s, pooled in one place."
    else:
        drawn = f" of {config.sites_per_round} drawn at random" if config.sites_per_round else ""
        each = f"In each, every site{drawn} makes {passes} over its own {unit}s, and the results are merged."
    aim, probe = f"to {AIMS[config.task]} {_named(classes)}", config.probe
    frozen = f'the frozen network "{probe.model}", at {probe.image_size} px'
    lines = [
        f'Training the network "{config.model._target_ or config.model.name}" ({weights}, {start}) {aim}.'
        if config.has_network
        else f"Fitting probes on {frozen}, {aim}.",
        f"It learns from {counted(train, kind)} at {counted(len(sites), 'site')}: {_named([*state.sites])}."
        + f" They keep {validation:,} more to check its progress on." * bool(validation),
        *([f"Held out until the final test: {_named(unseen)}."] if unseen else []),
    ]
    if config.has_network:
        rounds = counted(config.rounds, "round")
        lines.append(f"{method} runs for {'up to ' * bool(config.patience)}{rounds}. {each}")
        if probe.enabled:
            lines.append(f"Its probabilities are then averaged with those of probes on {frozen}.")
    if config.privacy.secure_aggregation:
        lines.append("Under secure aggregation, the server gets the sites' results only as a sum.")
    return "\n".join(lines)


class RoundLog:
    """A line for each round and, once, how long the rest should take."""

    def __init__(
        self, config: RunConfig, metric: str, done: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.config, self.metric, self.clock = config, metric, clock
        self._first, self._since, self._estimated = done + 1, clock(), False

    def start(self, last: int) -> None:
        text = f"Starting round {self._first}" if self._first <= last else "Scoring"
        logger.info(text, extra={"progress": (self._first - 1, self.config.rounds)})

    def ended(self, number: int, loss: object, score: object) -> None:
        rounds = self.config.rounds
        figures = {"loss": loss, f"validation {LABELS[self.metric]}": score}
        text = "".join(f", {name} {value:.3f}" for name, value in figures.items() if value is not None)
        logger.info(f"Round {number}/{rounds}{text}", extra={"progress": (number, rounds)})
        seconds, self._since = self.clock() - self._since, self.clock()
        warming = number == self._first  # it also loads code, compiles kernels and fills caches
        if not self._estimated and number < rounds and (seconds > LONG_ROUND or not warming):
            self._estimated = True
            unless = ", unless it stops early" * bool(self.config.patience)
            unless += ". The probes come after that" if self.config.probe.enabled else ""
            left = duration_text(seconds * (rounds - number + 1))  # scoring costs about a round
            logger.info(f"Round {number} took {seconds:.1f} s, so the rest should take about {left}{unless}.")

    def stopped_early(self, number: int) -> None:
        waited = counted(self.config.patience or 0, "round")
        logger.info(
            f"Stopping after round {number}: validation {LABELS[self.metric]} has not improved for {waited}."
        )


def _named(names: list[str]) -> str:
    if len(names) > MOST_NAMED + 1:
        names = [*names[:MOST_NAMED], f"{len(names) - MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
