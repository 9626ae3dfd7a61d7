"""Which classes or scale a run's labels have, and when the sites' names for them disagree."""

import difflib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fedwin.configs.data_schema import MOST_MASK_CLASSES, OWN_LAYOUTS, DataConfig
from fedwin.configs.plan import VALUE, LabelScale
from fedwin.data import Site, match_classes, merge_classes
from fedwin.data.labels import name_key, numbers_of
from fedwin.data.listing import some
from fedwin.errors import UserError, raise_problems
from fedwin.tasks.scores import patient_numbers

Held = dict[str, list[str]]  # each site's class names

MOST_SHOWN = 20
FEWEST_PATIENTS = 5  # behind a site's scale, and its scores of numbers
# JSON that Hydra reads the same without its quotes.
_TYPEABLE = re.compile(r'([{}:,]|"(?!(true|false|null)")[\w +-]+")*', re.ASCII | re.IGNORECASE)


def classes_at(site: Site) -> list[str]:
    """The site's labels or, unless `data.structures` names them, the numbers that its masks show."""
    if site.has_masks and not (site.synthetic or site.data.structures):
        return ["0", *(number for number, masks in site.counts().items() if masks)]
    return merge_classes([site.classes])


def run_classes(data: DataConfig, train: Held) -> list[str]:
    """The model's classes: those that the keys name, or else the training sites'."""
    found, numbers = merge_classes(train.values()), [str(number) for number in range(MOST_MASK_CLASSES)]
    if data.masks and set(found) <= set(numbers):  # synthetic masks' classes have names
        return numbers[: max(map(int, ["1", *found])) + 1]
    if data.label_kind == "numbers":
        return [VALUE]
    return data.findings or data.classes or (_by_value(found) if data.label_kind == "grades" else found)


def _by_value(grades: list[str]) -> list[str]:
    numbers = numbers_of(grades)
    if words := [grade for grade in grades if grade not in numbers]:
        raise UserError(
            f"task=ordinal needs the order of the grades, and some are words: {some(words, MOST_SHOWN)}. "
            "List all the grades from the lowest, as in data.classes=[none,mild,severe]. Leave out a label "
            "that is no grade, as in data.label_map={ungradable:null}."
        )
    return sorted(grades, key=numbers.__getitem__)


def scale_at(site: Site, rows: np.ndarray, min_images: int) -> LabelScale | None:
    """The mean and deviation of the labels of these rows, rounded to the deviation's second digit.

    It is None unless they are numbers that vary, of `min_images` images and of several patients.
    """
    table = site.table.iloc[rows]
    patients = len(set(patient_numbers(table["patient"])))
    if not site.has_numbers or len(rows) < min_images or patients < FEWEST_PATIENTS:
        return None
    values = table["label"].to_numpy(np.float32).astype(float)
    if np.ptp(values) == 0:
        return None
    digits = 1 - math.floor(math.log10(values.std()))
    return LabelScale(round(float(values.mean()), digits), round(float(values.std()), digits))


def run_scale(data: DataConfig, train: list[tuple[int, LabelScale | None]]) -> LabelScale | None:
    """The scale of labels that are numbers: that of `data.label_range`, or of all the training images.

    `train` has each training site's number of images, and its `scale_at`.
    """
    if data.label_kind != "numbers":
        return None
    if data.label_range:
        low, high = data.label_range
        return LabelScale((low + high) / 2, (high - low) / 4)
    told = [(images, scale.mean, scale.deviation) for images, scale in train if scale and images]
    if not told:
        raise UserError(
            "No training site could tell the scale of its labels. That takes labels that vary, min_images "
            f"training images of {FEWEST_PATIENTS} patients or more, and summaries: true in its policy. "
            "Give their usual range yourself, as in data.label_range=[20,90]."
        )
    images, means, deviations = np.array(told).T
    mean = np.average(means, weights=images)
    return LabelScale(float(mean), math.sqrt(np.average(deviations**2 + (means - mean) ** 2, weights=images)))


def outside(names: list[str], classes: list[str]) -> list[str]:
    """The names that are none of the classes."""
    return [name for name, place in zip(names, match_classes(names, classes), strict=True) if place < 0]


def seems_renamed(names: list[str], classes: list[str]) -> bool:
    """Whether a site lacks one of the classes and has another name, which may be its own word for it."""
    return bool(outside(names, classes) and outside(classes, names))


def rival_names(data: DataConfig, held: Held) -> list[str]:
    """The names that no site has together with some commoner one, so that the two may be one class."""
    holders: dict[str, set[str]] = {}
    for site, names in held.items():
        for name in names:
            holders.setdefault(name_key(name), set()).add(site)
    if data.classes or data.structures or data.label_kind == "grades" or len(holders) < 3:
        return []
    kept: set[frozenset[str]] = set()
    rivals = []
    for name, sites in sorted(holders.items(), key=lambda item: -len(item[1])):
        if any(map(sites.isdisjoint, kept)):
            rivals.append(name)
        else:
            kept.add(frozenset(sites))
    return rivals


def disagreement(data: DataConfig, site: str, names: list[str], classes: list[str], *, alone: bool) -> str:
    """One line with a site's names and the key that joins them to `classes`, for the site `alone` or all."""
    odd, lacking = outside(names, classes), outside(classes, names)
    found = (
        f"{site} has the classes {some(names, MOST_SHOWN)}, and the run "
        f"{f'expects {some(classes, MOST_SHOWN)}' if classes else 'knows none of them'}."
    )
    if data.masks:
        return f"{found} Give each value of its masks its class with data.mask_values."
    if data.label_kind == "grades":
        return (
            f"{found} If its scale is another, translate that with data.label_map, where null leaves a grade "
            "out. If not, train with every grade of the scale in data.classes."
        )

    def meant(name: str) -> str:
        close = difflib.get_close_matches(name, lacking or classes, 1)
        return (lacking if len(odd) == len(lacking) == 1 else close or ["CLASS"])[0]

    entries = {name: meant(name) for name in odd[:MOST_SHOWN]}
    blank = ", with the other sites' name for CLASS" if "CLASS" in entries.values() else ""
    key = _label_map(entries if alone else {site: entries})
    return f"{found} {key} joins them{blank}. The value null leaves a label out."


def how_to_name(data: DataConfig) -> str:
    """The remedy for names that differ and are right."""
    return f"If they are different classes, name them all in data.{'structures' if data.masks else 'classes'}"


def check_named(data: DataConfig) -> None:
    """Raise what is wrong with `data.classes` itself."""
    if not data.classes:
        return
    if data.masks or data.findings:
        raise UserError("data.classes is for task=classification. Use data.structures or data.findings.")
    if data.label_kind == "numbers":
        raise UserError("task=regression has no classes. Unset data.classes, or use task=ordinal for grades.")
    if not 2 <= len(data.classes) == len({*map(name_key, data.classes)} - {""}):
        raise UserError(f"data.classes={data.classes} must name two classes or more, and each only once.")
    check_positive(data, data.classes)


def check_positive(data: DataConfig, classes: list[str]) -> None:
    """Raise unless `data.positive_class` is unset, or one of two classes."""
    if (name := data.positive_class) is None or data.masks or data.findings:
        return
    if outside([name], classes):
        raise UserError(f"data.positive_class={name} is not one of {some(classes, MOST_SHOWN)}.")
    if len(classes) > 2:
        raise UserError(
            f"data.positive_class={name} needs two classes, and there are {some(classes, MOST_SHOWN)}. "
            "Leave two with data.label_map and data.classes, or unset data.positive_class."
        )


def check_used(data: DataConfig, held: Held) -> None:
    """Raise if `data.classes` names a class that none of these sites has. A scale may have such a grade."""
    if data.label_kind != "grades" and (unused := outside(data.classes, merge_classes(held.values()))):
        raise UserError(f"data.classes names {some(unused)}, of which no site has an image. Take it out.")


def check_own_sites(data: DataConfig, train: list[Site], unseen: list[Site], *, pooled: bool) -> None:
    """Raise unless the classes of a simulation's sites agree. A run of an earlier release goes on."""
    if not data.strict:
        return
    check_named(data)
    trained = {site.name: classes_at(site) for site in train}
    held = trained | {site.name: classes_at(site) for site in unseen}
    heading = "The sites' labels are not data.classes"
    if not data.classes:
        heading = f"The sites' classes disagree. {how_to_name(data)}"
    if data.label_kind == "grades":  # any site may lack a grade, or be alone in having one
        data = replace(data, classes=run_classes(data, trained))
    federated = len(train) > 1 and not (pooled or data.masks or data.is_synthetic)
    if data.classes or data.layout in OWN_LAYOUTS:  # a public set's reader spells each class one way
        raise_problems(heading, _disagreements(data, trained, held, federated))
    check_used(data, held)
    check_positive(data, run_classes(data, trained))


def _disagreements(data: DataConfig, trained: Held, held: Held, federated: bool) -> Iterator[str]:
    """A line for each site with a rival name or, in a `federated` run, a third class that is its alone."""
    found, odd = merge_classes(held.values()), rival_names(data, held)
    if federated and len(found) > 2 and not odd:
        holders = Counter(name_key(name) for names in held.values() for name in names)
        odd = [name for names in trained.values() for name in names if holders[name_key(name)] == 1]
    classes = data.classes or outside(found, odd)
    for site, names in held.items():
        if outside(names, classes) if site in trained else seems_renamed(names, classes):
            yield disagreement(data, site, names, classes, alone=False)


def _label_map(entries: dict[str, Any]) -> str:
    """The key as it is typed, or as a line of YAML where the command line cannot take the names."""
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":"))
    if _TYPEABLE.fullmatch(text):
        return "'data.label_map=" + text.replace('"', "").replace(" ", "\\ ") + "'"
    return f"For data.label_map, a config= file with the line 'data: {{label_map: {text}}}'"
