"""A run's page while the run goes on. A thread rewrites it, so a round only hands over its state."""

import base64
import logging
import math
import statistics
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from types import TracebackType
from typing import Any, Self

from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.reports import COLOURS
from fedwin.reports.page import Live, Page, Section
from fedwin.reports.table import Cell, Table
from fedwin.store.checkpoint import ServerState
from fedwin.store.run_folder import REPORT, RunFolder
from fedwin.tasks.metrics import LABELS
from fedwin.words import duration_text

logger = logging.getLogger(__name__)

EVERY, STALE_AFTER = 3.0, 30.0  # seconds
FULL_REPORT_WITHIN = 600.0  # seconds for which a finished run's page looks out for the full report
TIMED_ROUNDS, SHOWN_NOTES, MOST_POINTS = 5, 5, 400
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 240, 52, 460, 30, 198  # of a chart, and of its axes


@dataclass(frozen=True)
class _Progress:
    """What the run has last handed over. It is replaced whole, so the thread needs no lock."""

    state: ServerState | None
    last: int | None = None  # the round at which the run ends; None until it has begun
    ends: tuple[float, ...] = ()  # the clock at the start, and after each round since


class Watch:
    """It keeps `report.html` current within its block, and at the end says how that ended.

    It reads only the rounds' history, which no held-out site is in, until the summary is written.
    """

    def __init__(
        self,
        folder: RunFolder,
        connected: Callable[[], Collection[str]],
        saved: ServerState | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.folder, self.connected, self.clock = folder, connected, clock
        self.config, self.metric, self._progress = folder.config(), "", _Progress(saved)
        self._values: dict[str, dict[int, list[float]]] = {}  # the sites' values, by metric and round
        self._latest: dict[tuple[str, str], tuple[int, float | None]] = {}  # by site and metric
        self._read, self._failed = 0, False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_current, daemon=True)

    def __enter__(self) -> Self:
        self.write()
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._ended.set()
        self._thread.join()
        resume = "Resume it to go on from the last round that closed."
        if error is None:
            self.write("finished")
        elif isinstance(error, KeyboardInterrupt):
            self.write("stopped", f"The run has stopped. {resume}")
        else:
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}. {resume}"
            self.write("failed", f"The run has failed: {cause}")

    def begin(self, config: RunConfig, metric: str, state: ServerState, last: int) -> None:
        """The sites have met, and the rounds up to `last` come next."""
        self.config, self.metric = config, metric
        self._progress = _Progress(state, last, (self.clock(),))

    def round_ended(self, state: ServerState, last: int) -> None:
        ends = (*self._progress.ends[-TIMED_ROUNDS - 1 :], self.clock())
        self._progress = _Progress(state, last, ends)

    def write(self, ending: str = "", cause: str = "") -> None:
        """Write the page now. Whatever goes wrong with that must not end the run, or hide why it ended."""
        try:
            self._page(self._progress, ending, cause).write(self.folder.path / REPORT)
        except Exception as error:
            if not self._failed:
                logger.warning(f"{REPORT} is not current: {error}")
            self._failed = True

    def _keep_current(self) -> None:
        while not self._ended.wait(EVERY):
            self.write()

    def _page(self, now: _Progress, ending: str, cause: str) -> Page:
        state, written = now.state, datetime.now(UTC)
        self._catch_up(state)
        summary = self.folder.summary() if ending == "finished" else {}
        done, label = state.latest.round if state else 0, LABELS.get(self.metric, "score")
        stage = ending or ("starting" if now.last is None else "training" if done < now.last else "finishing")
        headline: dict[str, Cell] = {"the run is" if not ending else "the run has": stage}
        if now.last != 0:
            headline["rounds done"] = f"{done} of {self.config.rounds}"
        if stage == "training":
            headline["time left in the rounds"] = self._time_left(now, done)
        if state and state.best.score is not None:
            headline[f"validation {label}, round {state.best.round}"] = state.best.score
        if summary.get("unseen_mean") is not None:
            headline[f"mean {label} at unseen sites"] = summary["unseen_mean"]
        facts = {"written": f"{written:%Y-%m-%d %H:%M:%S} UTC"}
        if stage in _NEXT:
            facts["now"] = _NEXT[stage]
        live = Live(written.timestamp(), None if ending else STALE_AFTER)
        return Page(
            f"A run of {self.config.method._target_ or self.config.method.name}: {stage}",
            facts,
            [self._curves(label), self._sites(label, summary, ending)],
            notes=state.notes[-SHOWN_NOTES:] if state else [],
            concerns=[cause] if cause else [],
            headline=headline,
            synthetic=bool(state and any(site["synthetic"] for site in state.sites.values())),
            live=replace(live, reload_for=FULL_REPORT_WITHIN) if summary else live,
        )

    def _catch_up(self, state: ServerState | None) -> None:
        """Take in the history's new rows. Scores are those of the unseen view, which chooses the round."""
        rows = state.history[self._read :] if state else []
        self._read += len(rows)
        for row in rows:
            if row.site and row.view != "site" and row.metric != "loss":
                name = "loss" if row.metric == "train_loss" else "score"
                self._latest[row.site, name] = row.round, row.value
                if row.value is not None and math.isfinite(row.value):
                    self._values.setdefault(name, {}).setdefault(row.round, []).append(row.value)

    def _time_left(self, now: _Progress, done: int) -> str:
        """From the latest rounds. The first also loads code and fills caches, so it counts only alone."""
        spans = [after - before for before, after in pairwise(now.ends)]
        if not spans:
            return "not known yet"
        pace = statistics.fmean(spans[1:] or spans)
        left = pace * ((now.last or 0) - done) - min(self.clock() - now.ends[-1], pace)
        return f"{'at most' if self.config.patience else 'about'} {duration_text(left)}"

    def _curves(self, label: str) -> Section:
        titles = {"loss": "Training loss", "score": f"Validation {label}"}
        charts = [
            _chart(title, self._values[name], self.config.rounds, place)
            for place, (name, title) in enumerate(item for item in titles.items() if item[0] in self._values)
        ]
        width = _WIDTH * len(charts)
        size = f'width="{width}" height="{_HEIGHT}" viewBox="0 0 {width} {_HEIGHT}"'
        style = 'font-family="system-ui,sans-serif" font-size="12" fill="#5b6572"'
        svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(charts)}</svg>'
        picture = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        note = "The line is the training sites' mean, and the band runs from their lowest to their highest."
        return Section("Learning curves", picture=picture if charts else None, note=note)

    def _sites(self, label: str, summary: dict[str, Any], ending: str) -> Section:
        roster, present = self.folder.roster(), () if ending else self.connected()
        clients = roster.clients | {name: [name] for name in roster.unseen}
        rows: list[list[Cell]] = []
        for client, sites in clients.items():
            link = "" if ending else "yes" if client in present else "no"
            for site in sites:
                if client in roster.clients:
                    trained = self._latest.get((client, "loss"), ("", None))[0]
                    score: Cell = self._latest.get((site, "score"), (0, ""))[1]
                    rows.append([site, "trains", link, trained, score])
                else:
                    score = summary["sites"].get(site, {}).get("score") if summary else "at the end"
                    rows.append([site, "held out", link, "", score])
        table = Table.of("", ["site", "role", "connected", "last round trained", label], rows)
        if ending:
            table = replace(table, cells=table.cells.drop(columns="connected"))
        note = "A training site's score is its latest on validation images. A held-out site is scored once."
        return Section("Sites", table=table, note=note, prose=True)


_NEXT = {
    "starting": "Waiting for the sites, and agreeing on the classes.",
    "training": "This page reloads itself. The model's last fitting and scoring come after the rounds.",
    "finishing": "Fitting any probes, choosing the threshold, and scoring the model.",
}


def _chart(title: str, values: dict[int, list[float]], rounds: int, place: int) -> str:
    """Draw the mean and the range of each round's values. No text in it is a user's."""
    shown = sorted(values)[::-1][:: math.ceil(len(values) / MOST_POINTS)][::-1]
    low, high = min(min(values[number]) for number in shown), max(max(values[number]) for number in shown)
    margin = (high - low) / 20 or 0.05
    bottom, top, last = low - margin, high + margin, max(rounds, shown[-1], 2)

    def x(number: float) -> float:
        return round(_LEFT + (number - 1) / (last - 1) * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - bottom) / (top - bottom) * (_BOTTOM - _TOP), 1)

    def points(of: Callable[[list[float]], float], numbers: list[int]) -> str:
        return " ".join(f"{x(number)},{y(of(values[number]))}" for number in numbers)

    parts = [f'<text x="{_LEFT}" y="16" font-size="14" fill="#1c2430">{title}</text>']
    for value in {low, (low + high) / 2, high}:
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#dde1e7"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.3g}</text>')
    for number in {1, (1 + last) // 2, last}:
        parts.append(f'<text x="{x(number)}" y="{_BOTTOM + 16}" text-anchor="middle">{number}</text>')
    band, line = f"{points(min, shown)} {points(max, shown[::-1])}", points(statistics.fmean, shown)
    latest = f'cx="{x(shown[-1])}" cy="{y(statistics.fmean(values[shown[-1]]))}"'
    parts += [
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 34}" text-anchor="middle">round</text>',
        f'<polygon points="{band}" fill="{COLOURS[0]}" opacity=".15"/>',
        f'<polyline points="{line}" fill="none" stroke="{COLOURS[0]}" stroke-width="2"/>',
        f'<circle {latest} r="3.5" fill="{COLOURS[0]}"/>',
    ]
    return f'<g transform="translate({place * _WIDTH})">{"".join(parts)}</g>'
