"""Which of a manifest's columns holds what: by their headings, and else by their cells.

A guess is noted. Where there is more than one, none is made.
"""

import re
import sys
import unicodedata
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import COLUMN_ROLES, DataConfig
from fedwin.data.labels import JOINERS, LIST_MARKS, name_key, patient_named, split_named
from fedwin.data.listing import some
from fedwin.data.tables.locate import Locator
from fedwin.data.tables.sheets import UNSAVED, Row
from fedwin.data.walk import IMAGE_SUFFIXES, is_volume_file, suffix_of
from fedwin.errors import UserError
from fedwin.files import plain_cell
from fedwin.words import counted

# After a role's own name come its common names, and then those that count only when nothing else does.
_OTHER_NAMES = {
    "path": (
        "filepath imagepath imgpath relativepath",
        "file filename image img imagefile imagefilename imagename imgname",
        "imageid imgid imageindex fileid",
        "id",
    ),
    "site": (
        "hospital center centre domain institution clinic "
        "sitename siteid hospitalname hospitalid centerid centreid",
    ),
    "label": (
        "class diagnosis labels classname classlabel dx",
        "category target grade",
        "findinglabels findings finding",
    ),
    "patient": ("patientid patientnumber patientno subject subjectid mrn", "pid caseid case"),
    "split": ("datasplit", "subset partition set"),
    "mask": ("maskpath maskfile maskfilename maskname", "segmentation seg gt groundtruth"),
}
_RANKS = {
    name: (role, rank)
    for role, tiers in _OTHER_NAMES.items()
    for rank, names in enumerate((role, *tiers))
    for name in names.split()
}

_ERROR = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|N/A|SPILL!|CALC!|ERROR!)|Err:5\d\d")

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


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold()) or heading.strip()


def header_score(cells: list[str], data: DataConfig) -> int:
    """How many roles and findings a row names: the header names the most."""
    keys = {heading_key(cell) for cell in cells if cell.strip()}
    named = (*data.columns.values(), *data.columns.get("label", "").split("+"), *data.findings)
    asked = keys & {*map(heading_key, named)}
    return len(asked) + len({_RANKS[key][0] for key in keys - asked if key in _RANKS})


@dataclass
class Columns:
    """Places in a row."""

    roles: dict[str, int]
    others: dict[str, int]  # the findings and the extra columns, under their names in a site's table
    classes: list[str] = field(default_factory=list)  # those of `others` that hold a 1 for their class


def listed(header: list[str]) -> str:
    return f"Its columns are {some((repr(heading[:40]) for heading in header if heading), 30)}."


def find_columns(origin: str, header: list[str], data: DataConfig) -> Columns:
    """Find the columns by their headings. A role that none names is left out."""
    keys = [heading_key(heading) for heading in header]

    def place(heading: str, key: str) -> int:
        found = [index for index, other in enumerate(header) if other == heading]
        found = found or [index for index, other in enumerate(keys) if other == heading_key(heading)]
        if len(found) != 1:
            raise UserError(
                f"{origin} has {len(found) or 'no'} columns {heading!r}, which {key} names. {listed(header)}"
            )
        return found[0]

    given, label = dict(data.columns), data.columns.get("label", "")
    classes = label.split("+") if "+" in label and heading_key(label) not in keys else []
    if classes:
        given["label"] = ""
    roles = {role: place(heading, f"data.columns.{role}") for role, heading in given.items() if heading}
    in_one_column = not {*map(heading_key, data.findings)} & {*keys} and (
        "label" in roles or ("label" not in given and "label" in map(role_of, keys))
    )
    others = {} if in_one_column else {name: place(name, "data.findings") for name in data.findings}
    needs_label = bool(data.label_map) or not (others or data.masks)
    others |= {name: place(name, "data.columns.label") for name in classes}
    taken = {*roles.values(), *others.values()}
    for role in COLUMN_ROLES:
        if role in given or (role == "label" and not needs_label):
            continue
        ranks = {i: _RANKS[key][1] for i, key in enumerate(keys) if i not in taken and role_of(key) == role}
        first = min(ranks.values(), default=0)
        best = [index for index, rank in ranks.items() if rank == first]
        if len(best) > 1:
            raise UserError(
                f"{origin}: the {role} could be in {' or '.join(repr(header[index]) for index in best)}. "
                f"Choose with data.columns.{role}=HEADING, or rename a column."
            )
        if best:
            roles[role] = best[0]

    taken |= {*roles.values()}
    for index, heading in enumerate(header):
        if index not in taken and not re.fullmatch(r"(unnamed\d+)?", keys[index]):
            while heading in others or heading in (*COLUMN_ROLES, *roles):
                heading += "_"
            others[heading] = index
    return Columns(roles, others, classes)


def role_of(key: str) -> str | None:
    return _RANKS[key][0] if key in _RANKS else None


@dataclass
class Cells:
    columns: dict[str, list[str]]  # by role, then by heading
    headings: dict[str, str]  # of the roles
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    faults: dict[int, list[str]] = field(default_factory=dict)  # by place in the columns
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)  # the doubts that stop a command
    _void: set[int] = field(default_factory=set)

    @classmethod
    def gather(cls, header: list[str], rows: Iterable[Row], found: Columns) -> "Cells":
        places = found.roles | found.others
        cells = cls({name: [] for name in places}, {role: header[i] for role, i in found.roles.items()})
        for number, row in rows:
            if row == header:  # files that were joined repeat it
                continue
            if any(row[len(header) :]):
                cause = f"it has {counted(len(row), 'cell')} under {counted(len(header), 'heading')}."
                cause += " Is a quotation mark missing?"
                cells.fault(len(cells.numbers), cause)
            cells.numbers.append(number)
            for name, place in places.items():
                text = row[place] if place < len(row) else ""
                cells.columns[name].append(text if name == "path" else sys.intern(plain_cell(text)))
        return cells

    @property
    def extras(self) -> dict[str, list[str]]:
        used = {*self.headings, *self.headings.values()}
        return {name: column for name, column in self.columns.items() if name not in used}

    def use(self, role: str, heading: str) -> None:
        self.columns[role], self.headings[role] = list(self.columns[heading]), heading
        self.notes.append(f"the {role} is taken from the column {heading!r} (data.columns.{role} chooses).")

    def fault(self, place: int, cause: str, *, alone: bool = False) -> None:
        """Record a row's fault. After one that stands `alone`, others would only be its consequences."""
        if place not in self._void:
            self.faults.setdefault(place, []).append(cause)
        if alone:
            self._void.add(place)

    def blank_errors(self, name: str, mapped: set[str]) -> None:
        """Blank a spreadsheet's errors, but for those that `data.label_map` has among the `mapped` labels."""
        column = self.columns[name]
        errors = {text for text in set(column) if text == UNSAVED or _ERROR.fullmatch(text)}
        unknown = []
        for place, text in enumerate(column) if errors else ():
            if text not in errors or name_key(text) in mapped:
                continue
            column[place] = ""
            if text == "#N/A" and name in ("patient", "split"):
                unknown.append(str(self.numbers[place]))
                continue
            cause = f"holds the spreadsheet error {text}."
            if text == UNSAVED:
                cause = "is a formula with no stored value. Open the file in a spreadsheet, and save it."
            self.fault(place, f"the {name} {cause}", alone=True)
        if unknown:
            self.doubts.append(f"the {name} is the error #N/A, and so unknown, in rows {some(unknown, 20)}.")


def settle_path(cells: Cells, locator: Locator) -> None:
    """Take a column of file names in the place of ids that name no file."""

    def names_files(heading: str) -> bool:
        texts = [text for text in cells.columns[heading][:_SAMPLE] if text]
        return bool(texts) and all(
            suffix_of(text) in IMAGE_SUFFIXES or is_volume_file(text) for text in texts
        )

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
