"""Which of a manifest's columns holds what."""

import re
import unicodedata
from dataclasses import dataclass, field

from fedwin.configs.data_schema import COLUMN_ROLES, DataConfig
from fedwin.data.listing import some
from fedwin.errors import UserError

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
            while heading in others or heading in COLUMN_ROLES:
                heading += "_"
            others[heading] = index
    return Columns(roles, others, classes)


def role_of(key: str) -> str | None:
    return _RANKS[key][0] if key in _RANKS else None
