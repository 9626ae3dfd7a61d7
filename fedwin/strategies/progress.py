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

AIMS = {
    "classification": "tell apart",
    "multilabel": "detect",
    "segmentation": "outline",
    "ordinal": "give the grades",
    "regression": "estimate each label's",
}
MOST_NAMED = 8
LONG_ROUND = 30.0  # seconds: after a first round as long as this, an estimate should not wait for a second


def of_data(config: RunConfig, state: ServerState, unseen: list[str]) -> list[str]:
    """The lines of a run's introduction that say what it learns from."""
    sites, noun = list(state.sites.values()), config.data.noun
    train, validation = (sum(site[key] for site in sites) for key in ("train_images", "validation_images"))
    images = counted(train, f"synthetic {noun}" if any(site["synthetic"] for site in sites) else noun)
    line = f"It learns from {images} at {counted(len(sites), 'site')}: {_named([*state.sites])}."
    if validation:
        line += f" They keep {validation:,} more to check its progress on."
    return [line, f"Held out until the final test: {_named(unseen)}."] if unseen else [line]


def of_training(config: RunConfig, state: ServerState, model: nn.Module, data: list[str]) -> list[str]:
    """The introduction of a run that trains a network, around the lines on its `data`."""
    name, noun = config.model._target_ or config.model.name, config.data.noun
    weights = counted(sum(parameter.numel() for parameter in model.parameters()), "parameter")
    start = "pretrained" if config.model.pretrained else "from scratch"
    method = printed_name(config.method._target_ or config.method.name)
    rounds = ("up to " if config.patience else "") + counted(config.rounds, "round")
    passes = counted(config.train.epochs, "pass", "passes")
    if config.trains_alone:
        each = f"In each, every site makes {passes} over its own {noun}s, and keeps the result to itself."
    elif config.pooled:
        each = f"In each, the network makes {passes} over all sites' {noun}s, pooled in one place."
    else:
        drawn = f" of {config.sites_per_round} drawn at random" if config.sites_per_round else ""
        each = f"In each, every site{drawn} makes {passes} over its own {noun}s, and the results are merged."
    lines = [f'Training the network "{name}" ({weights}, {start}) {_aim(config, state)}.', *data]
    lines.append(f"{method} runs for {rounds}. {each}")
    if config.probe.enabled:
        lines.append(f"Its predictions are then averaged with those of probes on {_frozen(config)}.")
    return lines


def of_probes(config: RunConfig, state: ServerState, data: list[str]) -> list[str]:
    """The introduction of a run that only fits probes."""
    return [f"Fitting probes on {_frozen(config)}, {_aim(config, state)}.", *data]


def _aim(config: RunConfig, state: ServerState) -> str:
    without_background = state.classes[1:] if config.data.masks else state.classes
    classes = config.data.findings or list(config.data.structures or without_background)
    return f"to {AIMS[config.task]} {_named(classes)}"


def _frozen(config: RunConfig) -> str:
    return f'the frozen network "{config.probe.model}", at {config.probe.image_size} px'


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
            unless = ", unless it stops early" if self.config.patience else ""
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
