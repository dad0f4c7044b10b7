"""Search along rays for mass far beyond the chains. No search finds every mode.

Along a ray from the best chain, the derivative of a convex V never decreases. Where it does, the
search aims the next rays downhill from the lowest such point, or one where V has fallen.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxino.protocols import Target
from jaxino.utils.arrays import get_namespace, is_traced

_MAX_ITERATIONS = 16
_SEARCH_RADII = 1.5 * 1.3 ** np.arange(24)  # in standard deviations
_REFINING_RADII = np.r_[np.linspace(0.1, 0.8, 8), np.linspace(0.88, 1.12, 13), 1.2, 1.4, 1.7]
_MARGIN = 2.0  # in V
_MASS_RADII = 1.5 ** np.arange(1, 33)  # in multiples of a chain's distance
_MAX_RADIAL_MASS = 0.15  # a ray's estimate is noisy
_MAX_AXIAL_MASS = 0.015  # on one side; a Student-t with 3 degrees of freedom has a tenth of it


class _Search(NamedTuple):
    """`lowest` is V at `offset` from the best chain, and `rays` are those to evaluate next."""

    iteration: Any
    lowest: Any
    has_improved: Any
    offset: Any
    rays: Any


def _accumulate_maximum(values: Any) -> Any:
    return lax.cummax(values, 1) if is_traced(values) else np.maximum.accumulate(values, 1)


def _mark_bends(values: Any, widths: Any, starts: Any) -> Any:
    """Mark the points of the rays at which V's derivative has decreased, beyond rounding error."""
    derivatives = get_namespace(values).diff(values, prepend=starts) / widths
    highest = _accumulate_maximum(derivatives)
    return (highest - abs(highest) / 10 - derivatives) * widths > _MARGIN


def _mark_candidates(values: Any, radii: Any, start: Any, level: Any, barrier_level: Any) -> Any:
    """Mark the points of the rays at which V has fallen; or if there are none, its derivative."""
    xp = get_namespace(values)
    floor = xp.maximum(values + abs(values - level) / 100, barrier_level)
    has_fallen = _accumulate_maximum(values) > floor + _MARGIN
    has_bent = _mark_bends(
        values, xp.diff(radii, prepend=radii[:1] * 0)[None], xp.full_like(values[:, :1], start)
    )
    return xp.where(has_fallen.any(), has_fallen, has_bent & (values > level))


def rank_axes(target: Target, origin: Array, scales: Array) -> Array:
    """Order the coordinates by how far their derivative rises and then falls, from `origin`.

    All coordinates move at once, so this takes a few gradients in any dimension.
    """
    radii = np.r_[0, _SEARCH_RADII[:15]].astype(origin.dtype)
    steps = jnp.stack([scales, -scales])[:, None]
    points = jax.vmap(target.domain.project_position)(
        (origin[None, None] + radii[None, :, None] * steps).reshape(-1, len(origin))
    )
    slopes = steps * jax.vmap(target.compute_gradient)(points).reshape(2, len(radii), -1)
    highest = lax.cummax(slopes, 1)
    falls = jnp.minimum(highest - slopes, highest - slopes[:, :1]) / (1 + abs(highest))
    return jnp.argsort(-falls.max((0, 1)))


def _build_axes(positions: Any, ray_count: int, axis_order: Any) -> Any:
    """Return as rows the first few coordinate axes."""
    indices = np.arange(positions.shape[1])
    chosen = (indices if axis_order is None else axis_order)[: 2 * ray_count // 3]
    return (chosen[:, None] == indices[None]).astype(positions.dtype)


def find_second_mode(
    evaluate: Callable, positions: Any, potentials: Any, ray_count: int, axis_order: Any
) -> tuple[Any, Any]:
    """Return whether some point is as dense as the chains but behind a barrier, and that point.

    `evaluate` maps rows to V. `positions` has a row for each chain, and is concrete or traced.
    `axis_order` is None for an ensemble, and for few chains the result of `rank_axes`.
    """
    xp, dimension, dtype = get_namespace(positions), positions.shape[1], positions.dtype
    origin, level = positions[xp.argmin(potentials)], potentials.max() + _MARGIN
    deviations = (positions - positions.mean(0, keepdims=True))[: 6 * ray_count]
    chain_count = len(deviations)
    axes = xp.vstack([_build_axes(positions, ray_count, axis_order), xp.ones(dimension, dtype)])
    is_axis = np.r_[np.tile(np.arange(len(axes)) < len(axes) - 1, 2), np.zeros(ray_count, bool)]
    axes = xp.vstack([axes, -axes]) * positions.std(0, keepdims=True)
    rays = xp.vstack([axes, deviations[np.arange(ray_count) % chain_count]])
    jitter = (1.3 ** (np.arange(len(rays)) * 0.618 % 1)).astype(dtype)[:, None]
    lengths = np.r_[0, np.geomspace(1e-4, 1e3, len(rays) - 1)].astype(dtype)[:, None]

    def search_rays(now: _Search) -> _Search:
        radii = xp.where(now.iteration == 0, *np.array([_SEARCH_RADII, _REFINING_RADII], dtype))
        offsets = (now.rays[:, None] * radii[None, :, None]).reshape(-1, dimension)
        values = evaluate(origin[None] + offsets).reshape(len(rays), -1)
        values = xp.where(values > -np.inf, values, np.inf)
        # Unlike coordinate steps, trajectories cross only low barriers along an axis.
        is_low = is_axis[:, None] & (axis_order is not None) & (now.iteration == 0)
        barrier_level = xp.where(is_low, potentials.min() + _MARGIN, level)
        is_candidate = _mark_candidates(values, radii, potentials.min(), level, barrier_level)
        candidates = xp.where(is_candidate, values, np.inf).ravel()
        lowest, offset = candidates.min(), offsets[xp.argmin(candidates)]
        # Differences along the deviations estimate the chains' covariance times V's gradient.
        pairs = evaluate((origin + offset)[None] + xp.vstack([deviations, -deviations]))
        changes = pairs[:chain_count] - pairs[chain_count:]
        direction = xp.where(xp.isfinite(changes), changes, 0) @ deviations / (2 * chain_count)
        downhill = offset[None] - lengths * direction[None]
        return _Search(now.iteration + 1, lowest, now.lowest - lowest > 0.1, offset, downhill)

    def is_searching(now: _Search) -> Any:
        return (now.iteration < _MAX_ITERATIONS) & (now.lowest > level) & now.has_improved

    search = _Search(np.int32(0), dtype.type(np.inf), True, origin, rays * jitter)
    if is_traced(positions):
        search = lax.while_loop(is_searching, search_rays, search)
    while not is_traced(positions) and is_searching(search):
        search = search_rays(search)
    return search.lowest < level, origin + search.offset


def find_wide_component(
    evaluate: Callable, positions: Any, potentials: Any, ray_count: int, axis_order: Any
) -> tuple[Any, Any]:
    """Return whether a region of low density has much mass by its volume, and a point of it.

    Integrating V along a line through a stationary chain gives a conditional distribution, which
    seldom has much mass beyond all the chains. The lines are rays from the mean, and axes. Only
    those along which V is not convex count.
    """
    xp, (chain_count, dimension), dtype = get_namespace(positions), positions.shape, positions.dtype
    mean, radii = positions.mean(0, keepdims=True), _MASS_RADII.astype(dtype)
    chosen, axes = np.arange(ray_count) % chain_count, _build_axes(positions, ray_count, axis_order)
    best = xp.argmin(potentials)
    distances = abs(positions - positions[best][None])
    # A few chains in the component would not give it its weight, so they do not extend the range.
    extents = xp.minimum(distances.max(0), 9 * xp.median(distances, 0))[None]
    axes = xp.vstack([axes, -axes]) * 1.5 * extents
    origins = xp.vstack([mean[chosen * 0], xp.tile(positions[best][None], (len(axes), 1))])
    rays = xp.vstack([positions[chosen] - mean, axes])
    points = origins[:, None] + rays[:, None] * radii[None, :, None]
    values = evaluate(points.reshape(-1, dimension)).reshape(len(rays), -1)

    # The logarithm of each segment's mass, relative to the mass among the chains.
    log_radii, radial, axial = np.log(radii)[None], values[: len(chosen)], values[len(chosen) :]
    log_masses = (
        potentials[chosen][:, None]
        - radial
        + dimension * log_radii
        + (math.log(dimension) / 2 - 1.5)
    )
    log_masses = xp.where(radial > potentials.max() + _MARGIN, log_masses, -np.inf)
    log_masses = xp.vstack([log_masses, potentials[best] - axial + log_radii - 0.5])
    masses = xp.exp(xp.where(xp.isfinite(values), xp.minimum(log_masses, 30), -np.inf))
    start_radii = (np.arange(len(rays)) < len(chosen)).astype(dtype)[:, None]
    widths = np.diff(np.tile(radii, (len(rays), 1)), prepend=start_radii)
    starts = xp.concatenate([potentials[chosen], xp.full(len(axes), potentials[best])])[:, None]
    limits = np.repeat([_MAX_RADIAL_MASS, _MAX_AXIAL_MASS], [len(chosen), len(axes)]).astype(dtype)
    is_heavy = (masses.sum(1) > limits) & _mark_bends(values, widths, starts).any(1)
    # One ray in hundreds follows a heavy tail, whereas the best chain's axes are not random.
    is_found = (is_heavy[: len(chosen)].sum() > len(chosen) // 4) | is_heavy[len(chosen) :].any()
    return is_found, points.reshape(-1, dimension)[xp.argmax(masses)]
