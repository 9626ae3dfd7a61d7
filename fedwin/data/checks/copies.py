"""What each group of copies does to a study."""

from collections.abc import Iterator

import numpy as np

from fedwin.data.duplicates import copies_among
from fedwin.data.federation import Federation
from fedwin.data.labels import merge_classes
from fedwin.data.listing import some
from fedwin.data.site import Site

ACROSS_SITES = "Duplicate images across"  # how such a description starts
OF_HELD_OUT = "so a training site has images of the held-out"


def copies_by_kind(federation: Federation) -> dict[str, list[list[str]]]:
    """Return the groups of paths that show one picture, under descriptions that hold no path."""
    sites = [*federation.train.values(), *federation.unseen.values()]
    names = ["path", "label", "split"]
    tables = [{key: s.listing.table[key].to_numpy() for key in (*names, *s.findings)} for s in sites]
    kinds: dict[str, list[list[str]]] = {}
    for group in copies_among(sites):
        paths, labels, splits = ([tables[which][key][row] for which, row in group] for key in names)
        holders = list(dict.fromkeys(sites[which].name for which, _ in group))
        kind = [f"across {some(holders)}" if len(holders) > 1 else f"within {holders[0]}"]
        if (unseen := [name for name in holders if name in federation.unseen]) and len(unseen) < len(holders):
            kind.append(f"{OF_HELD_OUT} {some(unseen)}")
        if len(different := merge_classes([labels])) > 1:
            kind.append(f"under different labels ({some(different)})")
        readings = {name: {tables[which][name][row] for which, row in group} for name in sites[0].findings}
        if different := [name for name, values in readings.items() if values >= {0, 1}]:
            kind.append(f"with different findings ({some(different)})")
        if _masks_differ([(sites[which], row) for which, row in group]):
            kind.append("with different masks")
        if len(set(splits) - {""}) > 1:
            kind.append("in different splits")
        kinds.setdefault(f"Duplicate images {', '.join(kind)}", []).append(paths)
    return kinds


def _masks_differ(group: list[tuple[Site, int]]) -> bool:
    def masks() -> Iterator[np.ndarray]:
        for site, row in group:
            yield site.decoded.pixels[row - sum(failed < row for failed in site.decoded.failures), ..., 3]

    if not all(site.has_masks for site, _ in group):
        return False
    first = next(masks())
    return any((mask != first).sum() > 0.1 * (np.maximum(mask, first) > 0).sum() for mask in masks())
