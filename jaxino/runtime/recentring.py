"""Move the origin of a rounded polytope to a point at which V is finite and low."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxino.densities.tracing import compute_potentials
from jaxino.geometry import RoundedPolytope
from jaxino.protocols import Density
from jaxino.utils.algebra import AffineTransform
from jaxino.utils.deadlines import check_deadline

_BATCH_SIZE, _MAX_SEARCH_STEPS = 25, 200


def recentre_polytope(rounded: RoundedPolytope, density: Density, x0: Any, dtype: Any) -> Any:
    """Move the origin to the best point between the centre and x0, which may lie outside.

    If V is finite at none of those points, search the rest of the polytope.
    """
    direction, normals, offsets = rounded.locate_point(x0), rounded.normals, rounded.offsets
    max_fraction = 1 / max(np.max(normals @ direction / offsets), 1)
    points = np.outer(max_fraction * (1 - np.logspace(0, -12, _BATCH_SIZE)), direction)
    for candidates in itertools.chain([points], generate_interior_points(rounded)):
        slacks = offsets - candidates @ normals.T
        arguments = AffineTransform(*rounded[:2]).apply(candidates).astype(dtype)
        with jax.core.eval_context():  # the problem is concrete even if the caller is being traced
            potentials = np.asarray(compute_potentials(density, arguments), np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            objectives = potentials - np.log(slacks).sum(1)
        if np.isfinite(objectives).any():
            break
    else:
        return rounded
    best = np.argmin(np.where(np.isfinite(objectives), objectives, np.inf))
    # Contract the coordinates only across the inequalities that are much nearer than they were.
    weights = np.maximum(1 / slacks[best] - 3 / offsets, 0)
    rows = np.vstack([np.eye(len(direction)), normals * weights[:, None]])
    factor = np.linalg.inv(np.linalg.qr(rows, mode="r"))
    return rounded.change_coordinates(candidates[best], factor)


def generate_interior_points(rounded: RoundedPolytope) -> Iterator[np.ndarray]:
    """Yield batches of points from a hit-and-run walk that favours the ends of its chords."""
    rng, axes = np.random.default_rng(0), rounded.axes.T
    points = np.zeros((_BATCH_SIZE, len(axes)))
    for step in range(_MAX_SEARCH_STEPS):
        check_deadline()
        directions = rng.standard_normal(points.shape)
        if step % 2:
            directions = axes[rng.integers(len(axes), size=_BATCH_SIZE)] * np.sign(
                directions[:, :1]
            )
        rates = directions @ rounded.normals.T / (rounded.offsets - points @ rounded.normals.T)
        # An unbounded chord is cut at a length that grows to 1e3.
        lengths = 1 / np.maximum(rates.max(1), 10 ** (-3 * step / _MAX_SEARCH_STEPS))
        points = points + directions * (0.99 * rng.beta(1, 0.5, _BATCH_SIZE) * lengths)[:, None]
        yield points
