"""The step of Kook and Vempala's papers: Gaussian in x and in t, where the level is d t."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.kernels.tuning import adapt_step_size, estimate_joint_cost
from jaxino.protocols import Diffusion, Kernel, LiftedPoint, Observation, ProposalInfo, Target
from jaxino.utils.pytrees import pytree_dataclass, static_field
from jaxino.utils.streams import RandomStream


class LiftedParameters(NamedTuple):
    """`step_size` is d sqrt(h), for the papers' variance h."""

    step_size: Array


@pytree_dataclass
class LiftedDiffusion(Diffusion):
    """Gaussian half-steps of variance h, reversible for exp(-d t) given a drift of -d h / 2 in t.

    The papers put the drift of both half-steps into the backward one, which only shifts the forward
    point. `factor` maps a step in their coordinates to x. Unless `is_lifted`, t is constant.
    """

    variance: Array
    dimension: int = static_field()
    is_lifted: bool = static_field(default=True)
    factor: Array | None = None
    launch_count = 4

    def begin_step(self, point: LiftedPoint, step: Array, noise: Any) -> tuple[LiftedPoint, Any]:
        return point, ()

    def draw_proposal_noise(self, stream: RandomStream) -> tuple[Array, Array]:
        return stream.draw_normal(0, self.dimension), stream.draw_normal(1)

    def propose_point(self, point: LiftedPoint, auxiliary: Any, noise: Any, half_steps: int) -> Any:
        variance, level_slack = half_steps * self.variance, point.level_slack
        direction = noise[0] if self.factor is None else self.factor @ noise[0]
        if self.is_lifted:
            t_change = jnp.sqrt(variance) * noise[1] - self.dimension * variance / 2
            level_slack += self.dimension * t_change
        position = point.position + jnp.sqrt(variance) * direction
        return LiftedPoint(position, level_slack), ProposalInfo()


class LiftedProximal(Kernel):
    is_exclusive = True

    def init_parameters(self, target: Target, position: Array) -> LiftedParameters:
        return LiftedParameters(jnp.array(0.5, position.dtype))

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Diffusion:
        # Whitened coordinates divided by sqrt(d) have the scale that the papers require.
        dimension, is_lifted = len(preconditioner.mean), not target.density.is_uniform
        factor = math.sqrt(dimension) * preconditioner.build_matrices()[0]
        variance = (parameters.step_size / dimension) ** 2
        return LiftedDiffusion(variance, dimension, is_lifted, factor)

    def adapt_parameters(self, target: Target, parameters: Any, observation: Observation) -> Any:
        rate = 0.25 if target.density.is_uniform else 0.15
        return LiftedParameters(adapt_step_size(parameters.step_size, observation, rate, maximum=4))

    def estimate_cost(self, target: Target, parameters: Any) -> float:
        dimension, _, row_count, _ = target.domain.get_shape()
        cost = estimate_joint_cost(target, LiftedDiffusion.launch_count)
        return cost + row_count * dimension / 40
