"""Exact and near duplicates among a user's images, found through their embeddings."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

# Near duplicates lie within this fraction of the distance between two unrelated images of a class.
_RADIUS_FRACTION = 0.4
_MAX_LINKED_PAIR_FRACTION, _RADIUS_DECAY, _MAX_RADIUS_STEPS = 0.6, 0.8, 20
_PAIR_COUNT, _NEIGHBOUR_COUNT = 4000, 32
_MAX_EXACT_ROWS, _CELLS_PER_ROW = 20_000, 4


def find_exact_duplicates(
    embeddings: np.ndarray, hash_pixels: Callable[[int], Hashable]
) -> tuple[np.ndarray, np.ndarray]:
    """Return an order that ignores file names, and for each row the first with the same pixels.

    Copies have equal embeddings up to rounding, so they are adjacent along any direction. Only
    those rows are decoded, since a crop may hide the part in which two images differ.
    """
    direction = np.random.default_rng(0).normal(size=embeddings.shape[1])
    projections = np.einsum("ij,j->i", embeddings, direction)
    order, originals = np.argsort(projections, kind="stable"), np.arange(len(embeddings))
    tolerances = 1e-5 * np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings, dtype=float))
    ends = np.searchsorted(projections[order], (projections + 4 * tolerances)[order], "right")
    is_candidate = np.zeros(len(order), bool)
    for start in np.flatnonzero(ends > np.arange(1, len(order) + 1)):
        if not is_candidate[row := order[start]]:
            nearby = order[start : ends[start]]
            distances = np.linalg.norm(embeddings[nearby] - embeddings[row], axis=1)
            matches = nearby[distances <= tolerances[row]]
            is_candidate[matches] |= len(matches) > 1
    first_rows: dict[Hashable, int] = {}
    for row in np.flatnonzero(is_candidate).tolist():
        originals[row] = first_rows.setdefault(hash_pixels(row), row)
    return order, originals


def link_near_duplicates(
    embeddings: np.ndarray, labels: np.ndarray, radius: float | None = None
) -> tuple[np.ndarray, float]:
    """Return the (2, pairs) rows that are near duplicates, and the radius that defines them.

    Args:
        embeddings: (images, dimensions).
        labels: (images,). Random pairs of one class give the scale of the default radius.
        radius: The largest distance between unit embeddings. The default shrinks while chains of
            links join most of a class, as they do where images vary along few dimensions.
    """
    unit = normalize(np.asarray(embeddings, np.float32))
    pairs, distances = _find_neighbours(unit - unit.mean(axis=0))
    if radius is None:
        first, second = _sample_class_pairs(labels)
        scale = np.linalg.norm(unit[first] - unit[second], axis=1)
        # The upper quartile, since many random pairs may themselves be near duplicates.
        radius = _RADIUS_FRACTION * float(np.quantile(scale, 0.75)) if len(scale) else 0.0
        for _ in range(_MAX_RADIUS_STEPS if radius else 0):
            groups = merge_groups(len(unit), pairs[:, distances <= radius])
            if np.mean(groups[first] == groups[second]) <= _MAX_LINKED_PAIR_FRACTION:
                break
            radius *= _RADIUS_DECAY
    return pairs[:, distances <= radius], radius


def link_equal_values(values: Sequence[str | None]) -> np.ndarray:
    """Return the (2, pairs) rows that share a value other than None."""
    codes, _ = pd.factorize(np.array(values, object))
    _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.array([np.arange(len(codes)), first_rows[inverse]])[:, codes >= 0]


def merge_groups(row_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return a group index for each row: the connected components of these (2, pairs) links."""
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(row_count, row_count))
    return np.asarray(connected_components(graph, directed=False)[1])


def _sample_class_pairs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    generator, order = np.random.default_rng(0), np.argsort(labels, kind="stable")
    first = generator.integers(len(labels), size=_PAIR_COUNT)
    starts, ends = (np.searchsorted(labels[order], labels[first], s) for s in ("left", "right"))
    second = order[generator.integers(starts, ends)]
    return first[first != second], second[first != second]


def _find_neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row paired with its nearest ones, and their distances.

    Beyond ``_MAX_EXACT_ROWS`` the search stays within the cells of each row's nearest pivots, so
    that its time grows as the power 1.5 of the number of rows.
    """
    cells = [np.arange(len(points))]
    if len(points) > _MAX_EXACT_ROWS:
        pivot_count = _CELLS_PER_ROW * math.isqrt(len(points))
        pivots = points[np.random.default_rng(0).choice(len(points), pivot_count, replace=False)]
        search = NearestNeighbors(n_neighbors=_CELLS_PER_ROW, metric="cosine").fit(pivots)
        nearest = pd.Series(search.kneighbors(points, return_distance=False).ravel())
        cells = [
            np.asarray(rows) // _CELLS_PER_ROW for rows in nearest.groupby(nearest).indices.values()
        ]
    pairs, distances = [], []
    for rows in cells:
        count = min(_NEIGHBOUR_COUNT, len(rows))
        search = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points[rows])
        cell_distances, neighbours = search.kneighbors(points[rows])
        pairs.append(np.array([rows.repeat(count), rows[neighbours].ravel()], np.int32))
        distances.append(cell_distances.ravel().astype(np.float32))
    return np.hstack(pairs), np.concatenate(distances)
