"""Whether a name is one class or one channel everywhere, by the sites' `dataset.json` files and segments."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fedwin.configs.declared import DATASET_FILE, SEQUENCES, Declared
from fedwin.data.labels import name_key, site_entries, site_key
from fedwin.data.listing import SEPARATOR, some
from fedwin.data.masks import VOID, given_values
from fedwin.data.remarks import Segment, of_kind
from fedwin.data.site import Site
from fedwin.data.walk import channel_names, parts_of


class _Use(NamedTuple):
    """What a site calls a class, a region or a channel."""

    kind: str
    name: str
    place: str  # such as "2" or "1 and 2"
    site: str


def names_disagree(sites: list[Site]) -> Iterator[str]:
    """Yield each name that stands for several classes or channels, with the way to make it one."""
    uses = [use for site in sites for use in _uses(site)]
    for kind in ("class", "channel"):
        torn = _torn([use for use in uses if use.kind == kind], "name", "place")
        ways = [f"{name} is {_ways(places, f'{kind} ')}" for name, places in torn.items()]
        if ways:
            yield f"{'; '.join(ways[:3])}. {_class_remedy(sites) if kind == 'class' else _CHANNEL_REMEDY}"


def name_problems(sites: list[Site]) -> Iterator[str]:
    """Yield what `names_disagree` does, or else each class or channel of several names. Then any regions."""
    yield from (doubts := [*names_disagree(sites)])
    uses = [] if doubts else [use for site in sites for use in _uses(site)]
    for kind in ("class", "channel"):
        for place, names in _torn([use for use in uses if use.kind == kind], "place", "name").items():
            yield f"The {kind} {place} is called {_ways(names)}. Check that those are one thing."
    for site in sites:
        if not site.data.structures and (regions := _declared(site).regions):
            typed = ",".join(f"{name}:{numbers}" for name, numbers in regions.items())
            yield (
                f"{site.name}: its {DATASET_FILE} has the regions {some(regions)}, and each class is scored "
                f"alone. To score those, set data.structures={{{typed.replace(' ', '')}}}."
            )


_CHANNEL_REMEDY = (
    f"Give every site one order: renumber its files and its {DATASET_FILE}, or list each case's files in a "
    "manifest, as in t1.nii;t2.nii."
)


def _declared(site: Site) -> Declared:
    if site.synthetic or not site.has_masks or site.listing.table.empty:
        return Declared([], {}, None)
    return Declared.above(site.listing.table["mask"].iat[0].split(SEPARATOR)[0])


def _uses(site: Site) -> Iterator[_Use]:
    if site.synthetic:
        return
    meaning = given_values(site_entries(site.data.mask_values, site.name))
    labels = [*_declared(site).labels.items()]
    labels += [(segment.name, [segment.value]) for segment in of_kind(Segment, site.decoded.remarks)]
    for name, values in labels:
        if classes := sorted({meaning.get(value, value) for value in values} - {0, VOID}):
            yield _Use("class", name_key(name), " and ".join(map(str, classes)), site.name)
    count, declared = site.data.volume_channels, cache(Declared.of)
    cases = (parts_of(path, count) for path in site.listing.table["path"] if count)
    orders = (channel_names(parts, declared(Path(parts[0]).parent.parent)) for parts in cases)
    for order in dict.fromkeys(map(tuple, orders)):
        names = [SEQUENCES.get(name.lower(), name_key(name)).upper() for name in order]
        for place, name in enumerate(names):
            if names.count(name) == 1:
                yield _Use("channel", name, str(place), site.name)


def _torn(uses: list[_Use], by: str, varied: str) -> dict[str, dict[str, list[str]]]:
    """Group by one field, and keep the groups in which another has several values, with their sites."""
    groups: dict[str, dict[str, list[str]]] = {}
    for use in dict.fromkeys(uses):
        groups.setdefault(getattr(use, by), {}).setdefault(getattr(use, varied), []).append(use.site)
    return {key: group for key, group in groups.items() if len(group) > 1}


def _ways(holders: dict[str, list[str]], prefix: str = "") -> str:
    return ", and ".join(f"{prefix}{value} at {some(sites)}" for value, sites in [*holders.items()][:3])


def _class_remedy(sites: list[Site]) -> str:
    """Spell out the key for the first site whose labels are the first site's in another order."""
    first = {name_key(name): values for name, values in _declared(sites[0]).labels.items()}
    for site in sites[1:]:
        declared = _declared(site)
        own = {name_key(name): values for name, values in declared.labels.items()}
        are_plain = all(len(values) == len(first.get(name, [])) == 1 for name, values in own.items())
        if are_plain and any(values != first[name] for name, values in own.items()):
            pairs = ["0:0", *(f"{values[0]}:{first[name][0]}" for name, values in own.items())]
            pairs += [f"{declared.void}:null"] if declared.void else []
            return f"Number them alike, as with {site_key(site.name, 'mask_values')}={{{','.join(pairs)}}}."
    return (
        f"Number them alike with {site_key('SITE', 'mask_values')}. Segments take their classes by name from "
        f"the labels of a {DATASET_FILE} beside the masks' folder."
    )
