"""Preconditioned Crank-Nicolson steps for the Student-t with the chains' mean and covariance."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.kernels.tuning import adapt_degrees_of_freedom, adapt_step_size, estimate_joint_cost
from jaxino.protocols import Diffusion, Kernel, LiftedPoint, Observation, ProposalInfo, Target
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.streams import RandomStream


class StudentTParameters(NamedTuple):
    """`step_size` is in (0, 1], and at 1 a proposal is independent of the position."""

    step_size: Array
    degrees_of_freedom: Array


@pytree_dataclass
class StudentTDiffusion(Diffusion):
    """An Ornstein-Uhlenbeck step, given the scale of the Student-t as a mixture of Gaussians.

    Each step draws that scale given the position. One in five is shorter, which frees a chain from
    a region where the reference is too light. The cache holds z and |z|^2.
    """

    preconditioner: Any
    step_size: Array
    degrees_of_freedom: Array
    launch_count = 8

    def init_point(self, position: Array, level_slack: Array) -> LiftedPoint:
        whitened = self.preconditioner.whiten_position(position)
        return LiftedPoint(position, level_slack, (whitened, jnp.sum(whitened * whitened)))

    def draw_step_noise(self, stream: RandomStream) -> tuple[Array, Array, Array]:
        # One Marsaglia-Tsang trial for a Gamma variate. A rejection gives 0 and aborts the step,
        # which is exact because its probability does not depend on the position.
        shape = (self.degrees_of_freedom + len(self.preconditioner.mean)) / 2 - 1 / 3
        normal = stream.draw_normal(1)
        cube = (1 + normal / jnp.sqrt(9 * shape)) ** 3
        is_valid = -stream.draw_exponential(2) < normal**2 / 2 + shape * (1 - cube + jnp.log(cube))
        size = self.step_size * jnp.minimum(0.3 + 3.5 * stream.draw_uniform(3), 1)
        gamma = jnp.where(is_valid, shape * cube, 0)
        return stream.draw_exponential(0), gamma, jnp.log1p(-(size**2)) / 4

    def begin_step(self, point: LiftedPoint, step: Array, noise: Any) -> tuple[LiftedPoint, Any]:
        level_slack, gamma, log_correlation = noise
        scale = jnp.sqrt((self.degrees_of_freedom - 2 + point.cache[1]) / (2 * gamma))
        auxiliary = jnp.where(gamma > 0, scale, 0), jnp.where(gamma > 0, log_correlation, 0)
        return point._replace(level_slack=level_slack), auxiliary

    def draw_proposal_noise(self, stream: RandomStream) -> Array:
        return stream.draw_normal(0, len(self.preconditioner.mean))

    def propose_point(self, point: LiftedPoint, auxiliary: Any, noise: Any, half_steps: int) -> Any:
        (whitened, radius), (scale, log_correlation) = point.cache, auxiliary
        noise_weight = jnp.sqrt(-jnp.expm1(2 * half_steps * log_correlation))
        change = jnp.expm1(half_steps * log_correlation) * whitened + noise_weight * scale * noise
        whitened, degrees = whitened + change, self.degrees_of_freedom
        new_radius = jnp.sum(whitened * whitened)
        ratio = (degrees - 2 + new_radius) / (degrees - 2 + radius)
        level_slack = point.level_slack + (degrees + len(whitened)) / 2 * jnp.log(ratio)
        # Stepping from the position itself keeps rounding from carrying it out of a thin domain.
        position = point.position + self.preconditioner.apply_factor(change)
        return LiftedPoint(position, level_slack, (whitened, new_radius)), ProposalInfo(scale == 0)


class StudentTCrankNicolson(Kernel):
    uses_covariance = True

    def init_parameters(self, target: Target, position: Array) -> StudentTParameters:
        return StudentTParameters(jnp.array(0.5, position.dtype), jnp.array(12, position.dtype))

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Diffusion:
        return StudentTDiffusion(preconditioner, *parameters)

    def adapt_parameters(self, target: Target, parameters: Any, observation: Observation) -> Any:
        step_size = adapt_step_size(parameters.step_size, observation, 0.2, maximum=1)
        degrees = adapt_degrees_of_freedom(parameters.degrees_of_freedom, observation)
        return StudentTParameters(step_size, degrees)

    def estimate_cost(self, target: Target, parameters: Any) -> float:
        return estimate_joint_cost(target, StudentTDiffusion.launch_count)
