"""The host's side of annealing: it issues compiled calls on batches that stay on the device."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxino.densities.tempered import TemperedDensity
from jaxino.integration.batches import BatchPolicy
from jaxino.integration.path import Batch, ScheduleSegment, anneal_batch, replace_max_reflections
from jaxino.integration.proposal import TRY_COUNT, Proposal, TryInfo, draw_batch
from jaxino.integration.weights import Weights, fetch_weights
from jaxino.runtime.sampler import Sampler

type Group = list[Batch]  # batches that are annealed together
# Called with a count of completed work before each compiled call. It may raise, to stop the run.
type Reporter = Callable[[int], None]

_CYCLE_PERIOD = 2**12  # the cycle index only selects coordinates, and must be exact as a float


class KernelWeights(NamedTuple):
    """The arguments of `KernelParameters.select_axes`, which the pilot chooses, on the host."""

    use_axes: Any
    counts: Any


class AnnealingSchedule(NamedTuple):
    """Weight the proposal's draws to `initial_exponent`, then follow `segments` to exponent 0.

    `variance` is the expected relative variance of one chain's weight.
    """

    proposal: Proposal
    initial_exponent: float
    kernel_weights: KernelWeights
    segments: list[ScheduleSegment]
    variance: float


class Annealer:
    """Draws and anneals groups of batches. Its inputs are copied to the device once.

    Attributes:
        sampler: The result of warm-up, on the host.
        parameters, warmup_positions, warmup_potentials: Its parameters and chains, on the device.
        max_reflections: That of warm-up, or 0 without trajectories.
    """

    def __init__(self, sampler: Sampler, key_data: np.ndarray) -> None:
        parameters, chains = sampler.parameters, sampler.chains
        self.sampler, self.dtype = sampler, chains.potential.dtype
        self.dimension = len(parameters.preconditioner.mean)
        use_axes = getattr(parameters.kernels[0], "use_axes", np.False_)
        self.kernel_weights = KernelWeights(use_axes, parameters.block_counts)
        self.max_reflections = getattr(parameters.kernels[-1], "max_reflections", 0)
        density = TemperedDensity(sampler.target, parameters.preconditioner)
        self.policy = BatchPolicy(sampler.target._replace(density=density), parameters, TRY_COUNT)
        on_device = jax.device_put((sampler.target, parameters, chains.position, chains.potential))
        self._target, self.parameters, self.warmup_positions, self.warmup_potentials = on_device
        self._generator = np.random.default_rng(key_data.tolist())
        self.initial_gap_centre = self.dimension / 2  # about the mean of R under the proposal
        log_determinant = parameters.preconditioner.compute_log_determinant()
        self._log_offset = log_determinant - float(parameters.potential_mean)

    def compile_draw(self) -> None:
        """Compile `draw_batch` for the pilot, as a task for `BatchPolicy.run_tasks`."""
        arguments = self._build_draw_arguments(Proposal(1.0), 0.0)
        draw_batch.lower(*arguments, batch_size=self.policy.pilot_size).compile()

    def draw_group(
        self, proposal: Proposal, exponent: float, batch_size: int, group_size: int
    ) -> tuple[Group, list[jax.Array], list[TryInfo]]:
        """Call `draw_batch` for each of `group_size` batches. The results stay on the device."""
        calls = [self._build_draw_arguments(proposal, exponent) for _ in range(group_size)]
        tasks = [partial(draw_batch, *call, batch_size=batch_size) for call in calls]
        group, moments, tries = map(list, zip(*self.policy.run_tasks(tasks), strict=True))
        return group, moments, tries

    def anneal_group(
        self, group: Group, schedule: AnnealingSchedule, segment: ScheduleSegment, report: Reporter
    ) -> tuple[Group, list[jax.Array], list[jax.Array]]:
        """Call `anneal_batch` for each batch. `report` receives the number of cycles so far."""
        on_host = replace_max_reflections(self.sampler.parameters, segment.max_reflections)
        on_host, real = on_host.select_axes(*schedule.kernel_weights), self.dtype.type
        max_stages = self.policy.compute_max_stages(on_host, sum(batch.gap.size for batch in group))
        parameters = self.parameters.select_axes(*jax.device_put(schedule.kernel_weights))
        anneal = partial(anneal_batch, self._target, parameters, real(schedule.proposal.scale))
        for part in _split_segment(segment, max_stages, real):
            report(part.first_cycle)
            part = part._replace(first_cycle=np.int32(part.first_cycle % _CYCLE_PERIOD))
            tasks = [partial(anneal, part, self._draw_key(), batch) for batch in group]
            group, moments, limits = map(list, zip(*self.policy.run_tasks(tasks), strict=True))
        return group, moments, limits

    def run_group(
        self, schedule: AnnealingSchedule, batch_size: int, group_size: int, report: Reporter
    ) -> Weights:
        """Return weights whose mean is the integral of exp(-V) in the chains' coordinates.

        `report` receives the number of chains times the completed fraction of `schedule`.
        """
        proposal, exponent, _, segments, _ = schedule
        stage_count = sum(segment.stage_count for segment in segments)

        def report_cycles(cycle_count: int) -> None:
            report(batch_size * group_size * cycle_count // stage_count)

        report(0)
        group, moments, _ = self.draw_group(proposal, exponent, batch_size, group_size)
        for segment in segments:
            group, moments, _ = self.anneal_group(group, schedule, segment, report_cycles)
        return fetch_weights(moments, batch_size, self._compute_log_offset(schedule))

    def _build_draw_arguments(self, proposal: Proposal, exponent: float) -> tuple:
        scalars = jax.tree.map(self.dtype.type, (proposal, exponent, self.initial_gap_centre))
        return self._target, self.parameters, self.warmup_positions, *scalars, self._draw_key()

    def _draw_key(self) -> tuple[np.uint32, ...]:
        return tuple(self._generator.integers(2**32, size=2, dtype=np.uint32))

    def _compute_log_offset(self, schedule: AnnealingSchedule) -> float:
        """Return the part of every log weight that the device leaves out, in float64."""
        intervals = [(1.0, schedule.initial_exponent, self.initial_gap_centre)]
        intervals += [(s.start_exponent, s.end_exponent, s.gap_centre) for s in schedule.segments]
        # The offset must use the values that the device used.
        scalars = schedule.proposal, intervals
        proposal, intervals = jax.tree.map(lambda scalar: float(self.dtype.type(scalar)), scalars)
        centres = math.fsum((start - end) * gap for start, end, gap in intervals)
        log_normalizer = proposal.compute_log_normalizer(self.dimension)
        return self._log_offset + log_normalizer - proposal.compute_log_acceptance() + centres


def _split_segment(segment: ScheduleSegment, limit: int, real: type) -> Iterator[ScheduleSegment]:
    """Yield at least one part of `segment`, of at most `limit` stages, in NumPy scalars."""
    start, end, stage_count, first_cycle, scale, max_reflections, gap_centre = segment
    exponents: np.ndarray = np.linspace(start, end, stage_count + 1).astype(real)
    shared = real(scale), np.int32(max_reflections), real(gap_centre)
    for first in range(0, max(stage_count, 1), limit):
        last = min(first + limit, stage_count)
        stages = np.int32(last - first), first_cycle + first
        yield ScheduleSegment(exponents[first], exponents[last], *stages, *shared)
