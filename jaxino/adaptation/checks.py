"""What every form of warm-up does about outlier chains, and about an unsuitable target."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.diagnostics.convexity import MidpointTest, is_nonconvex
from jaxino.diagnostics.moments import count_groups
from jaxino.diagnostics.precision import is_imprecise
from jaxino.errors import Status
from jaxino.kernels.composition import Composition
from jaxino.protocols import Target
from jaxino.utils.arrays import get_scale_limits
from jaxino.utils.reductions import average_chains, count_chains
from jaxino.utils.streams import RandomStream

_MAX_IMPRECISE_ITERATIONS = 150  # while V is no longer falling


def mark_distant_chains(potentials: Array, dimension: int) -> Array:
    """At stationarity sd(V) <= sqrt(d). A few distant chains inflate variances and hide a drift."""
    return potentials > jnp.median(potentials) + 6 * math.sqrt(dimension) + 12


def standardize_potentials(potentials: Array, axis_name: str | None) -> tuple[Array, Array]:
    """Return `potential_mean` and `potential_scale`."""
    mean = average_chains(potentials, axis_name)
    return mean, 1 + average_chains(jnp.abs(potentials - mean), axis_name)


def is_descending(old: Any, new: Any, chain_count: int) -> Array:
    """Whether V has fallen by more than the noise between two `KernelParameters`."""
    descent = (old.potential_mean - new.potential_mean) / new.potential_scale
    return descent > 0.3 + 4 / math.sqrt(chain_count)


def draw_ancestors(stream: RandomStream, is_outlier: Array, chain_count: int) -> Array:
    """Return each chain's own index, or for an outlier that of another chain of its group."""
    own, local_count = jnp.arange(len(is_outlier)), len(is_outlier)
    group_count = min(count_groups(chain_count), max(local_count // 4, 1))
    group = own % group_count
    size = ((local_count - 1 - group) // group_count + 1).astype(stream.dtype)
    ancestor = group + group_count * (stream.draw_uniform(0) * size).astype(own.dtype)
    return jnp.where(is_outlier & ~is_outlier[ancestor], ancestor, own)


def check_state(
    target: Target, composition: Composition, state: Any, test: MidpointTest, axis_name: Any
) -> Any:
    """Set the status of a warm-up that has failed. `state` has the fields of a `WarmupState`."""
    preconditioner, dtype = state.parameters.preconditioner, test.potential_noise.dtype
    violating, infeasible, noise = (average_chains(a.astype(dtype), axis_name) for a in test)
    chain_count, is_stationary = count_chains(test[0], axis_name), state.stationary_windows > 1
    is_coarse = is_imprecise(target, state.parameters, noise)
    streak = jnp.where(is_coarse, state.imprecise_iterations + 1, 0)
    state = state._replace(imprecise_iterations=streak)
    is_timed_out = state.imprecise_iterations > _MAX_IMPRECISE_ITERATIONS
    # The path from a poor start may be far from convex, or stay on the boundary. That proves
    # nothing, so it counts only as the explanation of another failure.
    totals = state.midpoint_totals + jnp.stack([violating, infeasible, 1]) * chain_count
    totals = jnp.where(state.stationary_windows > 0, totals, 0)
    share = state.violation_share + 0.05 * (violating + infeasible - state.violation_share)
    share = jnp.where(is_coarse, state.violation_share, share)
    # An inactive inequality is at 1e18, and must not be mistaken for the boundary of the target.
    max_scale = get_scale_limits(np.float32 if target.domain.is_constrained else dtype)[1]
    is_violated = is_stationary & is_nonconvex(*totals, preconditioner)  # type: ignore[call-arg]
    failures = {
        Status.NOT_LOGCONCAVE: composition.check_convexity & is_violated,
        Status.IMPRECISE: is_coarse & is_stationary | is_timed_out,
        Status.IMPROPER: ~(jnp.max(preconditioner.compute_scales()) < max_scale),
    }
    for code, has_failed in failures.items():
        state = state._replace(status=jnp.where(has_failed, jnp.int32(code), state.status))
    return state._replace(midpoint_totals=totals, violation_share=share)
