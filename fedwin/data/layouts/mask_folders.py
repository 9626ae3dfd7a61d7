"""Reading folders of images and masks: `<site>/images/x.jpg` with `<site>/masks/x.png`, or side by side."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedwin.data.labels import split_named
from fedwin.data.listing import Catalogue, Listing, OneSiteError, passed_over, some, text_table
from fedwin.data.masks.values import SEPARATOR
from fedwin.data.walk import is_mask, stem_of, walk
from fedwin.errors import UserError

_MASK_FOLDER = re.compile(
    r"(.*[_ -])?(masks?|labels?|annotations?|segmentations?|segs?|gts?|manual|ground[_ -]?truths?)",
    re.IGNORECASE,
)
_IMAGE_FOLDER = re.compile(r"(.*[_ -])?(images?|imgs?)", re.IGNORECASE)
_PREFIX = re.compile(r"^(mask|seg|label|gt)[_ .-]")
_NUMBERED = re.compile(r"mask([_ -]?\d+)?$")  # x_mask.png and x_mask_1.png are two lesions of one image


def sort_files(root: Path, passed: Counter[str]) -> tuple[list[Path], list[Path]]:
    """The images and the masks under `root`."""
    files = [Path(path) for path in walk(root, passed, with_masks=True)]
    stems: dict[Path, set[str]] = {}
    for file in files:
        stems.setdefault(file.parent, set()).add(stem_of(file.name))
    images: list[Path] = []
    masks: list[Path] = []
    for file in files:
        in_folder = any(map(_MASK_FOLDER.fullmatch, file.parent.relative_to(root).parts))
        (masks if in_folder or is_mask(stem_of(file.name), stems[file.parent]) else images).append(file)
    return images, masks


def read_mask_folders(root: Path, alone: str | None) -> Catalogue:
    """A folder for each site or, with `alone`, the folder of the site of that name."""
    passed: Counter[str] = Counter()
    images, masks = sort_files(root, passed)
    if not (images and masks):
        raise UserError(
            f"{root} holds {len(images)} images and {len(masks)} masks. Put masks in a folder called masks, "
            "or name them <image>_mask.png, or list them in a manifest's column mask."
        )
    tops = sorted({file.relative_to(root).parts[0] if file.parent != root else "" for file in images})
    with_masks = {file.relative_to(root).parts[0] for file in masks}
    sites = [top for top in tops if top and not (split_named(top) or _IMAGE_FOLDER.fullmatch(top))]
    if alone is not None and (alone not in sites or alone not in with_masks):
        return Catalogue({alone: _paired(root, images, masks)}, notes=passed_over(passed))
    if sites != tops:
        raise OneSiteError(
            f"{root} is not laid out as <site>/images and <site>/masks: it holds "
            f"{images[0].relative_to(root)}. Name the folder that holds the sites' folders, or a manifest."
        )
    listings = {
        site: _paired(
            root / site,
            *([f for f in files if f.parts[len(root.parts)] == site] for files in (images, masks)),
        )
        for site in sites
    }
    return Catalogue(listings, notes=passed_over(passed))


def _paired(root: Path, images: list[Path], masks: list[Path]) -> Listing:
    by_stem: dict[str, list[Path]] = {}
    for image in images:
        by_stem.setdefault(stem_of(image.name).casefold(), []).append(image)
    found: dict[Path, list[Path]] = {image: [] for image in images}
    lone = []
    for mask in masks:
        owners = next((by_stem[stem] for stem in _stems_of(mask) if stem in by_stem), [])
        likeness = [len({*owner.parent.parts} & {*mask.parent.parts}) for owner in owners]
        # With a mask for train/images/1.png alone, test/images/1.png must not take it too.
        for owner in (owner for owner, like in zip(owners, likeness, strict=True) if like == max(likeness)):
            found[owner].append(mask)
        lone += [] if owners else [mask.name]
    columns: dict[str, list[str]] = {"path": [], "split": [], "mask": []}
    problems = []
    for image, own in found.items():
        if not own:
            problems.append(f"{image} has no mask.")
        elif len(own) > 1 and not _are_parts(own):
            options = some(os.path.relpath(mask, root) for mask in own)
            problems.append(f"{image} has several masks: {options}. Choose in a manifest.")
        else:
            splits = filter(None, map(split_named, image.parent.relative_to(root).parts))
            columns["path"].append(str(image))
            columns["split"].append(next(splits, ""))
            columns["mask"].append(SEPARATOR.join(map(str, own)))
    notes = [f"passed over masks that have no image: {some(lone)}."] if lone else []
    return Listing(text_table(columns), problems=problems, notes=notes)


def _stems_of(mask: Path) -> Iterator[str]:
    """What its image may be called: the same, or that less a suffix, the shortest first."""
    whole = stem_of(mask.name).casefold()
    for stem in dict.fromkeys([whole, _PREFIX.sub("", whole)]):
        yield stem
        cuts = [mark.start() for mark in re.finditer("[_ .-]", stem)]
        # A suffix has a letter: x_2.png is another image's mask, and not x.jpg's.
        yield from (stem[:cut] for cut in reversed(cuts) if re.match(r"[_ .-]+\d*[^\W\d_]", stem[cut:]))


def _are_parts(masks: Iterable[Path]) -> bool:
    stems = [(mask.parent, stem_of(mask.name).casefold()) for mask in masks]
    bases = {(folder, _NUMBERED.sub("mask", stem)) for folder, stem in stems}
    return len(bases) == 1 and len(set(stems)) == len(stems)
