"""Measurement of steady-state ESS per second, with adaptive run lengths."""

import time
from dataclasses import dataclass

import numpy as np

from benchmarks.ess import estimate_column_ess
from benchmarks.report import format_cell, log_message

RUN_SECONDS = 1.0
MAX_SECONDS = 30.0
# With a lower ESS per chain, the autocorrelation time of slow directions is underestimated.
MIN_ESS_PER_CHAIN = 10
# The minimum of many noisy estimates is biased low, so a run continues until TARGET_ESS, for a
# total of up to EXTRA_SECONDS.
TARGET_ESS, EXTRA_SECONDS = 10_000, 3.0
MAX_STORED_VALUES = 20_000_000
# Thinning to this many draws per effective draw loses 3% of the ESS, and makes storage negligible.
DRAWS_PER_ESS = 3


@dataclass(frozen=True)
class Measurement:
    ess: float
    seconds: float
    chain_count: int
    draw_count: int
    mean: np.ndarray
    mcse: np.ndarray

    @classmethod
    def from_draws(cls, draws, seconds):
        """Summarise `draws`, of shape (chain, draw, column) and in the original coordinates."""
        ess = estimate_column_ess(draws)
        mean = draws.mean(axis=(0, 1), dtype=np.float64)
        sd = draws[:, :: max(draws[..., 0].size // 20_000, 1)].std(axis=(0, 1), dtype=np.float64)
        min_ess = float(ess.min()) if np.isfinite(ess.min()) else 1.0
        return cls(min_ess, seconds, *draws.shape[:2], mean, sd / np.sqrt(ess[0]))

    @property
    def ess_per_second(self):
        return self.ess / self.seconds

    @property
    def required_length_factor(self):
        """The factor by which the run length must grow to reach MIN_ESS_PER_CHAIN."""
        return MIN_ESS_PER_CHAIN * self.chain_count / self.ess

    def __str__(self):
        # Mark the rate as approximate if the run timed out below MIN_ESS_PER_CHAIN.
        return ("≈ " if self.required_length_factor > 1 else "") + format_cell(self.ess_per_second)

    def format_summary(self):
        details = f"{self.chain_count} chains, ESS {self.ess:,.0f}, {self.seconds:.1f} s"
        return f"{self} ESS/s ({details})"


def compute_max_z_score(first, second):
    """Return the largest difference between the means of two runs, in combined standard errors."""
    is_nonconstant = (first.mcse > 0) & (second.mcse > 0)
    differences = np.abs(first.mean - second.mean)[is_nonconstant]
    return float(np.max(differences / np.hypot(first.mcse, second.mcse)[is_nonconstant]))


def select_median_run(runs, metric=lambda run: run.ess_per_second):
    return sorted(runs, key=metric)[len(runs) // 2]


def measure_peer(extend_chains, seconds=RUN_SECONDS, timeout=MAX_SECONDS):
    """Extend a run until its ESS estimate is reliable, or until `timeout` seconds of sampling.

    `extend_chains(seconds)` continues the same chains for about `seconds`, and returns the draws
    and the elapsed seconds of the new segment.
    """
    segments, elapsed = [], 0.0
    while True:
        draws, segment_seconds = extend_chains(seconds)
        segments.append(draws)
        elapsed += segment_seconds
        run = Measurement.from_draws(np.concatenate(segments, axis=1), elapsed)
        growth_factor = max(
            run.required_length_factor, min(TARGET_ESS / run.ess, EXTRA_SECONDS / elapsed)
        )
        if growth_factor <= 1 or elapsed >= timeout:
            return run
        # The estimate from a short run is noisy, so the length at most doubles per iteration.
        seconds = min((1.1 * growth_factor - 1) * elapsed, elapsed, timeout - elapsed)


def measure_jaxino(name, *arguments, **keywords):
    """Warm up `jaxino.sample(key, *arguments, **keywords)`, then time a continuation of it.

    Returns the measurement and the draws.
    """
    import jax

    import jaxino

    initial_result = jaxino.sample(jax.random.key(0), *arguments, progress=False, **keywords)
    chain_count = len(initial_result.draws)
    ess = 1.2 * MIN_ESS_PER_CHAIN * chain_count

    def time_sampling(seed):
        start = time.perf_counter()
        draws = jaxino.sample(
            jax.random.key(seed), initial_result.sampler, ess=int(ess), progress=False
        ).draws
        return Measurement.from_draws(draws, seconds=time.perf_counter() - start), draws

    for attempt in range(1, 6):
        run, draws = time_sampling(attempt)
        duration_factor = min(RUN_SECONDS / run.seconds, MAX_STORED_VALUES / draws.size)
        growth_factor = max(duration_factor, run.required_length_factor)
        if growth_factor <= 1:
            break
        ess = 1.2 * growth_factor * max(ess, run.ess)
    # Page faults on newly allocated memory make single timings noisy, so take the median of three.
    run = select_median_run([run, time_sampling(6)[0], time_sampling(7)[0]])
    log_message(f"{name}, jaxino: {run.format_summary()}")
    return run, draws


def search_hyperparameters(objective, initial_values, strides=(4, 2, 1)):
    """Maximise `objective(hyperparameters)` by pattern search on a logarithmic grid.

    `initial_values` is a dict of positive numbers. Each step scales one of them by a factor of
    2 ** (±stride / 4). Returns (objective value, hyperparameters) for all evaluated points, best
    first.
    """

    def get_hyperparameters(grid_index):
        pairs = zip(initial_values.items(), grid_index, strict=True)
        return {name: value * 2 ** (offset / 4) for (name, value), offset in pairs}

    scores = {}

    def evaluate_objective(grid_index):
        if grid_index not in scores:
            scores[grid_index] = objective(get_hyperparameters(grid_index))
        return scores[grid_index]

    best = (0,) * len(initial_values)
    for stride in strides:
        increments = [
            sign * stride * axis
            for axis in np.eye(len(initial_values), dtype=int)
            for sign in (1, -1)
        ]
        previous = None
        while best != previous:
            previous = best
            neighbours = [tuple((best + increment).tolist()) for increment in increments]
            best = max([best, *neighbours], key=evaluate_objective)
    ranking = sorted(scores, key=scores.get)[::-1]
    return [(scores[grid_index], get_hyperparameters(grid_index)) for grid_index in ranking]


def format_hyperparameters(hyperparameters):
    return ", ".join(f"{name} {float(f'{value:.3g}'):g}" for name, value in hyperparameters.items())
