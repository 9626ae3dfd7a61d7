"""The page that a clinician reads after `predict`: doubtful images first, and then the rest by finding.

It is filled as predictions come, and keeps only what it can show, so its size and memory are bounded.
"""

import base64
import bisect
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageFilter

from fedwin.data.images.reader import UnreadableImage
from fedwin.data.listing import some
from fedwin.reports import COLOURS
from fedwin.reports.page import Page, Section
from fedwin.reports.table import Table
from fedwin.store.bundle.predictor import Bundle, Prediction
from fedwin.tasks.base import SEPARATOR
from fedwin.words import counted

GENERATOR = "fedwin predict"  # by which an earlier page is known
MOST_PICTURES, PICTURE_BYTES = 120, 10_000_000  # in a part, and on the page
MOST_ROWS, OPEN_ROWS = 10_000, 15  # images on the page, and as many patients; the rows of an unfolded table
MOST_FINDINGS = 12  # that get a part of their own
MOST_FIGURES = 4  # under a picture
MOST_NAMED = 8  # findings in a sentence
MOST_LETTERS = 120  # of a name
EXPLANATION_WIDTH = 1170  # pixels

UNREADABLE, UNFAMILIAR, CLOSE = "Could not be read", "Unfamiliar", "Close call"
OTHERS, NOTHING, NUMBERS = "Other results", "Nothing found", "Predicted values"
_DOUBTS = {
    UNREADABLE: "The model has said nothing of these.",
    UNFAMILIAR: "These are unlike the images that the model learnt from, so its answer may be wrong however "
    "sure it looks. The least familiar come first.",
    CLOSE: "A small change in a probability would change the answer. The closest come first.",
}
_RESEARCH = (
    "For research only. This model is not a medical device, and it can be wrong. Do not base a diagnosis or "
    "a treatment on this page."
)
_PRIVATE = "This page holds the images and their names. Keep it as you keep patients' records."
_OUTLINES = [COLOURS[index] for index in (5, 1, 2, 3, 4)]  # those that show on a dark image


class PatientRow(NamedTuple):
    """A patient's prediction from all their readable images, if they have any, and those images' own."""

    name: str
    prediction: Prediction | None
    images: Counter[str]
    unreadable: int
    unfamiliar: int
    disagree: bool | None  # None for numbers, which always differ


class Figure(NamedTuple):
    """One number of a prediction in words. A probability has a bar, and a structure its outline's colour."""

    words: str
    chance: float | None = None
    threshold: float | None = None
    colour: str = ""


@dataclass
class Card:
    rank: float  # the lowest comes first
    name: str
    patient: str
    finding: str
    doubts: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    picture: str = ""
    explained: bool = False


@dataclass
class Pile:
    """The first cards of a part, in order, and how many it has in all."""

    title: str
    text: str = ""
    cards: list[Card] = field(default_factory=list)
    count: int = 0
    above: int = 0  # how many more would be here, but for a doubt that puts them higher on the page


class Part(NamedTuple):
    title: str
    text: str
    cards: Sequence[Card]
    rest: Section


class PredictionPage:
    """Takes each image's result through `add`, and counts them. `write` then makes the page."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.thresholds = bundle, bundle.thresholds
        self.unit = "bag" if bundle.plan.data.bags else "image"
        self.findings, self.doubts = Counter[str](), Counter[str]()
        self._doubtful = {doubt: Pile(doubt, text) for doubt, text in _DOUBTS.items()}
        self._by_finding: dict[str, Pile] = {}
        self._others, self._has_bars = Pile(OTHERS if bundle.task.outcomes else NUMBERS), False

    def add(self, name: str, patient: str, result: Prediction | UnreadableImage) -> None:
        """Count a result, and draw its picture if it is among the first of its part."""
        name, patient = readable(name), readable(patient)
        if isinstance(result, UnreadableImage):
            self.doubts[UNREADABLE] += 1
            _place(Card(0, name, patient, readable(result.cause, 400)), self._doubtful[UNREADABLE])
            return
        raised, figures = {UNFAMILIAR: result.unfamiliar, CLOSE: result.close_call}, self._figures(result)
        doubts = [doubt for doubt in raised if raised[doubt]]
        self._has_bars |= bool(result.probabilities)
        self.doubts.update(doubts)
        self.findings.update(self._named(result))
        if result.unfamiliar:
            pile, rank = self._doubtful[UNFAMILIAR], -(result.distance or 0)
        else:
            pile, rank = self._doubtful[CLOSE] if doubts else self._pile_of(result), result.margin or 0
        if doubts:
            self._pile_of(result).above += 1
            self._doubtful[CLOSE].above += len(doubts) > 1
        card = Card(rank, name, patient, self._words(result.prediction), doubts, figures)
        if _place(card, pile) < MOST_PICTURES:
            card.picture, card.explained = _picture(result), result.explanation is not None

    def sentences(self, patients: Sequence[PatientRow]) -> list[str]:
        """Say what was found: in images, and then by patient."""
        by_patient = Counter(
            name for row in patients if row.prediction for name in self._named(row.prediction)
        )
        return [
            *_sentence("The model found", self.findings, self.unit),
            *_sentence("By patient, it found", by_patient, "patient"),
        ]

    def write(self, path: Path, source: str, patients: Sequence[PatientRow]) -> None:
        """Write the page, for its owner alone. `source` says where the images are."""
        training = self.bundle.description.training
        notes = [*training.concerns] if training else []
        if training and training.synthetic:
            notes.append("The model was trained on synthetic images, so it says nothing about patients.")
        headline = {f"{self.unit.title()}s": sum(pile.count for pile in self._piles())}
        headline |= {"Patients": len(patients)} if patients else {}
        Page(
            title="What the model found",
            facts={
                "Images": readable(source),
                "Model": self.bundle.model_hash,
                "Made": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
                "Private": _PRIVATE,
            },
            sections=[],
            notes=notes,
            concerns=[_RESEARCH],
            headline=headline | {doubt: self.doubts[doubt] for doubt in _DOUBTS if self.doubts[doubt]},
            verdict=self.sentences(patients),
        ).write(path, "predictions.html", generator=GENERATOR, parts=self._parts(patients))

    def _findings_in(self, prediction: str) -> list[str]:
        return [prediction] if prediction in self.bundle.classes else prediction.split(SEPARATOR)

    def _named(self, result: Prediction) -> list[str]:
        """List the classes or structures that it names. A number names none."""
        if not result.prediction:
            return ["nothing"]
        known = {*self.bundle.classes, *result.areas}
        return [name for name in self._findings_in(result.prediction) if name in known]

    def _words(self, prediction: str) -> str:
        return readable(", ".join(self._findings_in(prediction))) or NOTHING

    def _pile_of(self, result: Prediction) -> Pile:
        """A prediction that names classes or structures has a part of its own, while there is room."""
        if self._named(result) and len(self._by_finding) < MOST_FINDINGS:
            title = f"Finding: {self._words(result.prediction)}" if result.prediction else NOTHING
            self._by_finding.setdefault(result.prediction, Pile(title))
        return self._by_finding.get(result.prediction, self._others)

    def _figures(self, result: Prediction) -> list[Figure]:
        """Word the positive class's probability, or else the leading ones; and the structures' areas."""
        chances, positive = result.probabilities, self.bundle.task.positive_class
        said = self._findings_in(result.prediction)

        def lead(name: str) -> tuple[bool, float]:
            return name in said, chances[name] / max(self.thresholds.get(name, 1), 1e-12)

        figures = []
        for name in [positive] if positive else sorted(chances, key=lead, reverse=True)[:MOST_FIGURES]:
            chance, cut = chances[name], self.thresholds.get(name)
            words = f"{readable(name)}: {percent(chance)}"
            if cut is not None:
                words += f", {'below' if chance < cut else 'above'} the threshold of {percent(cut)}"
            figures.append(Figure(words, chance, cut))
        for number, (name, area) in enumerate(result.areas.items()):
            if area and len(figures) < MOST_FIGURES:
                words = f"{readable(name)}: {percent(area)} of the {self.bundle.task.unit}"
                figures.append(Figure(words, colour=_OUTLINES[number % len(_OUTLINES)]))
        return figures

    def _piles(self) -> list[Pile]:
        """List those that have cards: the doubts, the positive class, and then the other findings."""
        positive = self.bundle.task.positive_class
        found = sorted(self._by_finding, key=lambda name: (name != positive, not name, name))
        piles = *self._doubtful.values(), *(self._by_finding[name] for name in found), self._others
        return [pile for pile in piles if pile.count]

    def _parts(self, patients: Sequence[PatientRow]) -> list[Part]:
        piles, parts, room = self._piles(), [], MOST_ROWS
        depth = _pictures_each(piles)
        for pile in piles:
            cards = [card for card in pile.cards[:depth] if card.picture]
            listed = pile.cards[len(cards) : len(cards) + room]
            room -= len(listed)
            rows = [
                [one.name, one.patient, one.finding, _summary(one.figures), ", ".join(one.doubts)]
                for one in listed
            ]
            headings = [
                "file",
                "patient",
                "cause" if pile.title == UNREADABLE else "finding",
                "figures",
                "doubt",
            ]
            rest = _listing(headings, rows, pile.count - len(cards), open_rows=0 if cards else OPEN_ROWS)
            text = pile.text + (f" See also {counted(pile.above, self.unit)} above." if pile.above else "")
            parts.append(Part(f"{pile.title} ({pile.count:,})", text, cards, rest))
        if patients:
            parts.insert(sum(pile.title in _DOUBTS for pile in piles), self._patients(patients))
        return [*parts, Part("How to read this page", self._guide(), [], Section())]

    def _patients(self, patients: Sequence[PatientRow]) -> Part:
        """Those with a doubt come first, and then those with the positive class."""
        ranked = []
        for row in patients:
            found = row.prediction
            doubts = [
                f"{count} {what}" for what in ("unreadable", "unfamiliar") if (count := getattr(row, what))
            ]
            doubts += ["their images disagree"] if row.disagree else []
            doubts += [CLOSE.lower()] if found and found.close_call else []
            cells = [
                readable(row.name),
                self._words(found.prediction) if found else "",
                _summary(self._figures(found)) if found else "",
                some((f"{count} {self._words(name)}" for name, count in row.images.most_common()), 3),
                ", ".join(doubts),
            ]
            is_positive = bool(found and found.prediction == self.bundle.task.positive_class)
            ranked.append((not doubts, not is_positive, cells))
        rows = [cells for *_, cells in sorted(ranked)[:MOST_ROWS]]
        text = (
            "A patient's figures are the mean over their images, so one image with a finding can be "
            "outweighed by the others. Patients with a doubt come first."
        )
        headings = ["patient", "finding", "figures", "their images", "doubt"]
        return Part(
            f"Patients ({len(patients):,})", text, [], _listing(headings, rows, len(patients), OPEN_ROWS)
        )

    def _guide(self) -> str:
        lines = [
            "The pictures are small copies, and not for diagnosis. Of a volume, one axial slice is shown."
        ]
        if self.unit == "bag":
            lines.append(
                "Each card is one bag, and counts as one image on this page. It shows the pictures that "
                "speak most for a finding, from the top left, even if none was found. The CSV names them."
            )
        if self._has_bars:
            lines.append(
                "A bar is the model's probability, and a mark on it is the threshold at which the answer "
                "changes. A probability is not a patient's risk, which also depends on how common the "
                "finding is among your patients. Under each finding, the least sure images come first."
            )
        if self.bundle.decision.unfamiliar_above is None:
            lines.append("This model cannot tell when an image is unlike those that it learnt from.")
        return " ".join([*lines, "An image that raises no doubt may still have the wrong answer."])


def readable(name: str, most: int = MOST_LETTERS) -> str:
    """Return a name with its control characters spelt out, and without the middle of a very long one."""
    if not name.isprintable():
        name = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def percent(share: float) -> str:
    """Word a share, and never round it to 0% or to 100%."""
    if not 0.001 <= share <= 0.999:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def _sentence(start: str, found: Counter[str], unit: str) -> list[str]:
    counts = [f"{readable(name)} in {counted(count, unit)}" for name, count in found.most_common()]
    if 1 < len(counts) <= MOST_NAMED:
        return [f"{start} {', '.join(counts[:-1])} and {counts[-1]}."]
    return [f"{start} {some(counts, MOST_NAMED)}."] if counts else []


def _summary(figures: Sequence[Figure]) -> str:
    return "; ".join(figure.words for figure in figures[:2])


def _place(card: Card, pile: Pile) -> int:
    """Put a card in its place, which is returned. Those that it pushes out lose their picture, or go."""
    place = bisect.bisect(pile.cards, card.rank, key=lambda other: other.rank)
    pile.cards.insert(place, card)
    pile.count += 1
    if len(pile.cards) > MOST_PICTURES:
        pile.cards[MOST_PICTURES].picture = ""
    del pile.cards[MOST_PICTURES + MOST_ROWS :]
    return place


def _pictures_each(piles: Sequence[Pile]) -> int:
    """Return how many pictures every part may show, for all of them to fit the page."""
    sizes = np.zeros(MOST_PICTURES, int)
    for pile in piles:
        sizes[: len(pile.cards)] += [len(card.picture) for card in pile.cards[:MOST_PICTURES]]
    return int((sizes.cumsum() <= PICTURE_BYTES).sum())


def _listing(headings: list[str], rows: list[list[str]], count: int, open_rows: int) -> Section:
    """Show the first of `count` rows, and fold the others. An empty column is left out."""
    used = [index for index in range(len(headings)) if any(row[index] for row in rows)]

    def table(part: list[list[str]]) -> Table | None:
        cells = [[row[index] for index in used] for row in part]
        return Table.of("", [headings[index] for index in used], cells) if part else None

    folded = Section(f"{len(rows) - open_rows:,} more, as a list", table=table(rows[open_rows:]), folded=True)
    note = f"{count - len(rows):,} more are only in the CSV file." if count > len(rows) else ""
    return Section(table=table(rows[:open_rows]), parts=[folded], note=note)


def _picture(result: Prediction) -> str:
    """Encode the Grad-CAM picture if there is one, or else the image with its structures outlined."""
    if result.explanation is not None:
        picture = result.explanation.copy()
        picture.thumbnail((EXPLANATION_WIDTH, EXPLANATION_WIDTH))
    elif result.preview is not None:
        picture, regions = result.preview()
        for number, region in enumerate(regions):
            inside = np.asarray(Image.fromarray(region.astype(np.uint8)).filter(ImageFilter.MinFilter(5))) > 0
            colour = ImageColor.getrgb(_OUTLINES[number % len(_OUTLINES)])
            picture.paste(colour, mask=Image.fromarray(region & ~inside))
    else:
        return ""
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
