"""All of R^d, in the user's own coordinates. A predicate is part of the density."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxino.domains.flow import Flow
from jaxino.protocols import Domain, DomainShape, Drift, Preconditioner
from jaxino.utils.platforms import add_cpu_barrier
from jaxino.utils.pytrees import pytree_dataclass, static_field


@pytree_dataclass
class HarmonicDrift(Drift):
    """The rotation of phase space around `mean`: the reference has the preconditioner's moments."""

    mean: Array

    def compute_acceleration(self, position: Array) -> Array:
        return self.mean - position

    def advance_state(self, position: Array, velocity: Array, time: Array) -> tuple:
        # Adding a change keeps the digits of a position that is far from the origin.
        sine, versine, offset = jnp.sin(time), 2 * jnp.sin(time / 2) ** 2, position - self.mean
        sine, versine = add_cpu_barrier((sine, versine))  # or XLA computes them for each coordinate
        position += sine * velocity - versine * offset
        return position, velocity - (sine * offset + versine * velocity), 0


@pytree_dataclass
class Unconstrained(Domain):
    dimension: int = static_field()
    is_constrained, axis_rows = False, None

    def get_shape(self) -> DomainShape:
        return DomainShape(self.dimension)

    def contains_position(self, position: Array) -> bool:
        return True

    def compute_slack(self, position: Array) -> Array:
        return position[:0]

    def compute_normal_velocities(self, directions: Array) -> Array:
        return directions[:, :0]

    def build_flow(self, preconditioner: Preconditioner, reference: Any, limit: Array) -> Flow:
        return Flow(preconditioner, reference)

    def build_drift(self, preconditioner: Preconditioner, limit: Array) -> Drift:
        return HarmonicDrift(preconditioner.mean)

    def build_axes(self, preconditioner: Preconditioner) -> Array:
        norms = jnp.linalg.norm(preconditioner.build_matrices()[1], axis=0, keepdims=True)
        return jnp.eye(self.dimension, dtype=norms.dtype) / norms

    def transform_to_user(self, points: Any) -> Any:
        return points

    def transform_directions(self, columns: Any) -> Any:
        return columns

    def standardize_positions(self, preconditioner: Preconditioner, positions: Array) -> Array:
        return (positions - preconditioner.mean[:, None]) / preconditioner.compute_scales()[:, None]
