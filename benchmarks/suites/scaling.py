"""Scaling of the cost of the paper's chain, counted in evaluations instead of time."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxino
from benchmarks.report import is_installed, log_message
from jaxino import theory
from jaxino.diagnostics.autocorrelation import estimate_autocorrelation_times

FIGURE_DIRECTORY = Path(__file__).parents[2] / "docs" / "figures"
DIMENSIONS = 8, 16, 32, 64, 128, 256
CONDITION_NUMBERS, CONDITION_DIMENSION = (1, 4, 16, 64, 256), 32
# The rule h = constant / d^2 and MAX_TRIALS were fixed before any measurement.
UNIFORM_CONSTANT, LIFTED_CONSTANT, MAX_TRIALS = 4.0, 0.1, 16
# A run has SERIES_COUNT series, each one coordinate of one chain with several effective draws.
SERIES_COUNT, DRAW_COUNT, DRAWS_PER_AUTOCORRELATION_TIME, GROUP_COUNT = 2048, 80, 16, 8


class Case(NamedTuple):
    """A target with an exact sampler.

    Its first `monitored_count` coordinates are identically distributed, with variance L =
    `covariance_norm`.
    """

    V: Callable | None
    domain: Callable | None
    sample_exact: Callable
    dimension: int
    monitored_count: int
    covariance_norm: float

    @property
    def step_size(self):
        return (UNIFORM_CONSTANT if self.V is None else LIFTED_CONSTANT) / self.dimension**2

    def build_chain(self, max_trials=MAX_TRIALS):
        return jaxino.in_and_out(self.V, self.step_size, max_trials=max_trials, domain=self.domain)

    def sample_initial_states(self, key, chain_count):
        keys = jax.random.split(key, chain_count + 1)
        positions = self.sample_exact(keys[0], (chain_count, self.dimension))
        return jax.vmap(self.build_chain().init)(positions, keys[1:])


def build_cube(dimension):
    def sample_exact(key, shape):
        return jax.random.uniform(key, shape, minval=-(3**0.5), maxval=3**0.5)

    return Case(
        None, lambda x: jnp.max(jnp.abs(x)) <= 3**0.5, sample_exact, dimension, dimension, 1.0
    )


def build_gaussian(dimension, condition=1, scaled=True):
    """Build a Gaussian whose variances, before scaling, are half `condition` and half 1."""
    sd = np.repeat(np.float32([condition**0.5, 1]), dimension // 2)
    radius = theory.ground_radius(dimension, smoothness=1) if scaled else 1
    V = theory.rescale(lambda x: jnp.sum((x / sd) ** 2) / 2, radius)

    def sample_exact(key, shape):
        return sd / radius * jax.random.normal(key, shape)

    monitored_count = dimension if condition == 1 else dimension // 2
    return Case(V, None, sample_exact, dimension, monitored_count, condition / radius**2)


def build_exponential(dimension):
    """Build a product of exponentials. Var V = d, the maximum, and the ground set is a simplex."""
    radius = 10 * dimension / (dimension + dimension**0.5)
    V = theory.rescale(lambda x: jnp.where(jnp.min(x) >= 0, jnp.sum(x), jnp.inf), radius)

    def sample_exact(key, shape):
        return jax.random.exponential(key, shape) / radius

    return Case(V, None, sample_exact, dimension, dimension, radius**-2)


class Estimate(NamedTuple):
    value: float
    error: float

    @classmethod
    def from_jackknife(cls, statistic, values):
        """Estimate `statistic(values)` and its error by a grouped jackknife over the rows.

        The rows of `values` must be independent.
        """
        group = np.arange(len(values)) % GROUP_COUNT
        leave_one_out = [statistic(values[group != index]) for index in range(GROUP_COUNT)]
        return cls(
            float(statistic(values)), float(np.std(leave_one_out) * (GROUP_COUNT - 1) ** 0.5)
        )

    def format_cells(self):
        """Format the value and the standard error to two significant figures of the latter."""
        decimals = max(1 - math.floor(math.log10(self.error)), 0)
        return f"{self.value:,.{decimals}f}", f"{self.error:,.{decimals}f}"

    def __str__(self):
        return " ± ".join(self.format_cells())


def measure_cost(case):
    """Estimate evaluations per effective draw: the maximum over x and x^2 of a monitored x."""
    chain, chain_count = case.build_chain(), max(SERIES_COUNT // case.monitored_count, GROUP_COUNT)
    # Free diffusion would have an autocorrelation time of 2 L / h steps.
    thinning = math.ceil(
        2.5 * case.covariance_norm / case.step_size / DRAWS_PER_AUTOCORRELATION_TIME
    )

    def generate_draw(states, key):
        states, info = chain.run(key, states, thinning)
        return states, (states.position[:, : case.monitored_count], info.trials)

    @jax.jit
    def run_chains(key):
        keys = jax.random.split(key, DRAW_COUNT + 1)
        return jax.lax.scan(
            generate_draw, case.sample_initial_states(keys[0], chain_count), keys[1:]
        )[1]

    draws, trials = jax.device_get(run_chains(jax.random.key(case.dimension)))

    def compute_cost(chain_indices):
        series = draws[:, chain_indices].reshape(DRAW_COUNT, -1).T
        times = estimate_autocorrelation_times(np.stack([series, series**2]))
        return times.max() * trials[:, chain_indices].mean()

    return Estimate.from_jackknife(compute_cost, np.arange(chain_count))


def fit_exponent(costs):
    """Fit a power law by weighted least squares, inflating the error if chi^2 / dof exceeds 1."""
    values, errors = np.array(list(costs.values())).T
    x, y, weights = np.log(list(costs)), np.log(values), values / errors
    line, covariance = np.polyfit(x, y, 1, w=weights, cov="unscaled")
    reduced_chi_squared = np.sum((weights * (y - np.polyval(line, x))) ** 2) / (len(x) - 2)
    return Estimate(line[0], math.sqrt(covariance[0, 0] * max(reduced_chi_squared, 1)))


def print_curves(title, x_label, curves, reference_curves, exponents):
    """Print a table with one row per x, and a value and a standard error column per curve."""

    def print_row(cells):
        print(f"| {' | '.join(cells)} |", flush=True)

    def format_estimates(estimates):
        pairs = (("-", "-") if each is None else each.format_cells() for each in estimates)
        return [cell for pair in pairs for cell in pair]

    columns = [column for label in curves for column in (label, f"{label}, standard error")]
    columns += reference_curves
    print(f"\n### {title}\n")
    print_row([x_label, *columns])
    print("|---|" + "---:|" * len(columns))
    for x in sorted(set().union(*curves.values())):
        cells = format_estimates(curve.get(x) for curve in curves.values())
        cells += [
            f"{c[x]:,.0f}" if c[x] > 100 else f"{c[x]:.3g}" for c in reference_curves.values()
        ]
        print_row([str(x), *cells])
    if exponents:
        print_row(
            ["Exponent", *format_estimates(exponents.values()), *["-"] * len(reference_curves)]
        )


def report_curves(name, title, labels, curves, reference_curves=None, fit=False, log_y=True):
    """Print and plot `curves`, a dict by label of dicts from x to `Estimate`."""
    reference_curves, xs = reference_curves or {}, sorted(set().union(*curves.values()))
    exponents = {label: fit_exponent(curve) for label, curve in curves.items() if fit}
    print_curves(title, labels[0], curves, reference_curves, exponents)
    if not is_installed("matplotlib"):
        return log_message(f"scaling_{name}.png: skipped, because matplotlib is not installed")

    from matplotlib.figure import Figure

    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=labels[0], ylabel=labels[1], xscale="log")
    for label, curve in curves.items():
        values, errors = zip(*curve.values(), strict=True)
        label += f": exponent {exponents[label]}" if fit else ""
        axes.errorbar(list(curve), values, errors, fmt="o-", ms=4, capsize=3, label=label)
    for (label, reference_curve), style in zip(reference_curves.items(), ("--", ":"), strict=False):
        axes.plot(
            list(reference_curve), list(reference_curve.values()), style, color="0.35", label=label
        )
    axes.set_yscale("log" if log_y else "linear")
    axes.set_xticks(xs, map(str, xs))
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.25)
    axes.legend()
    FIGURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURE_DIRECTORY / f"scaling_{name}.png", dpi=110)


COST_LABEL = "evaluations per effective sample"


def scale_to_last_point(costs, growth_function):
    last = max(costs)
    return {x: costs[last].value * growth_function(x) / growth_function(last) for x in costs}


def report_cube_dimension():
    costs = {d: measure_cost(build_cube(d)) for d in DIMENSIONS}
    reference_curves = {"∝ d²": scale_to_last_point(costs, lambda d: d**2)}
    report_curves(
        "cube",
        "The isotropic cube",
        ("d", COST_LABEL),
        {"measured": costs},
        reference_curves,
        fit=True,
    )


def report_gaussian_dimension():
    curves = {
        "scaled": {d: measure_cost(build_gaussian(d)) for d in DIMENSIONS},
        "unscaled": {d: measure_cost(build_gaussian(d, scaled=False)) for d in DIMENSIONS[:3]},
    }
    reference_curves = {"∝ d": scale_to_last_point(curves["scaled"], lambda d: d)}
    report_curves(
        "gaussian", "The standard Gaussian", ("d", COST_LABEL), curves, reference_curves, fit=True
    )


def report_condition_number():
    d = CONDITION_DIMENSION
    costs = {
        condition: measure_cost(build_gaussian(d, condition)) for condition in CONDITION_NUMBERS
    }
    fitted_constant = costs[CONDITION_NUMBERS[-1]].value / (CONDITION_NUMBERS[-1] * d)
    reference_curves = {
        "c κ d": {condition: fitted_constant * condition * d for condition in CONDITION_NUMBERS},
        "c (κ d + d²)": {
            condition: fitted_constant * (condition * d + d**2) for condition in CONDITION_NUMBERS
        },
    }
    title = f"Scaled Gaussians, d = {d}"
    report_curves(
        "condition", title, ("κ", COST_LABEL), {"measured": costs}, reference_curves, fit=True
    )


def measure_covariance_ratio(case, chain_count=8192, step_count=30):
    """Estimate the largest variance of (x, t) divided by its bound, after `step_count` steps."""

    @jax.jit
    def run_chains(key):
        run_key, init_key = jax.random.split(key)
        return case.build_chain().run(
            run_key, case.sample_initial_states(init_key, chain_count), step_count
        )[0]

    x, potential, level_slack = jax.device_get(run_chains(jax.random.key(0)))
    lifted = np.column_stack([x, (potential + level_slack) / case.dimension])
    # Estimate the direction on half of the chains and its variance on the rest, to avoid bias.
    direction = np.linalg.eigh(np.cov(lifted[::2].T))[1][:, -1]
    bound = theory.lifted_covariance_bound(case.dimension, case.covariance_norm)
    return Estimate.from_jackknife(
        lambda projections: projections.var() / bound, lifted[1::2] @ direction
    )


def report_lifted_covariance():
    dimensions = DIMENSIONS[::2]
    targets = {"Gaussian": build_gaussian, "exponential": build_exponential}
    curves = {
        name: {d: measure_covariance_ratio(build_case(d)) for d in dimensions}
        for name, build_case in targets.items()
    }
    labels = "d", "‖cov(x, t)‖ / (L + (d + 1) / d²)"
    reference_curves = {"bound": dict.fromkeys(dimensions, 1)}
    report_curves(
        "covariance", "The lifted covariance", labels, curves, reference_curves, log_y=False
    )


def measure_biases(case, max_trials, chain_count=32_768, step_count=3):
    """Estimate the relative error of E |x|^2, in per cent, with restarts and with rejection."""
    chain = case.build_chain(max_trials)

    @jax.jit
    def run_chains(key):
        keys = jax.random.split(key, 3)
        restarted_states, info = theory.run_with_restarts(
            keys[0],
            chain,
            lambda key: case.sample_initial_states(key, chain_count),
            step_count,
            max_runs=30,
        )
        return (
            restarted_states,
            info.finished,
            chain.run(keys[1], case.sample_initial_states(keys[2], chain_count), step_count)[0],
        )

    def estimate_relative_error(positions):
        errors = 100 * (np.mean(positions**2, 1) / case.covariance_norm - 1)
        return Estimate(errors.mean(), errors.std() / len(errors) ** 0.5)

    restarted_states, finished, rejecting_states = jax.device_get(
        run_chains(jax.random.key(max_trials))
    )
    restart_error = estimate_relative_error(restarted_states.position[finished])
    return restart_error, estimate_relative_error(rejecting_states.position)


def report_restart_bias():
    curves, max_trials_values = {}, (1, 4, 16, 64)
    for name, case in {"cube": build_cube(8), "Gaussian": build_gaussian(8)}.items():
        for max_trials in max_trials_values:
            for policy, bias in zip(
                ("restart", "reject"), measure_biases(case, max_trials), strict=True
            ):
                curves.setdefault(f"{name}, {policy}", {})[max_trials] = bias
    labels = "max_trials", "error of E |x|², %"
    report_curves("restart", "Bias after three steps, d = 8", labels, curves, log_y=False)


# The keys are the names that `--only` matches.
EXPERIMENTS = {
    "cube_dimension": report_cube_dimension,
    "gaussian_dimension": report_gaussian_dimension,
    "condition_number": report_condition_number,
    "lifted_covariance": report_lifted_covariance,
    "restart_bias": report_restart_bias,
}


def run_suite(options):
    for name, run_experiment in EXPERIMENTS.items():
        if options.includes_row(name):
            run_experiment()
