"""A diagonal preconditioner with a low-rank correction, fitted to draws and gradients.

For a Gaussian, Cov(x) is the inverse of Cov(grad V), and their geometric mean is exact from as few
draws as span the space. Unlike a Hessian, Cov(grad V) also measures kinks. The estimator is that of
Seyboldt, Carlson and Carpenter's nutpie.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from jaxino.protocols import Preconditioner
from jaxino.utils.arrays import get_namespace, get_scale_limits
from jaxino.utils.batching import get_batch_maximum
from jaxino.utils.platforms import is_accelerator
from jaxino.utils.pytrees import pytree_dataclass

BLOCK_RANK = 32  # directions are applied in blocks of so many
_MAX_BLOCKS, _MAX_DIRECTION_FLOATS = 8, 2**21
_MAX_STRETCH = 100.0  # beyond it, float32 would not resolve a variance of 1 + (stretch^2 - 1)
_MIN_LOG_STRETCH, _RIDGE = 0.05, 1e-3


def _align_rows(vector: Any, other: Any) -> Any:
    return vector.reshape(-1, *[1] * (other.ndim - 1))


def _compute_variance_ratio(positions: Array, gradients: Array, max_factor: Any) -> Array:
    """Return sd(x) / sd(gradient) along the last axis, but at most `max_factor` Var(x).

    At stationarity the ratio exceeds Var(x) only at a boundary, or if the gradient is wrong.
    """
    spread, gradient_spread = jnp.std(positions, -1), jnp.std(gradients, -1)
    return jnp.fmin(spread / gradient_spread, max_factor * spread**2)


def _fit_eigenvectors(positions: Array, gradients: Array) -> Array:
    """Return the eigenvectors of the geometric mean, in the span of the centred columns."""
    (dimension, count), basis = positions.shape, None
    if dimension > 2 * count:
        basis, triangle = jnp.linalg.qr(jnp.hstack([positions, gradients]))
        positions, gradients = jnp.split(triangle, 2, 1)
    identity = jnp.eye(len(positions), dtype=positions.dtype)
    covariance, precision = (rows @ rows.T / count for rows in (positions, gradients))
    ridge = _RIDGE + 1e-6 * jnp.maximum(jnp.trace(covariance), jnp.trace(precision))
    cholesky = jnp.linalg.cholesky(precision + ridge * identity)
    values, vectors = jnp.linalg.eigh(cholesky.T @ (covariance + ridge * identity) @ cholesky)
    factor = solve_triangular(cholesky, vectors * abs(values)[None] ** 0.25, trans=1, lower=True)
    vectors = jnp.linalg.eigh(factor @ factor.T)[1]
    return vectors if basis is None else basis @ vectors


@pytree_dataclass
class LowRankPreconditioner(Preconditioner):
    """L = diag(scales) (I + U.T diag(stretches - 1) U), where U has orthonormal or zero rows.

    Attributes:
        _directions, _stretches: U and the stretches, in blocks. The largest corrections come first.
        block_count: The later blocks have stretches of 1, so a CPU skips them.
    """

    mean: Array
    _scales: Array
    _directions: Array
    _stretches: Array
    block_count: Array

    @classmethod
    def build_identity(cls, mean: Array) -> Self:
        dimension, rank = len(mean), min(len(mean), BLOCK_RANK)
        fitting = _MAX_DIRECTION_FLOATS // (rank * dimension)
        shape = max(min(-(-dimension // rank), _MAX_BLOCKS, fitting), 1), rank
        directions, stretches = jnp.zeros_like(mean, shape=(*shape, dimension)), jnp.ones(shape)
        return cls(
            mean, jnp.ones_like(mean), directions, stretches.astype(mean.dtype), jnp.int32(0)
        )

    def _stretch_vectors(self, vectors: Any, power: int) -> Any:
        def compute_change(directions: Any, stretches: Any) -> Any:
            weights = _align_rows(stretches**power - 1, vectors)
            return directions.T @ (weights * (directions @ vectors))

        def add_block(index: Array, total: Array) -> Array:
            blocks = self._directions, self._stretches
            return total + compute_change(*(jnp.asarray(each)[index] for each in blocks))

        if is_accelerator() or get_namespace(self, vectors) is np:
            directions = self._directions.reshape(-1, len(self.mean))
            return vectors + compute_change(directions, self._stretches.ravel())
        return lax.fori_loop(jnp.int32(0), get_batch_maximum(self.block_count), add_block, vectors)

    def apply_factor(self, vectors: Array) -> Array:
        return _align_rows(self._scales, vectors) * self._stretch_vectors(vectors, 1)

    def apply_transpose(self, rows: Array) -> Array:
        return self._stretch_vectors(_align_rows(self._scales, rows) * rows.T, 1).T

    def apply_inverse(self, vectors: Array) -> Array:
        return self._stretch_vectors(vectors / _align_rows(self._scales, vectors), -1)

    def _multiply_covariance(self, vectors: Array) -> Array:
        scales = _align_rows(self._scales, vectors)
        return scales * self._stretch_vectors(scales * vectors, 2)

    def build_covariance_product(self) -> Callable[[Array], Array]:
        return Partial(type(self)._multiply_covariance, self)

    def compute_gaussian_potential(self, position: Array) -> Array:
        fixed = lax.stop_gradient(position)  # the loop over blocks has no reverse derivative
        whitened = self.whiten_position(fixed)
        gradient = self._stretch_vectors(whitened, -1) / self._scales
        return jnp.sum(whitened**2) / 2 + gradient @ (position - fixed)

    def build_matrices(self) -> tuple[Array, Array]:
        identity = get_namespace(self).eye(len(self.mean), dtype=self.mean.dtype)
        return self.apply_factor(identity), self.apply_inverse(identity)

    def _compute_row_norms(self, power: int) -> Array:
        weights, squares = self._stretches ** (2 * power) - 1, self._directions**2
        return abs(1 + (weights[..., None] * squares).sum((0, 1))) ** 0.5

    def compute_scales(self) -> Array:
        return self._scales * self._compute_row_norms(1)

    def compute_relative_float_spacing(self) -> Array:
        dtype = self.mean.dtype
        spacing = jnp.finfo(dtype).eps * (abs(self.mean) + self.compute_scales())
        return (spacing + get_scale_limits(dtype)[0]) / self._scales * self._compute_row_norms(-1)

    def compute_log_determinant(self) -> float:
        return float(sum(np.log(np.float64(a)).sum() for a in (self._scales, self._stretches)))

    def scale_factor(self, scale: Any) -> Self:
        return dataclasses.replace(self, _scales=self._scales * scale)

    def compute_correction_size(self) -> Array:
        """Return the sum of the squared logarithms of the stretches."""
        return jnp.sum(jnp.log(self._stretches) ** 2)

    def update_scales(
        self, positions: Array, gradients: Array, rate: Any, max_factor: Any
    ) -> tuple[Self, Array]:
        """Refit the mean. Move the log scales a fraction `rate` of the way to their estimates.

        Also return the change in each log scale. See `_compute_variance_ratio` for `max_factor`.
        """
        mean, scales = positions.mean(1), self._scales[:, None]
        offsets = (positions - positions[:, :1]) / scales  # exactly 0 if no chain has moved
        variances = _compute_variance_ratio(offsets, gradients * scales, max_factor)
        change = jnp.where(variances > 0, rate * jnp.clip(jnp.log(variances) / 2, -7, 7), 0)
        # Below the float spacing, steps would round to zero and the estimate could never recover.
        floor = jnp.finfo(mean.dtype).eps * abs(mean) + get_scale_limits(mean.dtype)[0]
        scales = jnp.maximum(self._scales * jnp.exp(change), floor)
        return dataclasses.replace(self, mean=mean, _scales=scales), change

    def keep_blocks(self, count: Array) -> Self:
        """Remove the directions of all but the first `count` blocks."""
        is_kept = jnp.arange(len(self._stretches))[:, None] < count
        stretches, count = (
            jnp.where(is_kept, self._stretches, 1),
            jnp.minimum(count, self.block_count),
        )
        return dataclasses.replace(self, _stretches=stretches, block_count=count.astype(jnp.int32))

    def select_rank(
        self, stiffness: Array, width: Array, gradient_cost: float
    ) -> tuple[Self, Array]:
        """Keep the blocks that make a trajectory cheapest. Also return the width that remains.

        `stiffness` is the sum of the fourth powers of the whitened frequencies, whose fourth root
        sets the step size. `width` is the whitened standard deviation that sets the duration.
        """
        stretches = jnp.pad(self._stretches, ((0, 1), (0, 0)), constant_values=1)
        excess = jnp.maximum(jnp.stack([stretches**-4, stretches**4]) - 1, 0).sum(2)
        added_stiffness, added_width = lax.cumsum(excess, 1, reverse=True)
        widths = (width**4 + added_width / len(self.mean)) ** 0.25
        block_cost = stretches.shape[1] * len(self.mean) / 16
        costs = (gradient_cost + block_cost * np.arange(len(stretches))).astype(width.dtype)
        count = jnp.argmin(costs * widths * (stiffness + added_stiffness) ** 0.25)
        return self.keep_blocks(count), widths[count]

    def update_directions(self, positions: Array, gradients: Array, is_coupled: Any) -> Self:
        """Correct L by the directions in which the whitened draws are not isotropic.

        Most columns choose the directions. The last quarter, which must come from other chains,
        measure the stretches, so a direction that fits only noise gets none.
        """
        mask = jnp.broadcast_to(is_coupled, self.mean.shape).astype(self.mean.dtype)[:, None]
        both = self.whiten_position(positions), self.apply_transpose(gradients.T).T
        both = jnp.stack([mask * (each - each.mean(1, keepdims=True)) for each in both])  # type: ignore[assignment]
        training, held_out = jnp.split(both, [3 * positions.shape[1] // 4], 2)  # type: ignore[arg-type]
        vectors = _fit_eigenvectors(*training)
        x, gradient = vectors.T @ held_out[0], vectors.T @ held_out[1]
        logarithms = jnp.log(_compute_variance_ratio(x, gradient, 1.5)) / 2
        squared_correlation = jnp.sum(x * gradient, 1) ** 2 / (x**2).sum(1) / (gradient**2).sum(1)
        # 3.5 standard errors, if a third of the draws are independent.
        noise = 1.75 * jnp.sqrt(3 * (1 - jnp.nan_to_num(squared_correlation)).clip(0) / x.shape[1])
        is_clear = (abs(logarithms) > noise) & (jnp.sum(mask * vectors**2, 0) > 0.99)
        changes = jnp.where(is_clear & jnp.isfinite(logarithms), jnp.expm1(logarithms), 0)
        return self._compose_stretches(mask * jnp.nan_to_num(vectors), changes, mask)

    def _compose_stretches(self, vectors: Array, changes: Array, mask: Array) -> Self:
        """Multiply L by I + vectors diag(changes) vectors.T, and keep the largest corrections."""
        block_count, block_rank, _ = self._directions.shape
        rank = block_count * block_rank
        largest = jnp.argsort(-abs(jnp.log1p(changes)))[:rank]
        vectors, changes = vectors[:, largest], changes[largest]
        basis = jnp.linalg.qr(jnp.hstack([self._directions.reshape(rank, -1).T, vectors]))[0]
        product = self._stretch_vectors(basis + vectors * changes[None] @ (vectors.T @ basis), 1)
        rotation, values, _ = jnp.linalg.svd(basis.T @ product)
        order = jnp.argsort(-abs(jnp.log(values)))[:rank]
        padding = 0, rank - len(order)
        directions = jnp.pad((mask * (basis @ rotation[:, order])).T, (padding, (0, 0)))
        values = jnp.pad(values[order], padding, constant_values=1)
        is_kept = abs(jnp.log(values)) > _MIN_LOG_STRETCH
        stretches = jnp.where(is_kept, jnp.clip(values, 1 / _MAX_STRETCH, _MAX_STRETCH), 1)
        directions = jnp.where(is_kept[:, None], directions, 0)
        return dataclasses.replace(
            self,
            _directions=directions.reshape(self._directions.shape),
            _stretches=stretches.reshape(self._stretches.shape),
            block_count=-(-is_kept.sum(dtype=jnp.int32) // block_rank),
        )
