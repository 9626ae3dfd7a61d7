"""What can be learnt about the data before training on them, and a picture of what a model sees."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from fedwin.configs.data_schema import DataConfig
from fedwin.configs.schema import DataKeys
from fedwin.data.cache import cache_folder, digest
from fedwin.data.checks import FEW_IMAGES, copies_by_kind, decoded_notes, decoded_problems, table_problems
from fedwin.data.duplicates import is_flat
from fedwin.data.federation import (
    Federation,
    chosen_names,
    matched_sites,
    name_by_path,
    open_federation,
    read_catalogue,
    site_of,
    unused_entries,
)
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.labels import match_classes, merge_classes, name_key
from fedwin.data.listing import Listing, OneSiteError, Passed, some, text_table
from fedwin.data.site import BANDS, Site
from fedwin.data.walk import absolute, walk
from fedwin.errors import UserError, raise_problems
from fedwin.federation.classes import check_own_sites
from fedwin.files import write_atomically

_TILE, _GAP, _BLOCK_GAP, _NAMES, _HEADING = 96, 3, 14, 150, 26
_COLUMNS, _MOST_CLASSES, _MOST_SITES = 12, 20, 200
_FRAME = "#b0b8c4"  # around each tile, so that a white one shows
_MASK_COLOURS = ("#00e5ff", "#ffe600", "#ff2bd6", "#39ff14", "#ff7a00", "#7a5cff", "#ff3131", "#ffffff")


def _rows_of(site: Site, blocks: list[str]) -> list[np.ndarray]:
    if site.has_masks:
        return [np.arange(len(site))]
    if site.findings:
        shown = site.table[site.findings].to_numpy() == 1
        return [np.flatnonzero(column) for column in (*shown.T, ~shown.any(axis=1))][: len(blocks)]
    places = match_classes(site.strata, blocks)
    return [np.flatnonzero(places == place) for place in range(len(blocks))]


def _examples(site: Site, rows: np.ndarray, count: int) -> list[int]:
    """Choose rows evenly, but with one of each rare remark: an odd file is the one to look at."""
    odd = sorted((held for held in site.decoded.remarks.values() if 2 * len(held) <= len(site)), key=len)
    firsts = [row for held in odd for row in site.table_rows(held[:1]) if row in rows][: count // 2]
    rest = np.setdiff1d(rows, firsts)
    spread = np.linspace(0, len(rest) - 1, min(count - len({*firsts}), len(rest))).astype(int)
    return sorted({*firsts, *rest[spread].tolist()})


def _tile(pixels: np.ndarray) -> Image.Image:
    method = Image.Resampling.NEAREST if len(pixels) < _TILE else Image.Resampling.BICUBIC
    return ImageOps.pad(Image.fromarray(np.array(pixels)), (_TILE, _TILE), method, "white")


def _colour(number: int) -> str:
    return _MASK_COLOURS[(number - 1) % len(_MASK_COLOURS)]


def _overlaid(pixels: np.ndarray, mask: np.ndarray) -> Image.Image:
    painted = pixels.astype(np.float32)
    for number in np.unique(mask[mask > 0]).tolist():
        colour = np.array(ImageColor.getrgb(_colour(number)))
        painted[mask == number] = 0.4 * painted[mask == number] + 0.6 * colour
    return _tile(painted.astype(np.uint8))


def contact_sheet(sites: Sequence[Site], preprocessing: Preprocessing) -> Image.Image:
    """Draw the sheet. A gap is a class that the site lacks, and a mask is laid over a copy of its image."""
    import matplotlib

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    has_masks = any(site.has_masks for site in sites)
    classes = merge_classes(site.classes for site in sites) or [""]
    if sites[0].findings:
        classes = [*sites[0].findings, "none of these"]
    elif sites[0].has_numbers:
        classes = [*BANDS]
    blocks, shown = [""] if has_masks else classes[:_MOST_CLASSES], sites[:_MOST_SITES]
    examples, pitch = max(1, _COLUMNS // len(blocks)), _TILE + _GAP
    block_width = examples * pitch + _BLOCK_GAP
    sheet = Image.new("RGB", (_NAMES + len(blocks) * block_width, 2 * _HEADING + len(shown) * pitch), "white")
    pen = ImageDraw.Draw(sheet)

    def write(text: str, left: int, middle: int, width: int) -> None:
        text = text.encode(errors="replace").decode()[:200]
        while font.getlength(text) > width:
            text = text[:-2] + "…"
        pen.text((left, middle), text, "black", font, anchor="lm")

    for place, name in enumerate(blocks):
        write(name, _NAMES + place * block_width, _HEADING // 2, block_width - _BLOCK_GAP)
    for number in range(1, min(max(len(site.classes) for site in sites), _COLUMNS + 1)) if has_masks else ():
        left = _NAMES + (number - 1) * pitch
        pen.rectangle((left, 7, left + 12, 19), _colour(number), "black")
        write(f"class {number}", left + 18, _HEADING // 2, _TILE - 18)
    for line, site in enumerate(shown):
        top, (images, masks) = _HEADING + line * pitch, site.previews(preprocessing)
        write(site.name, 8, top + _TILE // 2, _NAMES - 16)
        for place, rows in enumerate(_rows_of(site, blocks)):
            tiles = []
            for row in _examples(site, rows, examples // 2 if has_masks else examples):
                tiles.append(_tile(images[row]))
                if masks is not None:
                    tiles.append(_overlaid(images[row], masks[row]))
            for column, tile in enumerate(tiles):
                left = _NAMES + place * block_width + column * pitch
                pen.rectangle((left - 1, top - 1, left + _TILE, top + _TILE), _FRAME)
                sheet.paste(tile, (left, top))
    height, width = preprocessing.shape
    caption = sites[0].inputs.caption.format(size=height if height == width else f"{height} x {width}")
    if has_masks:
        caption += " Each image, then its mask laid over it."
    if len(shown) < len(sites):
        caption += f" {len(shown)} of {len(sites)} sites."
    if len(blocks) < len(classes) and not has_masks:
        caption += f" {len(blocks)} of {len(classes)} classes."
    write(caption, _NAMES, sheet.height - _HEADING // 2, sheet.width - _NAMES)
    return sheet


@dataclass
class SiteReport:
    images: int
    classes: dict[str, int]  # with findings or masks, how many images show each
    patients: int  # those that are known
    splits: dict[str, int]
    sizes: dict[str, int]  # "width x height", the commonest first
    depths: dict[str, int]  # of volumes: their voxels' sizes and their axes
    skipped: int
    values: dict[str, float] | None = None  # of labels that are numbers: the lowest, median and highest


@dataclass
class CheckReport:
    sites: dict[str, SiteReport]
    problems: list[str]
    notes: list[str]  # what was passed over, which need not be a mistake
    contact_sheet: str | None


def check_data(
    data: DataConfig, held_out: list[str], sheet: str | None = None, num_clients: int | None = None
) -> CheckReport:
    """Decode every image, report what training would see, and draw the contact sheet at `sheet`."""
    if sheet and absolute(sheet).suffix.lower() != ".png":
        raise UserError(f"out={sheet} must name a .png file, for the contact sheet.")
    data = replace(data, strict=False)  # a doubt is listed with the rest
    federation, problems = _open_leniently(data, held_out, num_clients)
    sites, preprocessing = {**federation.train, **federation.unseen}, Preprocessing.of(data)
    usable = [site for site in sites.values() if len(site)]
    problems += [problem for site in sites.values() for problem in site.problems]
    problems += table_problems(federation)
    problems += [*_flat_images(usable, preprocessing), *decoded_problems(usable)]
    kinds = copies_by_kind(federation)
    problems += [f"{kind}: {some(paths)}." for kind, groups in kinds.items() for paths in groups]
    if data.positive_class is not None and not data.findings:
        classes = merge_classes(site.classes for site in federation.train.values())
        if match_classes([data.positive_class], classes)[0] < 0:
            problems.append(f"data.positive_class={data.positive_class} is not one of {some(classes, 20)}.")
    try:
        train, unseen = ([*filter(len, part.values())] for part in (federation.train, federation.unseen))
        check_own_sites(replace(data, strict=True), train, unseen, pooled=False)
    except UserError as error:
        problems += [] if str(error) in problems else [str(error)]

    path = None
    if drawn := usable or _unlabelled(data):
        name = f"contact-sheet-{digest([site.folder for site in drawn])[:8]}.png"
        path, content = absolute(sheet) if sheet else cache_folder(data.cache) / name, io.BytesIO()
        contact_sheet(drawn, preprocessing).save(content, "PNG")
        write_atomically(path, content.getvalue())  # for its owner alone, as it shows patients' images
    classes = merge_classes(site.classes for site in sites.values())
    return CheckReport(
        sites={name: _site_report(site, classes) for name, site in sites.items()},
        problems=problems,
        notes=federation.notes
        + [f"{name}: {note}" for name, site in sites.items() for note in _notes(site.listing) if note]
        + [*decoded_notes(usable)],
        contact_sheet=str(path) if path else None,
    )


@dataclass
class NodeReport:
    """A count that the site withholds is None."""

    images: int | None
    classes: dict[str, int | None]
    patients: int | None


@dataclass
class NodesReport:
    sites: dict[str, NodeReport]
    problems: list[str]
    notes: list[str]


_AT_A_NODE = {  # the words for each of `protocol.Problem`
    "unshared_classes": "it has a class name that no other site has, or that data.classes lacks, so it tells "
    "none. Its own console shows them, and the data.label_map that would join them",
    "few_images": f"it has fewer than {FEW_IMAGES} images",
    "unreadable": "some images cannot be read, or were left out",
    "one_class": "all its images are of one class, so its AUC is undefined",
    "patient_in_two_splits": "a patient is in two splits",
    "copies": "it has duplicate images",
    "copies_differ": "it has duplicate images under different labels",
    "flat_images": "some images are of one flat colour",
    "pixels": "its images or masks drew a warning",
    "table": "its labels, patients or splits drew a warning",
}


def check_nodes(
    keys: DataKeys, kit: str, listen: str | None, wait: float, held_out: list[str]
) -> NodesReport:
    """Ask each node that connects within `wait` seconds for an overview of its data."""
    from fedwin.runtime.grpc.kits import ServerKit  # a check of a folder need not load Flower
    from fedwin.strategies.attendance import Attendance
    from fedwin.workflows.serve import open_link, overviews_over, require_registered

    opened = ServerKit.open(kit)
    registered = opened.registry().names
    require_registered([*keys.data.chosen_sites, *held_out], registered)
    names = sorted({*(keys.data.chosen_sites or registered), *held_out})
    with open_link(opened, listen) as link:
        found, rejected = overviews_over(link, keys, names, Attendance(grace=wait))
    problems = [f"{name}: {why.text}." for name, why in rejected.items()]
    if not found:
        raise_problems(f"No node gave an overview within wait={wait:g} seconds", problems)
    spelt = {name_key(name): name for name in merge_classes([*site.classes] for site in found.values())}
    sites = {
        name: NodeReport(site.images, {spelt[name_key(k)]: n for k, n in site.classes.items()}, site.patients)
        for name, site in found.items()
    }
    own = [f"{name}: {_AT_A_NODE[kind]}." for name, site in found.items() for kind in site.problems]
    problems += [*own, *_across_nodes(sites, held_out)]
    notes = ["fedwin check data.path=DIR, at a site, names the files and patients concerned."] if own else []
    if synthetic := [name for name, site in found.items() if site.synthetic]:
        kind = notes if len(synthetic) == len(found) else problems
        kind.append(f"The images of {some(synthetic, 30)} are synthetic: their nodes have no data.path.")
    if silent := [name for name, site in sites.items() if site.images is None]:
        notes.append(
            f"No count comes from {some(silent, 30)}: too few images, report_counts: false, or differential "
            "privacy."
        )
    if any(site.images and None in (site.patients, *site.classes.values()) for site in sites.values()):
        notes.append(
            "A site withholds a count under its min_images, and others from which that would follow."
        )
    return NodesReport(sites, problems, notes)


def _across_nodes(sites: dict[str, NodeReport], held_out: list[str]) -> Iterator[str]:
    """Name the classes that only one training site has, and those that none has."""
    training = [name for name, site in sites.items() if site.classes and name not in held_out]
    for label in merge_classes([*site.classes] for site in sites.values()):
        holders = [name for name in training if sites[name].classes.get(label, 0) != 0]
        if training and not holders:
            yield f"No training site has the class {label}."
        elif len(holders) == 1 < len(training):
            yield f"The class {label} is only at {holders[0]}, so a model can learn the site in its place."


def _notes(listing: Listing) -> list[str]:
    return [*listing.notes, *listing.asked, listing.example]


def _unlabelled(data: DataConfig) -> list[Site]:
    """Make a site of images that are in no class's folder, and are still worth seeing."""
    root = absolute(data.path or "")
    if data.masks or not data.path or not root.is_dir():
        return []
    listing = Listing(text_table({"path": list(walk(root, Passed(), channels=data.volume_channels))}))
    site = Site(root.name, listing, replace(data, skip_bad=True, findings=[], label_kind="classes"))
    return [site] if len(listing.table) and len(site) else []


def _open_leniently(
    data: DataConfig, held_out: list[str], num_clients: int | None
) -> tuple[Federation, list[str]]:
    """Open the sites as training does, but accept a single site's folder, and a site with no good row."""
    if data.is_synthetic or data.partition:
        lenient = replace(data, skip_bad=True) if data.partition else data
        return open_federation(lenient, seed=0, num_clients=num_clients, held_out=held_out), []
    try:
        catalogue = read_catalogue(data)
    except OneSiteError:
        if data.site_keys:
            raise
        catalogue = read_catalogue(data, alone=name_by_path(data))
        catalogue.notes.append(
            "the data name no sites, so they are read as one site's, as a node reads them."
        )
        problems = list(catalogue.problems)
    else:
        problems = catalogue.problems + unused_entries(data, catalogue)
    names = chosen_names(data, catalogue)
    unseen = matched_sites("held_out", held_out, names)
    federation = Federation({}, {}, catalogue.notes, catalogue.doubts)
    for name in names:
        site = site_of(name, catalogue.sites[name], data, skip_bad=True)
        (federation.unseen if name in unseen else federation.train)[name] = site
    return federation, problems


def _site_report(site: Site, classes: list[str]) -> SiteReport:
    table = site.table
    if site.findings or site.has_masks:
        counts = site.counts()
    else:
        places = Counter(match_classes(table["label"], classes).tolist())
        counts = {name: places[place] for place, name in enumerate(classes) if places[place]}
    described = site.described()
    sizes, depths = Counter(size for size, _ in described), Counter(depth for _, depth in described)
    return SiteReport(
        images=len(site),
        classes=counts,
        patients=len({patient.casefold() for patient in table["patient"]} - {""}),
        splits=dict(Counter(filter(None, table["split"]))),
        sizes=dict(sizes.most_common()),
        depths=dict(depths.most_common()),
        skipped=site.skipped,
        values=_values(site) if site.has_numbers and len(site) else None,
    )


def _values(site: Site) -> dict[str, float]:
    quantiles = np.quantile(site.table["label"].to_numpy(float), [0, 0.5, 1])
    return dict(zip(("lowest", "median", "highest"), quantiles.tolist(), strict=True))


def _flat_images(sites: list[Site], preprocessing: Preprocessing) -> Iterator[str]:
    for site in sites:
        pairs = zip(site.table["path"], np.asarray(site.previews(preprocessing)[0]), strict=True)
        if paths := [path for path, image in pairs if is_flat(image)]:
            yield f"{site.name}: images of one flat colour: {some(paths)}."
