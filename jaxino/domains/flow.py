"""The exact Hamiltonian flow of a flat or Gaussian reference, in whitened coordinates z."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.ops.reflections import compute_sine
from jaxino.protocols import Preconditioner, ProposalInfo
from jaxino.utils.pytrees import pytree_dataclass


class GaussianReference(NamedTuple):
    """The measure exp(-R), with R = precision |z|^2 / 2 + linear_term @ z."""

    precision: Array
    linear_term: Array


@pytree_dataclass
class Flow:
    """The solution of z'' = -grad R, which is a straight line if `reference` is None."""

    preconditioner: Preconditioner
    reference: GaussianReference | None

    def compute_reflections(self, position: Array, velocity: Array, duration: Array) -> tuple:
        """Return the reflections' effect on the final z, the time remaining, and their count."""
        return 0, jnp.zeros_like(duration), jnp.zeros_like(duration)

    def integrate_trajectory(self, position: Array, velocity: Array, duration: Array) -> Any:
        """Return the end position, the change in R, and a `ProposalInfo`.

        `duration` is measured as in `ops.reflections`. A trajectory that exceeds the reflection
        limit returns its start. Its reverse needs as many reflections, so that is reversible.
        """
        # The motion is linear, so the end is that of the free flow plus the effect of each impulse.
        reflected, remaining, count = self.compute_reflections(position, velocity, duration)
        sine = compute_sine(self.reference and self.reference.precision, duration)
        change, reference_change = sine * velocity - reflected, jnp.zeros_like(remaining)
        if self.reference is not None:
            precision, linear_term = self.reference
            gradient = precision * self.preconditioner.whiten_position(position) + linear_term
            change -= sine * duration * gradient
            reference_change = jnp.sum(change * (gradient + precision * change / 2))
        info = ProposalInfo.from_trajectory(duration, remaining, count)
        end = position + self.preconditioner.apply_factor(change)
        return (
            jnp.where(info.is_aborted, position, end),
            jnp.where(info.is_aborted, 0, reference_change),
            info,
        )
