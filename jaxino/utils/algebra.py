"""Affine maps and quadratic forms, on NumPy or JAX arrays."""

from typing import Any, NamedTuple


class AffineTransform(NamedTuple):
    """The map from u to shift + basis @ u. `residual` is what rounding removed from `shift`."""

    shift: Any
    basis: Any
    residual: Any = None

    def apply(self, points: Any) -> Any:
        """Map points whose coordinates are on the last axis."""
        mapped, shape = points @ self.basis.T, (1,) * (points.ndim - 1) + (-1,)
        if self.residual is not None:
            mapped += self.residual.reshape(shape)
        mapped += self.shift.reshape(shape)
        return mapped


class QuadraticForm(NamedTuple):
    """The function |precision_factor @ (x - centre)|^2 / 2 + linear_term @ x.

    `precision_factor` has shape (k, n), with k = 0 for a linear function. A `centre` of None is 0.
    """

    precision_factor: Any
    centre: Any
    linear_term: Any

    def _whiten(self, position: Any) -> Any:
        return self.precision_factor @ (position if self.centre is None else position - self.centre)

    def compute_value(self, position: Any) -> Any:
        return (self._whiten(position) ** 2).sum() / 2 + self.linear_term @ position

    def compute_gradient(self, position: Any) -> Any:
        return self.precision_factor.T @ self._whiten(position) + self.linear_term
