"""Warm-up of a large or costly target: few chains, split HMC alone, and a low-rank preconditioner.

1. An optimiser moves the start.
2. The search refits the diagonal after every iteration. It tolerates large errors in energy at
   first, so that the chains spread from the mode in a few short trajectories.
3. Each window of exact iterations refits the whole preconditioner and the trajectories' duration.
   Warm-up ends with a window in which V did not drift and the fit changed little, once
   the slowest coordinate has decorrelated twice.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxino.adaptation import checks
from jaxino.adaptation.optimizer import minimize_potential
from jaxino.errors import Status
from jaxino.kernels.composition import Composition, EnsembleState, KernelParameters, StepCounters
from jaxino.kernels.split_hmc import DURATION, MAX_STEP_SIZE, SplitParameters
from jaxino.protocols import Domain, Observation, Target
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.batching import get_batch_maximum, vmap_last
from jaxino.utils.pytrees import select_tree
from jaxino.utils.streams import RandomStream

MAX_TRUNCATED_ITERATIONS = 3  # after more, the gradient counts as useless
_SEARCH_VARIANCE_FACTOR = 16  # lets a scale grow quickly while the chains are still spreading
_WINDOW_LENGTH = 8
_MAX_FITTING_WINDOWS = 12  # after so many, further directions no longer prolong warm-up
_MAX_TRAJECTORIES_PER_DRAW = 1024
_MAX_UNTHINNED_DIMENSION = 2000


def count_recorded_chains(domain: Domain) -> int:
    """Return the least number of chains that warm up."""
    return 32 if domain.get_shape().dimension <= (3000 if domain.has_own_metric else 10_000) else 16


def _compute_kick_limit(dimension: int) -> int:
    return 200 + 20 * math.isqrt(dimension)


class FewChainState(NamedTuple):
    """The state of warm-up. The last four fields are those of a `WarmupState`.

    Attributes:
        window_iterations: Since the search ended; negative during it.
        window_count, trajectory_count: The completed windows, and each chain's steps in them.
        truncated_iterations: Consecutive ones whose trajectories the limit on kicks has shortened.
            Many mean that the gradient is wrong, or that V has a boundary or a discontinuity.
        history: The position, the gradient and V for the first chains and the last iterations.
    """

    parameters: KernelParameters
    status: Array
    iteration: Array
    window_iterations: Array
    window_count: Array
    trajectory_count: Array
    truncated_iterations: Array
    history: Any
    stationary_windows: Array
    imprecise_iterations: Array
    midpoint_totals: Array
    violation_share: Array

    def get_max_iterations(self) -> int:
        return 600

    def get_recent_chains(self) -> tuple[Array, Array]:
        """Return the window's positions and potentials. Neighbours are of different chains."""
        positions, _, potentials = self.history
        return positions.transpose(1, 0, 2).reshape(positions.shape[1], -1), potentials.ravel()

    def drop_chain_fields(self) -> "FewChainState":
        return self._replace(history=(self.history[0], None, self.history[2]))


@enable_full_precision()
def init_state(target: Target, position: Array, ids: Array, composition: Composition) -> tuple:
    """Return the state, one chain near the mode for each of `ids`, and their step counters."""
    # A rounded polytope's start is central, and its mode may be in a corner.
    if target.domain.has_transform or not composition.uses_optimizer:
        potential = target.compute_constrained_potential(position)
    else:
        position, potential = minimize_potential(target, position)
    (dimension,), one, zero = position.shape, jnp.ones_like(potential), jnp.int32(0)
    own = composition.kernels[0].init_parameters(target, position)
    tolerance = 0 if target.density.is_uniform else 1 + dimension / 8
    own = own._replace(max_kicks=jnp.int32(2), energy_tolerance=tolerance * one)
    preconditioner = composition.preconditioner_type.build_identity(position)
    parameters = KernelParameters(preconditioner, (own,), one[None], potential, one)
    records = jnp.zeros(
        (_WINDOW_LENGTH, dimension, count_recorded_chains(target.domain)), one.dtype
    )
    status = jnp.where(jnp.isfinite(potential), Status.UNSETTLED, Status.BAD_START)
    progress = status.astype(jnp.int32), zero, zero - 1, zero, 0 * one, zero
    evidence = zero, zero, jnp.zeros(3, one.dtype), 0 * one
    state = FewChainState(parameters, *progress, (records, records, records[:, 0]), *evidence)
    start = jnp.tile(position[:, None], len(ids)), jnp.full(len(ids), potential)
    counters = StepCounters(jnp.uint32(0), jnp.zeros(1, jnp.uint32))
    return state, EnsembleState(*start, jnp.ones_like(start[1]), ids), counters


def _has_scale_changed(log_changes: Array, limit: float) -> Array:
    """Among thousands of scales from few chains, some change by `limit` through noise alone."""
    return jnp.sum(abs(log_changes) > limit) > len(log_changes) // 2000


def _advance_search(
    domain: Domain, state: FewChainState, seen: Observation, gradients: Array, is_descending: Array
) -> FewChainState:
    """Refit the diagonal. Tighten the tolerance once the chains move and the scales are near."""
    (own,), dimension = state.parameters.kernels, len(gradients)
    is_moving = seen.acceptance_rate > 0.25
    rate = jnp.where(is_moving & (not domain.has_own_metric), 0.6, 0.0)
    preconditioner, change = state.parameters.preconditioner.update_scales(  # type: ignore[attr-defined]
        seen.positions, gradients, rate, _SEARCH_VARIANCE_FACTOR
    )
    is_near = is_moving & ~_has_scale_changed(change, 0.6)
    # A fit to these very chains raises their errors in energy by a share of d. So it stops early.
    is_frozen = is_near & ~is_descending & (own.energy_tolerance < dimension / 50)
    kept = state.parameters.preconditioner, 0 * change
    preconditioner, change = select_tree(is_frozen, kept, (preconditioner, change))
    tolerance = own.energy_tolerance * jnp.where(is_near, 0.3, jnp.where(is_moving, 0.8, 1))
    tolerance = jnp.where(tolerance < 0.2, 0, tolerance)
    is_done = is_near & (own.energy_tolerance == 0) & ~is_descending
    kicks = own.max_kicks + jnp.where(is_moving, own.max_kicks // 2, 0)
    limit = _compute_kick_limit(dimension)
    own = own._replace(
        step_size=jnp.minimum(own.step_size * jnp.exp(-jnp.mean(change)), MAX_STEP_SIZE / 2),
        max_kicks=jnp.where(is_done, limit, jnp.minimum(kicks, limit)),
        energy_tolerance=tolerance,
    )
    parameters = state.parameters._replace(preconditioner=preconditioner, kernels=(own,))
    return state._replace(parameters=parameters, window_iterations=jnp.where(is_done, 0, -1))


def _estimate_squared_trace(whitened: Array) -> Array:
    """Return the trace of the squared covariance, from the last quarter of the chains.

    Products of differences between four distinct chains estimate it without bias, however far the
    dimension exceeds the number of draws. Centring on a common mean would add (d / draws)^2.
    """
    differences = jnp.subtract(*jnp.split(whitened[:, 3 * whitened.shape[1] // 4 :], 2, 1))
    pair_indices = np.arange(differences.shape[1]) // _WINDOW_LENGTH
    is_distinct = pair_indices[:, None] != pair_indices[None]
    return jnp.mean((differences.T @ differences / 2) ** 2, where=is_distinct)


def _estimate_width(whitened: Array) -> Array:
    """Return the standard deviation of the widest directions."""
    # Half the chains find a single wide direction, and the others measure it.
    training, held_out = (a - a.mean(1, keepdims=True) for a in jnp.split(whitened, 2, 1))

    def apply_covariance(_: Array, vector: Array) -> Array:
        vector = training @ (vector @ training)
        return vector / (jnp.linalg.norm(vector) + 1e-30)

    direction = lax.fori_loop(0, 6, apply_covariance, training[:, 0])
    typical = _estimate_squared_trace(whitened) / (jnp.sum(jnp.mean(whitened**2, 1)) + 1e-30)
    return jnp.sqrt(
        jnp.clip(jnp.maximum(0.8 * jnp.mean((direction @ held_out) ** 2), typical), 1, 1e12)
    )


def _measure_decay(positions: Array, potentials: Array) -> tuple[Array, Array]:
    """Return minus the log autocorrelation per iteration, for two test functions.

    The first is a fairly slow coordinate or square. The second is the slowest coordinate, or V.
    """
    centred = positions - positions.mean((0, 2), keepdims=True)
    centred /= abs(centred).max((0, 2), keepdims=True) + 1e-30
    potentials = potentials - potentials[0, 0] + centred[:, 0] / 16  # which is never constant
    centred = jnp.concatenate([centred, potentials[:, None]], 1)
    values = jnp.stack([centred, centred**2], 1)
    changes = jnp.mean(jnp.diff(values, axis=0) ** 2, (0, 3))
    decorrelation = changes / (2 * jnp.var(values, (0, 3)) + 1e-30)
    slow = jnp.min(decorrelation.mean(1) * jnp.exp(-jnp.std(jnp.log(decorrelation + 1e-9), 1) / 2))
    decay, slowest = -jnp.log1p(-jnp.clip(jnp.stack([slow, decorrelation[0].min()]), 1e-6, 0.9))
    return jnp.minimum(decay, 2 * slowest), slowest


def _has_drifted(potentials: Array) -> Array:
    """Leave out two iterations, in which V falls because L was fitted to these very chains."""
    early, late = (half.mean(0) for half in jnp.split(potentials[2:] - potentials[0, 0], 2))
    error = jnp.std(late - early) / math.sqrt(len(late) - 1)
    return abs(jnp.mean(late - early)) > jnp.maximum(3 * error, 0.05)


def _end_window(target: Target, state: FewChainState) -> FewChainState:
    old, (own,) = state.parameters, state.parameters.kernels
    preconditioner: Any = old.preconditioner
    recorded_positions, _, potentials = state.history
    has_drifted = _has_drifted(potentials)
    decay, slowest = _measure_decay(recorded_positions, potentials)
    # For chains that are still spreading from their start, this product stays near 1/2.
    trajectory_count = state.trajectory_count + _WINDOW_LENGTH * old.block_counts[0]
    has_mixed = slowest / old.block_counts[0] * trajectory_count > 2
    dimension = len(preconditioner.mean)
    positions, gradients = (a.transpose(1, 2, 0).reshape(dimension, -1) for a in state.history[:2])

    # Directions are relative to the scales, so the scales stay fixed while there are directions.
    is_stale = abs(potentials[0].mean() - old.potential_mean) > 3 * old.potential_scale
    preconditioner = preconditioner.keep_blocks(jnp.where(is_stale, 0, preconditioner.block_count))
    rate = jnp.where((preconditioner.block_count > 0) | target.domain.has_own_metric, 0.0, 1.0)
    preconditioner, change = preconditioner.update_scales(positions, gradients, rate, 1.1)
    size = preconditioner.compute_correction_size()
    if (is_coupled := target.domain.get_coupled_mask()) is not None:
        preconditioner = preconditioner.update_directions(positions, gradients, is_coupled)
    metric = target.domain.build_metric(preconditioner)
    width = _estimate_width(metric.apply_inverse(positions - preconditioner.mean[:, None]))
    if is_coupled is not None:
        stiffness = _estimate_squared_trace(preconditioner.apply_transpose(gradients.T).T)
        cost = target.estimate_gradient_cost() + dimension / 2
        preconditioner, width = preconditioner.select_rank(
            jnp.maximum(stiffness, dimension), width, cost
        )
    if is_coupled is not None and not target.domain.is_constrained:
        # The gradient has mean 0, and for a Gaussian this control variate gives the exact mean.
        shift = preconditioner.build_covariance_product()(gradients.mean(1))
        bound = jnp.where(is_coupled, 0.15 * preconditioner.compute_scales(), 0)
        mean = preconditioner.mean - jnp.clip(shift, -bound, bound)
        preconditioner = dataclasses.replace(preconditioner, mean=mean)
    duration = DURATION * width**0.8  # a coordinate has only a part of the widest directions
    # Chains at different stages of a drift lie along a direction that only seems wide.
    duration = jnp.minimum(duration, jnp.where(has_drifted, 1.2, 4) * own.duration)

    has_grown = preconditioner.compute_correction_size() > 1.25 * size + 0.5
    is_fitting = has_grown & (state.window_count < _MAX_FITTING_WINDOWS)
    has_changed = is_fitting | (duration > 1.3 * own.duration) | _has_scale_changed(change, 0.7)
    is_done = ~(has_drifted | has_changed) & has_mixed & (decay > 0.15)
    # Thinning loses some ESS, so draws are spaced widely only where each is costly to keep.
    is_bulky = dimension > _MAX_UNTHINNED_DIMENSION or target.domain.has_own_metric
    spacing = jnp.where(is_done, 1.2 if is_bulky else 0.5, 0.3)
    count = jnp.round(old.block_counts * spacing / decay)
    count = jnp.clip(count, 1, jnp.minimum(4 * old.block_counts, _MAX_TRAJECTORIES_PER_DRAW))
    count = jnp.where(has_changed, jnp.minimum(count, old.block_counts), count)
    own = own._replace(duration=duration)
    return state._replace(
        parameters=old._replace(preconditioner=preconditioner, kernels=(own,), block_counts=count),
        status=jnp.where(is_done, jnp.int32(Status.OK), state.status),
        window_count=state.window_count + 1,
        trajectory_count=trajectory_count,
        stationary_windows=jnp.where(
            has_drifted, 0, state.stationary_windows + jnp.where(is_done, 2, 1)
        ),
    )


@enable_full_precision()
def update_state(
    target: Target,
    state: FewChainState,
    before: EnsembleState,
    result: Any,
    key_data: Array,
    composition: Composition,
    axis_name: str | None = None,
) -> tuple[FewChainState, EnsembleState]:
    """As `stages.update_state`. Devices exchange their chains, and all compute the same state."""
    local_count = len(before.ids)
    if axis_name is not None:
        result = jax.tree.map(
            lambda a: lax.all_gather(a, axis_name, axis=a.ndim - 1, tiled=True), result
        )
    (chains, info, _, midpoint_test), old = result, state.parameters
    (dimension, chain_count), dtype = chains.position.shape, chains.potential.dtype
    is_searching, offset = state.window_iterations < 0, state.window_iterations % _WINDOW_LENGTH

    positions, potentials = (a[..., : count_recorded_chains(target.domain)] for a in chains[:2])
    gradients = vmap_last(target.compute_gradient)(positions)
    gradients = jnp.where(state.truncated_iterations > MAX_TRUNCATED_ITERATIONS, 0, gradients)
    records = zip(state.history, (positions, gradients, potentials), strict=True)
    history = tuple(lax.dynamic_update_index_in_dim(*pair, offset, 0) for pair in records)

    acceptance_rate = 1 - info.capped.sum(dtype=dtype) / info.trials.sum(dtype=dtype)
    rate = jnp.where(is_searching, 1, 0.6 ** offset.astype(dtype))
    estimates = old.preconditioner, old.preconditioner
    seen = Observation(jnp.array(True), acceptance_rate, info, positions, *estimates, rate, None)
    own: SplitParameters = composition.kernels[0].adapt_parameters(target, old.kernels[0], seen)
    mean, scale = checks.standardize_potentials(chains.potential, None)
    parameters = old._replace(kernels=(own,), potential_mean=mean, potential_scale=scale)
    is_descending = checks.is_descending(old, parameters, chain_count)
    is_truncated = own.duration > _compute_kick_limit(dimension) * own.step_size
    is_truncated &= own.max_kicks == _compute_kick_limit(dimension)
    state = state._replace(
        parameters=parameters,
        iteration=state.iteration + 1,
        window_iterations=state.window_iterations + 1,
        truncated_iterations=jnp.where(is_truncated, state.truncated_iterations + 1, 0),
        history=history,
        imprecise_iterations=jnp.where(is_descending, 0, state.imprecise_iterations),
    )

    searched = _advance_search(target.domain, state, seen, gradients, is_descending)
    small = select_tree(is_searching, *(s._replace(history=None) for s in (searched, state)))
    ends_window = ~is_searching & (offset == _WINDOW_LENGTH - 1)

    def end_window(now: FewChainState) -> FewChainState:
        ended = _end_window(target, now._replace(history=history))._replace(history=None)
        return select_tree(ends_window, ended, now)

    state = lax.cond(get_batch_maximum(ends_window), end_window, lambda now: now, small)
    state = checks.check_state(target, composition, state, midpoint_test, None)

    stream = RandomStream.from_key(key_data, chains.ids, dtype).fork_stream(2)
    is_outlier = checks.mark_distant_chains(chains.potential, dimension)
    ancestors = checks.draw_ancestors(stream.seek_step(state.iteration), is_outlier, chain_count)
    if axis_name is not None:
        ancestors = ancestors.reshape(-1, local_count)[lax.axis_index(axis_name)]
    chains = jax.tree.map(lambda a: a[..., ancestors], chains)._replace(ids=before.ids)
    return state._replace(history=history), chains
