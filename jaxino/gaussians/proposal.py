"""The sequential conditional proposal, which anticipates the bounds still to come.

As in Genz's method, each variable is drawn from a truncated normal given the earlier ones. Here
that normal is also conditioned on Gaussian *sites*, which expectation propagation fits to the
bounds of the later variables. The sites affect only the variance of the weights, not their mean.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxino.gaussians.batches import (
    build_indices,
    compute_squared_norms,
    multiply_matrices,
    multiply_outer,
    multiply_vector,
    reduce_rows,
    select_problems,
)
from jaxino.gaussians.box import Bounds
from jaxino.gaussians.ordering import Ordering
from jaxino.gaussians.univariate import (
    MAX_BOUND,
    compute_log_mass,
    draw_truncated,
    estimate_moments,
)

# The share of a site's precision that is kept. With all of it, the tails would be too light.
_MIN_SHARE, _MAX_SHARE, _SMOOTHING_POWER = 0.3, 0.85, 6
# Sweeps go on while an update shrinks a variance below this ratio, as in a thin wedge.
_MIN_SWEEPS, _MAX_SWEEPS, _CONVERGED_RATIO = 2, 40, 0.7
_MIN_VARIANCE_RATIO = 1e-3  # a sharper site would leave no digits for its cavity in float32


class Tilt(NamedTuple):
    """Before truncation, z[k] is normal with mean `shift[k] + slopes[k] @ z` and sd `scale[k]`."""

    shift: Array
    slopes: Array
    scale: Array


class Proposal(NamedTuple):
    """Row k requires `rows[k] @ z` to be within `bounds`, and has coefficient 1 on its pivot."""

    rows: Array
    bounds: Bounds
    is_folded: Array
    tilt: Tilt


def _fit_sites(ordering: Ordering, bounds: Bounds) -> tuple[Array, Array]:
    """Return the precision and the linear term of each row's site.

    Expectation propagation updates one site at a time, and a square root of the covariance with it.
    """

    def update_site(state: tuple, index: Array) -> tuple[tuple, Array]:
        root, means, precisions, linear_terms = state
        row, mean, precision, linear_term = (each[index] for each in state)
        covariances = multiply_vector(root, row)
        variance = jnp.maximum(reduce_rows(jnp.add, row**2), 1e-20)
        cavity_variance = variance / jnp.maximum(1 - precision * variance, _MIN_VARIANCE_RATIO / 10)
        cavity_mean = mean + cavity_variance * (precision * mean - linear_term)
        sd, (lower, upper, width) = jnp.sqrt(cavity_variance), (each[index] for each in bounds)
        shift, ratio = estimate_moments(
            (lower - cavity_mean) / sd, (upper - cavity_mean) / sd, width / sd
        )
        ratio, new_mean = jnp.maximum(ratio, _MIN_VARIANCE_RATIO), cavity_mean + sd * shift
        precision = (1 / ratio - 1) / cavity_variance
        linear_term = precision * new_mean + shift / sd
        change = ratio * cavity_variance / variance
        contraction = (jnp.sqrt(change) - 1) / variance
        root += multiply_outer(covariances, contraction[None] * row)
        means += covariances * ((new_mean - mean) / variance)[None]
        sites = precisions.at[index].set(precision), linear_terms.at[index].set(linear_term)
        return (root, means, *sites), change

    def run_sweep(carry: tuple) -> tuple:
        count, is_active, state = carry
        swept, changes = lax.scan(update_site, state, jnp.arange(len(zeros)))
        is_shrinking = (reduce_rows(jnp.minimum, changes) < _CONVERGED_RATIO) | (
            count + 1 < _MIN_SWEEPS
        )
        return count + 1, is_active & is_shrinking, tuple(select_problems(is_active, swept, state))

    zeros = jnp.zeros_like(bounds.lower)
    start = jnp.int32(0), zeros[0] == 0, (ordering.factor, zeros, zeros, zeros)
    end = lax.while_loop(lambda carry: (carry[0] < _MAX_SWEEPS) & carry[1].any(), run_sweep, start)
    root, means, precisions, linear_terms = end[2]
    # A variable's own noise smooths its bounds. Its site fits best if that noise fills its cavity.
    variances = jnp.maximum(compute_squared_norms(root), 1e-20)
    smoothing = ordering.compute_slopes() ** 2 * (1 / variances - precisions)
    shares = _MIN_SHARE + (_MAX_SHARE - _MIN_SHARE) * jnp.clip(smoothing, 0, 1) ** _SMOOTHING_POWER
    return shares * precisions, linear_terms - (1 - shares) * precisions * means


def fit_tilt(ordering: Ordering, bounds: Bounds) -> Tilt:
    """Integrate z out from its last entry to its first, as a backward information filter does.

    `bounds` are in the order of `ordering`.
    """
    factor, ranks = ordering.factor, ordering.pivot_rank
    precisions, linear_terms = _fit_sites(ordering, bounds)
    indices = build_indices(precisions)

    def integrate_entry(state: tuple, inputs: tuple) -> tuple[tuple, Tilt]:
        # `matrix` and `vector` are the natural parameters of the later sites. Given the earlier z,
        # the pivot has mean `pivot_shift + pivot_slopes @ z`, and `pivot_variance`.
        matrix, vector, pivot_slope_column, *pivot = state
        index, row, column, is_folded, rank, precision, linear_term = inputs
        variance = 1 / (1 + jnp.maximum(matrix[index, index], 0))
        coupling = jnp.where(indices < index, matrix[index], 0)
        shift = variance * vector[index]
        vector -= coupling * shift[None]
        is_earlier = ranks < rank[None]
        slopes = jnp.where(is_earlier | is_folded[None], -variance[None] * coupling, 0)
        pivot_slope_column = jnp.where(is_folded[None], pivot_slope_column, column)
        pivot_shift, pivot_variance = (
            jnp.where(is_folded, *pair) for pair in zip(pivot[:2], (shift, variance), strict=True)
        )
        pivot_slopes = jnp.where(is_folded[None], pivot[2], slopes)

        slope = pivot_slope_column[index]
        row = jnp.where(is_earlier, row + slope[None] * pivot_slopes, 0)
        gain = 1 / (1 + precision * slope**2 * pivot_variance)
        residual = gain * (linear_term - precision * slope * pivot_shift)
        matrix += multiply_outer((gain * precision)[None] * row, row)
        matrix -= multiply_outer(variance[None] * coupling, coupling)
        vector += residual[None] * row
        pivot_shift += slope * pivot_variance * residual
        pivot_slopes -= (slope * pivot_variance * gain * precision)[None] * row
        state = matrix, vector, pivot_slope_column, pivot_shift, gain * pivot_variance, pivot_slopes
        return state, Tilt(shift, slopes, jnp.sqrt(variance))

    zeros = jnp.zeros_like(precisions)
    start = jnp.zeros_like(factor), zeros, zeros, zeros[0], zeros[0], zeros
    inputs = jnp.arange(len(factor)), factor, factor.swapaxes(0, 1), ordering.rank != ranks, ranks
    tilt = lax.scan(integrate_entry, start, (*inputs, precisions, linear_terms), reverse=True)[1]
    # Any tilt is valid, so one that has overflowed is dropped.
    is_finite = reduce_rows(jnp.maximum, abs(tilt.shift) + 1 / tilt.scale) < MAX_BOUND
    is_finite = is_finite[None]
    return Tilt(
        jnp.where(is_finite, tilt.shift, 0),
        jnp.where(is_finite[None], tilt.slopes, 0),
        jnp.where(is_finite, tilt.scale, 1),
    )


def build_proposal(ordering: Ordering, bounds: Bounds, tilt: Tilt) -> Proposal:
    """Scale each row to coefficient 1 on its pivot. `bounds` are in the order of `ordering`."""
    slopes = ordering.compute_slopes()
    inverse = 1 / jnp.where(abs(slopes) < 1e-10, 1e-10, slopes)
    ends = bounds.lower * inverse, bounds.upper * inverse
    lower, upper = (jnp.where(inverse > 0, *pair) for pair in (ends, ends[::-1]))
    bounds = Bounds(lower, upper, bounds.width * abs(inverse))
    return Proposal(
        ordering.factor * inverse[:, None], bounds, ordering.rank != ordering.pivot_rank, tilt
    )


def draw_points(
    proposal: Proposal, uniforms: Array, given: Array | None = None
) -> tuple[Array, Array]:
    """Map `uniforms` of shape (d, points) to z, and to log weights whose mean is the probability.

    The first points are not drawn if they are `given`, as z of shape (d, count).
    """
    (rows, bounds, is_folded, tilt), dimension = proposal, len(uniforms)
    given_count = 0 if given is None else given.shape[1]

    def draw_entry(state: tuple, inputs: tuple) -> tuple[tuple, None]:
        points, log_weights, group_lower, group_upper = state
        index, coefficients, uniform, known, *scalars = inputs
        lower, upper, width, is_folded, shift, scale = (each[None] for each in scalars)
        centre, mean = multiply_matrices(coefficients, points)
        lower, upper, mean = lower - centre, upper - centre, mean + shift
        is_cut = (group_lower > lower) | (group_upper < upper)
        low, high = jnp.maximum(lower, group_lower), jnp.minimum(upper, group_upper)
        interval = (
            jnp.where(is_folded, -MAX_BOUND, (low - mean) / scale),
            jnp.where(is_folded, MAX_BOUND, (high - mean) / scale),
            jnp.where(is_folded, MAX_BOUND, jnp.where(is_cut, high - low, width) / scale),
        )
        normal, log_mass = draw_truncated(*interval, uniform)
        if known is not None:
            normal = normal.at[:given_count].set((known - mean[:given_count]) / scale)
        entry = mean + scale * normal
        log_weights += log_mass + (normal - entry) * (normal + entry) / 2
        noise = coefficients[0, index][None] * entry
        group_lower = jnp.where(is_folded, jnp.maximum(lower - noise, group_lower), -jnp.inf)
        group_upper = jnp.where(is_folded, jnp.minimum(upper - noise, group_upper), jnp.inf)
        return (points.at[index].set(entry), log_weights, group_lower, group_upper), None

    zeros = jnp.zeros_like(uniforms[0])
    start = jnp.zeros_like(uniforms), zeros, zeros - jnp.inf, zeros + jnp.inf
    coefficients = jnp.stack([rows, tilt.slopes], 1)
    scalars = *bounds, is_folded, tilt.shift, tilt.scale
    inputs = jnp.arange(dimension), coefficients, uniforms, given, *scalars
    (points, log_weights, *_), _ = lax.scan(draw_entry, start, inputs)
    return points, log_weights + reduce_rows(jnp.add, jnp.log(tilt.scale))[None]


def compute_log_density(proposal: Proposal, point: Array) -> Array:
    """Return the log density of one z up to a constant, if no row of `proposal` is folded."""
    rows, (lower, upper, width), _, (shift, slopes, scale) = proposal
    normal = (point - shift - slopes @ point) / scale
    low, high = (normal + (side - rows @ point) / scale for side in (lower, upper))
    return -jnp.sum(normal**2 / 2 + compute_log_mass(low, high, width / scale))
