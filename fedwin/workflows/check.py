"""Everything that can be learnt about the data before training on them."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import cache_folder, digest
from fedwin.data.checks.contact_sheet import contact_sheet
from fedwin.data.checks.copies import copies_by_kind
from fedwin.data.checks.decoded import decoded_notes, decoded_problems
from fedwin.data.checks.quick import table_problems
from fedwin.data.duplicates import is_flat
from fedwin.data.federation import (
    Federation,
    chosen_names,
    matched_sites,
    open_federation,
    site_of,
    unused_entries,
)
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.labels import match_classes, merge_classes
from fedwin.data.listing import Listing, OneSiteError, Passed, some, text_table
from fedwin.data.readers import read_catalogue
from fedwin.data.site import Site
from fedwin.data.walk import absolute, walk
from fedwin.errors import UserError
from fedwin.federation.classes import check_own_sites
from fedwin.files import write_atomically


@dataclass
class SiteReport:
    images: int
    classes: dict[str, int]  # with findings or masks, how many images show each
    patients: int  # those that are known
    splits: dict[str, int]
    sizes: dict[str, int]  # "width x height", the commonest first
    depths: dict[str, int]  # of volumes: their voxels' sizes and their axes
    skipped: int


@dataclass
class CheckReport:
    sites: dict[str, SiteReport]
    problems: list[str]
    notes: list[str]  # what was passed over, which need not be a mistake
    contact_sheet: str | None


def check_data(data: DataConfig, held_out: list[str], sheet: str | None = None) -> CheckReport:
    """Decode every image, report what training would see, and draw the contact sheet at `sheet`."""
    if sheet and absolute(sheet).suffix.lower() != ".png":
        raise UserError(f"out={sheet} must name a .png file, for the contact sheet.")
    data = replace(data, strict=False)  # a doubt is listed with the rest
    federation, problems = _open_leniently(data, held_out)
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


def _notes(listing: Listing) -> list[str]:
    return [*listing.notes, *listing.asked, listing.example]


def _unlabelled(data: DataConfig) -> list[Site]:
    """Make a site of images that are in no class's folder, and are still worth seeing."""
    root = absolute(data.path or "")
    if data.masks or not data.path or not root.is_dir():
        return []
    listing = Listing(text_table({"path": list(walk(root, Passed(), channels=data.volume_channels))}))
    site = Site(root.name, listing, replace(data, skip_bad=True, findings=[]))
    return [site] if len(listing.table) and len(site) else []


def _open_leniently(data: DataConfig, held_out: list[str]) -> tuple[Federation, list[str]]:
    """Open the sites as training does, but accept a single site's folder, and a site with no good row."""
    if data.is_synthetic:
        return open_federation(data, seed=0, num_clients=None, held_out=held_out), []
    try:
        catalogue = read_catalogue(data)
    except OneSiteError:
        if data.site_keys:
            raise
        path = absolute(str(data.path))
        catalogue = read_catalogue(data, alone=path.name if path.is_dir() else path.parent.name)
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
    )


def _flat_images(sites: list[Site], preprocessing: Preprocessing) -> Iterator[str]:
    for site in sites:
        pairs = zip(site.table["path"], np.asarray(site.previews(preprocessing)[0]), strict=True)
        if paths := [path for path, image in pairs if is_flat(image)]:
            yield f"{site.name}: images of one flat colour: {some(paths)}."
