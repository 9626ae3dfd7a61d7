"""What a site's mask values mean. One file seldom says, so they are read in the light of all its masks."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedwin.configs.data_schema import MOST_MASK_CLASSES
from fedwin.data.masks.stored import COLOUR, Stored

VOID = 255  # beside class numbers, it marks pixels that were left undecided, and is read as itself
MIDDLE = (127, 128)

_ENOUGH = 5  # masks, among which a class that only one has is taken for a mistake


@dataclass(frozen=True)
class Survey:
    values: frozenset[int]
    border: int  # the commonest value at the edge
    colours: dict[int, int]
    middle_is_a_class: bool

    @classmethod
    def of(cls, mask: Stored) -> "Survey":
        values = frozenset(np.unique(mask.values).tolist())
        border = Counter(edge_of(mask.values).tolist()).most_common(1)[0][0]
        return cls(values, border, mask.colours, bool(values & {*MIDDLE}) and not _is_soft(mask.values))


def without_void(classes: np.ndarray) -> np.ndarray:
    """With the background in the place of the undecided pixels."""
    return classes * (classes != VOID)


def edge_of(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _is_soft(values: np.ndarray) -> bool:
    """Whether the middle grey is only a thin line between black and white, as smooth scaling leaves it."""
    from scipy.ndimage import maximum_filter, minimum_filter

    between = (minimum_filter(values, 5) == 0) & (maximum_filter(values, 5) == 255)
    return bool(between[np.isin(values, MIDDLE)].all())


def indices_mislead(masks: list[Survey]) -> bool:
    """Whether palettes put one colour at two indices, or a black background at another than 0."""
    pairs = {pair for mask in masks for pair in mask.colours.items() if pair[0] != VOID}
    misplaced = any(mask.border not in (0, VOID) and mask.colours.get(mask.border) == 0 for mask in masks)
    return misplaced or len({colour for _, colour in pairs}) < len(pairs)


def infer(masks: list[Survey], highest: int | None) -> dict[int, int]:
    """The class of each value whose meaning is beyond doubt. `highest` is the last class, if it is known."""
    counts = Counter(value for mask in masks for value in mask.values)
    borders = Counter(mask.border for mask in masks)
    drawn = sum(len(mask.values) > 1 for mask in masks)
    if 2 * (counts[127] + counts[128]) >= max(drawn, 1):  # three levels, of which either end may be outside
        outside = 255 if borders[255] > borders[0] else 0
        inside = 2 if (highest or 0) > 1 or any(mask.middle_is_a_class for mask in masks) else 1
        return {outside: 0, 127: 1, 128: 1, 255 - outside: inside}
    numbered = [mask for mask in masks if max(mask.values - {VOID}, default=0) in range(1, MOST_MASK_CLASSES)]
    has_void = 0 < counts[VOID] <= 2 * sum(VOID in mask.values for mask in numbered)
    if highest is None:
        highest = max((max(m.values - {VOID}) for m in numbered if has_void and m.colours), default=1)
        while counts[highest + 1] > (len(masks) >= _ENOUGH) and highest + 1 < MOST_MASK_CLASSES:
            highest += 1
    meaning = {index: index for index in range(highest + 1)}
    marks = [value for value, count in counts.items() if value > highest and 2 * count >= drawn]
    if has_void:
        meaning[VOID] = VOID
    elif len(marks) == 1 and (marks[0] in (255, 65535) or marks[0] >= COLOUR):
        inverted = borders[marks[0]] > 0.9 * len(masks)  # or the structure fills every image: who can say?
        if not inverted and not any(counts[index] for index in range(2, highest + 1)):
            meaning[marks[0]] = 1
    elif highest == 1 and not marks:
        meaning[255] = 1  # some 1-bit or 0/255 files among class numbers
    return meaning
