"""Exact HMC for a Gaussian reference, with reflections; the billiard walk if the target is flat."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.domains.flow import Flow, GaussianReference
from jaxino.kernels.tuning import adapt_degrees_of_freedom, adapt_step_size, estimate_joint_cost
from jaxino.preconditioners.dense import DensePreconditioner
from jaxino.protocols import Diffusion, Kernel, KernelInfo, LiftedPoint, Observation, Target
from jaxino.utils.batching import vmap_last
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.reductions import average_chains, average_devices
from jaxino.utils.streams import RandomStream

_TRAJECTORY_LENGTH = 2.5  # in standard deviations of the target
_DIFFERENCE_STEP = 0.02  # likewise


class ReflectiveParameters(NamedTuple):
    """The tuning of trajectories.

    Attributes:
        step_size: Their length, as a fraction of the maximum.
        hessian, gradient: A quadratic fitted to V, at the preconditioner's mean. None if V is flat.
        degrees_of_freedom: Of a Student-t fitted to the chains. None if V is flat or quadratic.
    """

    step_size: Array
    max_reflections: Array
    hessian: Any = None
    gradient: Any = None
    degrees_of_freedom: Any = None


@pytree_dataclass
class TrajectoryDiffusion(Diffusion):
    """A trajectory of `flow` from a Gaussian velocity.

    Each step shortens `duration` at random: by 20% to 80% at a `length_jitter` of 1. Short
    trajectories free a chain from a tail in which the reference is too light.
    """

    flow: Flow
    duration: Array
    length_jitter: Array | None = None
    launch_count = 16

    def draw_step_noise(self, stream: RandomStream) -> tuple[Array, Any]:
        jitter = self.length_jitter
        fraction = None if jitter is None else 1 - jitter * (0.2 + 0.6 * stream.draw_uniform(1))
        return stream.draw_exponential(0), fraction

    def begin_step(self, point: LiftedPoint, step: Array, noise: Any) -> tuple[LiftedPoint, Any]:
        return point._replace(level_slack=noise[0]), noise[1]

    def draw_proposal_noise(self, stream: RandomStream) -> Array:
        return stream.draw_normal(0, len(self.flow.preconditioner.mean))

    def propose_point(self, point: LiftedPoint, fraction: Any, noise: Any, half_steps: int) -> Any:
        duration = self.duration * (half_steps / 2) ** 0.5 * (1 if fraction is None else fraction)
        position, change, info = self.flow.integrate_trajectory(point.position, noise, duration)
        return LiftedPoint(position, point.level_slack + change), info


def fit_max_reflections(info: KernelInfo, dimension: int, axis_name: str | None) -> Array:
    """Return mean + 2 sd + 1 of the reflections per trajectory, clipped to [1, 100 + 40 d]."""
    count = average_chains(info.trials.astype(info.reflections.dtype), axis_name)
    mean = average_chains(info.reflections, axis_name) / count
    variance = average_chains(info.squared_reflections, axis_name) / count - mean**2
    limit = mean + 2 * jnp.sqrt(jnp.maximum(variance, 0)) + 1
    return jnp.clip(limit, 1, 100 + 40 * dimension).astype(jnp.int32)


def _expand_quadratic_form(target: Target, centre: Array) -> tuple[Array, Array]:
    """Return V's Hessian and its gradient at `centre` if V is a known quadratic, or else zeros."""
    if (form := target.density.get_quadratic_form()) is None:
        return jnp.zeros((len(centre),) * 2, centre.dtype), jnp.zeros_like(centre)
    factor = form.precision_factor
    return factor.T @ factor, form.linear_term + (factor @ centre) @ factor


def _compute_differences(target: Target, seen: Observation) -> Array:
    """Return V's gradient in whitened coordinates, by a difference towards the mean along each."""
    factor, _ = seen.preconditioner.build_matrices()
    steps = jnp.where(seen.preconditioner.whiten_position(seen.positions) > 0, -1, 1)
    steps, evaluate = (
        _DIFFERENCE_STEP * steps.astype(factor.dtype),
        vmap_last(target.compute_potential),
    )
    shifted = lax.map(lambda a: evaluate(seen.positions + jnp.outer(*a)), (factor.T, steps))
    differences = (shifted - evaluate(seen.positions)[None]) / steps
    return jnp.where(jnp.isfinite(differences), differences, 0)


def _fit_quadratic(gradients: Array, parameters: Any, seen: Observation) -> tuple[Array, Array]:
    """Correct the Hessian and gradient by regressing the whitened `gradients` on the position."""
    mean, positions, axis_name = seen.preconditioner.mean, seen.positions, seen.axis_name
    (factor, inverse), hessian = seen.preconditioner.build_matrices(), parameters.hessian
    gradient = parameters.gradient + hessian @ (mean - seen.previous_preconditioner.mean)
    predicted = gradient[:, None] + hessian @ (positions - mean[:, None])
    residual = gradients - factor.T @ predicted
    whitened = seen.preconditioner.whiten_position(positions)
    whitened_mean, residual_mean = (average_chains(a, axis_name) for a in (whitened, residual))
    whitened = whitened - whitened_mean[:, None]

    dimension, chain_count = whitened.shape
    covariance = average_devices(whitened @ whitened.T, axis_name) / chain_count
    ridge = 0.01 * jnp.eye(dimension, dtype=whitened.dtype)
    cross = average_devices(whitened @ residual.T, axis_name) / chain_count
    change = jax.scipy.linalg.solve(covariance + ridge, cross, assume_a="pos")
    change = (change + change.T) / 2
    hessian += seen.learning_rate * inverse.T @ change @ inverse
    gradient += seen.learning_rate * (residual_mean - change @ whitened_mean) @ inverse
    is_finite = jnp.isfinite(hessian).all() & jnp.isfinite(gradient).all()
    return jnp.where(is_finite, hessian, 0), jnp.where(is_finite, gradient, 0)


class ReflectiveHMC(Kernel):
    uses_quadratic_form = True

    def __init__(self, may_differentiate: bool = True) -> None:
        self.may_differentiate = may_differentiate

    def init_parameters(self, target: Target, position: Array) -> ReflectiveParameters:
        one, max_reflections = jnp.ones((), position.dtype), jnp.int32(8 + len(position) // 2)
        if target.density.is_uniform:
            return ReflectiveParameters(one, max_reflections)
        degrees = 12 * one if target.density.get_quadratic_form() is None else None
        hessian, gradient = _expand_quadratic_form(target, position)
        return ReflectiveParameters(one, max_reflections, hessian, gradient, degrees)

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Diffusion:
        step_size, max_reflections, hessian, gradient, degrees = parameters
        if hessian is None:
            flow = target.domain.build_flow(preconditioner, None, max_reflections)
            return TrajectoryDiffusion(flow, step_size * _TRAJECTORY_LENGTH / 2)

        # The reference has V's Hessian, or a little of the chains' precision where V is flatter.
        # It oscillates with unit frequency, for at most a quarter period.
        (factor, inverse), dimension = preconditioner.build_matrices(), len(gradient)
        eigenvalues, vectors = jnp.linalg.eigh(factor.T @ hessian @ factor)
        frequencies = jnp.sqrt(jnp.maximum(eigenvalues, min(0.1, 0.3 / math.sqrt(dimension))))
        factor = factor @ (vectors / frequencies[None])
        inverse = (vectors * frequencies[None]).T @ inverse
        reference = GaussianReference(jnp.ones_like(step_size), gradient @ factor)
        preconditioner = DensePreconditioner(preconditioner.mean, factor, inverse)
        flow = target.domain.build_flow(preconditioner, reference, max_reflections)
        time = step_size * jnp.minimum(_TRAJECTORY_LENGTH * jnp.max(frequencies), math.pi / 2)
        if degrees is None:
            return TrajectoryDiffusion(flow, jnp.tan(time / 2))
        excess = (8 + 2 * dimension) / (degrees - 4) - 1  # of the tails over the reference's
        return TrajectoryDiffusion(flow, jnp.tan(time / 2), jnp.clip(excess, 0, 1))

    def adapt_parameters(self, target: Target, parameters: Any, seen: Observation) -> Any:
        step_size = adapt_step_size(parameters.step_size, seen, 0.5, maximum=1)
        fitted = fit_max_reflections(seen.info, len(seen.positions), seen.axis_name)
        common = step_size, jnp.where(seen.did_run, fitted, parameters.max_reflections)
        if parameters.hessian is None:
            return ReflectiveParameters(*common)
        if parameters.degrees_of_freedom is None:
            quadratic = _expand_quadratic_form(target, seen.preconditioner.mean)
            return ReflectiveParameters(*common, *quadratic)
        degrees = adapt_degrees_of_freedom(parameters.degrees_of_freedom, seen)
        if self.may_differentiate and target.estimate_gradient_cost() < math.inf:
            gradients = jax.vmap(target.compute_gradient, -1)(seen.positions)
            gradients = seen.preconditioner.apply_transpose(gradients).T
        else:
            gradients = _compute_differences(target, seen)
        return ReflectiveParameters(*common, *_fit_quadratic(gradients, parameters, seen), degrees)

    def estimate_cost(self, target: Target, parameters: Any) -> Any:
        dimension, _, row_count, facet_count = target.domain.get_shape()
        reflection_cost = 10 + facet_count * (0.35 if target.density.is_uniform else 0.8)
        iterations = (1 + parameters.max_reflections).astype(parameters.step_size.dtype)
        cost = (row_count + 3 * facet_count) * dimension / 40 + reflection_cost * iterations
        return estimate_joint_cost(target, TrajectoryDiffusion.launch_count) + cost
