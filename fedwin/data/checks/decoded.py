"""The problems that show only once images and masks are decoded."""

from collections.abc import Iterator

import numpy as np

from fedwin.data.listing import some
from fedwin.data.masks.meaning import without_void
from fedwin.data.remarks import MASK_LIKE, MOST_LIKE_MASKS, ODD_FILES, Flag, Meaning, of_kind
from fedwin.data.site import Site, lost_structures, own_doubts, shared_doubts
from fedwin.data.site_keys import site_key
from fedwin.words import counted

_REMEDY = f"Say what each means with data.mask_values, or {site_key('SITE', 'mask_values')}."
_NOTES = {
    Flag.VOID: "255 beside class numbers is taken for void, and is neither trained on nor scored. If it is "
    "a class, set data.mask_values",
    Flag.SOFT_EDGE: "a thin line of 128 is taken for a soft edge, and joins the structure. "
    "data.snap_masks=true says so; if it is a class, set data.mask_values",
    Flag.RESAMPLED: "the grid is not the image's, so the mask is resampled to it by nearest neighbour",
}


def decoded_notes(sites: list[Site]) -> Iterator[str]:
    """Yield the guesses that were made about masks."""
    for site in sites:
        for flag, text in _NOTES.items():
            rows = site.decoded.remarks.get(flag)
            if rows and not (flag is Flag.VOID and site.data.mask_values):
                yield f"{site.name}: in {counted(len(rows), 'mask')}, {text}."


def decoded_problems(sites: list[Site]) -> Iterator[str]:
    for site in sites:
        yield from (f"{site.name}: {problem}" for problem in _pixel_problems(site))
    yield from masks_disagree(sites)
    shown = {site.name: set(site.mask_counts) for site in sites if site.has_masks and not site.synthetic}
    for name, own in shown.items():
        if absent := sorted(set().union(*shown.values(), [1]) - own):
            yield f"{name}: no mask has class {some(map(str, absent))}. Is it another value here? {_REMEDY}"


def _pixel_problems(site: Site) -> Iterator[str]:
    remarks, total = site.decoded.remarks, len(site.decoded.pixels)
    yield from own_doubts(site, site.decoded)
    yield from shared_doubts(site, site.decoded)
    rows = remarks.get(Flag.LIKE_A_MASK, [])
    if 0 < len(rows) <= MOST_LIKE_MASKS * total:
        yield f"{MASK_LIKE}: {site.named(rows)}. Leave them out, as in data.exclude=[*_lesion.png,labels]."
    yield from (
        f"{text}: {site.named(remarks[flag])}." for flag, text in ODD_FILES.items() if flag in remarks
    )
    yield from (text for text, _ in lost_structures(site))
    if site.has_masks and not site.synthetic and total > 1:
        drawn = without_void(site.decoded.pixels[:: max(1, total // 50), ..., 3]) > 0
        if drawn.mean() > 0.5 and np.mean(drawn != drawn[0]) < 0.03:
            yield "its masks are large and all alike. If they are the field of view, set data.mask_folder."


def masks_disagree(sites: list[Site]) -> Iterator[str]:
    """Yield each value or colour that is not one class everywhere, and each class of several colours."""
    holders: dict[Meaning, list[str]] = {}
    for site in sites:
        for meaning in of_kind(Meaning, site.decoded.remarks):
            holders.setdefault(meaning, []).append(site.name)
    classes: dict[str, dict[int, str]] = {}
    colours: dict[int, dict[str, str]] = {}
    for meaning, at in holders.items():
        classes.setdefault(meaning.look, {})[meaning.number] = some(at)
        if "/" in meaning.look:
            colours.setdefault(meaning.number, {})[meaning.look] = some(at)
    for look, read in classes.items():
        if len(read) > 1:
            ways = ", and ".join(f"class {number} at {names}" for number, names in read.items())
            yield f"In the masks, the {'colour' if '/' in look else 'value'} {look} is {ways}. {_REMEDY}"
    for number, drawn in colours.items():
        if len(drawn) > 1 and all(len(classes[look]) == 1 for look in drawn):
            ways = ", and ".join(f"{look} at {names}" for look, names in drawn.items())
            yield f"In the masks, class {number} has the colour {ways}. {_REMEDY}"
