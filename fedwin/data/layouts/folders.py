"""Reading folders: `<site>/<class>/<image>`, or `<site>/images` with `<site>/masks`."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from fedwin.configs.data_schema import DataConfig
from fedwin.configs.declared import MASK_WORD, SEQUENCES
from fedwin.data.images import dicom
from fedwin.data.labels import name_key, split_named
from fedwin.data.listing import (
    SEPARATOR,
    Catalogue,
    Listing,
    OneSiteError,
    Passed,
    passed_over,
    some,
    text_table,
)
from fedwin.data.walk import (
    NO_IMAGE,
    first_slice,
    holds_only,
    is_excluded,
    is_later_channel,
    is_mask,
    is_volume_file,
    stem_of,
    volume_masks,
    walk,
)
from fedwin.errors import UserError, raise_problems
from fedwin.words import counted

_PLAIN_FOLDERS = frozenset({"image", "images", "img", "imgs", "dicom", "png", "jpg"})

Tree = dict[tuple[str, ...], list[str]]  # the folders below some root: the images directly in them

_MASK_FOLDER = re.compile(
    r"(.*[_ -])?(masks?|labels?|annotations?|segmentations?|segs?|gts?|manual\d?|fov|ground[_ -]?truths?)"
    r"|labelst[rs]|segmentation(class|object)\w*",
    re.IGNORECASE,
)
_IMAGE_FOLDER = re.compile(r"(.*[_ -])?(images?|imgs?)|imagest[rs]|jpegimages", re.IGNORECASE)
_PREFIX = re.compile(r"^(mask|seg|segmentation|labels?|gt)([_ .-]|(?=\d))")
_MASK_WORDS = re.compile(rf"([_ .-]?{MASK_WORD})+$")
_NUMBERED = re.compile(r"mask([_ -]?\d+)?$")  # x_mask.png and x_mask_1.png are two lesions of one image
_IMAGE_MARK = re.compile(
    r"_0000$|[_ .-](train(ing)?|test|val|im(age|g)?|raw|orig(inal)?|input|rgb)$"
    rf"|[_ .-](imaging|vol(ume)?|{'|'.join(SEQUENCES)})$|^(im(age|g)|imaging|vol(ume)?)([_ .-]|(?=\d))"
)  # what an image's name may add to its mask's: nnU-Net's first channel, 21_training.tif, volume-0.nii


def read_tree(root: Path, passed: Passed, channels: int = 0) -> Tree:
    tree: Tree = {}
    start = len(str(root).rstrip(os.sep)) + 1
    for path in walk(root, passed, channels=channels):
        tree.setdefault(tuple(path[start:].split(os.sep)[:-1]), []).append(path)  # noqa: PTH206
    if not tree:
        raise UserError(" ".join([f"{root} holds no images, and no manifest.csv.", *passed_over(passed)]))
    return tree


def branch(tree: Tree, name: str) -> Tree:
    return {folders[1:]: paths for folders, paths in tree.items() if folders[:1] == (name,)}


def _class_and_split(folders: tuple[str, ...], only_splits: bool) -> tuple[str, str]:
    """A split's folder lies above or below the class's. Beside other classes, `test` is a class."""
    if folders and (split := split_named(folders[0])) and (len(folders) > 1 or only_splits):
        return (folders[1] if len(folders) > 1 else ""), split
    if len(folders) > 1 and (split := split_named(folders[1])):
        return folders[0], split
    return (folders[0] if folders else ""), ""


def _labelled(tree: Tree) -> dict[tuple[str, ...], tuple[str, str]]:
    only_splits = all(split_named(folders[0]) for folders in tree if folders)
    return {folders: _class_and_split(folders, only_splits) for folders in tree}


def site_listing(tree: Tree) -> Listing:
    """One site's tree of class folders."""
    columns: dict[str, list[str]] = {"path": [], "label": [], "split": []}
    problems = []
    labelled = _labelled(tree)
    in_splits = {label for label, split in labelled.values() if split}
    for folders, (label, split) in labelled.items():
        if not split and len(folders) > 1 and folders[1] in in_splits and label not in in_splits:
            cause = f"is under {label!r}, which holds class folders but is not train, val or test."
            problems += [f"{path} {cause}" for path in tree[folders]]
        elif label.strip():
            columns["path"] += tree[folders]
            columns["label"] += [sys.intern(label)] * len(tree[folders])
            columns["split"] += [split] * len(tree[folders])
        else:
            problems += [f"{path} is in no class folder, so it has no label." for path in tree[folders]]
    return Listing(text_table(columns), problems=problems)


def federation_catalogue(root: Path, tree: Tree) -> Catalogue:
    """A tree with a folder for each site."""
    names = sorted({folders[0] for folders in tree if folders})
    sites = {name: site_listing(branch(tree, name)) for name in names}
    labels = {name_key(label) for site in sites.values() for label in set(site.table["label"])}
    if labels <= _PLAIN_FOLDERS or all(split_named(name) for name in names):
        example = next(iter(tree.values()))[0]
        raise OneSiteError(
            f"{root} is not laid out as <site>/<class>/<image>: it holds {Path(example).relative_to(root)}. "
            "Name the folder that holds the sites' folders, or a manifest."
        )
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(name_key(name), name)) != name:
            raise UserError(f"{root} holds both {other!r} and {name!r}. Merge them, or rename one.")
    loose = [Path(path).name for path in tree.get((), [])]
    return Catalogue(
        sites, notes=[f"passed over images in no site's folder: {some(loose)}."] if loose else []
    )


def _holds_sites(tree: Tree) -> bool:
    """Whether the top folders hold no images themselves, and have subfolders' names in common."""
    owners: dict[str, set[str]] = {}
    for folders in filter(None, tree):
        inner = [name_key(name) for name in folders[1:] if not split_named(name)]
        if split_named(folders[0]) or not inner:
            return False
        if inner[0] not in _PLAIN_FOLDERS:
            owners.setdefault(inner[0], set()).add(folders[0])
    return any(len(tops) > 1 for tops in owners.values())


def unlabelled_catalogue(root: Path, alone: str | None, channels: int = 0) -> Catalogue:
    """Folders whose files' names give the labels: `<site>/<image>`, at any depth."""
    passed: Passed = Counter()
    columns: dict[str, dict[str, list[str]]] = {}
    tree = read_tree(root, passed, channels)
    is_own = alone is not None and not any(folders[:1] == (alone,) for folders in tree)
    for folders, paths in tree.items():
        if alone is None and (not folders or split_named(folders[0])):
            raise OneSiteError(
                f"{root} is not laid out as <site>/<image>: it holds {Path(paths[0]).relative_to(root)}. "
                "Name the folder that holds the sites' folders, or a manifest."
            )
        site = columns.setdefault(
            str(alone) if is_own or not folders else folders[0], {"path": [], "split": []}
        )
        site["path"] += paths
        site["split"] += [next(filter(None, map(split_named, folders)), "")] * len(paths)
    return Catalogue(
        {name: Listing(text_table(own)) for name, own in columns.items()}, notes=passed_over(passed)
    )


def read_folders(root: Path, alone: str | None, *, guess: bool = True, channels: int = 0) -> Catalogue:
    """Read a federation's folder or, with `alone`, the folder of the site of that name.

    Unless `guess` is off, a federation's folder given for one site is still read as sites.
    """
    passed: Passed = Counter()
    tree = read_tree(root, passed, channels)
    if alone is None or (guess and _holds_sites(tree)):
        catalogue = federation_catalogue(root, tree)
    else:
        catalogue = Catalogue({alone: site_listing(tree)})
    catalogue.notes += passed_over(passed)
    return catalogue


def by_convention(
    images: list[Path], masks: list[Path]
) -> tuple[list[Path], list[Path], dict[Path, str], list[str]]:
    """The images and masks to pair, the splits of some images, and notes on the files that are left out."""
    for image in images:
        if (
            image.parent.name == "imagesTr"
            and image.stem.endswith("_0001")
            and not is_volume_file(image.name)
        ):
            raise UserError(
                f"{image} is a second channel, and nnU-Net's channels are not joined. Save each case as one "
                "picture, or keep the first channel with data.exclude=[*_000[1-9].*]."
            )
    images, masks, notes = _without_annotations(images, masks)
    folders = {mask.parent for mask in masks}
    names, splits = {folder.name for folder in folders}, {}
    others = {name for name in names if name.startswith("Segmentation")} - {"SegmentationClass"}
    if others and "SegmentationClass" in names:
        masks = [mask for mask in masks if mask.parent.name not in others]
        notes.append(f"read SegmentationClass, and not {some(sorted(others))} (data.mask_folder chooses).")
    if voc := {folder.parent for folder in folders if folder.name.startswith("SegmentationClass")}:
        listed = {
            (root, stem): side
            for root in voc
            for side in ("test", "val", "train")
            for stem in _listed(root, side)
        }
        splits = {image: listed.get((image.parent.parent, image.stem), "") for image in images}
    stems = {mask.stem for mask in masks}

    def is_unlabelled(image: Path) -> bool:
        """VOC has masks for few of its images, and nnU-Net's test images seldom come with any."""
        folder = image.parent.name
        if folder == "JPEGImages":
            return bool(voc) and image.stem not in stems
        return folder == "imagesTs" and "labelsTs" not in names

    if unlabelled := [image for image in images if is_unlabelled(image)]:
        notes.append(
            f"passed over images in {unlabelled[0].parent.name} that have no mask: {len(unlabelled)}."
        )
        images = [image for image in images if not is_unlabelled(image)]
    splits |= {image: "test" for image in images if image.parent.name == "imagesTs"}
    return images, masks, splits, notes


def _without_annotations(images: list[Path], masks: list[Path]) -> tuple[list[Path], list[Path], list[str]]:
    """Keep only the image and the final mask of a case of KiTS, which has each reader's drawings too."""
    final = {mask for mask in masks if mask.name == "segmentation.nii.gz"}
    cases = {image.parent for image in images if image.name == "imaging.nii.gz"} & {m.parent for m in final}
    kept = final | {case / "imaging.nii.gz" for case in cases}
    others = {file for file in (*images, *masks) if cases and file not in kept and cases & {*file.parents}}
    notes = [f"passed over files beside imaging and segmentation.nii.gz: {len(others)}."] if others else []
    images, masks = ([file for file in files if file not in others] for files in (images, masks))
    return images, masks, notes


def _listed(root: Path, side: str) -> list[str]:
    file = root / "ImageSets" / "Segmentation" / f"{side}.txt"
    try:
        return file.read_text("utf-8-sig", "replace").split() if file.is_file() else []
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error


def sort_files(
    root: Path, passed: Passed, chosen: str | None = None, channels: int = 0
) -> tuple[list[Path], list[Path]]:
    """The images and the masks under `root`. With a `chosen` folder's name, no other holds masks."""
    folders: dict[Path, list[Path]] = {}
    for file in map(Path, walk(root, passed, with_masks=True, channels=min(channels, 1))):
        folders.setdefault(file.parent, []).append(file)
    images: list[Path] = []
    masks: list[Path] = []
    for folder, files in folders.items():
        parts, stems = folder.relative_to(root).parts, {stem_of(file.name) for file in files}
        named = [part for part in parts if holds_only(_MASK_FOLDER, part)]
        if chosen and is_excluded(f"/{'/'.join(parts)}", [chosen]):
            masks += files
            continue
        marked = (
            volume_masks(map(str, files)) if channels and not _IMAGE_FOLDER.fullmatch(folder.name) else ()
        )
        for file in files:
            if not (named or str(file) in marked or is_mask(stem_of(file.name), stems)):
                images += [] if is_later_channel(str(file), channels) else [file]
            elif chosen:
                passed["masks outside data.mask_folder", named[-1] if named else ""] += 1
            else:
                masks.append(file)
    return images, masks


def read_mask_folders(
    root: Path, alone: str | None, data: DataConfig, unused: Iterable[str] = ()
) -> Catalogue:
    """Read a folder for each site or, with `alone`, the folder of the site of that name."""
    passed: Passed = Counter()
    images, masks = sort_files(root, passed, data.mask_folder, data.volume_channels)
    if patterns := [*data.exclude, *unused]:
        images, masks = (
            [f for f in files if not is_excluded(str(f), patterns, root)] for files in (images, masks)
        )
    if not (images and masks):
        raise UserError(
            f"{root} holds {counted(len(images), 'image')} and {counted(len(masks), 'mask')}. "
            "Name the masks' folder with "
            "data.mask_folder, or call them <image>_mask.png, or list them in a manifest's column mask."
            + "".join(f" It {note}" for note in passed_over(passed) if "NIfTI" in note)
        )
    by_top: dict[str, tuple[list[Path], list[Path]]] = {}
    for kind, files in enumerate((images, masks)):
        for file in files:
            top = file.parts[len(root.parts)] if len(file.parts) > len(root.parts) + 1 else ""
            by_top.setdefault(top, ([], []))[kind].append(file)
    tops = sorted(top for top in by_top if by_top[top][0])
    sites = [top for top in tops if top and not (split_named(top) or _IMAGE_FOLDER.fullmatch(top))]
    if alone is not None and (alone not in sites or not by_top[alone][1]):
        return Catalogue({alone: _paired(root, images, masks, data)}, notes=passed_over(passed))
    if sites != tops:
        raise OneSiteError(
            f"{root} is not laid out as <site>/images and <site>/masks: it holds "
            f"{images[0].relative_to(root)}. Name the folder that holds the sites' folders, or a manifest."
        )
    passed.update((f"{NO_IMAGE}, taken for masks", top) for top in by_top.keys() - tops)
    return Catalogue(
        {site: _paired(root / site, *by_top[site], data) for site in sites}, notes=passed_over(passed)
    )


def _paired(root: Path, images: list[Path], masks: list[Path], data: DataConfig) -> Listing:
    images, masks, given, notes = by_convention(images, masks)
    found, lone = _masks_of(images, masks)
    if data.volume_channels:
        lone = _pair_volumes(found, lone)
    columns: dict[str, list[str]] = {"path": [], "split": [], "mask": []}
    problems, doubts = [], []
    for image, own in found.items():
        if not own:
            problems.append(
                f"{image} has no mask. If it is a mask itself, name its folder with data.mask_folder."
            )
        elif len(own) > 1 and not _are_parts(own):
            options = some(os.path.relpath(mask, root) for mask in own)
            key = "data.mask_folder=NAME" if len({mask.parent for mask in own}) > 1 else "data.exclude"
            problems.append(f"{image} has several masks: {options}. Choose with {key}, or in a manifest.")
        else:
            splits = filter(None, map(split_named, image.parent.relative_to(root).parts))
            columns["path"].append(str(image))
            columns["split"].append(given.get(image) or next(splits, ""))
            columns["mask"].append(SEPARATOR.join(map(str, own)))
    if lone:
        notes.append(f"passed over masks that have no image: {some(os.path.relpath(m, root) for m in lone)}.")
    kinds = {  # a patient's folder is no second folder of masks
        folder: next(name for name in reversed(folder.parts) if name_key(name) not in case)
        for folder, case in _cases(images, masks).items()
    }
    used = {kinds[mask.parent] for own in found.values() for mask in own}
    if used and (unused := {kinds[mask.parent] for mask in lone} - used):
        doubts.append(
            f"the masks were taken from {some(sorted(used))}, and none in {some(sorted(unused))} has an "
            "image's name. If those are the right ones, rename them. Choose with data.mask_folder."
        )
        if data.strict and not data.mask_folder:
            raise_problems(f"In {root}", doubts)
    if shared := [cell for cell, count in Counter(columns["mask"]).items() if count > 1]:
        doubts.append(
            f"several images have one mask: {some(shared, 3)}. If some of those images are masks, name their "
            "folder with data.mask_folder, or leave them out with data.exclude."
        )
    return Listing(text_table(columns), problems=problems, notes=notes, doubts=doubts)


def _place(file: Path) -> tuple[str, ...]:
    """Its folders, but for those that only say whether it is an image or a mask."""
    return tuple(part for part in file.parts[:-1] if not _says_kind(part))


def _says_kind(folder: str) -> bool:
    return bool(_MASK_FOLDER.fullmatch(folder) or _IMAGE_FOLDER.fullmatch(folder))


def _cases(images: list[Path], masks: list[Path]) -> dict[Path, tuple[str, ...]]:
    """For each file's folder, the names in its path that tell whose files these are, such as a patient's.

    Such a name, but for its numbers, lies above both images and masks, or its folder is beside one that does.
    """
    sides = [{file.parent for file in files} for files in (images, masks)]
    start = len(os.path.commonprefix([folder.parts for folder in chain(*sides)]))  # noqa: RUF071  (of names)
    steps = {  # each name, without its numbers, and where it lies
        folder: [
            (name_key(name), re.sub(r"\d+", "0", name_key(name)), (folder.parts[:depth], len(folder.parts)))
            for depth, name in enumerate(folder.parts)
            if depth >= start and not _says_kind(name)
        ]
        for folder in chain(*sides)
    }
    shared = set.intersection(*({form for folder in side for _, form, _ in steps[folder]} for side in sides))
    levels = {level for own in steps.values() for _, form, level in own if form in shared}
    return {
        folder: tuple(dict.fromkeys(name for name, _, level in own if level in levels))
        for folder, own in steps.items()
    }


def _masks_of(images: list[Path], masks: list[Path]) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Each image's masks, and the masks of no image."""
    whole: dict[tuple[str, ...], dict[tuple[str, ...], list[Path]]] = {}
    shortened: dict[tuple[str, ...], dict[tuple[str, ...], list[Path]]] = {}
    cases = _cases(images, masks)
    for image in images:
        case, stem, place = cases[image.parent], stem_of(image.name).casefold(), _place(image)
        whole.setdefault((*case, stem), {}).setdefault(place, []).append(image)
        shortened.setdefault((*case, _IMAGE_MARK.sub("", stem)), {}).setdefault(place, []).append(image)
    found: dict[Path, list[Path]] = {image: [] for image in images}
    lone = []
    for mask in masks:
        keys, place = [(*cases[mask.parent], stem) for stem in _stems_of(mask)], _place(mask)
        named = next((index[key] for index in (whole, shortened) for key in keys if key in index), {})
        owners = named.get(place) or _nearest(mask, [image for own in named.values() for image in own])
        for owner in owners:
            found[owner].append(mask)
        if not owners:
            lone.append(mask)
    return found, lone


def _pair_volumes(found: dict[Path, list[Path]], lone: list[Path]) -> list[Path]:
    """Give volumes the masks that do not have their names, and return the masks that are left.

    A DICOM segmentation names its series, whatever the files are called. A volume that is alone in its
    folder takes the masks in that folder, or those that have the folder's name.
    """
    drawn_on = {mask: dicom.segmented_series(mask) for mask in {*lone, *chain(*found.values())}}
    series: dict[str, list[Path]] = {}
    for image in found if any(drawn_on.values()) else ():
        series.setdefault(dicom.text_of(first_slice(str(image)), "SeriesInstanceUID"), []).append(image)
    owners = {mask: series[uid][0] for mask, uid in drawn_on.items() if uid and len(series.get(uid, [])) == 1}
    for image, own in found.items():
        found[image] = [mask for mask in own if mask not in owners]
    for mask in sorted(owners):
        found[owners[mask]].append(mask)
    lone = [mask for mask in lone if mask not in owners]
    counts = Counter(image.parent for image in found)
    alone = {image.parent: image for image, own in found.items() if not own and counts[image.parent] == 1}
    alone |= {image: image for image, own in found.items() if not own and image.is_dir()}
    beside = {mask for mask in lone if mask.parent in alone and _is_of_case(mask, alone[mask.parent])}
    for mask in sorted(beside):
        found[alone[mask.parent]].append(mask)
    by_name, left = _masks_of([*alone], [mask for mask in lone if mask not in beside])
    for folder, image in alone.items():
        found[image] += by_name[folder]
    return left


def _is_of_case(mask: Path, image: Path) -> bool:
    """Whether the mask's name is only a word such as `seg`, or that after the start of the image's."""
    case = _MASK_WORDS.sub("", stem_of(mask.name).casefold())
    return not case or bool(re.match(rf"{re.escape(case)}[_ .-]", image.name.casefold()))


def _nearest(mask: Path, images: list[Path]) -> list[Path]:
    """Choose the images whose folders are most like the mask's, so that no namesake elsewhere takes it."""
    likeness = [len({*image.parent.parts} & {*mask.parent.parts}) for image in images]
    best = max(likeness, default=0)
    return [image for image, like in zip(images, likeness, strict=True) if like == best]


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
