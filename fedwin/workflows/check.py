"""Everything that can be learnt about the data before training on them."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedwin.configs.data_schema import DataConfig
from fedwin.data import Federation, Preprocessing, Site, match_classes, merge_classes, open_federation
from fedwin.data.cache import cache_folder, digest
from fedwin.data.checks.contact_sheet import contact_sheet
from fedwin.data.checks.duplicates import find_duplicates
from fedwin.data.checks.quick import table_problems
from fedwin.data.cleaning import cleaned
from fedwin.data.federation import chosen_names, matched_sites, unused_entries
from fedwin.data.images.reader import describe
from fedwin.data.listing import OneSiteError, some
from fedwin.data.readers import read_catalogue
from fedwin.data.walk import absolute
from fedwin.errors import UserError
from fedwin.files import write_atomically


@dataclass
class SiteReport:
    images: int
    classes: dict[str, int]  # with findings or masks, how many images show each
    patients: int  # those that are known
    splits: dict[str, int]
    sizes: dict[str, int]  # "width x height", the commonest first
    depths: dict[str, int]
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
    federation, problems = _open_leniently(replace(data, skip_bad=True), held_out)
    sites, preprocessing = {**federation.train, **federation.unseen}, Preprocessing.of(data)
    usable = [site for site in sites.values() if len(site)]
    problems += [problem for site in sites.values() for problem in site.problems]
    problems += table_problems(federation)
    problems += _pixel_problems(usable, preprocessing)
    if data.positive_class is not None and not data.findings:
        classes = merge_classes(site.classes for site in federation.train.values())
        if match_classes([data.positive_class], classes)[0] < 0:
            problems.append(f"data.positive_class={data.positive_class} is not one of {some(classes, 20)}.")

    path = None
    if usable:
        name = f"contact-sheet-{digest([data.path and absolute(data.path)])[:8]}.png"
        path, content = absolute(sheet) if sheet else cache_folder(data.cache) / name, io.BytesIO()
        contact_sheet(usable, preprocessing).save(content, "PNG")
        _write_sheet(path, content.getvalue(), private=not sheet)
    classes = merge_classes(site.classes for site in sites.values())
    return CheckReport(
        sites={name: _site_report(site, classes, preprocessing) for name, site in sites.items()},
        problems=problems,
        notes=federation.notes
        + [f"{name}: {note}" for name, site in sites.items() for note in site.listing.notes],
        contact_sheet=str(path) if path else None,
    )


def _write_sheet(path: Path, content: bytes, *, private: bool) -> None:
    write_atomically(path, content)
    if private:
        path.chmod(0o600)


def _open_leniently(data: DataConfig, held_out: list[str]) -> tuple[Federation, list[str]]:
    """As training opens them, but a single site's folder will do, and so will a site with no good row."""
    if data.path is None:
        return open_federation(data, seed=0, num_clients=None, held_out=held_out), []
    try:
        catalogue = read_catalogue(data)
    except OneSiteError:
        path = absolute(data.path)
        catalogue = read_catalogue(data, alone=path.name if path.is_dir() else path.parent.name)
        catalogue.notes.append(
            "the data name no sites, so they are read as one site's, as a node reads them."
        )
        problems = list(catalogue.problems)
    else:
        problems = catalogue.problems + unused_entries(data, catalogue)
    names = chosen_names(data, catalogue)
    unseen = matched_sites("held_out", held_out, names)
    federation = Federation({}, {}, catalogue.notes)
    for name in names:
        listing, bad = cleaned(name, catalogue.sites[name], data)
        (federation.unseen if name in unseen else federation.train)[name] = Site(name, listing, data, bad)
    return federation, problems


def _site_report(site: Site, classes: list[str], preprocessing: Preprocessing) -> SiteReport:
    table, side = site.table, preprocessing.image_size
    if site.findings or site.has_masks:
        counts = site.counts()
    else:
        places = Counter(match_classes(table["label"], classes).tolist())
        counts = {name: places[place] for place, name in enumerate(classes) if places[place]}
    sizes, depths = Counter[str](), Counter[str]()
    with warnings.catch_warnings(action="ignore"):  # decoders remark on files that they read well
        for path in table["path"]:
            found = (side, side, "8-bit RGB") if site.synthetic else describe(site.listing.store.fetch(path))
            sizes[f"{found[0]} x {found[1]}"] += 1
            depths[found[2]] += 1
    return SiteReport(
        images=len(site),
        classes=counts,
        patients=len(set(table["patient"]) - {""}),
        splits=dict(Counter(filter(None, table["split"]))),
        sizes=dict(sizes.most_common()),
        depths=dict(depths.most_common()),
        skipped=site.skipped,
    )


def _pixel_problems(sites: list[Site], preprocessing: Preprocessing) -> Iterator[str]:
    arrays = [np.asarray(site.images(preprocessing)) for site in sites]
    blank = {
        (which, row)
        for which, images in enumerate(arrays)
        for row, image in enumerate(images)
        if image.tobytes() == image[0, 0].tobytes() * (image.size // 3)
    }
    for which, site in enumerate(sites):
        if paths := [site.table.at[row, "path"] for owner, row in sorted(blank) if owner == which]:
            yield f"{site.name}: images of one flat colour: {some(paths)}."
    for group in find_duplicates(arrays):
        if group[0] in blank:
            continue
        names = list(dict.fromkeys(sites[which].name for which, _ in group))
        paths, labels, splits = (
            [sites[which].table.at[row, column] for which, row in group]
            for column in ("path", "label", "split")
        )
        where = f"across {some(names)}" if len(names) > 1 else f"within {names[0]}"
        if len(different := merge_classes([labels])) > 1:
            where += f", under different labels ({some(different)})"
        if len(set(splits) - {""}) > 1:
            where += ", in different splits"
        yield f"Duplicate images {where}: {some(paths)}."
