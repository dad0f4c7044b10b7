"""Removal of duplicate inequalities, and detection of facets by ray shooting."""

from collections.abc import Callable

import numpy as np

from jaxino.geometry.linalg import compute_row_norms, normalize_rows
from jaxino.utils.deadlines import check_deadline

_NUM_TRAJECTORIES = 64
_NUM_TARGETED_REFLECTIONS = 24
# Maxima of rays times inequalities: in memory at once, and in total for each search.
_MAX_BATCH_ENTRIES = 250_000
_MAX_TOTAL_ENTRIES = 300_000_000


def find_distinct_rows(rows: np.ndarray, slack: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a mask of the inequalities rows @ u <= slack: the nearest one for each normal."""
    normals, norms = normalize_rows(rows)
    is_distinct = compute_row_norms(rows) > 0
    # Equal normals have equal projections, so only neighbours in sorted order need comparing.
    direction = np.random.default_rng(0).standard_normal(rows.shape[1])
    keys = normals @ (direction / np.linalg.norm(direction))
    order, groups = np.argsort(keys), np.empty(len(rows), dtype=int)
    groups[order] = np.cumsum(np.diff(keys[order], prepend=-2.0) > tolerance)
    pending = np.lexsort((slack / norms, groups))
    pending = pending[is_distinct[pending]]
    # A group nearly always has one normal. Remaining duplicates affect only the run time.
    for _ in range(8):
        is_first = np.diff(groups[pending], prepend=-1) != 0
        first, pending = pending[is_first][np.cumsum(is_first) - 1][~is_first], pending[~is_first]
        is_duplicate = compute_row_norms(normals[pending] - normals[first]) <= tolerance
        is_distinct[pending[is_duplicate]] = False
        pending = pending[~is_duplicate]
    return is_distinct


def find_facets(normals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of normals @ u <= offsets that some interior ray hits first.

    Billiard trajectories find the facets that the sampler hits often, and cover the polytope.
    Each remaining inequality is then the target of a ray from the visited point closest to it.
    """
    num_rows, dimension = normals.shape
    if num_rows == 0:
        return np.zeros(0, dtype=int)
    # A ray is stored as slacks and normal velocities, so a reflection needs one Gram matrix row.
    normals, offsets = normals.astype(np.float32), np.minimum(offsets, 1e20).astype(np.float32)
    gram = normals @ normals.T if num_rows <= max(4000, 4 * dimension) else None

    def get_gram_rows(indices: np.ndarray) -> np.ndarray:
        return normals[indices] @ normals.T if gram is None else gram[indices]

    is_facet, rng = np.zeros(num_rows, dtype=bool), np.random.default_rng(0)
    velocity = rng.standard_normal((_NUM_TRAJECTORIES, dimension), dtype=np.float32) @ normals.T
    # A ray from the centre itself can hit a vertex, and mark a redundant row that contains it.
    slack = offsets - velocity * (0.01 / abs(velocity / offsets).max(axis=1, keepdims=True))
    _shoot_targeted_rays(slack, get_gram_rows, is_facet, num_reflections=1)
    visited = []
    num_reflections = min(40 + 2 * dimension, _MAX_TOTAL_ENTRIES // (_NUM_TRAJECTORIES * num_rows))
    for reflection in range(num_reflections):
        if is_facet.all():
            break
        hits, hit_times = _mark_first_hits(slack, velocity, is_facet)
        if reflection % (1 + num_reflections // 16) == 0:
            visited.append(slack - hit_times / 2 * velocity)
        # Stopping just before the hit keeps every slack positive in float32.
        slack = np.maximum(slack - 0.999 * hit_times * velocity, 1e-12)
        velocity -= 2 * np.take_along_axis(velocity, hits[:, None], axis=1) * get_gram_rows(hits)
    if visited:
        _shoot_targeted_rays(np.vstack(visited), get_gram_rows, is_facet, _NUM_TARGETED_REFLECTIONS)
    return np.flatnonzero(is_facet)


def _mark_first_hits(
    slack: np.ndarray, velocity: np.ndarray, is_facet: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Mark each ray's first inequality in `is_facet`. Return their indices and the hit times."""
    check_deadline()
    inverse_hit_times = velocity / slack
    hits = inverse_hit_times.argmax(axis=1)
    maxima = np.take_along_axis(inverse_hit_times, hits[:, None], axis=1)
    is_facet[hits[maxima[:, 0] > 0]] = True
    # Hit times are clipped, because a long step loses the small slacks to float32 rounding.
    return hits, 1 / np.maximum(maxima, 1e-2)


def _shoot_targeted_rays(
    starts: np.ndarray, get_gram_rows: Callable, is_facet: np.ndarray, num_reflections: int
) -> None:
    """Trace a ray towards each unmarked inequality, from the slacks in `starts` closest to it."""
    num_rows, unmarked = len(is_facet), np.flatnonzero(~is_facet)
    max_targets = _MAX_TOTAL_ENTRIES // (num_reflections * num_rows)
    unmarked = unmarked[np.argsort(starts.min(axis=0)[unmarked])][:max_targets]
    batch_size = max(_MAX_BATCH_ENTRIES // num_rows, 16)
    for first in range(0, len(unmarked), batch_size):
        targets = unmarked[first : first + batch_size]
        slack, force = starts[starts[:, targets].argmin(axis=0)], get_gram_rows(targets)
        velocity = force.copy()
        for _ in range(num_reflections):
            hits, hit_times = _mark_first_hits(slack, velocity, is_facet)
            if is_facet[targets].all():
                break
            slack = np.maximum(slack - 0.9 * hit_times * velocity, 1e-12)
            velocity -= 2 * np.take_along_axis(velocity, hits[:, None], 1) * get_gram_rows(hits)
            velocity += 0.3 * force
