"""Gibbs sweeps along fixed directions. Each update is an exact draw on a chord of the box."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.gaussians.batches import (
    batch_on_last_axis,
    build_indices,
    multiply_matrices,
    multiply_outer,
    multiply_vector,
    reduce_rows,
)
from jaxino.gaussians.box import Bounds, Box, Covariance
from jaxino.gaussians.univariate import MAX_BOUND, draw_truncated
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.platforms import add_cpu_barrier

# Below this variance of a variable given the others, fixed directions may mix slowly.
_MIN_CONDITIONAL_VARIANCE = 0.03
_MIN_SQUARED_LENGTH = 2  # of a joint direction that is worth an update, where an axis has 1


class Directions(NamedTuple):
    """The axes, and the columns of a Cholesky factor, which cross a loose box of high correlation.

    Attributes:
        vectors, duals: Along `vectors[k]`, `duals[k] @ (x - mean)` is standard normal.
        joint_count: How many of the `vectors` a sweep uses.
        sd, axis_duals: The same for the axes, whose vectors are `sd` times the identity.
    """

    vectors: Array
    duals: Array
    joint_count: Array
    sd: Array
    axis_duals: Array
    is_well_conditioned: Array


@jax.jit
@enable_full_precision()
@batch_on_last_axis
def build_directions(covariance: Covariance) -> Directions:
    scale, correlation, root, *_ = covariance

    def sweep_pivot(matrix: Array, index: Array) -> tuple[Array, Array]:
        # Goodnight's sweep operator, which leaves minus the inverse in place.
        is_pivot, variance = build_indices(matrix[0]) == index, matrix[index, index]
        row = jnp.where(is_pivot, -1, matrix[index])
        matrix = jnp.where(is_pivot[:, None] | is_pivot[None], 0, matrix)
        return matrix - multiply_outer(row, row / variance[None]), variance

    negated, variances = lax.scan(sweep_pivot, correlation, jnp.arange(len(root)))
    precision, vectors = -negated, root.swapaxes(0, 1)
    diagonal = jnp.stack([precision[index, index] for index in range(len(root))])
    is_regular = (variances > 0) & (diagonal * _MIN_CONDITIONAL_VARIANCE < 1) & (scale > 0)
    is_long = multiply_vector(vectors**2, diagonal) > _MIN_SQUARED_LENGTH
    count = jnp.max(jnp.where(is_long, build_indices(is_long) + 1, 0), 0)
    sd, duals = lax.rsqrt(diagonal), multiply_matrices(vectors, precision) / scale[None]
    axes = sd * scale, sd[:, None] * precision / scale[None]
    return Directions(vectors * scale[None], duals, count, *axes, is_regular.all(0))


def _redraw_coordinate(
    bounds: Box | Bounds, values: Array, vector: Array, coordinate: Array, uniform: Array
) -> Array:
    """Return `values`, moved along `vector` to a new draw of `coordinate`."""
    slacks = jnp.maximum(values - bounds.lower, 0), jnp.maximum(bounds.upper - values, 0)
    chords = [jnp.where(vector > 0, *pair) / abs(vector) for pair in (slacks, slacks[::-1])]
    chords = add_cpu_barrier([jnp.where(vector == 0, MAX_BOUND, each) for each in chords])
    down, up = (reduce_rows(jnp.minimum, each) for each in chords)
    drawn, _ = draw_truncated(coordinate - down, coordinate + up, down + up, uniform)
    return values + vector * (drawn - coordinate)[None]


def sweep_directions(
    directions: Directions, box: Box, position: Array, draw_uniform: Callable[[Array], Array]
) -> Array:
    """`draw_uniform` maps the index of an update to a uniform number for each problem."""

    def update_jointly(index: Array, position: Array) -> Array:
        vector = jnp.where(index < directions.joint_count[None], directions.vectors[index], 0)
        vector, dual = add_cpu_barrier((vector, directions.duals[index]))
        coordinate = reduce_rows(jnp.add, dual * (position - box.mean))
        return _redraw_coordinate(box, position, vector, coordinate, draw_uniform(index))

    def update_variable(position: Array, inputs: tuple) -> tuple[Array, None]:
        index, dual, sd, lower, upper = inputs
        dual = add_cpu_barrier(dual)  # a dynamic slice would keep the product from vectorising
        value, coordinate = position[index], reduce_rows(jnp.add, dual * (position - box.mean))
        ends = (coordinate + (side - value) / sd for side in (lower, upper))
        drawn, _ = draw_truncated(*ends, (upper - lower) / sd, draw_uniform(len(position) + index))
        value = add_cpu_barrier(jnp.clip(value + sd * (drawn - coordinate), lower, upper))
        return lax.dynamic_update_index_in_dim(position, value, index, 0), None

    position = lax.fori_loop(0, jnp.max(directions.joint_count), update_jointly, position)
    inputs = jnp.arange(len(position)), directions.axis_duals, directions.sd, box.lower, box.upper
    return lax.scan(update_variable, position, inputs)[0]


def sweep_whitened(factor: Array, bounds: Bounds, whitened: Array, uniforms: Array) -> Array:
    """Redraw each entry of `whitened`, and return `factor @ whitened`. It may be singular."""

    def update_values(values: Array, inputs: tuple) -> tuple[Array, None]:
        return _redraw_coordinate(bounds, values, *inputs), None

    inputs = factor.swapaxes(0, 1), whitened, uniforms
    return lax.scan(update_values, multiply_vector(factor, whitened), inputs)[0]
