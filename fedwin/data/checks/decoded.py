"""The problems that show only once images and masks are decoded."""

from collections.abc import Iterator

import numpy as np

from fedwin.data import traits
from fedwin.data.doubts import lost_structures, own_doubts, shared_doubts
from fedwin.data.listing import some
from fedwin.data.masks.meaning import without_void
from fedwin.data.site import Site
from fedwin.data.site_keys import site_key
from fedwin.words import counted

MASK_LIKE = "files that look like masks, and are read as images"
_MOST_SITES_SHARE = 0.95  # where more of a site's images have few values, that is what its images are like

_REMEDY = f"Say what each means with data.mask_values, or {site_key('SITE', 'mask_values')}."
_NOTES = {
    traits.VOID: "255 beside class numbers is taken for void, and is neither trained on nor scored. If it is "
    "a class, set data.mask_values",
    traits.SOFT_EDGE: "a thin line of 128 is taken for a soft edge, and joins the structure. "
    "data.snap_masks=true says so; if it is a class, set data.mask_values",
    traits.RESAMPLED: "the grid is not the image's, so the mask is resampled to it by nearest neighbour",
}
VOLUME_PROBLEMS = {
    traits.UNPLACED: "volumes whose header gives no orientation, and which are taken as left, front, up: {}.",
    traits.NOT_FINITE: "volumes with NaN or infinite voxels, which get the lowest value: {}.",
    traits.UNLIKE_CT: "volumes that are taken for CT and have no negative Hounsfield unit: {}.",
}


def is_odd(count: int, total: int) -> bool:
    return 0 < count <= _MOST_SITES_SHARE * total


def decoded_notes(sites: list[Site]) -> Iterator[str]:
    """The guesses that were made."""
    for site in sites:
        for trait, text in _NOTES.items():
            if (rows := site.decoded.traits.get(trait)) and not (
                trait == traits.VOID and site.data.mask_values
            ):
                yield f"{site.name}: in {counted(len(rows), 'mask')}, {text}."


def decoded_problems(sites: list[Site]) -> Iterator[str]:
    for site in sites:
        yield from (f"{site.name}: {problem}" for problem in _within(site))
    yield from masks_disagree(sites)
    shown = {
        site.name: set(site.mask_counts) - {0} for site in sites if site.has_masks and not site.synthetic
    }
    for name, own in shown.items():
        if absent := sorted(set().union(*shown.values(), [1]) - own):
            yield f"{name}: no mask has class {some(map(str, absent))}. Is it another value here? {_REMEDY}"


def _holders(sites: list[Site], kind: str) -> dict[str, dict[Site, list[int]]]:
    """For each trait of this kind, its sites and their rows."""
    found: dict[str, dict[Site, list[int]]] = {}
    for site in sites:
        for trait, rows in site.decoded.traits.items():
            if trait.startswith(kind):
                found.setdefault(trait.removeprefix(kind), {})[site] = rows
    return found


def _within(site: Site) -> Iterator[str]:
    found, total = site.decoded.traits, len(site.decoded.pixels)
    yield from own_doubts(site, site.decoded)
    yield from shared_doubts(site, site.decoded)
    if is_odd(len(rows := found.get(traits.LIKE_A_MASK, [])), total):
        yield f"{MASK_LIKE}: {site.named(rows)}. Leave them out, as in data.exclude=[*_lesion.png,labels]."
    yield from (text.format(site.named(found[key])) for key, text in VOLUME_PROBLEMS.items() if key in found)
    yield from (text for text, _ in lost_structures(site))
    if site.has_masks and not site.synthetic and total > 1:
        drawn = without_void(site.decoded.pixels[:: max(1, total // 50), ..., 3]) > 0
        if drawn.mean() > 0.5 and np.mean(drawn != drawn[0]) < 0.03:
            yield "its masks are large and all alike. If they are the field of view, set data.mask_folder."


def masks_disagree(sites: list[Site]) -> Iterator[str]:
    """Whether a value or colour is one class everywhere, and a class one colour."""
    classes: dict[str, dict[str, str]] = {}
    colours: dict[str, dict[str, str]] = {}
    for trait, at in _holders(sites, traits.MEANS).items():
        (look, number), names = trait.split(), some(site.name for site in at)
        classes.setdefault(look, {})[number] = names
        if "/" in look:
            colours.setdefault(number, {})[look] = names
    for look, read in classes.items():
        if len(read) > 1:
            ways = ", and ".join(f"class {number} at {names}" for number, names in read.items())
            yield f"In the masks, the {'colour' if '/' in look else 'value'} {look} is {ways}. {_REMEDY}"
    for number, drawn in colours.items():
        if len(drawn) > 1 and all(len(classes[look]) == 1 for look in drawn):
            ways = ", and ".join(f"{look} at {names}" for look, names in drawn.items())
            yield f"In the masks, class {number} has the colour {ways}. {_REMEDY}"
