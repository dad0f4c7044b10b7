"""Gaussian cooling with the sampler's own kernels, in pure JAX.

The path is exp(-(1 - exponent) V - exponent R) on the domain, where R = |z|^2 / 2 in a Gaussian's
whitened coordinates z. So this reference exponent is 1 minus the inverse temperature. For a uniform
target, the path is a Gaussian whose precision falls to zero with the exponent.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.backends.threads import FAST_RUN_OPTIONS
from jaxino.densities.tempered import TemperedDensity
from jaxino.integration.weights import compute_moments
from jaxino.kernels.composition import EnsembleState, KernelParameters, StepCounters
from jaxino.kernels.reflective_hmc import ReflectiveParameters, fit_max_reflections
from jaxino.protocols import KernelInfo, LiftedPoint, Target
from jaxino.runtime.components import StaticConfig, select_components
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.batching import vmap_last
from jaxino.utils.streams import RandomStream

type StreamKey = tuple[Any, Any]  # two uniform uint32 scalars, new for each compiled call


class ScheduleSegment(NamedTuple):
    """`stage_count` equal decrements of the reference exponent, with one cycle after each.

    Attributes:
        first_cycle: The number of cycles that the chains have run before it.
        scale: The chains' standard deviation, in units of the warm-up's. The kernels are tuned to
            it once for the segment.
        max_reflections: Replaces the warm-up's. Chains near the Gaussian need far fewer.
        gap_centre: A constant near the chains' mean gap. It is subtracted from each gap, so that
            the accumulated log weights stay of order 1. The caller adds it back in float64.
    """

    start_exponent: Any
    end_exponent: Any
    stage_count: Any
    first_cycle: Any
    scale: Any
    max_reflections: Any
    gap_centre: Any = 0.0


class Batch(NamedTuple):
    """Weighted chains on the device, with the chains on the last axis.

    `gap` is R - V at `position`. A chain's log weight is `initial_log_weight`, from the proposal,
    plus `path_log_weight`, from annealing, plus a constant that the host keeps.
    """

    position: Array
    gap: Array
    initial_log_weight: Array
    path_log_weight: Array


def open_stream(stream_key: StreamKey, batch_size: int, dtype: Any) -> RandomStream:
    """Return the stream of one batch. `stream_key` is random already, so it is not hashed."""
    chain_keys = stream_key[0] ^ lax.iota(jnp.uint32, batch_size)
    return RandomStream(chain_keys, stream_key[1], jnp.uint32(0), dtype)


def replace_max_reflections(parameters: KernelParameters, limit: Any) -> KernelParameters:
    *coordinate, joint = parameters.kernels
    if isinstance(joint, ReflectiveParameters):
        joint = joint._replace(max_reflections=limit)
    return parameters._replace(kernels=(*coordinate, joint))


def _temper_parameters(parameters: Any, gaussian: Any, segment: ScheduleSegment) -> Any:
    """Return the target's parameters, adjusted to the midpoint of `segment`."""
    *coordinate, joint = replace_max_reflections(parameters, segment.max_reflections).kernels
    if isinstance(joint, ReflectiveParameters):
        exponent = (segment.start_exponent + segment.end_exponent) / 2
        _, inverse = gaussian.build_matrices()
        hessian, gradient = (0, 0 * gaussian.mean) if joint.hessian is None else joint[2:4]
        hessian = (1 - exponent) * hessian + exponent * inverse.T @ inverse
        joint = joint._replace(hessian=hessian, gradient=(1 - exponent) * gradient)
    preconditioner = parameters.preconditioner.scale_factor(segment.scale)
    return parameters._replace(preconditioner=preconditioner, kernels=(*coordinate, joint))


class _StackedDiffusion:
    """A coordinate diffusion on x and z together, which keeps a matrix product out of each step."""

    def __init__(self, diffusion: Any, gaussian: Any) -> None:
        directions = diffusion.directions
        stacked = jnp.hstack([directions, gaussian.apply_inverse(directions.T).T])
        self._diffusion = dataclasses.replace(diffusion, directions=stacked)
        self._gaussian = gaussian

    def __getattr__(self, name: str) -> Any:
        return getattr(self._diffusion, name)

    def bind_target(self, target: Target) -> "_StackedDiffusion":
        return self

    def init_point(self, position: Array, level_slack: Array) -> LiftedPoint:
        stacked = jnp.concatenate([position, self._gaussian.whiten_position(position)])
        return self._diffusion.init_point(position, level_slack)._replace(position=stacked)

    def get_position(self, point: LiftedPoint) -> Array:
        return point.position[: len(self._gaussian.mean)]


@partial(jax.jit, compiler_options=FAST_RUN_OPTIONS)
@enable_full_precision()
def anneal_batch(
    target: Target,
    parameters: KernelParameters,
    proposal_scale: Array,
    segment: ScheduleSegment,
    stream_key: StreamKey,
    batch: Batch,
) -> tuple[Batch, Array, Array]:
    """Take `batch` along `segment`. `parameters.potential_mean` is subtracted from V.

    Each decrement of the exponent multiplies a weight by the ratio of the two densities, and each
    kernel leaves the new density invariant. So the weights' mean is exact however the chains mix.
    Return the chains, `compute_moments` of their log weights, and a fitting `max_reflections`.
    """
    (dimension, batch_size), dtype = batch.position.shape, batch.position.dtype
    stream = open_stream(stream_key, batch_size, dtype)
    counts, offset = parameters.block_counts, parameters.potential_mean
    gaussian = parameters.preconditioner.scale_factor(proposal_scale)
    path = target._replace(density=TemperedDensity(target, gaussian))
    composition = select_components(path, StaticConfig().match_parameters(parameters)).composition
    tempered_parameters = _temper_parameters(parameters, gaussian, segment)
    *coordinate, joint = composition.build_steps(path, tempered_parameters)
    shared = [*(_StackedDiffusion(each, gaussian) for each in coordinate), joint], counts, stream

    def compute_terms(position: Array) -> tuple[Array, Array]:
        """Return V, and the gap R - V."""
        potential = vmap_last(target.compute_potential)(position) - offset
        return potential, jnp.sum(gaussian.whiten_position(position) ** 2, 0) / 2 - potential

    def compute_exponent(stage_index: Array) -> Array:
        start, end, stage_count = segment[:3]
        remaining = (stage_count - stage_index).astype(dtype) / stage_count.astype(dtype)
        return end + remaining * (start - end)

    def run_stage(index: Array, carry: Any) -> Any:
        counters, position, (potential, gap), log_weight, joint_info = carry
        exponent = compute_exponent(index + 1)
        log_weight += (compute_exponent(index) - exponent) * (gap - segment.gap_centre)
        tempered = target._replace(density=TemperedDensity(target, gaussian, exponent, offset))
        potential += exponent * gap
        chains = EnsembleState(position, potential, jnp.ones_like(gap), stream.chain_keys)
        counters, (position, *_), infos = composition.run_cycle(tempered, *shared, counters, chains)
        joint_info = joint_info.add_info(infos[-1])
        return counters, position, compute_terms(position), log_weight, joint_info

    # The steps so far only select coordinates, since each call has a new stream.
    blocks = (segment.first_cycle.astype(dtype) * counts).astype(jnp.uint32)
    steps = blocks * composition.kernels[0].block_size
    counters = StepCounters(segment.first_cycle.astype(jnp.uint32), steps)
    terms, info = compute_terms(batch.position), KernelInfo.build_zeros(batch.gap)
    carry = counters, batch.position, terms, batch.path_log_weight, info
    carry = lax.fori_loop(jnp.int32(0), segment.stage_count, run_stage, carry)
    _, position, (_, gap), log_weight, info = carry
    fitted_limit = fit_max_reflections(info, dimension, None)
    limit = jnp.where(info.trials[0] > 0, fitted_limit, segment.max_reflections)
    moments = compute_moments(batch.initial_log_weight + log_weight)
    return Batch(position, gap, batch.initial_log_weight, log_weight), moments, limit
