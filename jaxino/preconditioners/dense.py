"""A dense preconditioner, estimated from the chains' covariance."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from jaxino.protocols import Preconditioner
from jaxino.utils.arrays import get_namespace, get_scale_limits
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.reductions import average_chains, average_devices, count_chains


def _multiply_matrix(matrix: Array, vectors: Array) -> Array:
    return matrix @ vectors


@pytree_dataclass
class DensePreconditioner(Preconditioner):
    """Stores L and its inverse. `update_estimate` requires L to be lower triangular."""

    mean: Array
    _factor: Array
    _inverse: Array

    @classmethod
    def build_identity(cls, mean: Array) -> Self:
        identity = jnp.eye(len(mean), dtype=mean.dtype)
        return cls(mean, identity, identity)

    def apply_factor(self, vectors: Array) -> Array:
        return self._factor @ vectors

    def apply_transpose(self, rows: Array) -> Array:
        return rows @ self._factor

    def apply_inverse(self, vectors: Array) -> Array:
        return self._inverse @ vectors

    def build_covariance_product(self) -> Callable[[Array], Array]:
        return Partial(_multiply_matrix, self._factor @ self._factor.T)

    def build_matrices(self) -> tuple[Array, Array]:
        return self._factor, self._inverse

    def compute_scales(self) -> Array:
        return get_namespace(self).linalg.norm(self._factor, axis=1)

    def compute_relative_float_spacing(self) -> Array:
        dtype = self.mean.dtype
        spacing = jnp.finfo(dtype).eps * (abs(self.mean) + self.compute_scales())
        scaled = self._inverse * (spacing + get_scale_limits(dtype)[0])[None]
        return get_namespace(self).linalg.norm(scaled, axis=1)

    def compute_log_determinant(self) -> float:
        return float(np.linalg.slogdet(np.asarray(self._factor, np.float64))[1])

    def scale_factor(self, scale: Any) -> Self:
        return type(self)(self.mean, self._factor * scale, self._inverse / scale)

    def update_estimate(self, positions: Array, rate: Array, axis_name: str | None) -> Self:
        """Return an estimate a fraction `rate` of the way to the moments of `positions`."""
        # The covariance is formed in whitened coordinates, where it is well conditioned.
        (dimension, local_count), chain_count = positions.shape, count_chains(positions, axis_name)
        whitened = self.whiten_position(positions)
        shift = average_chains(whitened, axis_name)
        whitened = whitened - shift[:, None]
        variance = average_chains(whitened**2, axis_name) * chain_count / (chain_count - 1)
        standard = whitened * lax.rsqrt(variance + 1e-12)[:, None]
        identity = jnp.eye(dimension, dtype=whitened.dtype)

        def correlate_rows(rows: Array) -> Array:
            return average_devices(rows @ standard.T, axis_name) / local_count * (1 - identity)

        correlation, weight = correlate_rows(standard), rate
        if chain_count < 4 * dimension:
            # With so few chains, keep only what exceeds the difference between two halves of them.
            sign = (1 - 2 * (jnp.arange(local_count) % 2)).astype(whitened.dtype)
            noise = correlate_rows(standard * sign[None])
            signal = 1 - jnp.sum(noise**2) / (jnp.sum(correlation**2) + 1e-12)
            minimum = max(chain_count / (2 * dimension) - 1, 0)
            weight = jnp.minimum(rate, jnp.maximum(signal, minimum))

        # Below the float spacing, steps would round to zero and the estimate could never recover.
        scales = jnp.sqrt(1 + rate * (variance - 1))
        scales = jnp.maximum(scales, self.compute_relative_float_spacing())
        cholesky = lax.linalg.cholesky(identity + weight * correlation, symmetrize_input=False)
        factor = self.apply_factor(scales[:, None] * cholesky)
        mean = self.mean + self.apply_factor(rate * shift)
        return type(self)(mean, factor, solve_triangular(factor, identity, lower=True))
