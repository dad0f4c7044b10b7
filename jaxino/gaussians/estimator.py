"""The log probability of a box, from independently scrambled replicates of a Sobol net."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.gaussians import sobol
from jaxino.gaussians.batches import batch_on_last_axis
from jaxino.gaussians.box import Bounds, Box, Covariance
from jaxino.gaussians.ordering import Ordering, order_variables
from jaxino.gaussians.proposal import Proposal, Tilt, build_proposal, draw_points, fit_tilt
from jaxino.utils.arrays import enable_full_precision, is_traced

REPLICATE_COUNT = 8
# The 97.5% quantile of Student's t with 7 degrees of freedom, over that of the normal.
_STUDENT_FACTOR = 2.3646 / 1.96
_EXTREME_SHARE = 1.2  # calibrated for coverage on random boxes in three variables
_POLYNOMIAL_ERROR = 1e-13  # of the truncated normal's functions in float64
_MAX_RESIDUAL_SIZE = 2**25  # the gradient of a block of n points stores n d^2 numbers


class BoxEstimate(NamedTuple):
    """`efficiency` is the effective share of the weights, and `rounding_error` part of `stderr`."""

    value: Array
    stderr: Array
    rounding_error: Array
    efficiency: Array
    ordering: Ordering
    proposal: Proposal


class _Sums(NamedTuple):
    """Sums of the weights, which are divided by the largest, exp(`log_scale`).

    Attributes:
        totals: Their sum in each replicate.
        squares, second_moments: The sums of their squares, and of their products with z^2.
    """

    log_scale: Array
    totals: Array
    squares: Array
    second_moments: Array
    smallest: Array


@batch_on_last_axis
def _plan_draws(root: Array, bounds: Bounds, identity: Array) -> tuple[Ordering, Tilt]:
    ordering = order_variables(root, bounds, identity)
    return ordering, fit_tilt(ordering, ordering.sort_bounds(bounds))


@jax.custom_jvp
def _attach_derivative(correlation: Array, factor: Array, inverse: Array, mask: Array) -> tuple:
    """Return `factor` and its `inverse`, with the derivative of a Cholesky decomposition."""
    return factor, inverse


@_attach_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    factor, inverse = outputs = _attach_derivative(*primals)
    change = tangents[0] / 2 + tangents[0].T / 2
    rotation = primals[3] * (inverse @ change @ inverse.T)
    return outputs, (factor @ rotation, -rotation @ inverse)


@jax.custom_jvp
def _forbid_second_derivative(value: Array, is_forbidden: Array) -> Array:
    """Return `value`, whose second derivative is NaN if `is_forbidden`: it would omit kinks."""
    return value


@_forbid_second_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    return _forbid_second_derivative(*primals), _build_unit_factor(*primals) * tangents[0]


@jax.custom_jvp
def _build_unit_factor(value: Array, is_forbidden: Array) -> Array:
    return jnp.ones_like(value)


@_build_unit_factor.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    slope = jnp.where(primals[1], jnp.nan, 0).astype(primals[0].dtype)
    return _build_unit_factor(*primals), slope * tangents[0]


def estimate_box(key_data: Any, covariance: Covariance, box: Box, point_count: int) -> BoxEstimate:
    """Average `point_count` weights, a power of two. The derivative holds the tilt constant."""
    scale = covariance.scale
    traced_sum = sum((array.sum() for array in (box.mean, scale) if is_traced(array)), 0.0)
    arrays = box.standardize_bounds(scale), *box.check_bounds(scale), traced_sum
    return _estimate_standardized(key_data, covariance, *arrays, point_count=point_count)


@partial(jax.jit, static_argnames="point_count")
@enable_full_precision()
def _estimate_standardized(
    key_data: Array,
    covariance: Covariance,
    bounds: Bounds,
    is_valid: Array,
    is_reachable: Array,
    traced_sum: Array,
    *,
    point_count: int,
) -> BoxEstimate:
    dimension, dtype = len(covariance.root), covariance.root.dtype
    constants = lax.stop_gradient((covariance.root, bounds, jnp.eye(dimension, dtype=dtype)))
    ordering, tilt = _plan_draws(*constants)
    bounds, sd = Bounds(*(each[ordering.order] for each in bounds)), jnp.diagonal(ordering.factor)
    ordering = ordering._replace(factor=_differentiate_factor(ordering, covariance.correlation))
    proposal = build_proposal(ordering, bounds, tilt)
    sums = _sum_weights(key_data, proposal, point_count)
    value = sums.log_scale + jnp.log(sums.totals.sum() / point_count)
    value = _forbid_second_derivative(value, proposal.is_folded.any())

    sums, constant = lax.stop_gradient((sums, value))
    total, epsilon = sums.totals.sum(), float(jnp.finfo(dtype).eps)
    # The derivative of the value in the log of a conditional sd is E[z^2] - 1.
    sd_errors = jnp.where(sd > 0, epsilon / sd + covariance.error / sd**2, 0) / 2
    rounding_error = jnp.linalg.norm((sums.second_moments / total - 1) * sd_errors)
    rounding_error += max(epsilon, _POLYNOMIAL_ERROR) * (dimension + abs(constant))
    stderr = jnp.hypot(_compute_sampling_error(sums, point_count), rounding_error)

    is_null = ~is_reachable.all() | jnp.any(bounds.width <= 0)
    has_no_weight = sums.log_scale < jnp.finfo(dtype).min / 8
    value = jnp.where(is_null | has_no_weight, -jnp.inf, value - jnp.maximum(constant, 0))
    stderr = jnp.where(is_null, 0, jnp.where(has_no_weight, jnp.inf, stderr))
    efficiency = jnp.where(has_no_weight, 0, total**2 / sums.squares / point_count)
    # Through `traced_sum`, the derivatives in the mean and the variances become NaN as well.
    invalid = jnp.where(covariance.is_valid & is_valid.all(), 0, jnp.nan).astype(dtype)
    errors = stderr + invalid, rounding_error
    return BoxEstimate(value + invalid * traced_sum, *errors, efficiency, ordering, proposal)


def _sum_weights(key_data: Array, proposal: Proposal, point_count: int) -> _Sums:
    dimension, dtype, size = len(proposal.rows), proposal.rows.dtype, point_count // REPLICATE_COUNT
    affordable = _MAX_RESIDUAL_SIZE // (REPLICATE_COUNT * dimension**2)
    block_size = min(size, 64 if dimension <= 64 else 32, 1 << affordable.bit_length() - 1)
    block, starts = sobol.build_blocks(dimension, block_size, size // block_size)
    seeds = sobol.draw_seeds(key_data, dimension, REPLICATE_COUNT)

    def sum_block(start: Array) -> _Sums:
        uniforms = sobol.scramble_points(block ^ start[:, None], seeds, dtype)
        points, log_weights = draw_points(proposal, uniforms.reshape(dimension, -1))
        log_weights = jnp.maximum(log_weights, jnp.finfo(dtype).min / 4)
        log_scale = lax.stop_gradient(jnp.max(log_weights))
        weights = jnp.exp(log_weights - log_scale)
        others = lax.stop_gradient((weights @ weights, points**2 @ weights, weights.min()))
        return _Sums(log_scale, weights.reshape(REPLICATE_COUNT, -1).sum(1), *others)

    if len(starts) == 1:
        return sum_block(jnp.asarray(starts[0]))
    blocks = lax.map(jax.checkpoint(sum_block), starts)
    scales = jnp.exp(blocks.log_scale - (log_scale := blocks.log_scale.max()))
    # Deviations from the first block keep a long float32 sum accurate.
    totals = scales[:, None] * blocks.totals
    totals = len(starts) * totals[0] + jnp.sum(totals - totals[:1], 0)
    others = scales**2 @ blocks.squares, scales @ blocks.second_moments
    return _Sums(log_scale, totals, *others, jnp.min(scales * blocks.smallest))


def _compute_sampling_error(sums: _Sums, point_count: int) -> Array:
    """Combine the spread of the replicates with the effect of one more extreme weight.

    Where a few strata at the edge of the cube cause most of the error, it is skewed, and the spread
    alone is usually too small.
    """
    total = sums.totals.sum()
    spread = _STUDENT_FACTOR * jnp.std(sums.totals, ddof=1) * math.sqrt(REPLICATE_COUNT)
    extreme = jnp.maximum(1 - total / point_count, total / point_count - sums.smallest)
    return jnp.hypot(spread, _EXTREME_SHARE * extreme) / total


def _differentiate_factor(ordering: Ordering, correlation: Array) -> Array:
    order, factor, _, rank, inverse, remainder = ordering
    # A determined variable has no row in `inverse`. Its remainder is the missing row.
    has_noise = jnp.diagonal(factor) != 0
    inverse = jnp.where(has_noise[:, None], inverse, remainder[order])
    mask = jnp.where(
        has_noise[None], (jnp.sign(rank[:, None] - rank[None]).astype(factor.dtype) + 1) / 2, 0
    )
    completed = factor + jnp.diag(~has_noise).astype(factor.dtype)
    completed, _ = _attach_derivative(correlation, completed, inverse, mask)
    return jnp.where(has_noise[None], completed, 0)
