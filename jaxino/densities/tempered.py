"""The densities between a Gaussian and a target, along which integrals anneal."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxino.protocols import Density, Preconditioner, Target
from jaxino.utils.pytrees import pytree_dataclass


@pytree_dataclass
class TemperedDensity(Density):
    """(1 - exponent) (V - offset) + exponent |z|^2 / 2, with z whitened by `gaussian`.

    A position may be followed by its z, which then spares a matrix product.
    """

    base: Target
    gaussian: Preconditioner
    exponent: Any = 0.0
    offset: Any = 0.0
    is_uniform, is_reparameterized, args = False, True, ()

    def compute_potential(self, position: Array) -> Array:
        size = len(self.gaussian.mean)
        position, whitened = position[:size], position[size:]
        reference = (
            jnp.sum(whitened**2) / 2
            if len(whitened)
            else self.gaussian.compute_gaussian_potential(position)
        )
        potential = self.base.compute_potential(position) - self.offset
        return (1 - self.exponent) * potential + self.exponent * reference

    def get_quadratic_form(self) -> None:
        return None

    def estimate_cost(self) -> tuple[float, int]:
        return self.base.estimate_cost(), self.base.density.estimate_cost()[1]

    def estimate_gradient_cost(self) -> tuple[float, int]:
        return self.base.estimate_gradient_cost(), self.base.density.estimate_gradient_cost()[1]
