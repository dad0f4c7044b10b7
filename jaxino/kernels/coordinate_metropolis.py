"""Metropolis steps along one direction at a time. The reference is flat."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.kernels.tuning import adapt_step_size, estimate_launch_cost
from jaxino.protocols import Diffusion, Kernel, LiftedPoint, Observation, ProposalInfo, Target
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.streams import RandomStream


class CoordinateParameters(NamedTuple):
    """Step sizes along the preconditioner's columns and along the user's axes, and which to use."""

    step_sizes: Array
    use_axes: Array


@pytree_dataclass
class CoordinateDiffusion(Diffusion):
    """A symmetric step along each row of `directions` in turn."""

    directions: Array

    def draw_proposal_noise(self, stream: RandomStream) -> Array:
        # A density that rises away from zero wastes fewer evaluations on tiny steps.
        signed = 2 * stream.draw_uniform(0) - 1
        return signed / jnp.sqrt(jnp.abs(signed))

    def propose_point(self, point: LiftedPoint, step: Array, noise: Any, half_steps: int) -> Any:
        change = noise * (half_steps / 2) ** 0.5 * self.directions[step % len(self.directions)]
        return point._replace(position=point.position + change), ProposalInfo()


class CoordinateMetropolis(Kernel):
    block_size = 8

    def init_parameters(self, target: Target, position: Array) -> CoordinateParameters:
        return CoordinateParameters(jnp.full(2, 2, position.dtype), jnp.array(False))

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Any:
        (column_size, axis_size), use_axes = parameters
        axes, columns = target.domain.build_axes(preconditioner), preconditioner.build_matrices()[0]
        return CoordinateDiffusion(jnp.where(use_axes, axis_size * axes, column_size * columns).T)

    def adapt_parameters(self, target: Target, parameters: Any, observation: Observation) -> Any:
        step_sizes = adapt_step_size(parameters.step_sizes, observation, 0.35, maximum=8)
        return parameters._replace(step_sizes=step_sizes)

    def estimate_cost(self, target: Target, parameters: Any) -> float:
        cost = 5 + target.estimate_cost() + 0.25 * target.domain.get_shape().dimension
        return cost + estimate_launch_cost(CoordinateDiffusion.launch_count)
