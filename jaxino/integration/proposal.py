"""The distribution that the chains start from, and the compiled call that draws from it."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxino.backends.threads import FAST_COMPILE_OPTIONS
from jaxino.integration.path import Batch, StreamKey, open_stream
from jaxino.integration.weights import compute_moments
from jaxino.kernels.composition import KernelParameters
from jaxino.protocols import Target
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.batching import vmap_last
from jaxino.utils.streams import compute_normal_quantile

TRY_COUNT = 32  # draws from the proposal for each chain


class Proposal(NamedTuple):
    """A Student-t, or a Gaussian, in the whitened coordinates of warm-up.

    Its covariance is `scale` squared times the identity. Both fields may be traced, so that one
    compiled program serves both distributions.
    """

    scale: Any
    degrees_of_freedom: Any = math.inf

    def transform_normals(self, normals: Array) -> tuple[Array, Array]:
        """Map standard normals of shape (d + 1, chains) to whitened positions and log weights.

        The last row gives the Student-t's Gamma variate by Marsaglia and Tsang's transformation.
        Its acceptance probability is returned as a weight, in place of a rejection loop. The
        weighted positions follow the proposal exactly.
        """
        is_gaussian = jnp.isinf(self.degrees_of_freedom)
        shape = self.degrees_of_freedom / 2 - 1 / 3
        offset = normals[-1] * lax.rsqrt(9 * shape)
        is_valid = offset > -1
        offset = jnp.where(is_valid, offset, 0)
        remainder = jnp.log1p(offset) - offset * (1 - offset * (1 / 2 - offset / 3))
        log_weight = jnp.where(is_gaussian, 0, 3 * shape * remainder)
        variance = (1 - 2 / (3 * shape)) / (1 + offset) ** 3  # (degrees - 2) / chi-square
        whitened_position = (self.scale * jnp.sqrt(variance))[None] * normals[:-1]
        return whitened_position, jnp.where(is_valid, log_weight, -jnp.inf)

    def compute_potential(self, whitened_position: Array) -> Array:
        """Return R, which is minus the log density plus a constant, and 0 at the centre."""
        degrees, dimension = self.degrees_of_freedom, len(whitened_position)
        squared_radius = jnp.sum(whitened_position**2, 0) / self.scale**2
        student = (degrees + dimension) * jnp.log1p(squared_radius / (degrees - 2))
        return jnp.where(jnp.isinf(degrees), squared_radius, student) / 2

    def compute_log_normalizer(self, dimension: int) -> float:
        """Return the log of the integral of exp(-R), on the host."""
        half, degrees = dimension / 2, float(self.degrees_of_freedom)
        gaussian = half * math.log(2 * math.pi * float(self.scale) ** 2)
        if degrees == math.inf:
            return gaussian
        gammas = math.lgamma(degrees / 2) - math.lgamma(degrees / 2 + half)
        return gaussian + half * math.log(degrees / 2 - 1) + gammas

    def compute_log_acceptance(self) -> float:
        """Return the log of the mean weight that `transform_normals` gives, on the host."""
        if self.degrees_of_freedom == math.inf:
            return 0.0
        shape = float(self.degrees_of_freedom) / 2 - 1 / 3
        stirling = (shape - 1 / 6) * math.log(shape) - shape + math.log(2 * math.pi) / 2
        return math.lgamma(shape + 1 / 3) - stirling


class TryInfo(NamedTuple):
    """R - V and V at each try, shaped (`TRY_COUNT`, chains): -inf and inf outside the domain."""

    gaps: Array
    potentials: Array


@partial(jax.jit, static_argnames="batch_size", compiler_options=FAST_COMPILE_OPTIONS)
@enable_full_precision()
def draw_batch(
    target: Target,
    parameters: KernelParameters,
    warmup_positions: Array,
    proposal: Proposal,
    exponent: Array,
    gap_centre: Array,
    stream_key: StreamKey,
    *,
    batch_size: int,
) -> tuple[Batch, Array, TryInfo]:
    """Give each chain the mean weight of `TRY_COUNT` tries, and one of them chosen by weight.

    A try's log weight is (1 - `exponent`) (R - V - `gap_centre`), with V less `potential_mean`.
    Return the chains, `compute_moments` of their log weights, and the tries.
    """
    mean, potential_mean = parameters.preconditioner.mean, parameters.potential_mean
    dimension, dtype = len(mean), mean.dtype
    stream = open_stream(stream_key, batch_size, dtype)

    def draw_try(state: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], TryInfo]:
        # XLA would hoist each loop-invariant scalar into a kernel that it compiles separately.
        index, distribution, keys = lax.optimization_barrier((index, proposal, stream))
        # Without these barriers it would repeat the cipher and the quantile in every consumer.
        uniforms = lax.optimization_barrier(keys.seek_step(index).draw_uniform(0, dimension + 2))
        normals = lax.optimization_barrier(compute_normal_quantile(uniforms[1:]))
        whitened_position, log_acceptance = distribution.transform_normals(normals)
        # The mean is added last, so a position far from the origin is rounded only once.
        position = mean[:, None] + parameters.preconditioner.apply_factor(whitened_position)
        potential = vmap_last(target.compute_constrained_potential)(position)
        potential = jnp.where(jnp.isfinite(potential), potential - potential_mean, jnp.inf)
        gap = distribution.compute_potential(whitened_position) + log_acceptance - potential
        log_weight = (1 - exponent) * (gap - gap_centre) - math.log(TRY_COUNT)
        # Reservoir sampling: a try replaces the selection with its share of the total so far.
        log_total = jnp.logaddexp(state[0], log_weight)
        is_selected = jnp.log(uniforms[0]) < log_weight - log_total
        position = jnp.where(is_selected[None], position, state[1])
        return (log_total, position, jnp.where(is_selected, gap, state[2])), TryInfo(gap, potential)

    # A chain with no try inside the domain has weight zero, but still needs a valid position.
    zeros = jnp.zeros(batch_size, dtype)
    fallback = jnp.broadcast_to(warmup_positions[:, :1], (dimension, batch_size))
    initial: tuple[Array, ...] = zeros - jnp.inf, fallback, zeros
    indices = jnp.asarray(np.arange(TRY_COUNT, dtype=np.uint32))
    (log_weight, position, gap), tries = lax.scan(draw_try, initial, indices)
    return Batch(position, gap, log_weight, zeros), compute_moments(log_weight), tries
