"""What a manifest's cells say of its columns, where the headings leave a role open or may mislead.

A guess is noted. Where there is more than one, none is made.
"""

import re

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import DataConfig
from fedwin.data.labels import JOINERS, LIST_MARKS, name_key, patient_named, split_named
from fedwin.data.listing import some
from fedwin.data.tables.cells import Cells
from fedwin.data.tables.headings import heading_key, role_of
from fedwin.data.tables.locate import Locator
from fedwin.data.volumes.names import is_nifti
from fedwin.data.walk import IMAGE_SUFFIXES, suffix_of

_SAMPLE = 50  # rows
_GROUP = re.compile(
    r"(lesion|study|exam|eye|visit|series|specimen|sample|scan|video|volume|biopsy|encounter|pat|pt)"
    r"(id|uid|no|number|code|instanceuid)"
    r"|(patient|subject|case|person|participant|donor|slide|wsi|accession)(id|uid|no|number|code|name)?"
)
_PART = re.compile(r".*(fold|split)\d*|(is)?(train|test|val|valid)(ing|ation)?(set)?")
_BODY = re.compile(
    r"\b(torso|trunk|head|neck|face|scalp|ear|back|chest|abdomen|extremity|limb|arm|forearm|hand|leg|thigh|foot"
    r"|palms?|soles?|acral|oral|genital|skin|breast|lung|liver|colon|rectum|stomach|kidney|brain|prostate|knee"
    r"|hip|shoulder|spine|pelvis|left|right"
    r"|cheek|nose|lip|forehead|shin|calf|ankle|wrist|finger|toe|buttock|groin|flank|tongue)\b"
)
_FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "": 0}


def settle_path(cells: Cells, locator: Locator) -> None:
    """Take a column of file names in the place of ids that name no file."""

    def names_files(heading: str) -> bool:
        texts = [text for text in cells.columns[heading][:_SAMPLE] if text]
        return bool(texts) and all(suffix_of(text) in IMAGE_SUFFIXES or is_nifti(text) for text in texts)

    def is_found(text: str, site: str) -> bool:
        try:
            return bool(locator.find(text, site))
        except LookupError:
            return False

    others = [name for name in cells.extras if names_files(name) and role_of(heading_key(name)) != "mask"]
    if not others or ("path" in cells.headings and names_files("path")):
        return
    sites = cells.columns.get("site") or [""] * _SAMPLE
    if len(others) == 1 and not any(map(is_found, cells.columns.get("path", [])[:_SAMPLE], sites)):
        cells.use("path", others[0])
    elif "path" in cells.headings:
        cells.questions.append(
            f"the files are sought by the column {cells.headings['path']!r}, though "
            f"{some(map(repr, others))} holds file names. Choose with data.columns.path=HEADING."
        )


def settle_site(cells: Cells) -> None:
    """Check that `site` names hospitals, since in many tables it is the part of the body."""
    sites, heading = cells.columns["site"], cells.headings["site"]
    values = {name_key(text) for text in set(sites)} - {""}
    of_body = 2 * sum(bool(_BODY.search(value)) for value in values) > len(values)
    others = [
        name
        for name, column in cells.extras.items()
        if role_of(heading_key(name)) == "site"
        and len({*zip(sites, column, strict=True)}) > min(len({*sites}), len({*column}))
    ]
    if of_body and len(others) == 1:
        cells.columns[f"{heading}_"] = sites
        cells.use("site", others[0])
    elif of_body or others:
        cause = (
            "which look like parts of the body"
            if of_body
            else f"and {others[0]!r} divides the rows otherwise"
        )
        (cells.questions if of_body else cells.doubts).append(
            f"the hospitals are taken from the column {heading!r} ({some(sorted(values))}), {cause}. "
            "Choose with data.columns.site=HEADING."
        )


def settle_patient(cells: Cells) -> None:
    """Where no patient is given, find a lesion, slide or visit whose images must stay together."""
    patients = cells.columns.get("patient") or [""] * len(cells.numbers)
    unknown = {text for text in set(patients) if not patient_named(text)}
    groups = []
    for name, column in cells.extras.items():
        key = heading_key(name)
        is_id = _GROUP.fullmatch(key) or re.search(r"(\b|_)(id|ID|Id)$", name)
        if role_of(key) != "site" and (is_id or _GROUP.fullmatch(f"{key}id") or key == "group"):
            values = [
                text for text, patient in zip(column, patients, strict=True) if text and patient in unknown
            ]
            if len({*column} - {""}) > (1 if is_id else 2) and len({*values}) < len(values):
                groups.append(name)
    known = [name for name in groups if _GROUP.fullmatch(heading_key(name))]
    if len(known) == 1 and unknown >= {*patients}:
        cells.use("patient", known[0])
    elif groups:
        (cells.questions if known else cells.doubts).append(
            f"with no patient given, rows share values of {some(map(repr, groups))}. If such rows must stay "
            "on one side of a split, set data.columns.patient=HEADING."
        )


def settle_split(cells: Cells) -> None:
    shares = {}
    for name, column in cells.extras.items():
        sides = [split_named(text) for text in set(column)] if len(set(column)) < 20 else []
        shares[name] = ({*sides} - {"", None}, None not in sides)
    whole = [name for name, (sides, clean) in shares.items() if len(sides) > 1 and clean]
    likely = [
        name for name, (sides, _) in shares.items() if "train" in sides or _PART.fullmatch(heading_key(name))
    ]
    if len(whole) == 1:
        cells.use("split", whole[0])
    elif likely:
        has_sides = any("train" in shares[name][0] and len(shares[name][0]) > 1 for name in likely)
        (cells.questions if has_sides else cells.doubts).append(
            f"the column {some(map(repr, likely))} may give a split, and is not used. Name one that "
            "holds train, val and test with data.columns.split=HEADING, or none with data.columns.split=."
        )


def settle_classes(cells: Cells) -> None:
    """Take the classes from columns of 0 and 1, among which most rows have a single 1."""
    flags = {name: _flags(column) for name, column in cells.extras.items() if any(column)}
    names = [
        name for name, own in flags.items() if (own < 0).sum() < 0.3 * sum(map(bool, cells.columns[name]))
    ]
    if len(names) > 1 and (np.sum([flags[name] == 1 for name in names], axis=0) == 1).mean() > 0.7:
        label_from(cells, names)
        cells.notes.append(f"the classes are the columns {some(names, 20)} (data.columns.label chooses).")


def label_from(cells: Cells, classes: list[str]) -> None:
    """Make the label from a column for each class, as in ISIC's ground truth."""
    flags = np.stack([_flags(cells.columns[name]) for name in classes], axis=1)
    single = (flags.sum(axis=1) == 1) & (flags.min(axis=1) == 0)
    cells.headings["label"] = "+".join(classes)
    cells.columns["label"] = [classes[index] for index in flags.argmax(axis=1)]
    for place in np.flatnonzero(~single).tolist():
        cells.columns["label"][place] = ""
        cells.fault(
            place,
            f"exactly one of {some(classes, 20)} must be 1, and the rest 0. If they are findings, set "
            f"task=multilabel data.findings=[{','.join(classes)}].",
            alone=True,
        )


def _flags(column: list[str]) -> np.ndarray:
    """Read each cell as 1, 0, or -1 for anything else."""
    texts = list(set(column))
    numbers = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce")
    flags = {
        t: int(n) if n in (0, 1) else _FLAGS.get(name_key(t), -1) for t, n in zip(texts, numbers, strict=True)
    }
    return np.array([flags[text] for text in column], int)


def findings_from_label(cells: Cells, data: DataConfig) -> set[str]:
    """Give each finding a column, from cells such as `Edema|Effusion`. Returns all that they name."""
    column = cells.columns["label"]
    named = {text: {part.strip(" []'\"") for part in LIST_MARKS.split(text)} - {""} for text in set(column)}
    wanted = {*map(heading_key, data.findings)}

    def keys_of(part: str) -> list[str]:
        """A finding's own name may hold a slash, or "and"."""
        return [*map(heading_key, [part] if heading_key(part) in wanted else JOINERS.split(part))]

    keys = {text: {key for part in parts for key in keys_of(part)} for text, parts in named.items()}
    for finding in data.findings:
        key = heading_key(finding)
        cells.columns[finding] = [("1" if key in keys[text] else "0") if text else "" for text in column]
    return set().union(*named.values())
