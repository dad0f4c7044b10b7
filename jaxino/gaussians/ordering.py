"""The order in which the variables are drawn, and their triangular factor in that order.

The next *pivot* is the variable whose interval has the least mass, given the means of the earlier
ones (Gibson, Glasbey and Elston). A variable that its predecessors determine, or nearly, would put
a jump into the weights. So it is *folded* into the last pivot: its own noise is drawn first, with
no bounds, and its bounds then restrict the pivot. A pivot and the variables folded into it form a
*group*, in which the pivot comes last.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxino.gaussians.batches import (
    build_indices,
    compute_squared_norms,
    find_minimum,
    get_row,
    multiply_outer,
    multiply_vector,
    permute_rows,
    reduce_rows,
    select_problems,
)
from jaxino.gaussians.box import Bounds
from jaxino.gaussians.univariate import compute_log_mass, estimate_moments

_MAX_FOLDED_NOISE = 0.1  # relative to the range of the pivot


class Ordering(NamedTuple):
    """x[order] = factor @ z, for standard normal z.

    Attributes:
        pivot_rank, rank: When each row's pivot, and the row itself, was eliminated. Sorted by
            `rank`, `factor` is lower triangular.
        whitened: The z of each column of `vectors`. It is 0 where a column of `factor` is.
        remainder: The part of `vectors` that is outside the range of `factor`.
    """

    order: Array
    factor: Array
    pivot_rank: Array
    rank: Array
    whitened: Array
    remainder: Array

    def compute_slopes(self) -> Array:
        """Return each row's coefficient on its pivot."""
        is_pivot = self.rank[:, None] == self.pivot_rank[None]
        return reduce_rows(jnp.add, jnp.where(is_pivot, self.factor.swapaxes(0, 1), 0))

    def sort_bounds(self, bounds: Bounds) -> Bounds:
        return Bounds(*(permute_rows(each, self.order) for each in bounds))


class _Elimination(NamedTuple):
    """One variable, its column of the factor, and its row of `Ordering.whitened`."""

    variable: Array
    column: Array
    rank: Array
    whitened: Array


class _State(NamedTuple):
    """`root`, `vectors` and `means` are conditional on the variables that are `is_done`.

    `interval` is that of the pivot, about its mean, and `spread` is its standard deviation.
    """

    root: Array
    vectors: Array
    means: Array
    is_done: Array
    pivot: _Elimination
    interval: tuple[Array, Array]
    spread: Array


def _eliminate_variable(bounds: Bounds, state: _State, rank: Array) -> tuple[_State, tuple]:
    """Fold one variable and output it; or else output the pivot, and choose the next."""
    root, vectors, means, is_done, pivot, (low, high), spread = state
    tolerance = 16 * float(jnp.finfo(means.dtype).eps) * math.sqrt(len(means))
    sd = jnp.sqrt(compute_squared_norms(root))
    is_determined, inverse_sd = sd <= tolerance, 1 / jnp.maximum(sd, tolerance)
    lower, upper = bounds.lower - means, bounds.upper - means

    def project_rows(variable: Array) -> tuple[Array, Array, Array]:
        inverse = get_row(jnp.where(is_determined, 0, inverse_sd), variable)[None]
        direction = get_row(root, variable) * inverse
        return direction, multiply_vector(root, direction), get_row(vectors, variable) * inverse

    slopes = jnp.where(pivot.column == 0, tolerance, pivot.column)
    ends = lower / slopes, upper / slopes
    lows = jnp.maximum(jnp.minimum(*ends), low[None])
    highs = jnp.minimum(jnp.maximum(*ends), high[None])
    limits = (
        _MAX_FOLDED_NOISE
        * abs(slopes)
        * jnp.minimum(highs - lows, jnp.minimum(3 * spread, 1)[None])
    )
    noise = jnp.where(is_determined, 0, jnp.where(limits > 0, sd / limits, jnp.inf))
    noise = jnp.where(is_done, jnp.inf, noise)
    candidate = find_minimum(noise)
    folded = project_rows(candidate)
    # Its noise must be small in every other variable too, since no bound will restrict it.
    is_harmless = reduce_rows(jnp.maximum, abs(folded[1])) <= _MAX_FOLDED_NOISE
    is_folded = (get_row(noise, candidate) < 1) & is_harmless

    intervals = lower * inverse_sd, upper * inverse_sd, bounds.width * inverse_sd
    chosen = find_minimum(jnp.where(is_done, jnp.inf, compute_log_mass(*intervals)))
    interval = [get_row(each, chosen) for each in intervals]
    mean, variance = estimate_moments(*interval)

    variable = jnp.where(is_folded, candidate, chosen)
    direction, column, whitened = project_rows(variable)
    is_done |= build_indices(means) == variable[None]
    current = _Elimination(variable, column, jnp.full_like(variable, rank), whitened)

    select_case = partial(select_problems, is_folded)
    low, high, spread, means = select_case(
        (get_row(lows, candidate), get_row(highs, candidate), spread, means),
        (interval[0] - mean, interval[1] - mean, jnp.sqrt(variance), means + column * mean[None]),
    )
    root = jnp.where(is_done[:, None], 0, root - multiply_outer(column, direction))
    vectors -= multiply_outer(column, whitened)
    following = _Elimination(*select_case(pivot, current))
    state = _State(root, vectors, means, is_done, following, (low, high), spread)
    return state, (_Elimination(*select_case(current, pivot)), pivot.rank)


def order_variables(root: Array, bounds: Bounds, vectors: Array) -> Ordering:
    """Triangularise `root` by modified Gram-Schmidt, which is stable in any order."""
    zeros, index = jnp.zeros_like(bounds.lower), jnp.zeros_like(bounds.lower[0], jnp.int32)
    pivot = _Elimination(index, zeros, index, jnp.zeros_like(vectors[0]))
    start = _State(root, vectors, zeros, zeros > 0, pivot, (zeros[0], zeros[0]), zeros[0])
    ranks = jnp.arange(len(root) + 1, dtype=jnp.int32)
    end, (rows, pivot_rank) = lax.scan(lambda *a: _eliminate_variable(bounds, *a), start, ranks)
    order, columns, rank, whitened = (each[1:] for each in rows)  # the first had no pivot yet
    factor = permute_rows(columns.swapaxes(0, 1), order)
    return Ordering(order, factor, pivot_rank[1:], rank, whitened, end.vectors)
