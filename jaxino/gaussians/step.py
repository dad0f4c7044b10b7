"""One exact Markov step for a Gaussian in a box, which needs no tuning.

A small, well-conditioned problem takes a Gibbs sweep. Any other takes a Metropolis step with the
sequential conditional proposal, and then a sweep. The choice never depends on the position.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.gaussians.batches import (
    batch_on_last_axis,
    build_indices,
    find_minimum,
    get_row,
    reduce_rows,
)
from jaxino.gaussians.box import Box, Covariance
from jaxino.gaussians.gibbs import Directions, build_directions, sweep_directions, sweep_whitened
from jaxino.gaussians.ordering import order_variables
from jaxino.gaussians.proposal import build_proposal, draw_points, fit_tilt
from jaxino.gaussians.univariate import MAX_BOUND
from jaxino.utils.arrays import enable_full_precision, is_traced
from jaxino.utils.platforms import add_cpu_barrier
from jaxino.utils.streams import RandomStream

_MAX_GIBBS_DIMENSION = 8
_TRY_COUNT = 7
_MIN_WIDTH = 1e-20  # of a variable that equal bounds fix; it cancels from the ratios of weights


def _select_point(log_weights: Array, uniforms: Array) -> Array:
    """Multiple-try independent Metropolis (Liu, Liang and Wong). Index 0 is the current point."""
    chosen = 1 + find_minimum(jnp.log(-jnp.log(uniforms[1:])) - log_weights[1:])
    weights = jnp.exp(log_weights - reduce_rows(jnp.maximum, log_weights)[None])
    reverse = reduce_rows(jnp.add, jnp.where(build_indices(weights) == chosen[None], 0, weights))
    return jnp.where(uniforms[0] * reverse < reduce_rows(jnp.add, weights[1:]), chosen, 0)


def _step_with_proposal(
    covariance: Covariance, box: Box, position: Array, stream: RandomStream
) -> Array:
    dimension, epsilon = len(position), jnp.finfo(position.dtype).eps
    uniforms = add_cpu_barrier(stream.draw_uniform(1, (dimension + 1) * (_TRY_COUNT + 1)))
    uniforms = uniforms.reshape(dimension + 1, _TRY_COUNT + 1, *position.shape[1:])
    scale, root = covariance.scale, jnp.broadcast_to(covariance.root, (dimension, *position.shape))
    bounds, divisor = box.standardize_bounds(scale), jnp.where(scale > 0, scale, jnp.inf)
    bounds = bounds._replace(width=jnp.maximum(bounds.width, _MIN_WIDTH))
    start = (position - box.mean) / divisor
    is_inside = (box.lower <= position) & (position <= box.upper) & (abs(start) < MAX_BOUND)
    ordering = order_variables(root, bounds, jnp.where(is_inside, start, 0)[:, None])
    # How far rounding can have moved a position off the subspace of a singular covariance.
    magnitude = reduce_rows(jnp.maximum, (abs(position) + abs(box.mean)) / divisor)
    is_inside &= (
        abs(ordering.remainder[:, 0]) <= (jnp.sqrt(epsilon) + 100 * epsilon * magnitude)[None]
    )
    is_inside, bounds = is_inside.all(0), ordering.sort_bounds(bounds)

    proposal = build_proposal(ordering, bounds, fit_tilt(ordering, bounds))
    points, log_weights = draw_points(proposal, uniforms[1:], ordering.whitened)
    log_weights = log_weights.at[0].set(jnp.where(is_inside, log_weights[0], -jnp.inf))
    index = _select_point(log_weights, uniforms[0])
    # The weights are not known to be bounded. The sweep frees a chain from a large one, as when a
    # new mean has left it in a tail. It takes the uniforms that the current point did not use.
    point = get_row(points.swapaxes(0, 1), index)
    values = sweep_whitened(ordering.factor, bounds, point, uniforms[1:, 0])
    is_source = ordering.order[:, None] == build_indices(values)[None]
    values = reduce_rows(jnp.add, jnp.where(is_source, values[:, None], 0))
    moved = jnp.clip(box.mean + scale * values, box.lower, box.upper)
    return jnp.where((is_inside | (index > 0))[None], moved, position)


def _step_with_sweep(
    directions: Directions, box: Box, position: Array, stream: RandomStream
) -> Array:
    def draw_uniform(index: Array) -> Array:
        return add_cpu_barrier(stream.seek_step(index).draw_uniform(0)).reshape(position.shape[1:])

    start = jnp.clip(jnp.where(jnp.isinf(position), box.mean, position), box.lower, box.upper)
    return sweep_directions(directions, box, start, draw_uniform)


def _step_batch(
    needs_proposal: bool,
    covariance: Covariance,
    directions: Directions | None,
    key_data: Array,
    box: Box,
    position: Array,
) -> Array:
    words = key_data.reshape(4, -1)
    # The stream has one chain and one trial, so the key needs no hash to separate it from others.
    stream = RandomStream(words[0], words[1], jnp.uint32(0), position.dtype).fork_stream(0)
    propose = partial(_step_with_proposal, covariance, box, position, stream)
    if directions is None:
        moved = propose()
    elif not needs_proposal:
        moved = _step_with_sweep(directions, box, position, stream)
    else:
        swept = _step_with_sweep(directions, box, position, stream)
        suffices = directions.is_well_conditioned
        moved = lax.cond(
            suffices.all(), lambda: swept, lambda: jnp.where(suffices[None], swept, propose())
        )
    is_valid, is_reachable = box.check_bounds(covariance.scale)
    is_valid = reduce_rows(jnp.logical_and, is_valid & is_reachable & ~jnp.isnan(position))
    return jnp.where((is_valid & covariance.is_valid)[None], moved, jnp.nan)


@partial(jax.jit, static_argnums=0)
@enable_full_precision()
def _run_step(
    needs_proposal: bool,
    covariance: Covariance,
    directions: Directions | None,
    key_data: Array,
    *state: Any,
) -> Array:
    state = jax.tree.map(lambda array: array.astype(covariance.scale.dtype), state)
    step = batch_on_last_axis(partial(_step_batch, needs_proposal), shared_count=2)
    return step(covariance, directions, key_data, *state)


def step_box(key_data: Array, covariance: Covariance, box: Box, position: Array) -> Array:
    """For a concrete `covariance`, only the kernel that it needs is compiled."""
    directions, needs_proposal = None, True
    if len(position) <= _MAX_GIBBS_DIMENSION and is_traced(covariance):
        directions = build_directions(covariance)
    elif len(position) <= _MAX_GIBBS_DIMENSION:
        with jax.core.eval_context():
            directions = jax.device_get(build_directions(covariance))
        needs_proposal = not directions.is_well_conditioned
    return _run_step(needs_proposal, covariance, directions, key_data, box, position)
