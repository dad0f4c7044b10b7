"""The draws of a run so far, and the decision to stop or continue."""

import dataclasses
import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxino.backends.programs import Totals, add_arrays, reduce_moments
from jaxino.backends.threads import map_in_threads
from jaxino.diagnostics import moments as statistics
from jaxino.diagnostics.autocorrelation import estimate_moment_times
from jaxino.diagnostics.moments import MAX_RHAT, MIN_ESS_PER_CHAIN, Diagnostics, Moments
from jaxino.runtime.arguments import MAX_BYTES
from jaxino.utils.platforms import is_accelerator

FEW_CHAINS = 128  # with fewer, the spread of their means is too noisy an estimate of ESS
_FIRST_STAGE_DRAWS = 10
_PLANNED_EFFICIENCY = 0.4  # ESS per draw, as warm-up spaces them
_THINNING_THRESHOLD_BYTES = 2**27
_COPY_COST_PER_BYTE = 15  # from an accelerator to the host


class StoppingCriteria(NamedTuple):
    """The user's `ess` and `draws`, and the sizes of the run. `draw_bytes` is for all chains."""

    ess: float
    draws: int
    chain_count: int
    variable_count: int
    draw_bytes: int
    has_few_chains: bool = False  # as in `StaticConfig`

    @property
    def planned_draws(self) -> int:
        per_chain = max(self.ess / self.chain_count, MIN_ESS_PER_CHAIN)
        return max(math.ceil(per_chain / _PLANNED_EFFICIENCY), self.draws)

    @property
    def max_cycles(self) -> int:
        return 6000 + 300 * self.planned_draws

    @property
    def max_draws(self) -> int:
        return MAX_BYTES // self.draw_bytes

    def choose_thinning(self, cycle_cost: float) -> int:
        """Return the cycles per draw that reach `ess` soonest, copying the draws included."""
        thin = np.arange(1, 4 if is_accelerator() else 2)
        required = self.ess / self.chain_count / np.tanh(thin * np.arctanh(_PLANNED_EFFICIENCY))
        draws = np.maximum(required, max(2 * _FIRST_STAGE_DRAWS, self.draws))
        copy_cost = _COPY_COST_PER_BYTE * self.draw_bytes / self.chain_count
        return int(thin[np.argmin(draws * (thin * cycle_cost + copy_cost))])


class DrawBlock(NamedTuple):
    """The first `draw_count` draws of a buffer for each shard, on the device or on the host."""

    buffers: list[Any]
    draw_count: int

    def fetch_draws(self) -> list[np.ndarray]:
        return [buffer[:, : self.draw_count] for buffer in jax.device_get(self.buffers)]


class SamplingStage(NamedTuple):
    """The draws between two evaluations of the diagnostics, and each shard's moment sums."""

    required_draws: int = _FIRST_STAGE_DRAWS
    draw_count: int = 0
    moment_sums: tuple = ()
    blocks: tuple[DrawBlock, ...] = ()


def _add_sums(first: tuple, second: tuple) -> tuple:
    return tuple(map(add_arrays, first, second)) if first and second else first or second


def _refine_ess(diagnostics: Diagnostics, draws: np.ndarray) -> Diagnostics:
    """Replace the ESS of the user's variables by its estimate from their autocorrelations."""
    chain_count, draw_count, variable_count = draws.shape
    blocks = np.array_split(draws, min(-(-draws.size // 2**17), variable_count), 2)
    times = np.hstack(map_in_threads(estimate_moment_times, blocks))
    ess = diagnostics.ess.reshape(2, -1).copy()
    ess[:, :variable_count] = (ess[:, :variable_count] > 0) * chain_count * draw_count / times
    return diagnostics._replace(ess=ess.ravel())


@dataclasses.dataclass
class DrawBuffer:
    """Stages of draws. Their lengths never depend on the time, so a key gives one result.

    `totals` are the trials, capped steps and NaNs. The next two fields count midpoint tests.
    `request` is the [ess, draws] that the last stage was planned for, if that is known.
    """

    stages: list[SamplingStage] = dataclasses.field(default_factory=lambda: [SamplingStage()])
    thin: int = 1
    cycles: int = 0
    totals: Any = dataclasses.field(default_factory=lambda: np.zeros(3, np.int64))
    midpoint_count: int = 0
    infeasible_midpoints: int = 0
    request: list[float] | None = None

    @property
    def draw_count(self) -> int:
        return sum(stage.draw_count for stage in self.stages)

    def list_blocks(self) -> list[DrawBlock]:
        return [block for stage in self.stages for block in stage.blocks]

    def resume_run(self, criteria: StoppingCriteria) -> None:
        """End the last stage where it is, if it was planned for another request."""
        request, last = [criteria.ess, criteria.draws], self.stages[-1]
        is_stale = self.request not in (None, request) or self.cycles >= criteria.max_cycles
        if is_stale and len(self.stages) > 1:
            self.stages[-1:] = [last._replace(required_draws=last.draw_count)] * bool(last.blocks)
        self.request = request

    def add_block(self, block: DrawBlock, moment_sums: tuple, totals: Totals) -> None:
        required, count, sums, blocks = self.stages[-1]
        sums, count = _add_sums(sums, moment_sums), count + block.draw_count
        # One assignment, so that an interrupt cannot leave the sums and the draws inconsistent.
        self.stages[-1] = SamplingStage(required, count, sums, (*blocks, block))
        self.cycles += block.draw_count * self.thin
        self.totals = self.totals + totals[:3]
        self.midpoint_count += sum(map(len, block.buffers))
        self.infeasible_midpoints += totals.infeasible_midpoints

    def move_draws_to_host(self) -> None:
        """Free the device's buffers. No draw is copied from the device twice."""
        for index, stage in enumerate(self.stages):
            blocks = tuple(block._replace(buffers=block.fetch_draws()) for block in stage.blocks)
            self.stages[index] = stage._replace(blocks=blocks)

    def reduce_moments(self) -> tuple[Moments, int]:
        """Return the moments of the two halves of the run, and the first stage of the second."""
        stages = [stage for stage in self.stages if stage.draw_count]
        ends = np.cumsum([stage.draw_count for stage in stages])
        split = 1 + int(np.argmin(np.abs(ends[:-1] - ends[-1] / 2))) if len(stages) > 1 else 1
        halves = stages[:split], stages[split:] or stages
        sums = (list(reduce(_add_sums, (stage.moment_sums for stage in half))) for half in halves)
        counts = np.array([sum(stage.draw_count for stage in half) for half in halves], np.int32)
        return Moments(*jax.device_get(reduce_moments(*sums, counts)).astype(float)), split

    def _plan_thinning(self, criteria: StoppingCriteria, growth: float, ess: float) -> tuple:
        """Return a factor for `thin`, and the further draws that then multiply `ess` by `growth`.

        The earlier draws all stay. The diagnostics compare the chains' means, so they hold for any
        spacing of the draws.
        """
        count, last = self.draw_count, DrawBuffer(self.stages[-1:])  # only it has the present thin
        found = statistics.compute_diagnostics(last.reduce_moments()[0], criteria.chain_count)
        overall = ess / (criteria.chain_count * count)
        efficiency = max(found.ess.min() / (criteria.chain_count * last.draw_count), overall)
        # u * count further draws, r times as efficient, multiply the ESS by (1 + u)² / (1 + u / r).
        factors = np.arange(1, min(math.ceil(2 * _PLANNED_EFFICIENCY / efficiency), 16) + 1)
        linear = growth * overall / np.tanh(factors * np.arctanh(min(efficiency, 0.99))) / 2 - 1
        added = count * (linear + np.sqrt(linear**2 + growth - 1))
        # Beyond the square root, the earlier draws would dominate the variance of the mean.
        is_wasteful = efficiency < 0.1 and added[0] > count
        preferred = min(_PLANNED_EFFICIENCY / efficiency, growth**0.5) if is_wasteful else 1
        is_enough = (factors >= preferred) & (count + 1.25 * added <= criteria.max_draws)
        index = np.argmax(is_enough) if is_enough.any() else -1
        return int(factors[index]), math.ceil(added[index])

    def end_stage(self, criteria: StoppingCriteria, assemble: Callable) -> Diagnostics | None:
        """Return the diagnostics if the run is done, or else open the next stage.

        `assemble` maps blocks to draws of the user's variables.
        """
        chain_count, count = criteria.chain_count, self.draw_count
        moments, split = self.reduce_moments() if len(self.stages) > 1 else (None, 0)
        if moments is None or statistics.has_drifted(moments, chain_count):
            del self.stages[:split]
            self.stages.append(SamplingStage(self.draw_count))
            return None
        diagnostics = statistics.compute_diagnostics(moments, chain_count)
        excess_rhat, noise = diagnostics.rhat.max() ** 2 - 1, 1.0
        if has_few_chains := criteria.has_few_chains and chain_count < FEW_CHAINS:
            self.move_draws_to_host()
            diagnostics = _refine_ess(diagnostics, assemble(self.list_blocks()))
            noise, rhat_noise = statistics.estimate_extreme_noise(len(diagnostics.ess), chain_count)
            allowances = rhat_noise / np.maximum(diagnostics.ess, MIN_ESS_PER_CHAIN * chain_count)
            excess_rhat = np.max(diagnostics.rhat**2 - 1 - allowances)
        ess = diagnostics.ess.reshape(2, -1)
        lowest = max(
            min(ess[:, : criteria.variable_count].min(), noise * ess.min()), chain_count / 2
        )
        shortfall = max(
            criteria.ess / max(ess[:, : criteria.variable_count].min(), lowest),
            criteria.ess / (count * chain_count),  # the ESS of a fixed variable
            MIN_ESS_PER_CHAIN * chain_count / lowest,
            excess_rhat / (MAX_RHAT**2 - 1),
        )
        if shortfall <= 1 and count >= criteria.draws:
            return diagnostics

        # A short run overstates the efficiency, so one stage at most quintuples the run.
        # With few chains it understates it instead, as the minimum of many noisy estimates.
        growth, factor = min(1.03 * shortfall ** (0.75 if has_few_chains else 1), 1e6), 1
        added = math.ceil(count * growth) - count
        limit = _THINNING_THRESHOLD_BYTES / criteria.draw_bytes if growth > 2 else math.inf
        limit = math.inf if has_few_chains else limit  # their warm-up has spaced the draws
        if count + added > max(min(limit, criteria.max_draws), criteria.draws, count):
            factor, added = self._plan_thinning(criteria, growth, lowest)
        added = min(
            max(added, criteria.draws - count, count // (16 if has_few_chains else 8), 2), 4 * count
        )
        if has_few_chains:  # checking is cheaper than their surplus draws
            added = min(added, max(count, criteria.draws - count))
        self.thin *= factor
        self.stages.append(SamplingStage(max(min(added, criteria.max_draws - count), 1)))
        return None
