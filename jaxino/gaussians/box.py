"""The standard form of the problem: N(0, correlation) between bounds, with a square root."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxino.gaussians.batches import (
    batch_on_last_axis,
    build_indices,
    find_minimum,
    get_row,
    multiply_outer,
)
from jaxino.gaussians.univariate import MAX_BOUND
from jaxino.utils.arrays import get_namespace, is_traced

MAX_DIMENSION = 1000  # the proposal takes O(d^3) time, in loops that do not use LAPACK


class Bounds(NamedTuple):
    """Finite bounds in standard deviations. `width` is `upper - lower`, without cancellation."""

    lower: Array
    upper: Array
    width: Array


class Covariance(NamedTuple):
    """A covariance in standard form. A variable whose `scale` is 0 has an independent dummy.

    Attributes:
        root: A matrix whose product with its transpose is `correlation`. It has no derivative.
        error: The rounding error in that product, if it exceeds that of `root`.
    """

    scale: Array
    correlation: Array
    root: Array
    error: Array
    is_valid: Array


class Box(NamedTuple):
    """A mean and bounds in the user's units, as NumPy or JAX arrays."""

    mean: Any
    lower: Any
    upper: Any

    def check_bounds(self, scale: Any) -> tuple[Any, Any]:
        """Return for each variable whether it is valid, and whether it can be within bounds."""
        mean, lower, upper = self
        with np.errstate(invalid="ignore"):
            reach = MAX_BOUND * scale
            is_reachable = (lower - mean <= reach) & (mean - upper <= reach)
        return (lower <= upper) & (abs(mean) < np.inf), is_reachable

    def standardize_bounds(self, scale: Any) -> Bounds:
        """A constant variable gets no bounds. Concrete arrays are subtracted on the host."""
        divisor = get_namespace(scale).where(scale > 0, scale, 1)

        def standardize_difference(end: Any, start: Any, unbounded: float) -> Any:
            xp = get_namespace(end, start, scale)
            with np.errstate(invalid="ignore"):
                difference = end - start
            # An infinite difference must not reach the division, whose derivative would be NaN.
            is_finite = abs(difference) < MAX_BOUND * divisor
            standard = xp.where(is_finite, difference, 0) / divisor
            standard = xp.where(
                is_finite, standard, xp.where(difference > 0, MAX_BOUND, -MAX_BOUND)
            )
            return xp.where(scale > 0, standard, unbounded)

        return Bounds(
            standardize_difference(self.lower, self.mean, -MAX_BOUND),
            standardize_difference(self.upper, self.mean, MAX_BOUND),
            standardize_difference(self.upper, self.lower, MAX_BOUND),
        )


@batch_on_last_axis
def _compute_pivoted_cholesky(matrix: Array) -> tuple[Array, Array]:
    """Return a square root of a semidefinite `matrix`, and the largest entry of the remainder."""
    tolerance = 4 * float(jnp.finfo(matrix.dtype).eps) * math.sqrt(len(matrix))

    def eliminate_pivot(carry: tuple[Array, Array], _: None) -> tuple[tuple, Array]:
        remainder, variances = carry
        pivot = find_minimum(-variances)
        variance, limits = get_row(variances, pivot), jnp.sqrt(jnp.maximum(variances, 0))
        column = get_row(remainder, pivot) * lax.rsqrt(jnp.maximum(variance, tolerance))[None]
        column = jnp.where(variance[None] > tolerance, jnp.clip(column, -limits, limits), 0)
        variances = jnp.where(build_indices(column) == pivot[None], 0, variances - column**2)
        return (remainder - multiply_outer(column, column), variances), column

    start = matrix, jnp.ones_like(matrix[0])
    (remainder, _), columns = lax.scan(eliminate_pivot, start, length=len(matrix))
    return columns.swapaxes(0, 1), jnp.max(abs(remainder), (0, 1))


@jax.jit
def _compute_traced_root(correlation: Array) -> tuple[Array, Array]:
    """Also return whether `correlation` is symmetric and semidefinite, up to rounding."""
    matrix = lax.stop_gradient(correlation)
    root, remainder = _compute_pivoted_cholesky((matrix + matrix.T) / 2)
    tolerance = 1e-3 if matrix.dtype == jnp.float32 else 1e-5
    return root, (remainder < tolerance) & (jnp.max(abs(matrix - matrix.T)) < 1e-2)


def _compute_concrete_root(correlation: np.ndarray) -> np.ndarray:
    """The float64 root keeps small eigenvalues that a float32 `correlation` would lose."""
    try:
        root = np.linalg.cholesky(correlation)
        if np.diag(root).min() > 1e-4:
            return root
    except np.linalg.LinAlgError:
        pass
    values, vectors = np.linalg.eigh(correlation)
    noise = max(8 * np.finfo(float).eps * values[-1], -2 * values[0])
    return vectors * np.sqrt(np.where(values > noise, values, 0))


def standardize_covariance(covariance: Any) -> Covariance:
    """A concrete `covariance` gives float64 NumPy arrays."""
    xp, identity = get_namespace(covariance), np.eye(len(covariance), dtype=bool)
    is_constant = xp.diagonal(covariance) == 0
    divisor = xp.sqrt(xp.where(is_constant, 1, xp.diagonal(covariance)))
    correlation = xp.where(identity, 1, covariance / divisor[:, None] / divisor[None])
    if is_traced(covariance):
        root, is_valid = _compute_traced_root(correlation)
        is_valid &= jnp.isfinite(divisor).all() & ~jnp.any(is_constant[:, None] & (covariance != 0))
    else:
        root, is_valid = _compute_concrete_root(correlation), np.True_
    error = np.finfo(covariance.dtype).eps
    return Covariance(xp.where(is_constant, 0, divisor), correlation, root, error, is_valid)
