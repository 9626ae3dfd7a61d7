"""Finding one picture in two files, even after it was saved again or scaled."""

import hashlib
from collections.abc import Sequence

import numpy as np

from fedwin.data.cache import Entry, Index, cache_folder, digest
from fedwin.data.site import Site

_GRID = 4  # an image's signature is the mean grey of each cell of this grid
_SIGNATURE_TOLERANCE = 3.0  # grey levels
_NEIGHBOURS = 4
_PIXEL_TOLERANCE = 8.0  # root mean square, in levels
_EDGE_AGREEMENT = 0.95  # a correlation
_CHUNK_BYTES = 1 << 22

Place = tuple[int, int]  # which array, and which row of it


def is_flat(image: np.ndarray) -> bool:
    return image.tobytes() == image[0, 0].tobytes() * (image.size // 3)


def _signatures(images: np.ndarray) -> np.ndarray:
    down, across = (side // _GRID for side in images.shape[1:3])
    cells = images[:, : down * _GRID, : across * _GRID].reshape(len(images), _GRID, down, _GRID, across * 3)
    return cells.mean(axis=(2, 4), dtype=np.float32).reshape(len(images), -1)


def _alike(one: np.ndarray, other: np.ndarray) -> bool:
    """Two eyes from one camera are close in colour too, so their edges must also agree."""
    pair = np.stack([one, other]).astype(np.float32)
    if np.mean((pair[0] - pair[1]) ** 2) > _PIXEL_TOLERANCE**2:
        return False
    grey = pair.sum(axis=3)
    first, second = np.hstack([np.diff(grey, axis=axis).reshape(2, -1) for axis in (1, 2)])
    return bool(first @ second > _EDGE_AGREEMENT * np.linalg.norm(first) * np.linalg.norm(second))


def find_duplicates(arrays: Sequence[np.ndarray]) -> list[list[Place]]:
    """Find the groups that show one picture, other than a flat colour, in arrays of uint8 [N, H, W, 3]."""
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.spatial import KDTree

    groups: dict[bytes, list[Place]] = {}
    signatures = []
    for which, images in enumerate(arrays):
        step = max(1, _CHUNK_BYTES // (images.shape[1] * images.shape[2] * 3))
        for start in range(0, len(images), step):
            chunk, new = np.ascontiguousarray(images[start : start + step]), []
            for row, image in enumerate(chunk):
                if is_flat(image):
                    continue
                group = groups.setdefault(hashlib.blake2b(image.tobytes(), digest_size=16).digest(), [])
                new += [] if group else [row]
                group.append((which, start + row))
            signatures += [_signatures(chunk[new])] if new else []
    if not groups:
        return []

    identical, points = list(groups.values()), np.concatenate(signatures)
    _, near = KDTree(points).query(points, _NEIGHBOURS, p=np.inf, distance_upper_bound=_SIGNATURE_TOLERANCE)
    joined = DisjointSet(index for index, group in enumerate(identical) if len(group) > 1)
    for one, column in np.argwhere((near < len(points)) & (near != np.arange(len(points))[:, None])).tolist():
        other = int(near[one, column])
        if _alike(*(arrays[which][row] for which, row in (identical[one][0], identical[other][0]))):
            joined.add(one)
            joined.add(other)
            joined.merge(one, other)
    return sorted(
        sorted(place for index in subset for place in identical[index]) for subset in joined.subsets()
    )


def copies_among(sites: Sequence[Site]) -> list[list[Place]]:
    """Return the groups of images that show one picture, as (which site, which row of its listing).

    They are sought once for all the processes and runs that read these pixels.
    """
    real = [which for which, site in enumerate(sites) if not site.synthetic and len(site.listing.table)]
    if not real:
        return []
    decoded = [sites[which].decoded for which in real]

    def search() -> Index:
        return {"groups": find_duplicates([one.pixels[..., :3] for one in decoded])}

    slot, state = digest(["copies", *(one.slot for one in decoded)]), digest(one.state for one in decoded)
    with Entry(cache_folder(sites[real[0]].data.cache) / slot[:32]).current(state, search) as index:
        rows = [one.rows for one in decoded]
        return [[(real[which], int(rows[which][row])) for which, row in group] for group in index["groups"]]
