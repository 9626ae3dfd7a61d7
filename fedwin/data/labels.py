"""When two spellings are one label, site or split, and which keys hold at a site of that name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import permutations
from statistics import median
from typing import Any

import numpy as np

from fedwin.configs.data_schema import LARGEST_LABEL, DataConfig
from fedwin.words import DIGITS, INVISIBLE, name_key, tidy

LIST_MARKS = re.compile(r"[,;|\t\r\n\uff0c\uff1b\u3001]")
JOINERS = re.compile(r"[/+&]| and | or ", re.IGNORECASE)
PERSON = r"(patient|pat|pt|subject|subj|sub|case|participant)[_ -]?\d+"

_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?")
_NUMBERS = {  # by the decimal mark. The other mark, a space or an apostrophe may group the thousands
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d?\d?([{other} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?",
        re.ASCII | re.I,
    )
    for mark, other in (".,", ",.")
}
_TOKENS = re.compile(r"[^\W\d]+|\d+|[+<>]|^-|-$")  # ER+ is not ER-, nor is 1-11 the same as 11-1
_HEALTHY = re.compile(
    r"normal|healthy|benign|controls?|neg(ative)?|none|absent|uninfected|unaffected|nofindings?"
)
_HARMLESS = re.compile(  # anywhere in a name, these may make it the healthier of two
    r"(?<![a-z])(no|non|not|without|free|normal|healthy|benign|controls?|neg(ative)?|clear|clean|good|ok|intact"
    r"|nilm|na?ev(us|i)|nv|background)(?![a-z])|^non(?!e)"
)
_OPPOSITES = {"0": "1", "-": "+", "n": "y", "no": "yes", "false": "true", "nrg": "rg"}
_SPLITS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "crossval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}
_UNKNOWN = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"})
_NO_LABEL = re.compile(
    r"(un|not?[ -]?)(label|labell?ed|known|specified|defined|assigned|classified|annotated|graded|available)"
    r"|unk|missing|pending|tbd|todo|n\.a\.?|<na>|\?+|--+"
)
_NOBODY = _UNKNOWN | {"none", "anon", "anonymous", "anonymized", "anonymised"}

MOST_GRADES = 20
_MERGED = ("columns", "label_map", "mask_values")


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in punctuation, accents, spaces or leading zeros."""
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        plain = re.sub(r"(?<=[^\W\d])[^\w+]+(?=[^\W\d])", "", unicodedata.normalize("NFKD", name_key(name)))
        tokens = tuple(token.lstrip("0") for token in _TOKENS.findall(plain))
        groups.setdefault(tokens, {}).setdefault(name.casefold(), name)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name as it was written, the commonest way to write it."""
    counts = Counter(names)
    best: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], tidy(name))):
        best.setdefault(name_key(name), tidy(name))
    return {name: best[name_key(name)] for name in counts}


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words whatever their case."""

    def place(name: str) -> tuple[bool, int, str]:
        key = name_key(name)
        return (False, int(key), name) if DIGITS.fullmatch(key) else (True, 0, key)

    return sorted(names, key=place)


def merge_classes(lists: Iterable[list[str]]) -> list[str]:
    """The federation's classes, from the training sites' own lists in any order."""
    return in_order(set(spellings(label for labels in lists for label in labels).values()))


def match_classes(labels: Iterable[str], classes: list[str]) -> np.ndarray:
    """Each label's index in `classes`, or -1."""
    index = {name_key(name): place for place, name in enumerate(classes)}
    return np.array([index.get(name_key(str(label)), -1) for label in labels], dtype=np.int64)


def default_positive(classes: list[str]) -> str | None:
    """Of two classes, the positive one if their names leave no doubt, as beside `normal` or `no_dr`."""

    def is_negative(name: str, other: str) -> bool:
        may_be_healthy = _HARMLESS.search(name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", other)))
        name, other = (re.sub(r"[ -]+(?=.)", "", name_key(one)) for one in (name, other))
        if _HEALTHY.fullmatch(name):
            return _denies(other, name) or not (may_be_healthy or _HEALTHY.fullmatch(other))
        return _OPPOSITES.get(name) == other or (_denies(name, other) and not may_be_healthy)

    pairs = permutations(classes) if len(classes) == 2 else ()
    found = [other for name, other in pairs if is_negative(name, other)]
    return found[0] if len(found) == 1 else None


def _denies(name: str, other: str) -> bool:
    denials = (f"{word}{other}" for word in ("no", "non", "not", "without"))
    return name in (*denials, f"{other.removesuffix('positive')}negative")


def split_named(text: str) -> str | None:
    """One of train, val and test; blank for no split; None for any other word."""
    key = name_key(text)
    return "" if key in _UNKNOWN else _SPLITS.get(re.sub(r"[ -]?(set|data|images)$", "", key))


def patient_named(text: str) -> str:
    """An id as text, or "" for a placeholder that would make strangers one patient."""
    text = tidy(text)
    return "" if text.casefold() in _NOBODY else text


def id_in(path: str) -> str:
    """What in a path is evidently a person's id, such as `patient_007`, or ""."""
    found = re.search(rf"(?<![a-z]){PERSON}", path, re.IGNORECASE)
    return found[0] if found else ""


def _readings(label: str) -> dict[str, float]:
    """The number that a label is with each decimal mark, where it is one: `1,250` has two."""
    text = " ".join(INVISIBLE.sub("", label).split()).replace("\u2212", "-")
    found = {
        mark: float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }
    return {mark: number for mark, number in found.items() if abs(number) <= LARGEST_LABEL}


def is_number(label: str) -> bool:
    return bool(_readings(label))


def numbers_of(labels: Iterable[str]) -> dict[str, float]:
    """The value of each of one site's labels that is a number beyond doubt.

    `1,250` is 1.25 where other labels show a decimal comma, and `1.250` is 1.25 unless they do.
    """
    readings = {label: _readings(label) for label in labels}
    marks = {mark for found in readings.values() if len(found) == 1 for mark in found}
    usual = "." if "," not in marks else "," if "." not in marks else None
    numbers = {}
    for label, found in readings.items():
        if len(set(found.values())) == 1:
            numbers[label] = next(iter(found.values()))
        elif found and usual and usual in label:
            numbers[label] = found[usual]
    return numbers


def are_grades(labels: list[str]) -> bool:
    """Whether these labels are the few small numbers of a scale, and so neither measurements nor ids."""
    numbers = numbers_of(labels)
    small = (abs(number) <= MOST_GRADES and number % 0.5 == 0 for number in numbers.values())
    return len(numbers) == len(labels) <= MOST_GRADES and all(small)


def are_measurements(counts: Counter[str]) -> bool:
    """Whether labels are mostly decimals that few images share, as no grades are."""
    fractions = sum(bool(_FRACTION.fullmatch(name_key(label))) for label in counts)
    return len(counts) >= 4 and 2 * fractions > len(counts) and median(counts.values()) < 5


def placeholders(labels: Iterable[str]) -> list[str]:
    """The labels that stand for none. `-` is a class beside `+`, and so is -1 where no label is 0."""
    keys = {label: name_key(label) for label in labels if label}
    others = {"-": "+" not in keys.values(), "-1": "0" in keys.values()}
    return [
        label for label, key in keys.items() if others.get(key, key in _UNKNOWN or _NO_LABEL.fullmatch(key))
    ]


def site_entries(setting: Mapping[Any, Any], site: str) -> dict[Any, Any]:
    """Of {key: value} and {site: {key: value}}, the entries for every site, then this site's own."""
    entries = {key: value for key, value in setting.items() if not isinstance(value, Mapping)}
    for name, own in setting.items():
        if isinstance(own, Mapping) and name_key(str(name)) == name_key(site):
            entries.update(own)
    return entries


def own_keys(data: DataConfig, site: str) -> dict[str, Any]:
    """What `data.sites.<site>` sets."""
    return site_entries(data.site_keys, site)


def keys_at(data: DataConfig, site: str) -> DataConfig:
    """`data` as if it had been written for this site alone."""
    own = own_keys(data, site)
    merged: dict[str, Any] = {
        key: site_entries(getattr(data, key), site) | own.get(key, {}) for key in _MERGED
    }
    return replace(data, **own | merged, sites=[], only=[])


def site_key(site: str, key: str) -> str:
    """As advice spells it."""
    return f"data.sites.{site}.{key}"
