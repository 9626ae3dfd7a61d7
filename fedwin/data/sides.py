"""Whether left and right matter to the classes, so that training must not mirror the images."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from fedwin.configs.data_schema import AugmentConfig
from fedwin.configs.plan import Plan
from fedwin.data.inputs import inputs_of
from fedwin.data.site import Site

_SIDE = re.compile(
    r"left|(?<!b)right|dext[er]|sinist|situs|link[es]|recht|gauche|droit|izquierd|derech|esquerd|direit|[左右]"
    r"|(?<![a-z])([lr](t|v|[ul][lq]|bbb)?|rml|od|os)(?![a-z])",  # as of ventricles, lobes and quadrants
    re.IGNORECASE,
)
_IMAGES_SEEN, _BANDS, _FEWEST = 256, 4, 4
_CLEAR = 4.0  # standard errors, which chance seldom reaches
_OPPOSITE = -0.8  # a cosine
_found: WeakKeyDictionary[Site, bool] = WeakKeyDictionary()  # so that a site's images are judged once a run


def settle_flip(
    plan: Plan, sites: Iterable[tuple[Site, np.ndarray, np.ndarray]], apart: bool = False
) -> AugmentConfig:
    """Decide `flip=auto` for these sites, their images and their training rows.

    Any structure may be one of a pair. With `apart`, no image may decide what is done to another.
    """
    data = plan.data
    if data.augment.flip != "auto":
        return data.augment
    unsafe = apart or data.masks or not inputs_of(data).may_mirror
    unsafe = unsafe or any(map(_SIDE.search, plan.classes)) or any(_shows_sides(*site) for site in sites)
    return replace(data.augment, flip=not unsafe)


def _shows_sides(site: Site, images: np.ndarray, rows: np.ndarray) -> bool:
    if site not in _found:
        _found[site] = _classes_lean(site, images, rows)
    return _found[site]


def _classes_lean(site: Site, images: np.ndarray, rows: np.ndarray) -> bool:
    """Whether two classes are brighter on opposite sides, so that a mirror makes one like the other."""
    rows = rows[:: len(rows) // _IMAGES_SEEN + 1]
    leans, table = np.array([_lean(images[row]) for row in rows]), site.table.iloc[rows]
    columns = site.findings or ["label"]
    groups = [leans[table[name].to_numpy() == value] for name in columns for value in set(table[name])]
    clear = [
        one.mean(0) / np.linalg.norm(one.mean(0))
        for one in groups
        if len(one) >= _FEWEST and (np.abs(one.mean(0)) * len(one) ** 0.5 > _CLEAR * one.std(0, ddof=1)).any()
    ]
    return any(one @ other < _OPPOSITE for one, other in combinations(clear, 2))


def _lean(image: np.ndarray) -> np.ndarray:
    """Each colour's mean in each cell of a coarse grid, less that in the cell opposite; then their sums."""
    cells = np.asarray(
        Image.fromarray(np.asarray(image)).resize((_BANDS, _BANDS), Image.Resampling.BOX), float
    )
    leans = (cells - cells[:, ::-1])[:, : _BANDS // 2]
    return np.r_[leans.ravel(), leans.sum((0, 1))]
