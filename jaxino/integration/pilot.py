"""Choose the proposal and the schedule, from draws that the estimate never uses."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.backends.threads import PILOT_OPTIONS
from jaxino.integration.annealer import Annealer, AnnealingSchedule, Group, KernelWeights, Reporter
from jaxino.integration.path import Batch, ScheduleSegment
from jaxino.integration.proposal import TRY_COUNT, Proposal, TryInfo
from jaxino.integration.weights import Weights, compute_moments, fetch_weights
from jaxino.kernels.composition import KernelParameters
from jaxino.kernels.tuning import fit_degrees_of_freedom
from jaxino.protocols import Preconditioner
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.pytrees import join_shards

_DIRECT_EFFICIENCY = 0.05  # at which a chain's tries are worth as much as an annealed chain
_START_EFFICIENCY = 0.25
_START_EXPONENTS = 1 - np.geomspace(0.8, 1e-4, 32)
_MAX_SHRINKS = 60
_MAX_DOUBLINGS = 8
_MAX_SEGMENTS = 10_000
_PILOT_STAGES = 5
_PILOT_VARIANCE_FACTOR = 1.2  # the pilot's chains lag, so it underestimates the variance
_MIN_STAGES = 32  # the Gaussian's tails may be lighter than the target's, so each step is small
_STAGE_MULTIPLIERS = 1, 3, 9, 27


class PilotStatistics(NamedTuple):
    """Statistics over the chains of a group. A change is from an earlier state of those chains.

    `scale` is the root mean square of the whitened coordinates.
    """

    scale: float
    gap_mean: float
    gap_variance: float
    gap_change_variance: float
    log_weight_variance: float
    log_weight_change_variance: float


def generate_schedules(
    annealer: Annealer, target_stderr: float, report: Reporter
) -> Iterator[AnnealingSchedule]:
    """Yield schedules for `target_stderr`, each longer and more reliable than the last.

    `report` receives the number of segments so far.
    """
    if (direct := _build_direct_schedule(annealer)) is not None:
        yield direct
    start = _find_start(annealer, report)
    if annealer.sampler.target.domain.is_constrained and not annealer.sampler.config.has_few_chains:
        start = start._replace(kernel_weights=_select_kernel_weights(annealer, start, report))
    segments, lengths = _run_pilot(annealer, start, report)
    # Weights whose logs vary by much more than 1 have an error bar that is itself unreliable.
    # The target is well below that, since slow annealing wastes little.
    allowed = math.log1p(annealer.policy.min_chain_count * target_stderr**2) - start.variance
    target_variance = min(max(allowed / _PILOT_VARIANCE_FACTOR, 0.24), 0.45)
    for multiplier in _STAGE_MULTIPLIERS:
        # Stages in proportion to the lengths minimise the variance of a log weight.
        total = max(lengths.sum() ** 2 / (target_variance / multiplier), _MIN_STAGES)
        counts = np.ceil(total * lengths / lengths.sum()).astype(int)
        stages = zip(segments, counts.tolist(), (counts.cumsum() - counts).tolist(), strict=True)
        allocated = [each._replace(stage_count=n, first_cycle=first) for each, n, first in stages]
        log_variance = _PILOT_VARIANCE_FACTOR * float(np.sum(lengths**2 / counts)) + start.variance
        yield start._replace(segments=allocated, variance=math.expm1(log_variance))


def _build_direct_schedule(annealer: Annealer) -> AnnealingSchedule | None:
    """Return a schedule with no segments, if the fitted Student-t is near the target.

    Its tails are heavier than those of any logconcave density, so the weights are bounded.
    """
    policy, chains = annealer.policy, (annealer.warmup_positions, annealer.warmup_potentials)
    fit = partial(fit_student, annealer.parameters, *chains)
    _, fitted = policy.run_tasks([annealer.compile_draw, fit])  # both compile at once on a CPU
    degrees_of_freedom, warmup_moments = jax.device_get(fitted)
    proposal = Proposal(1.0, float(degrees_of_freedom))
    _, moments, _ = annealer.draw_group(proposal, 0.0, policy.pilot_size, policy.min_batch_count)
    log_offset = annealer.initial_gap_centre - proposal.compute_log_acceptance()
    weights = fetch_weights(moments, policy.pilot_size, log_offset)
    # The target's own draws estimate the efficiency too, and visit what the proposal neglects.
    warmup_weights = Weights.from_moments(warmup_moments, annealer.sampler.num_chains)
    log_ratio = warmup_weights.log_mean - weights.log_mean
    efficiency = min(1 / (1 + TRY_COUNT * weights.variance), math.exp(-max(log_ratio, 0)))
    if efficiency < _DIRECT_EFFICIENCY:
        return None
    variance = (1 / efficiency - 1) / TRY_COUNT
    return AnnealingSchedule(proposal, 0.0, annealer.kernel_weights, [], variance)


def _find_start(annealer: Annealer, report: Reporter) -> AnnealingSchedule:
    """Return a Gaussian that lies mostly where the chains are, at its lowest usable exponent.

    The schedule has no segments yet, so its variance is that which this start gives a weight.
    """
    sampler, batch_size = annealer.sampler, annealer.policy.pilot_size
    max_potential = sampler.chains.potential.max() - sampler.parameters.potential_mean + 1
    exponents = jax.device_put(_START_EXPONENTS.astype(annealer.dtype))
    for shrink_count in range(_MAX_SHRINKS):
        report(0)
        proposal = Proposal(0.9**shrink_count)
        _, _, [tries] = annealer.draw_group(proposal, 0.0, batch_size, 1)
        fraction, moments = measure_tries(tries, annealer.dtype.type(max_potential), exponents)
        if jax.device_get(fraction) > 1.6 * _START_EFFICIENCY:
            break
    for exponent, row in zip(_START_EXPONENTS, jax.device_get(moments), strict=True):  # noqa: B007
        efficiency = Weights.from_moments(row, TRY_COUNT * batch_size).efficiency
        if efficiency > _START_EFFICIENCY:
            break
    variance = min((1 / max(efficiency, 0.01) - 1) / TRY_COUNT, 0.3)
    return AnnealingSchedule(proposal, float(exponent), annealer.kernel_weights, [], variance)


def _select_kernel_weights(
    annealer: Annealer, start: AnnealingSchedule, report: Reporter
) -> KernelWeights:
    """Return the kernel weights that decorrelate R - V soonest, which is all that AIS needs.

    They may differ from the warm-up's, since a kernel can cost more along the path than at its end.
    """
    parameters, policy, dtype = annealer.sampler.parameters, annealer.policy, annealer.dtype
    coordinate_cost, joint_cost = policy.estimate_kernel_costs(parameters)
    warmup_counts = parameters.block_counts * joint_cost / policy.estimate_stage_cost(parameters)
    # A trajectory's cost is less predictable, so it must beat coordinate steps of twice its cost.
    coordinate_counts = np.array([2 * joint_cost / coordinate_cost, 0])
    candidates = [
        KernelWeights(start.kernel_weights.use_axes, warmup_counts.astype(dtype)),
        KernelWeights(np.False_, coordinate_counts.astype(dtype)),
        KernelWeights(np.True_, coordinate_counts.astype(dtype)),
        KernelWeights(np.False_, (0.03 * coordinate_counts + [0, 1]).astype(dtype)),
    ]

    def run_cycles(group: Group, weights: KernelWeights, first: int, last: int) -> Group:
        segment = ScheduleSegment(0, 0, last - first, first, 1, annealer.max_reflections)
        schedule = start._replace(kernel_weights=weights)
        return annealer.anneal_group(group, schedule, segment, lambda _: report(0))[0]

    sizes = {"batch_size": policy.pilot_size, "group_size": policy.min_batch_count}
    tiled = tile_positions(annealer.warmup_positions, **sizes)
    initial = run_cycles(tiled, start.kernel_weights, 0, 0)  # computes the gaps
    gap_variance = _fetch_statistics(annealer, initial, initial).gap_variance
    groups, cycle_count = [initial] * len(candidates), 0
    for last_cycle in (2**n for n in range(_MAX_DOUBLINGS)):
        pairs = zip(groups, candidates, strict=True)
        groups = [run_cycles(*pair, cycle_count, last_cycle) for pair in pairs]
        changes = [_fetch_statistics(annealer, now, initial).gap_change_variance for now in groups]
        correlations, cycle_count = 1 - np.array(changes) / (2 * gap_variance), last_cycle
        if correlations.min() < 0.45:
            break
    best = candidates[np.argmin(correlations)]
    counts = best.counts * cycle_count / -math.log(np.clip(correlations.min(), 0.1, 0.7))
    return best._replace(counts=(counts / np.minimum(counts.max(), 1)).astype(dtype))


def _run_pilot(
    annealer: Annealer, start: AnnealingSchedule, report: Reporter
) -> tuple[list[ScheduleSegment], np.ndarray]:
    """Anneal quickly, in segments sized by the variance of R - V. Return them and their lengths.

    A segment of n stages adds length^2 / n to the variance of a log weight.
    """
    policy, (proposal, exponent, *_) = annealer.policy, start
    group, _, _ = annealer.draw_group(proposal, exponent, policy.pilot_size, policy.min_batch_count)
    before = _fetch_statistics(annealer, group, group)
    segments: list[ScheduleSegment] = []
    variances = []
    for index in range(_MAX_SEGMENTS):
        decrement = 0.8 / (math.sqrt(before.gap_variance) + 1e-9)
        end = max(exponent - decrement, 0.0) if index < _MAX_SEGMENTS - 1 else 0.0
        interval = exponent, end, _PILOT_STAGES, _PILOT_STAGES * index
        pilot = ScheduleSegment(*interval, before.scale, annealer.max_reflections, before.gap_mean)
        arguments = group, start, pilot, lambda _: report(len(segments))
        annealed, _, limits = annealer.anneal_group(*arguments)
        after = _fetch_statistics(annealer, annealed, group)
        variances.append(after.log_weight_change_variance + 1e-12)
        scale, gap_centre = (before.scale + after.scale) / 2, (before.gap_mean + after.gap_mean) / 2
        segments.append(ScheduleSegment(*interval, scale, max(jax.device_get(limits)), gap_centre))
        group, before, exponent = annealed, after, end
        if exponent == 0:
            break
    # Slow directions appear as correlation between the log weights of different segments.
    inflation = max(after.log_weight_variance / sum(variances), 1)
    return segments, np.sqrt(_PILOT_STAGES * np.array(variances) * inflation)


def _fetch_statistics(annealer: Annealer, now: Group, earlier: Group) -> PilotStatistics:
    statistics = measure_group(annealer.parameters.preconditioner, now, earlier)
    return PilotStatistics(*jax.device_get(statistics).tolist())


# The pilot's compiled calls, which reduce chains on the device to a few scalars.
@partial(jax.jit, compiler_options=PILOT_OPTIONS)
@enable_full_precision()
def fit_student(
    parameters: KernelParameters, positions: Array, potentials: Array
) -> tuple[Array, Array]:
    """Return a Student-t's degrees of freedom for the chains, and the moments of their weights."""
    whitened_positions = parameters.preconditioner.whiten_position(positions)
    one = jnp.ones((), positions.dtype)
    degrees_of_freedom = fit_degrees_of_freedom(5 * one, whitened_positions, one, None)
    references = Proposal(one, degrees_of_freedom).compute_potential(whitened_positions)
    gaps = references - (potentials - parameters.potential_mean)
    return degrees_of_freedom, compute_moments(gaps)


@partial(jax.jit, compiler_options=PILOT_OPTIONS)
def measure_tries(tries: TryInfo, max_potential: Array, exponents: Array) -> tuple[Array, Array]:
    """Return the fraction of `tries` within `max_potential`, and moments for each exponent."""
    fraction = jnp.mean(tries.potentials <= max_potential, dtype=tries.gaps.dtype)
    return fraction, jax.vmap(lambda each: compute_moments((1 - each) * tries.gaps))(exponents)


@partial(jax.jit, static_argnames=("batch_size", "group_size"), compiler_options=PILOT_OPTIONS)
def tile_positions(positions: Array, *, batch_size: int, group_size: int) -> Group:
    """Repeat `positions` to fill a group. The gaps and the log weights are zero."""
    indices = jnp.arange(group_size * batch_size) % positions.shape[1]
    zeros = jnp.zeros(batch_size, positions.dtype)
    parts = jnp.split(positions[:, indices], group_size, axis=1)
    return [Batch(part, zeros, zeros, zeros) for part in parts]


@partial(jax.jit, compiler_options=PILOT_OPTIONS)
@enable_full_precision()
def measure_group(preconditioner: Preconditioner, group: Group, earlier_group: Group) -> Array:
    """Return the fields of `PilotStatistics` as one array."""
    now, earlier = join_shards(group), join_shards(earlier_group)
    log_weight = now.path_log_weight
    rows = now.gap, now.gap - earlier.gap, log_weight, log_weight - earlier.path_log_weight
    scale = jnp.sqrt(jnp.mean(preconditioner.whiten_position(now.position) ** 2))
    return jnp.hstack([scale, jnp.mean(now.gap), jnp.var(jnp.stack(rows), 1)])
