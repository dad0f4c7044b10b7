"""A batch of 1,000 truncated Gaussians: one `vmap` of jaxino against a loop over hopsy."""

import math
import time
import warnings
from functools import cache, partial

import numpy as np

from benchmarks.ess import estimate_column_ess
from benchmarks.measure import select_median_run
from benchmarks.report import CORE_COUNT, log_message, print_table

PROBLEM_COUNT, DIMENSION, INEQUALITY_COUNT, CHAIN_COUNT = 1000, 10, 10, 64
ESS_TARGETS = 1000, 3000, 10_000
EVALUATED_COUNT, TUNING_COUNT, BURN_IN_DRAWS = 40, 8, 20
CAPTION = (
    f"Seconds to sample {PROBLEM_COUNT:,} Gaussians in {DIMENSION} dimensions, each with its own "
    f"mean, covariance and {INEQUALITY_COUNT} inequalities, including set-up and warm-up; median "
    f"of three runs. ESS is the minimum over coordinates, averaged over {EVALUATED_COUNT} "
    "problems. Each sampler runs to approximately the target ESS, and its sampling time is scaled "
    f"to the target. hopsy runs those {EVALUATED_COUNT} problems with its best proposal on one "
    "core, and its time is scaled to all problems on all cores."
)
# (proposal name, hyperparameters, thinning)
HOPSY_CONFIGS = [
    ("TruncatedGaussian", {}, 1),
    ("TruncatedGaussian", {}, 2),
    ("TruncatedGaussian", {}, 4),
    ("GaussianCoordinateHitAndRun", {"stepsize": 1.0}, 5 * DIMENSION),
    ("BilliardWalk", {"stepsize": 1.0, "max_reflections": 10_000}, 8),
]


def build_problems():
    """Return batched (mean, covariance, A, b). Every polytope contains the origin."""
    generator = np.random.default_rng(0)
    covariance_factors = generator.normal(size=(PROBLEM_COUNT, DIMENSION, 2 * DIMENSION))
    normals = generator.normal(size=(PROBLEM_COUNT, INEQUALITY_COUNT, DIMENSION))
    return (
        generator.normal(0, 0.5, (PROBLEM_COUNT, DIMENSION)),
        covariance_factors @ covariance_factors.transpose(0, 2, 1) / (2 * DIMENSION),
        normals / np.linalg.norm(normals, axis=2, keepdims=True),
        generator.uniform(0.1, 1, (PROBLEM_COUNT, INEQUALITY_COUNT)),
    )


class Timing:
    """Seconds for all problems: a constant set-up time, and a sampling time proportional to ESS."""

    def __init__(self, setup_seconds, sampling_seconds, draws):
        ess = np.array([estimate_column_ess(np.asarray(problem_draws)) for problem_draws in draws])
        self.setup_seconds, self.sampling_seconds = setup_seconds, sampling_seconds
        self.ess = ess.min((1, 2)).mean()
        self.means = np.array([problem_draws.mean((0, 1)) for problem_draws in draws])
        sd = np.array([problem_draws.std((0, 1)) for problem_draws in draws])
        self.standard_errors = sd / np.sqrt(ess[:, 0])

    def estimate_seconds(self, ess):
        return float(self.setup_seconds + self.sampling_seconds * ess / self.ess)

    def __str__(self):
        sampling = f"{self.sampling_seconds:.2f} s for ESS {self.ess:,.0f}"
        return f"set-up {self.setup_seconds:.2f} s, then {sampling}"


def time_median_of_three(time_run, ess):
    return select_median_run(
        [time_run(seed) for seed in range(3)], lambda run: run.estimate_seconds(ess)
    )


def time_jaxino(problems, ess):
    """Return the median `Timing` and the compilation time in seconds."""
    import jax

    import jaxino

    @jax.jit
    @jax.vmap
    def warm_up_batch(key, mean, covariance, A, b):
        V, domain = jaxino.Gaussian(mean, covariance), jaxino.Polytope(A, b)
        return jaxino.warm_up(key, V, 0 * mean, domain=domain, chains=CHAIN_COUNT, num_steps=500)

    @jax.jit
    @jax.vmap
    def sample_batch(key, sampler):
        return sampler.run(key, math.ceil(1.25 * ess / CHAIN_COUNT))[1]

    def generate_keys(seed):
        return jax.random.split(jax.random.key(seed), PROBLEM_COUNT)

    jax.clear_caches()
    keys, start = generate_keys(0), time.perf_counter()
    warm_up_batch = warm_up_batch.lower(keys, *problems).compile()
    sample_batch = sample_batch.lower(keys, warm_up_batch.out_info).compile()
    compile_seconds = time.perf_counter() - start

    def time_run(seed):
        keys, start = generate_keys(seed), time.perf_counter()
        samplers = jax.block_until_ready(warm_up_batch(keys, *problems))
        setup_end = time.perf_counter()
        draws = np.asarray(sample_batch(keys, samplers))
        sampling_seconds = time.perf_counter() - setup_end
        if failed_count := np.isnan(draws).any((1, 2, 3)).sum():
            raise jaxino.ConvergenceError(f"{failed_count} problems ended with a failed status.")
        return Timing(setup_end - start, sampling_seconds, draws[:EVALUATED_COUNT])

    return time_median_of_three(time_run, ess), compile_seconds


def time_hopsy(problems, problem_count, ess, config, seed=0):
    with warnings.catch_warnings(action="ignore"):
        import hopsy

    proposal_name, hyperparameters, thinning = config
    generator, draws = hopsy.RandomNumberGenerator(seed), []
    setup_seconds = sampling_seconds = 0.0
    for mean, covariance, A, b in zip(*(array[:problem_count] for array in problems), strict=True):
        start = time.perf_counter()
        problem = hopsy.Problem(A, b, hopsy.Gaussian(mean, covariance))
        proposal = getattr(hopsy, f"{proposal_name}Proposal")(
            problem, starting_point=0 * mean, **hyperparameters
        )
        chain = hopsy.MarkovChain(problem, proposal)
        chain.draw(generator, BURN_IN_DRAWS * thinning)
        setup_end = time.perf_counter()
        series = [chain.draw(generator, thinning)[1] for _ in range(3 * ess)]
        setup_seconds += setup_end - start
        sampling_seconds += time.perf_counter() - setup_end
        draws.append(np.array(series)[None])
    scale = PROBLEM_COUNT / problem_count / CORE_COUNT
    return Timing(scale * setup_seconds, scale * sampling_seconds, draws)


def run_suite(options):
    problems = build_problems()

    @cache
    def select_best_config():
        time_config = partial(time_hopsy, problems, TUNING_COUNT, ESS_TARGETS[0])
        return min(
            HOPSY_CONFIGS, key=lambda config: time_config(config).estimate_seconds(ESS_TARGETS[0])
        )

    def measure_row(ess):
        timing, compile_seconds = time_jaxino(problems, ess)
        log_message(f"jaxino: {timing}")
        cells = {"jaxino": timing.estimate_seconds(ess), "Compilation": compile_seconds}
        if options.includes_peer("hopsy"):
            peer = time_median_of_three(
                partial(time_hopsy, problems, EVALUATED_COUNT, ess, select_best_config()), ess
            )
            log_message(f"hopsy, {select_best_config()}: {peer}")
            combined_errors = np.hypot(timing.standard_errors, peer.standard_errors)
            z_scores = np.abs(timing.means - peer.means) / combined_errors
            cells |= {
                "hopsy": peer.estimate_seconds(ess),
                "Ratio": peer.estimate_seconds(ess) / cells["jaxino"],
            }
            cells["Largest z-score"] = float(z_scores.max())
        return cells

    rows = {f"{ess:,}": partial(measure_row, ess) for ess in ESS_TARGETS}
    columns = ["ESS per problem", "jaxino", "Compilation", "hopsy", "Ratio", "Largest z-score"]
    print_table(options, "A batch of problems", CAPTION, columns, rows)
