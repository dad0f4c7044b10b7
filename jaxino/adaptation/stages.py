"""Warm-up from one point, as pure `init_state` and `update_state` functions.

An *iteration* runs one slot of `kernel_weights`, and then refits everything. A *window* is a
sequence of iterations that ends when the chains have decorrelated from its start.
"""

import enum
import math
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxino.adaptation import checks, kernel_weights
from jaxino.adaptation.kernel_weights import MixingRates, count_coordinate_blocks
from jaxino.diagnostics.moments import compute_test_functions
from jaxino.errors import Status
from jaxino.kernels.composition import Composition, EnsembleState, KernelParameters, StepCounters
from jaxino.protocols import Observation, Target
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.pytrees import select_tree
from jaxino.utils.reductions import average_chains, count_chains
from jaxino.utils.streams import RandomStream


class Stage(enum.IntEnum):
    SEARCH = 0  # until a window shows no drift: estimates follow the chains, outliers are replaced
    AVERAGING = 1  # for at least four more windows: estimates and mixing rates are averaged
    FINAL_WINDOW = 2  # the final cycle runs, if its kernel needs a more precise covariance


class WarmupState(NamedTuple):
    """The state of warm-up.

    Attributes:
        parameters: For the next iteration, or for the final cycle once `status` is OK.
        stationary_windows: Consecutive windows without drift.
        averaged_iterations, final_iterations, imprecise_iterations: Consecutive counts.
        window_start: Each chain's position and V when the window began.
        accepted_steps: Each chain's, since the last slot.
        midpoint_totals: Violations of convexity, infeasible midpoints and pairs, since a drift.
        violation_share: A moving average of the share of midpoints that are either.
    """

    parameters: KernelParameters
    status: Array
    stage: Array
    iteration: Array
    stationary_windows: Array
    averaged_iterations: Array
    final_iterations: Array
    imprecise_iterations: Array
    mixing: MixingRates
    window_start: tuple[Array, Array]
    accepted_steps: Array
    midpoint_totals: Array
    violation_share: Array

    def get_max_iterations(self) -> int:
        return 3000 + 30 * len(self.parameters.preconditioner.mean)

    def drop_chain_fields(self) -> "WarmupState":
        """Return the state without the fields that grow with the number of chains."""
        return self._replace(window_start=None, accepted_steps=None)  # type: ignore[arg-type]

    def get_recent_chains(self) -> None:
        """Return stationary positions and potentials, if the chains are too few to inspect."""


@enable_full_precision()
def init_state(target: Target, position: Array, ids: Array, composition: Composition) -> tuple:
    """Return the state, one chain at `position` for each of `ids`, and their step counters."""
    chex.assert_rank([position, ids], 1)
    potential, kernels = target.compute_constrained_potential(position), composition.kernels
    start = jnp.tile(position[:, None], len(ids)), jnp.full(len(ids), potential)
    preconditioner = composition.preconditioner_type.build_identity(position)
    one = jnp.ones_like(potential)
    own = tuple(kernel.init_parameters(target, position) for kernel in kernels)
    parameters = KernelParameters(preconditioner, own, one, potential, one)
    function_count = len(jax.eval_shape(compute_test_functions, target, parameters, *start))
    rates = jnp.zeros((len(kernels) + 1, 2 * function_count), one.dtype)
    mixing, zero = MixingRates(rates, jnp.full(len(kernels) - 1, one)), jnp.int32(0)
    slot = jnp.int32(2 * any(kernel_weights.has_exact_reference(target, each) for each in kernels))
    counts = mixing.plan_iteration(slot, count_coordinate_blocks(composition, len(position)))
    status = jnp.where(jnp.isfinite(potential), Status.UNSETTLED, Status.BAD_START)
    parameters, accepted = parameters._replace(block_counts=counts), jnp.zeros(len(ids), jnp.int32)
    progress = status.astype(jnp.int32), zero, slot, zero, zero, zero, zero
    state = WarmupState(
        parameters, *progress, mixing, start, accepted, jnp.zeros(3, one.dtype), 0 * one
    )
    counters = StepCounters(jnp.uint32(0), jnp.zeros(len(kernels), jnp.uint32))
    return state, EnsembleState(*start, jnp.ones_like(start[1]), ids), counters


def _compare_values(before: Array, after: Array, axis_name: str | None) -> tuple[Array, Array]:
    """Return 1 - correlation of each test function and its square, and their drift in sd."""
    before, after = jnp.concatenate([before, before**2]), jnp.concatenate([after, after**2])
    average = partial(average_chains, axis_name=axis_name)
    before_mean, after_mean = average(before), average(after)
    before, after = before - before_mean[:, None], after - after_mean[:, None]
    change = average((after - before) ** 2)
    decorrelation = change / (average(before**2 + after**2) + 1e-12)
    return decorrelation, jnp.abs(after_mean - before_mean) * jax.lax.rsqrt(change + 1e-12)


def _advance_stage(
    target: Target, state: WarmupState, ends_window: Array, drift: Array, chain_count: int
) -> WarmupState:
    """Update the stage and its counters. `drift` is positive if it exceeds the noise."""
    dimension, density = target.domain.get_shape().dimension, target.density
    windows = jnp.where(drift > 0, 0, state.stationary_windows + ends_window.astype(jnp.int32))
    # A preconditioner that follows the chains closely fits their noise too, and causes a drift of
    # about d / chains. Only averaging removes that, so such a drift must not end the averaging.
    is_averaging = ends_window | (state.averaged_iterations > 0)
    is_averaging &= drift <= min(dimension / chain_count, 0.2)
    # Coordinates that were rounded to V leave the preconditioner much less to learn.
    is_rounded = density.is_reparameterized or density.get_quadratic_form() is not None
    required_draws = (2 if is_rounded else 8) * dimension + 256
    is_final = windows > max(4, required_draws // chain_count)
    stage = jnp.where(windows > 0, Stage.AVERAGING, Stage.SEARCH)
    return state._replace(
        stage=jnp.where(is_final, Stage.FINAL_WINDOW, stage).astype(jnp.int32),
        stationary_windows=windows,
        averaged_iterations=jnp.where(is_averaging, state.averaged_iterations + 1, 0),
        final_iterations=jnp.where(is_final, state.final_iterations + 1, 0),
    )


def _adapt_parameters(target: Target, kernels: tuple, old: Any, values: Array, seen: Any) -> Any:
    """`seen.did_run` has an entry for each slot, and `values` holds V at each chain."""
    flags = seen.did_run[:2], *seen.did_run[2:]
    adapted = tuple(
        kernel.adapt_parameters(target, own, seen._replace(did_run=did_run))
        for kernel, own, did_run in zip(kernels, old.kernels, flags, strict=True)
    )
    mean, scale = checks.standardize_potentials(values, seen.axis_name)
    return KernelParameters(seen.preconditioner, adapted, old.block_counts, mean, scale)


def _plan_iteration(
    target: Target,
    composition: Composition,
    state: WarmupState,
    is_last_slot: Array,
    chain_count: int,
) -> WarmupState:
    """Select the next slot; or the final cycle, and end warm-up after the final window."""
    dimension, mixing = target.domain.get_shape().dimension, state.mixing
    plan = kernel_weights.plan_cycle(target, composition, state.parameters, mixing.rates)
    # Errors in the covariance cost a joint step about d^2 / draws in log density.
    required = jnp.where(plan.needs_final_window, min(24 * dimension**2 // chain_count, 60), 0)
    is_done = state.final_iterations > required
    iteration = state.iteration + jnp.where(is_last_slot & ~plan.needs_coordinate_steps, 3, 1)
    slot = iteration % len(mixing.rates)
    selected = select_tree(
        state.stage == Stage.FINAL_WINDOW,
        (plan.use_axes, jnp.where(is_done, plan.block_counts, 2 * plan.block_counts)),
        (slot == 1, mixing.plan_iteration(slot, count_coordinate_blocks(composition, dimension))),
    )
    status = jnp.where(is_done, jnp.int32(Status.OK), state.status)
    parameters = state.parameters.select_axes(*selected)
    return state._replace(parameters=parameters, status=status, iteration=iteration)


@enable_full_precision()
def update_state(
    target: Target,
    state: WarmupState,
    before: EnsembleState,
    result: Any,
    key_data: Array,
    composition: Composition,
    axis_name: str | None = None,
) -> tuple[WarmupState, EnsembleState]:
    """Learn from the iteration that took the chains from `before` to the `SamplingInfo` `result`.

    With `axis_name`, the chains are one device's share, and moments are pooled over that axis.
    """
    chains, info, _, midpoint_test = result
    old = state.parameters
    slot_count = len(state.mixing.rates)
    dimension, dtype = len(chains.position), chains.potential.dtype
    chain_count = count_chains(chains.ids, axis_name)
    average = partial(average_chains, axis_name=axis_name)
    slot = jnp.where(state.stage == Stage.FINAL_WINDOW, slot_count, state.iteration % slot_count)
    is_last_slot = slot == slot_count - 1
    stream = RandomStream.from_key(key_data, chains.ids, dtype)
    stream = stream.fork_stream(2).seek_step(state.iteration)

    # Measure how far this iteration, and this window, took the chains.
    evaluate = partial(compute_test_functions, target, old)
    starts = jax.tree.map(lambda *a: jnp.stack(a), before[:2], state.window_start)
    values = evaluate(*chains[:2])
    compare = jax.vmap(lambda *start: _compare_values(evaluate(*start), values, axis_name))
    (in_iteration, in_window), (_, drifts) = compare(*starts)
    noise = math.sqrt(2 * math.log(len(drifts)) / chain_count)
    ends_window = is_last_slot & (jnp.min(in_window) > 0.5 / (1 + 1.5 * noise))
    widening = jnp.where(state.stage > Stage.SEARCH, 1.5, 1)
    tolerance = (noise + 1.2 / math.sqrt(chain_count)) * widening
    drift = jnp.where(ends_window, jnp.max(drifts) - tolerance, 0)
    is_distant = checks.mark_distant_chains(chains.potential, dimension)
    drift = jnp.where(average(is_distant) > 0, jnp.inf, drift)
    state = _advance_stage(target, state, ends_window, drift, chain_count)

    # Refit.
    pairs = zip(composition.kernels, old.block_counts, strict=True)
    steps = jnp.asarray(sum(kernel.block_size * count for kernel, count in pairs), jnp.int32)
    accepted = steps - info.capped
    acceptance_rate = average(accepted.astype(dtype)) / average(info.trials.astype(dtype))
    rate = jnp.minimum(0.9, 2 / (1 + state.averaged_iterations.astype(dtype)))
    updated = old.preconditioner.update_estimate(chains.position, rate, axis_name)  # type: ignore[attr-defined]
    did_run, estimates = jnp.arange(slot_count) == slot, (old.preconditioner, updated)
    seen = Observation(did_run, acceptance_rate, info, chains.position, *estimates, rate, axis_name)
    parameters = _adapt_parameters(target, composition.kernels, old, chains.potential, seen)
    mixing = state.mixing.add_iteration(slot, in_iteration, old.block_counts, rate, dimension)

    # During the search, replace chains that are distant or stuck.
    accepted = state.accepted_steps + accepted - jnp.minimum(info.aborted, accepted)
    is_stuck = accepted.astype(dtype) < 0.15 * average(accepted.astype(dtype))
    is_outlier = (is_distant | is_stuck) & is_last_slot & (state.stage == Stage.SEARCH)
    ancestors = checks.draw_ancestors(stream, is_outlier, chain_count)
    window_start = select_tree(ends_window, chains[:2], state.window_start)
    window_start, resampled = jax.tree.map(lambda a: a[..., ancestors], (window_start, chains))

    is_descending = checks.is_descending(old, parameters, chain_count)
    state = state._replace(
        parameters=parameters,
        imprecise_iterations=jnp.where(is_descending, 0, state.imprecise_iterations),
        mixing=mixing,
        window_start=window_start,
        accepted_steps=jnp.where(is_last_slot, 0, accepted),
    )
    state = _plan_iteration(target, composition, state, is_last_slot, chain_count)
    state = checks.check_state(target, composition, state, midpoint_test, axis_name)
    return state, resampled._replace(ids=chains.ids)
