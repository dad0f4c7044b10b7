"""hopsy with PolyRound: one chain per core, with the best proposal, step size and thinning.

Each worker times its own loop, so hopsy's time excludes process start-up and the transfer of draws.
"""

import functools
import hashlib
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import (
    DRAWS_PER_ESS,
    Measurement,
    format_hyperparameters,
    measure_peer,
    search_hyperparameters,
)
from benchmarks.report import CORE_COUNT, log_message

CACHE_DIRECTORY = Path(tempfile.gettempdir()) / "jaxino-benchmarks"
PILOT_SECONDS = 0.25
MAX_REFLECTIONS = 10_000


class TransformedPolytope(NamedTuple):
    """The polytope A z <= b, with x = shift + transformation z and an interior point `centre`."""

    A: np.ndarray
    b: np.ndarray
    transformation: np.ndarray
    shift: np.ndarray
    centre: np.ndarray


class HopsyConfig(NamedTuple):
    proposal_name: str
    is_rounded: bool
    hyperparameters: dict
    thinning: int

    def __str__(self):
        values = format_hyperparameters({**self.hyperparameters, "thinning": self.thinning})
        return f"{self.proposal_name}, {'rounded' if self.is_rounded else 'unrounded'}, {values}"


def get_cache_path(problem):
    arrays = (np.ascontiguousarray(array) for array in problem.constraints.values())
    return CACHE_DIRECTORY / f"{hashlib.sha256(b''.join(map(bytes, arrays))).hexdigest()[:20]}.npz"


def run_polyround(problem):
    """Simplify and round the polytope, and cache its unrounded and rounded forms."""
    from PolyRound.api import PolyRoundApi, Polytope

    def extract_arrays(polytope):
        parts = polytope.A, polytope.b, polytope.transformation, polytope.shift
        return [part.to_numpy(float, copy=True) for part in parts]

    equalities = map(problem.constraints.get, ("A_eq", "b_eq"))
    with warnings.catch_warnings(action="ignore"):
        polytope = PolyRoundApi.simplify_polytope(
            Polytope(*problem.build_inequalities(), *equalities)
        )
        if not polytope.inequality_only:
            polytope = PolyRoundApi.transform_polytope(polytope)
        unrounded = extract_arrays(polytope)
        rounded = extract_arrays(PolyRoundApi.round_polytope(polytope))
    centre = np.linalg.lstsq(unrounded[2], rounded[3] - unrounded[3])[0]
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    np.savez(get_cache_path(problem), *unrounded, centre, *rounded, np.zeros_like(centre))


def list_candidates(problem):
    """Return (polytope, initial `HopsyConfig`) for each candidate configuration."""
    if problem.covariance is not None:
        # PolyRound cannot round an unbounded set; the truncated Gaussian proposal whitens itself.
        # BilliardMALA is excluded: at the step sizes where it is fast, its means have 20% bias.
        dimension = len(problem.covariance)
        polytope = TransformedPolytope(
            *problem.build_inequalities(),
            np.eye(dimension),
            np.zeros(dimension),
            np.ones(dimension),
        )
        configs = [
            HopsyConfig("TruncatedGaussian", False, {}, 1),
            HopsyConfig("GaussianCoordinateHitAndRun", False, {"stepsize": 1.0}, 2 * dimension),
            HopsyConfig("BilliardWalk", False, {"stepsize": 2.0}, 4),
        ]
        return [(polytope, config) for config in configs]
    if not get_cache_path(problem).exists():
        run_polyround(problem)
    with np.load(get_cache_path(problem)) as cached:
        arrays = list(cached.values())
    unrounded, rounded = TransformedPolytope(*arrays[:5]), TransformedPolytope(*arrays[5:])
    dimension = len(rounded.centre)
    # Only coordinate proposals can benefit from the unrounded axes. Hit-and-run in random
    # directions is excluded: it needs a matrix product per step, and is at least ten times slower.
    return [
        (unrounded, HopsyConfig("UniformCoordinateHitAndRun", False, {}, 2 * dimension)),
        (rounded, HopsyConfig("UniformCoordinateHitAndRun", True, {}, 2 * dimension)),
        (rounded, HopsyConfig("BilliardWalk", True, {"stepsize": 8.0}, 1)),
    ]


def run_chain(
    polytope, covariance, proposal_name, hyperparameters, thinning, seconds, initial_position, seed
):
    """Sample z for `seconds` in a worker process. Return the draws and the seconds per draw."""
    with warnings.catch_warnings(action="ignore"):
        import hopsy

    mean = np.zeros(len(initial_position))
    model = None if covariance is None else hopsy.Gaussian(mean, covariance)
    problem = hopsy.Problem(polytope.A, polytope.b, model)
    if "Billiard" in proposal_name:
        hyperparameters = {**hyperparameters, "max_reflections": MAX_REFLECTIONS}
    proposal_class = getattr(hopsy, f"{proposal_name}Proposal")
    proposal = proposal_class(problem, starting_point=initial_position, **hyperparameters)
    chain = hopsy.MarkovChain(problem, proposal)
    generator = hopsy.RandomNumberGenerator(seed)
    draws, start = [], time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or len(draws) < 4:
        draws.append(chain.draw(generator, thinning)[1])
    return np.array(draws), elapsed / len(draws)


@functools.cache
def get_process_pool():
    # Forking is unsafe once JAX has started its threads.
    return ProcessPoolExecutor(CORE_COUNT, multiprocessing.get_context("spawn"))


class HopsyEnsemble:
    """One chain per core, initialised at the centre of `polytope`."""

    def __init__(self, problem, polytope, proposal_name):
        self.polytope, self.positions = polytope, [polytope.centre] * CORE_COUNT
        self.run_chain = functools.partial(run_chain, polytope, problem.covariance, proposal_name)
        self.generator = np.random.default_rng(0)

    def extend_chains(self, hyperparameters, thinning, seconds):
        run_segment = functools.partial(self.run_chain, hyperparameters, thinning, seconds)
        seeds = self.generator.integers(2**31, size=CORE_COUNT).tolist()
        chains, seconds_per_draw = zip(
            *get_process_pool().map(run_segment, self.positions, seeds), strict=True
        )
        draw_count = min(map(len, chains))
        draws = np.stack([chain[:draw_count] for chain in chains])
        self.positions = draws[:, -1]
        elapsed = draw_count * float(np.mean(seconds_per_draw))
        return self.polytope.shift + draws @ self.polytope.transformation.T, elapsed


class TunedCandidate(NamedTuple):
    pilot_rate: float  # ESS per second
    config: HopsyConfig
    extend_chains: Callable


def tune_candidate(problem, polytope, config):
    """Burn in the chains, then tune the hyperparameters and the thinning of `config`."""
    ensemble = HopsyEnsemble(problem, polytope, config.proposal_name)
    hyperparameters = config.hyperparameters
    ensemble.extend_chains(hyperparameters, config.thinning, PILOT_SECONDS / 2)

    def run_pilot(values):
        return Measurement.from_draws(
            *ensemble.extend_chains(values, config.thinning, PILOT_SECONDS)
        )

    if hyperparameters:
        hyperparameters = search_hyperparameters(
            lambda values: run_pilot(values).ess_per_second, hyperparameters, strides=(4, 2)
        )[0][1]
    run = run_pilot(hyperparameters)
    steps_per_ess = config.thinning * run.chain_count * run.draw_count / run.ess
    thinning = max(round(steps_per_ess / DRAWS_PER_ESS), 1)
    return TunedCandidate(
        run.ess_per_second,
        config._replace(hyperparameters=hyperparameters, thinning=thinning),
        functools.partial(ensemble.extend_chains, hyperparameters, thinning),
    )


def measure_hopsy(name, problem):
    """Return hopsy's best steady-state `Measurement`, and its `HopsyConfig`."""
    candidates = [tune_candidate(problem, *candidate) for candidate in list_candidates(problem)]
    candidates.sort(key=lambda candidate: -candidate.pilot_rate)
    # Pilot runs are noisy, so the second-best candidate is also measured if it is within 30%.
    runs = [
        (measure_peer(candidate.extend_chains), candidate.config)
        for candidate in candidates[:2]
        if candidate.pilot_rate > 0.7 * candidates[0].pilot_rate
    ]
    for run, config in runs:
        log_message(f"{name}, hopsy: {run.format_summary()}; {config}")
    return max(runs, key=lambda pair: pair[0].ess_per_second)
