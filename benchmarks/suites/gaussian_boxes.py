"""Time to a given error for Gaussian box probabilities, against SciPy and minimax tilting."""

import math
import time
from functools import partial

import jax
import numpy as np
from scipy import special, stats

from benchmarks import minimax_tilting
from benchmarks.report import print_table
from jaxino import Gaussian, estimate_log_probability
from jaxino.gaussians.estimator import REPLICATE_COUNT

KEY_COUNT, COVERAGE_KEY_COUNT = 12, 200
POINT_COUNTS = [4**power for power in range(5, 12)]
BUDGET = 0.25  # seconds


def build_equicorrelated_box(dimension, correlation, lower, upper):
    return correlation + (1 - correlation) * np.eye(dimension), lower, upper


def compute_equicorrelated_log_probability(dimension, correlation, lower, upper):
    """Integrate over the common factor, given which the variables are independent."""
    factor, spacing = np.linspace(-12, 12, 2_400_001, retstep=True)
    sides = (
        (bound - factor * correlation**0.5) / (1 - correlation) ** 0.5 for bound in (lower, upper)
    )
    with np.errstate(all="ignore"):
        log_conditional = minimax_tilting.compute_moments(*sides)[0]
    return special.logsumexp(stats.norm.logpdf(factor) + dimension * log_conditional, b=spacing)


def compute_distances(points):
    return np.linalg.norm(points[:, None] - points[None], axis=-1)


def build_probit_evidence():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(150, 8))
    design *= np.sign(design @ rng.normal(size=8) + rng.normal(size=150))[:, None]
    return np.eye(150) + 4 * design @ design.T, 0, np.inf


def build_random_box():
    rng = np.random.default_rng(1)
    root = rng.normal(size=(30, 45)) / 45**0.5
    lower = rng.normal(-1, 1, 30)
    return root @ root.T, lower, lower + rng.uniform(1, 4, 30)


def build_barrier_box():
    """A random walk of 64 steps stays between two barriers."""
    times = np.arange(1, 65) / 64
    return np.minimum.outer(times, times), -0.5, 1


def build_censored_box():
    """A smooth process, observed with noise, is below a detection limit that drifts."""
    times = np.linspace(0, 1, 80)
    smooth = np.exp(-((compute_distances(times[:, None]) / 0.15) ** 2) / 2)
    return smooth + 0.2 * np.eye(80), -np.inf, np.sin(6 * times) - 0.5


def build_choice_box():
    """The first of 21 alternatives has the largest utility, in a model with three factors."""
    rng = np.random.default_rng(2)
    loadings, utilities = rng.normal(size=(21, 3)), rng.normal(size=21)
    differences = np.eye(21)[0] - np.eye(21)[1:]
    covariance = differences @ (loadings @ loadings.T + np.eye(21)) @ differences.T
    return covariance, -differences @ utilities, np.inf


def build_comparison_box():
    """No pair of seven groups of unequal size differs by 2.8 sd. The covariance has rank 6."""
    first, second = np.triu_indices(7, 1)
    contrasts = (np.eye(7)[first] - np.eye(7)[second]) / np.sqrt(np.arange(5, 12))
    contrasts /= np.linalg.norm(contrasts, axis=1, keepdims=True)
    return contrasts @ contrasts.T, -2.8, 2.8


def build_default_box():
    """Exactly 8 given firms of 40 default, in a model with a market and four sectors."""
    sectors, has_defaulted = np.arange(40) % 4, np.arange(40) < 8
    covariance = 0.2 + 0.25 * np.equal.outer(sectors, sectors) + 0.55 * np.eye(40)
    return covariance, np.where(has_defaulted, -np.inf, -2), np.where(has_defaulted, -2, np.inf)


def build_ordinal_box():
    """One subject's 24 responses in five categories, with a random effect and AR(1) noise."""
    covariance = 0.4 + 0.6 * 0.6 ** compute_distances(np.arange(24)[:, None])
    latents = np.linalg.cholesky(covariance) @ np.random.default_rng(3).normal(size=24)
    cuts = np.array([-np.inf, -1.2, -0.4, 0.4, 1.2, np.inf])
    categories = np.searchsorted(cuts, latents)
    return covariance, cuts[categories - 1], cuts[categories]


def build_boxes():
    """Map each name to a covariance and bounds, for a mean of zero."""
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 15)] * 2), -1).reshape(-1, 2)
    return {
        "central, d = 10": build_equicorrelated_box(10, 0.5, -1, 2),
        "central, d = 50": build_equicorrelated_box(50, 0.5, -1, 2),
        "tail, d = 50": build_equicorrelated_box(50, 0.5, 3, 6),
        "AR(1) orthant, d = 100": (0.9 ** compute_distances(np.arange(100)[:, None]), 0, np.inf),
        "probit evidence, d = 150": build_probit_evidence(),
        "spatial field, d = 225": (np.exp(-compute_distances(grid) / 0.2), -np.inf, 0),
        "two barriers, d = 64": build_barrier_box(),
        "random box, d = 30": build_random_box(),
        "censored series, d = 80": build_censored_box(),
        "discrete choice, d = 20": build_choice_box(),
        # These three were chosen after the proposal had been tuned.
        "many comparisons, d = 21": build_comparison_box(),
        "credit defaults, d = 40": build_default_box(),
        "ordinal panel, d = 24": build_ordinal_box(),
    }


def run_jaxino(seed, covariance, lower, upper, point_count):
    arguments = jax.random.key(seed), Gaussian(0, covariance), lower, upper
    return float(estimate_log_probability(*arguments, num_points=point_count).value)


def run_scipy(seed, covariance, lower, upper, point_count):
    # The default absolute tolerance would stop after one batch if the probability is small.
    settings = {"lower_limit": lower, "maxpts": point_count, "abseps": 0, "rng": seed}
    return stats.multivariate_normal.logcdf(upper, cov=covariance, allow_singular=True, **settings)


def generate_runs(method, box):
    """Yield the estimates, the median CPU seconds and the seconds of compilation, for each size."""
    covariance, *bounds = box
    bounds = [np.broadcast_to(side, len(covariance)).astype(float) for side in bounds]
    for point_count in POINT_COUNTS:
        values, seconds = [], []
        for seed in range(KEY_COUNT):
            start = time.process_time()
            values.append(method(seed, covariance, *bounds, point_count))
            seconds.append(time.process_time() - start)
        yield np.array(values), np.median(seconds), seconds[0] - np.median(seconds)


def run_until_budget(method, box):
    runs = []
    for run in generate_runs(method, box):
        runs.append(run)
        if run[1] > BUDGET:
            break
    return runs


def interpolate_logs(x, xs, ys):
    return math.exp(np.interp(math.log(x), np.log(xs), np.log(ys)))


def measure_speed(box, options):
    own = run_until_budget(run_jaxino, box)
    reference = own[-1][0].mean()

    def list_errors(runs):
        """Return the sd over keys, plus any bias beyond the noise, and the times."""
        errors = []
        for values, *_ in runs:
            noise = math.hypot(values.std(), own[-1][0].std()) / KEY_COUNT**0.5
            bias = max(abs(values.mean() - reference) - 3 * noise, 0)
            errors.append(math.hypot(values.std(ddof=1), bias))
        return np.minimum.accumulate(errors), [run[1] for run in runs]

    errors, seconds = list_errors(own)
    cells = {"log P": f"{reference:.4f}", "Compilation, s": own[0][2]}
    cells |= {"Default, error": f"{errors[0]:.1e}", "Default, ms": 1e3 * seconds[0]}
    if not options.peers:
        return cells

    def compute_time(error):
        """Beyond the last run, the time is extrapolated at the Monte Carlo rate."""
        return (
            interpolate_logs(error, errors[::-1], seconds[::-1]) * max(errors[-1] / error, 1) ** 2
        )

    found = {
        "SciPy": interpolate_logs(BUDGET, *list_errors(run_until_budget(run_scipy, box))[::-1])
    }
    if np.linalg.matrix_rank(box[0]) == len(box[0]):  # minimax tilting requires that
        runs = run_until_budget(minimax_tilting.estimate_log_probability, box)
        net_errors, times = list_errors(runs)
        counts = POINT_COUNTS[: len(runs)]
        count = interpolate_logs(BUDGET, times, counts) / REPLICATE_COUNT
        found["Tilting"] = interpolate_logs(count, counts, net_errors) / REPLICATE_COUNT**0.5
        found["One net"] = interpolate_logs(BUDGET, times, net_errors)
    cells |= {f"{name}, error": f"{error:.1e}" for name, error in found.items()}
    replicated = min(error for name, error in found.items() if name != "One net")
    cells["Ratio"] = BUDGET / compute_time(replicated)
    return cells | {"Ratio, one net": BUDGET / compute_time(min(found.values()))}


def measure_coverage(*problem):
    covariance, lower, upper = build_equicorrelated_box(*problem)
    gaussian, expected = Gaussian(0, covariance), compute_equicorrelated_log_probability(*problem)
    keys = jax.random.split(jax.random.key(0), COVERAGE_KEY_COUNT)
    estimates = jax.vmap(lambda key: estimate_log_probability(key, gaussian, lower, upper))(keys)
    errors, stderrs = np.asarray(estimates.value, float) - expected, np.asarray(estimates.stderr)
    return {
        "log P": f"{expected:.4f}",
        "RMS error": f"{np.mean(errors**2) ** 0.5:.1e}",
        "Mean standard error": f"{stderrs.mean():.1e}",
        "Covered": int(np.sum(abs(errors) <= 1.96 * stderrs)),
    }


def run_suite(options):
    caption = (
        f"Errors are RMS errors of log P over {KEY_COUNT} keys, and times are CPU time of whole "
        f"calls. A peer's error is what it reaches in {1e3 * BUDGET:.0f} ms, and a ratio is that "
        "time over jaxino's time to the better peer's error. Like the other two, minimax tilting "
        "divides its points among replicates. As one net it has no error bar, and less error."
    )
    columns = ["Box", "log P", "Compilation, s", "Default, error", "Default, ms", "SciPy, error"]
    columns += ["Tilting, error", "One net, error", "Ratio", "Ratio, one net"]
    rows = {name: partial(measure_speed, box, options) for name, box in build_boxes().items()}
    print_table(options, "Box probabilities", caption, columns, rows, columns[-2:])

    problems = {
        "central": (10, 0.5, -1, 2),
        "tail": (10, 0.5, 3, 6),
        "tail in 3 variables": (3, 0.5, 3, np.inf),
        "correlation 0.99": (10, 0.99, -1, 2),
        "correlation 0.999999": (10, 0.999999, -1, 2),
    }
    caption = f"How many of {COVERAGE_KEY_COUNT} intervals of 1.96 standard errors hold log P."
    columns = ["Box", "log P", "RMS error", "Mean standard error", "Covered"]
    rows = {
        f"{name}, coverage": partial(measure_coverage, *each) for name, each in problems.items()
    }
    print_table(options, "Coverage of box probabilities", caption, columns, rows)
