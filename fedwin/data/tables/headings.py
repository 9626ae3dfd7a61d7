"""Which of a manifest's columns holds what."""

import re
import unicodedata
from dataclasses import dataclass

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
    "label": ("class diagnosis labels classname classlabel dx", "category target grade"),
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
    asked = keys & {heading_key(heading) for heading in (*data.columns.values(), *data.findings)}
    return len(asked) + len({_RANKS[key][0] for key in keys - asked if key in _RANKS})


@dataclass
class Columns:
    """Places in a row."""

    roles: dict[str, int]
    others: dict[str, int]  # the findings and the extra columns, under their names in a site's table


def find_columns(origin: str, header: list[str], data: DataConfig) -> Columns:
    keys = [heading_key(heading) for heading in header]
    listed = f"Its columns are {some((repr(heading[:40]) for heading in header if heading), 30)}."

    def place(heading: str, key: str) -> int:
        found = [index for index, other in enumerate(header) if other == heading]
        found = found or [index for index, other in enumerate(keys) if other == heading_key(heading)]
        if len(found) != 1:
            raise UserError(
                f"{origin} has {len(found) or 'no'} columns {heading!r}, which {key} names. {listed}"
            )
        return found[0]

    roles = {
        role: place(heading, f"data.columns.{role}") for role, heading in data.columns.items() if heading
    }
    findings = {finding: place(finding, "data.findings") for finding in data.findings}
    taken = {*roles.values(), *findings.values()}
    for role in COLUMN_ROLES:
        if role in data.columns or (role == "label" and (findings or data.masks)):
            continue
        ranks = {i: _RANKS[key][1] for i, key in enumerate(keys) if i not in taken and _role(key) == role}
        best = [index for index, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1:
            raise UserError(
                f"{origin}: the {role} could be in {' or '.join(repr(header[index]) for index in best)}. "
                f"Choose with data.columns.{role}=HEADING, or rename a column."
            )
        if best:
            roles[role] = best[0]
    answer = ["mask"] if data.masks else [] if findings or "mask" in roles else ["label"]
    for role in ("path", *answer):
        if role not in roles:
            several = " For a column a finding, give data.findings=[...]." * (role == "label")
            raise UserError(
                f"{origin} has no {role} column. {listed} Name it with data.columns.{role}=HEADING.{several}"
            )

    others = dict(findings)
    for index, heading in enumerate(header):
        if index not in (*roles.values(), *findings.values()) and not re.fullmatch(
            r"(unnamed\d+)?", keys[index]
        ):
            while heading in others or heading in COLUMN_ROLES:
                heading += "_"
            others[heading] = index
    return Columns(roles, others)


def _role(key: str) -> str | None:
    return _RANKS[key][0] if key in _RANKS else None
