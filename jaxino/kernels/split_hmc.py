"""Split HMC (Shahbaba et al., 2014), in the drift-kick-drift order of Casas et al. (2022).

A drift is the exact motion of a reference in the domain, and a kick applies the rest of V's
gradient. Any kick that depends on the position alone preserves volume and is reversible, and the
backward step tests V itself. So a wrong gradient lowers the acceptance rate, and biases nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.kernels.reflective_hmc import TrajectoryDiffusion, fit_max_reflections
from jaxino.kernels.tuning import estimate_launch_cost
from jaxino.protocols import (
    Diffusion,
    Drift,
    Kernel,
    LiftedPoint,
    Observation,
    ProposalInfo,
    Target,
)
from jaxino.utils.arrays import get_namespace
from jaxino.utils.loops import get_block_size, repeat_padded
from jaxino.utils.pytrees import pytree_dataclass, static_field
from jaxino.utils.streams import RandomStream

DURATION = 1.55  # in standard deviations: about a quarter period, which decorrelates x and x^2
MAX_STEP_SIZE = 2.4
_DURATION_JITTER = 0.4
_BILLIARD_LENGTH = 1.6  # relative to `duration`
_GOLDEN_RATIO_BITS = np.uint32(0x9E3779B9)
_LAUNCHES_PER_KICK = 8
_SYNCHRONISATION_COST = 2e4  # a costlier gradient makes a GPU's synchronisations negligible


class SplitParameters(NamedTuple):
    """The tuning of trajectories, in whitened units.

    Attributes:
        duration: The mean length. A trajectory is shorter if that would exceed `max_kicks`.
        max_reflections: In one drift on a polytope.
        energy_tolerance: An error in energy that is accepted outright. It makes the kernel inexact,
            so it is 0 except at the start of warm-up.
    """

    step_size: Array
    duration: Array
    max_kicks: Array
    max_reflections: Array
    energy_tolerance: Array

    def count_mean_kicks(self) -> Any:
        xp, limit = get_namespace(self), self.max_kicks.astype(self.duration.dtype)
        return xp.minimum(xp.maximum(self.duration / self.step_size + 0.5, 1), limit)


@pytree_dataclass
class SplitDiffusion(Diffusion):
    """A trajectory from a Gaussian velocity.

    Its number of kicks follows the step's index, so that all chains share it. One chain in eight
    takes shorter steps, which frees it from a region that is too steep for the usual ones.
    """

    metric: Any
    multiply_covariance: Callable[[Array], Array]
    drift: Drift
    parameters: SplitParameters
    block_size: int = static_field()
    dimension: int = static_field()
    target: Any = None
    launch_count = 32

    def bind_target(self, target: Target) -> Self:
        return dataclasses.replace(self, target=target)

    def draw_step_noise(self, stream: RandomStream) -> tuple[Array, Array]:
        return stream.draw_exponential(0), jnp.minimum(8 * stream.draw_uniform(1), 1)

    def begin_step(self, point: LiftedPoint, step: Array, noise: Any) -> tuple[LiftedPoint, Any]:
        step_size, duration, max_kicks, _, tolerance = self.parameters
        phase = (step * _GOLDEN_RATIO_BITS >> 8).astype(duration.dtype) / 2**23 - 1
        duration *= 1 + _DURATION_JITTER * phase
        count = jnp.minimum(jnp.ceil(duration / step_size), max_kicks.astype(duration.dtype))
        count = jnp.ceil(jnp.maximum(count, 1) / self.block_size) * self.block_size
        time = jnp.minimum(duration / count, step_size) * noise[1]
        return point._replace(level_slack=noise[0] + tolerance), (count.astype(jnp.int32), time)

    def draw_proposal_noise(self, stream: RandomStream) -> Array:
        return stream.draw_normal(0, self.dimension)

    def propose_point(self, point: LiftedPoint, auxiliary: Any, noise: Any, half_steps: int) -> Any:
        count, time = auxiliary

        def apply_drift(state: tuple, time: Array) -> tuple:
            position, velocity, reflections = self.drift.advance_state(state[0], state[1], time)
            return position, velocity, jnp.maximum(state[2], reflections)

        def apply_drift_and_kick(index: Array, state: tuple) -> tuple:
            position, velocity, reflections = apply_drift(
                state, jnp.where(index > 0, time, time / 2)
            )
            force = self.multiply_covariance(self.target.compute_gradient(position))
            velocity -= time * (force + self.drift.compute_acceleration(position))
            return position, velocity, reflections

        state = point.position, self.metric.apply_factor(noise), jnp.zeros_like(time)
        if self.target.domain.has_own_metric:  # it projects the noise
            noise = self.metric.apply_inverse(state[1])
        state = repeat_padded(apply_drift_and_kick, count, state, self.block_size)
        position, velocity, reflections = apply_drift(state, time / 2)
        momentum = self.metric.apply_inverse(velocity)
        level_slack = point.level_slack + jnp.sum((noise - momentum) * (noise + momentum)) / 2
        # A level that is not finite rejects the trial, so V need not see a diverged position.
        position = jnp.where(jnp.isfinite(level_slack), position, point.position)
        return LiftedPoint(position, level_slack), ProposalInfo(False, reflections)


def get_target_acceptance(parameters: SplitParameters) -> Array:
    """A lower rate pays for the longest trajectories, whose error comes from crossing kinks."""
    return 0.84 - 0.03 * jnp.minimum(jnp.log2(parameters.count_mean_kicks()), 7)


class SplitHMC(Kernel):
    max_trials = 1  # a trajectory is not reversible for a fixed reference

    def __init__(self, min_step_size: float) -> None:
        """Beside other kernels, a high minimum lets it recover quickly from a poor start."""
        self.min_step_size = min_step_size

    def init_parameters(self, target: Target, position: Array) -> SplitParameters:
        one, dimension = jnp.ones((), position.dtype), len(position)
        reflections = 4 + target.domain.get_shape().facet_count // 4
        limits = jnp.int32(16 + 4 * math.isqrt(dimension)), jnp.int32(reflections)
        return SplitParameters(0.4 * one, DURATION * one, *limits, 0 * one)

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Diffusion:
        if target.density.is_uniform and target.domain.has_own_metric:  # there is nothing to kick
            flow = target.domain.build_flow(preconditioner, None, parameters.max_reflections)
            return TrajectoryDiffusion(flow, parameters.duration * _BILLIARD_LENGTH / 2)
        drift = target.domain.build_drift(preconditioner, parameters.max_reflections)
        is_cheap = target.estimate_gradient_cost() < _SYNCHRONISATION_COST
        is_cheap &= not target.domain.get_shape().facet_count  # a drift has a loop of its own there
        block_size = get_block_size(_LAUNCHES_PER_KICK) if is_cheap else 1
        metric, dimension = target.domain.build_metric(preconditioner), len(preconditioner.mean)
        return SplitDiffusion(
            metric, metric.build_covariance_product(), drift, parameters, block_size, dimension
        )

    def adapt_parameters(self, target: Target, parameters: Any, seen: Observation) -> Any:
        error = jnp.where(seen.did_run, seen.acceptance_rate - get_target_acceptance(parameters), 0)
        step_size = parameters.step_size * jnp.exp((0.4 + 2 * seen.learning_rate) * error)
        step_size = jnp.clip(step_size, self.min_step_size, MAX_STEP_SIZE)
        limit = parameters.max_reflections
        if target.domain.get_shape().facet_count:
            fitted = 1 + fit_max_reflections(seen.info, len(seen.positions), seen.axis_name)
            limit = jnp.where(seen.did_run, fitted, limit)
        return parameters._replace(step_size=step_size, max_reflections=limit)

    def estimate_cost(self, target: Target, parameters: Any) -> Any:
        dimension, _, row_count, facet_count = target.domain.get_shape()
        kick_cost = target.estimate_gradient_cost() + dimension * (0.3 + min(dimension, 100) / 100)
        reflections = (1 + parameters.max_reflections).astype(parameters.duration.dtype)
        kick_cost += facet_count * (dimension / 10 + 0.5 * reflections)
        kick_cost += estimate_launch_cost(_LAUNCHES_PER_KICK)
        trial_cost = (
            20
            + target.estimate_cost()
            + dimension * (6 + min(dimension, 100) / 20 + row_count / 40)
        )
        return trial_cost + kick_cost * parameters.count_mean_kicks()
