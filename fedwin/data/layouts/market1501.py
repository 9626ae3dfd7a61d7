"""The layout of Market-1501 and CUHK03-NP, where a file's name gives the person and the camera."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fedwin.data.walk import inside, walk
from fedwin.errors import UserError, raise_problems

QUERY, GALLERY = "query", "bounding_box_test"
JUNK = -1

_NAME = re.compile(r"(-1|[0-9]{1,9})_c([0-9]{1,4})")


class Sighting(NamedTuple):
    path: str
    person: int
    camera: int


def people_folder(root: Path) -> Path:
    return inside(root, "market1501", "market-1501-v15.09.15", "cuhk03-np", "detected")


def sightings(folder: Path) -> list[Sighting]:
    """In order of name, without the junk detections. Person 0 is background, and stays as a distractor."""
    if not folder.is_dir():
        raise UserError(f"{folder} is missing, which the layout of Market-1501 needs.")
    names = {path: _NAME.match(Path(path).name) for path in walk(folder, Counter())}
    raise_problems("These are not named <person>_c<camera>...", (path for path in names if not names[path]))
    found = [Sighting(path, int(name[1]), int(name[2])) for path, name in names.items() if name]
    if not (found := [one for one in found if one.person != JUNK]):
        raise UserError(f"{folder} holds no image of a person.")
    return found
