"""Ranking a gallery for each query, by Market-1501's protocol."""

from typing import NamedTuple

import numpy as np

RANKS = (1, 5, 10, 20)
_QUERIES_AT_ONCE = 256


class Described(NamedTuple):
    """Images as feature vectors, [N, D], with the person and the camera of each."""

    features: np.ndarray
    people: np.ndarray
    cameras: np.ndarray


def match_ranks(queries: Described, gallery: Described) -> list[np.ndarray]:
    """For each query, the places (from 1) of its person in the gallery, by Euclidean distance.

    That person's images from the query's own camera are left out first. Of equals, the earlier is first.
    """
    from scipy.spatial.distance import cdist

    places = []
    for start in range(0, len(queries.people), _QUERIES_AT_ONCE):
        features, people, cameras = (part[start : start + _QUERIES_AT_ONCE] for part in queries)
        for distances, person, camera in zip(cdist(features, gallery.features), people, cameras, strict=True):
            order = np.argsort(distances, kind="stable")
            same = gallery.people[order] == person
            places.append(np.flatnonzero(same[~(same & (gallery.cameras[order] == camera))]) + 1)
    return places


def retrieval_metrics(places: list[np.ndarray]) -> dict[str, float]:
    """mAP and rank-k, as means over `match_ranks`' results. None of those may be empty."""
    precisions = [(np.arange(1, len(own) + 1) / own).mean() for own in places]
    first = np.array([own[0] for own in places])
    return {"mAP": float(np.mean(precisions))} | {f"rank-{k}": float((first <= k).mean()) for k in RANKS}
