"""A hospital's own page on a run: its scores, its gain, what left it, and its model. It shows no patient."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedwin.analysis.gain import Gain, gains_of
from fedwin.analysis.intervals import Estimate, estimates_of, patient_estimate
from fedwin.data.bags import BAGS_NOTE
from fedwin.errors import UserError
from fedwin.federation.concerns import SENTENCES
from fedwin.methods import printed_name
from fedwin.reports.page import Page, Section
from fedwin.reports.table import INTERVALS, Cell, Difference, Table
from fedwin.store.bundle.files import DESCRIPTION, SITE_MODEL
from fedwin.store.site_runs import SiteRun, has_one_answer
from fedwin.tasks import Task, build_task
from fedwin.tasks.metrics import BY_PATIENT, LABELS, headings_of
from fedwin.tasks.scores import ScoreTable
from fedwin.words import counted

NEVER = "No image, file name, patient identifier or single image's result"
STILL_EXPOSED = (
    "Weights and sums are learnt from images, and without differential privacy they can reveal something of "
    "them. docs/privacy.md says what each mode still exposes."
)
_EXPOSED_ALONE = "The losses and scores describe a model that has seen only this hospital's images."
_MEANINGS = {
    "auc": "How often an image of a class ranks above one of another. 0.5 is chance, and 1 is perfect.",
    "kappa": "How well the grades agree, with a far miss counted more. 0 is chance, and 1 is perfect.",
    "r2": "1 is perfect, and 0 is no better than always giving this hospital's mean. It can be below 0.",
    "mae": "How far an answer is from its label on average, in the label's units or in grades.",
    "bias": "The mean of the answer less the label. Above 0, the model's answers are too high.",
    BY_PATIENT: "The same, with each patient counted once.",
    "accuracy": "The share of answers that were right.",
    "balanced_accuracy": "The share of right answers, with every class counted equally.",
    "sensitivity": "Of the images that have the finding, the share that the model found.",
    "specificity": "Of the images without the finding, the share that the model cleared.",
    "recall": "Of the images of this class, the share that the model recognised.",
    "calibration_error": "How far the probabilities are from how often they come true. Lower is better.",
    "dice": "The overlap of the model's outline with the given one. 1 is perfect.",
    "hd95": "How far apart the outlines are at their worst, in the model's pixels. Lower is better.",
    "hd95_mm": "How far apart the outlines are at their worst. Lower is better.",
}
_SCORED_ON = {
    "train": "These are this hospital's validation images, on which no model trained. They helped to choose "
    "the round and the threshold, so the scores are somewhat optimistic.",
    "unseen": "These are all of this hospital's images. It had no part in the model.",
}
_VERDICTS = {
    1: "The federated model does better here than this hospital's own.",
    0: "These images do not show a clear difference between the federated model and this hospital's own.",
    -1: "The federated model does worse here than this hospital's own.",
}


class Outgoing(NamedTuple):
    """What left in a run. `contents` counts the messages that held a thing, by it and who can read it."""

    messages: int
    size: int  # bytes
    contents: Mapping[tuple[str, str], int]


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{max(size / 1e3, 0.1):.1f} kB"


def write_hospital_report(run: SiteRun, sent: Outgoing, files: Sequence[Path]) -> None:
    """Write the page to each of `files`. Scores that are lost or damaged leave the rest of it as it is."""
    task, table, notes = build_task(run.plan), None, [BAGS_NOTE] * run.plan.data.bags
    try:
        table = run.table() if run.scores.exists() else None
    except UserError as error:
        notes.append(str(error))
    headline, gains, scores = dict[str, Cell](), list[Gain](), None
    if table:
        metrics = estimates_of(table, run.site) | patient_estimate(table, task.metric, run.site)
        headline[f"{LABELS[task.metric]} at this hospital"] = metrics[task.metric]
        gains, scores = gains_of(run, table), _scores(run, metrics, task)
        notes += filter(None, [table.gap()])
    else:
        notes.append("This hospital has no scores from this run: it was away, or scored no image.")
    if gains and not run.alone and gains[0].gain.value is not None:
        headline["gain over training alone"] = _difference(gains[0])
    page = Page(
        f"{run.site}: your results",
        dict(_facts(run, table, task)),
        [scores, _gains(run, gains, task) if table else None, _what_left(run, sent), _model(run)],
        notes,
        concerns=_concerns(run, table),
        headline=headline,
        verdict=_verdict(gains),
        synthetic=run.synthetic,
    )
    for file in files:
        page.write(file)


def _concerns(run: SiteRun, table: ScoreTable | None) -> list[str]:
    found = {concern: SENTENCES[concern] for concern in run.concerns}
    if has_one_answer(table):
        found["one_answer"] = "The model gives one answer for every image here."
    return [*found.values()]


def _verdict(gains: list[Gain]) -> list[str]:
    """Say in words what each gain shows. Where there are several, each sentence names its federated run."""
    return [
        (f"Run {one.federated.run}: " if len(gains) > 1 else "") + _VERDICTS[one.gain.sign]
        for one in gains
        if one.gain.value is not None
    ]


def _facts(run: SiteRun, table: ScoreTable | None, task: Task) -> Iterator[tuple[str, object]]:
    trained = "it trained a model of its own" if run.alone else "it trained the model, with the others"
    yield "this hospital's part", trained if run.role == "train" else "it was held out of training"
    yield "method", printed_name(run.plan.method.name)
    if task.outcomes:
        yield "classes", ", ".join(task.classes)
    if table:
        patients = f", of {counted(len(set(table.patients())), 'patient')}" if table.has_patients else ""
        yield "scored on", counted(len(table), task.unit) + patients
    yield "run", run.run
    if run.time:
        yield "written", run.time


def _scores(run: SiteRun, metrics: dict[str, Estimate], task: Task) -> Section:
    headings = headings_of(metrics, task.metric, task.positive_class)
    rows: list[list[Cell]] = [
        [heading, metrics[name], _MEANINGS.get(name.partition("/")[0], "")]
        for name, heading in headings.items()
    ]
    rows += [
        [f"{LABELS[task.metric]} for {name.partition('/')[2]}", found, ""]
        for name, found in metrics.items()
        if name.startswith(f"{task.metric}/")
    ]
    cells = Table.of("", ["measure", "value", "what it means"], rows)
    return Section("How the model does here", _SCORED_ON[run.role], cells, note=INTERVALS, prose=True)


def _difference(gain: Gain) -> Difference:
    return Difference(**dataclasses.asdict(gain.gain))


def _gains(run: SiteRun, gains: list[Gain], task: Task) -> Section:
    title, metric = "What this hospital gains", LABELS[task.metric]
    if run.role != "train":
        return Section(title, "Not measured: a held-out hospital has no model of its own to compare with.")
    if not gains:
        other = (
            "a federated run" if run.alone else "a run of method=local, in which each hospital trains alone,"
        )
        return Section(
            title,
            f"Not measured: this folder does not hold {other} on the same validation images. The coordinator "
            "can start one with the same seed and data.val_fraction, or a study that has both.",
        )
    rows: list[list[Cell]] = [
        [
            printed_name(one.federated.plan.method.name),
            one.together,
            one.alone,
            _difference(one),
            one.federated.run,
            one.local.run,
        ]
        for one in gains
    ]
    headings = ["method", f"federated {metric}", f"{metric} alone", "gain", "federated run", "local run"]
    note = (
        "Both models are scored on the same validation images, and the gain's 95% interval is paired: each "
        "resample serves both. It allows for which patients were scored, and not for the luck of one "
        "training run. This hospital worked it out from its own files."
    )
    return Section(title, table=Table.of("", headings, rows), note=note)


def _what_left(run: SiteRun, sent: Outgoing) -> Section:
    title = "What left this hospital"
    if not sent.messages:
        return Section(title, "audit.jsonl records no earlier message of this run.")
    total = f"{counted(sent.messages, 'message')} of this run, {size_text(sent.size)} in all"
    rows: list[list[Cell]] = [[what, how, count] for (what, how), count in sent.contents.items()]
    return Section(
        title,
        f"{NEVER} is among what fedwin sends. This hospital's own audit.jsonl records {total}, "
        "besides any that acknowledges this page. They held:",
        Table.of("", ["what", "who can read it", "in messages"], rows),
        note=_EXPOSED_ALONE if run.alone else STILL_EXPOSED,
        prose=True,
    )


def _model(run: SiteRun) -> Section:
    if not (run.bundle / DESCRIPTION).is_file():
        return Section(
            "The model", "No model was kept. A hospital keeps it if its policy's roles have predict."
        )
    predict = f"fedwin predict {shlex.quote(f'bundle={run.bundle}')} images=IMAGES out=predictions.csv"
    keys, note = {"folder": str(run.bundle), "to use it": predict}, ""
    if run.role == "train" and (run.folder / SITE_MODEL).is_file() and not run.alone:
        keys["as it was scored above"] = f"{predict} {shlex.quote(f'site_state={run.folder}')}"
        note = "site_state adds this hospital's own tensors, where the method has any."
    return Section("The model", "Read its MODEL_CARD.md before you use it.", keys=keys, note=note)
