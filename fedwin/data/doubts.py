"""What a site's data leave open, where a guess could give a wrong result. Each text names the key to set."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from fedwin.configs.volume_defaults import DATASET_FILE, declared_void
from fedwin.data import traits
from fedwin.data.cache import Decoded
from fedwin.data.labels import in_order, name_key, placeholders
from fedwin.data.listing import some
from fedwin.data.site_keys import site_entries
from fedwin.words import counted

if TYPE_CHECKING:
    from fedwin.data.site import Site

_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?")
_MOST_LOST = 0.1  # of the masks that show a class


def are_measurements(counts: Counter[str]) -> bool:
    """Whether labels are mostly decimals that few images share, as no grades are."""
    fractions = sum(bool(_FRACTION.fullmatch(name_key(label))) for label in counts)
    return len(counts) >= 4 and 2 * fractions > len(counts) and median(counts.values()) < 5


def own_doubts(site: "Site", decoded: Decoded) -> Iterator[str]:
    """Those that only the site's own keys settle."""
    mapped = {name_key(str(label)) for label in site_entries(site.data.label_map, site.name).values()}
    counts = Counter(site.table["label"])
    for label in in_order(label for label in placeholders(counts) if name_key(label) not in mapped):
        typed = label.replace(" ", "\\ ")
        yield (
            f"{label!r} seems to mean that an image has no label. 'data.label_map={{{typed}:null}}' leaves "
            f"those out, and 'data.label_map={{{typed}:{typed}}}' makes it a class."
        )
    if are_measurements(counts) and not mapped >= {*map(name_key, counts)}:
        yield (
            f"the labels ({some(in_order(counts), 3)}) are decimal numbers, and a model learns classes. "
            "Group them with data.label_map, or choose another column with data.columns.label."
        )
    if rows := decoded.traits.get(traits.TURNED):
        yield (
            f"an image and its mask have different EXIF orientations: {site.named(rows)}. If the masks lie "
            "right in the picture of fedwin.check, set data.mask_orientation=shown; if they fit the stored "
            "pixels, data.mask_orientation=stored."
        )
    if (
        site.has_masks
        and len(site)
        and not (site.synthetic or site_entries(site.data.mask_values, site.name))
    ):
        if rows := decoded.traits.get(traits.INVERTED):
            yield (
                "masks whose structure fills the image up to its edges, and which may be inverted: "
                f"{site.named(rows, 'mask')}. Correct them, or give their meaning in data.mask_values."
            )
        folder = Path(site.table["mask"].iat[0]).parent
        if folder.name == "labelsTr" and (void := declared_void(folder.parent)):
            values = "".join(f"{number}:{number}," for number in range(void))
            yield f"its {DATASET_FILE} says to ignore {void}. Set data.mask_values={{{values}{void}:null}}."


def shared_doubts(site: "Site", decoded: Decoded) -> Iterator[str]:
    """Those that a key of the run may settle too."""
    for trait, text in traits.DOUBTS.items():
        if rows := decoded.traits.get(trait):
            yield f"{site.named(rows, most=1)}: {text}."


def lost_structures(site: "Site") -> Iterator[tuple[str, bool]]:
    """A text for each class that resizing erases, and whether that is too often for it to be learnt."""
    keys = site.data.volumes
    size = (
        f"data.volumes.spacing={keys.spacing}" if keys.enabled else f"data.image_size={site.data.image_size}"
    )
    for trait, rows in ({} if site.synthetic else site.decoded.traits).items():
        if trait.startswith(traits.LOST):
            number = int(trait.removeprefix(traits.LOST))
            shown = site.mask_counts[number] + len(rows) * (not keys.enabled)  # a volume counts its own mask
            text = (
                f"class {number} vanishes from {counted(len(rows), 'mask')} when fitted to {size}: "
                f"{site.named(rows, 'mask', 3)}. Set that key finer, or null it in data.mask_values."
            )
            yield text, len(rows) > _MOST_LOST * shown
