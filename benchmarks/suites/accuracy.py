"""Correctness checks that are too slow for the test suite."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxino
from benchmarks.problems import build_rotation
from benchmarks.report import is_installed, print_table
from benchmarks.targets import build_product_exponential, build_product_laplace

TAIL_PROBABILITY, KEY_COUNT = 0.001, 100


def measure_tail_mass(V, x0, distribution):
    result = jaxino.sample(jax.random.key(0), V, x0, ess=200_000, progress=False)
    mass_ratios = (result.draws > distribution.isf(TAIL_PROBABILITY)).mean(
        (1, 2)
    ) / TAIL_PROBABILITY
    standard_error = mass_ratios.std(ddof=1) / len(mass_ratios) ** 0.5
    return {
        "Mass / true mass": f"{mass_ratios.mean():.3f}",
        "Standard error": f"{standard_error:.3f}",
        "z-score": f"{(mass_ratios.mean() - 1) / standard_error:.1f}",
    }


def measure_coverage(V, x0, true_mean):
    results = (
        jaxino.sample(jax.random.key(key), V, x0, progress=False) for key in range(KEY_COUNT)
    )
    z_scores = np.array([(result.mean - true_mean) / result.mcse for result in results])
    is_covered = np.abs(z_scores) < 1.96
    return {
        "First coordinate": int(is_covered[:, 0].sum()),
        "Mean over coordinates": float(is_covered.sum(0).mean()),
        "SD of z-scores": float(z_scores.std()),
    }


def check_knock_outs():
    """Sample each single-reaction knock-out, and check the outcome against cobra's LP solver."""
    if not is_installed("cobra"):
        return None
    import cobra

    model = cobra.io.load_model("textbook")
    sampled_count = infeasible_count = incorrect_count = 0
    matrix = cobra.util.create_stoichiometric_matrix(model)
    for reaction in model.reactions:
        with model:
            reaction.knock_out()
            is_feasible = np.isfinite(model.slim_optimize())
            lower, upper = np.array([each.bounds for each in model.reactions]).T
            domain = jaxino.Polytope.from_cobra(model)
        try:
            draws = jaxino.sample(jax.random.key(0), domain=domain, progress=False).draws
        except jaxino.InfeasibleError:
            infeasible_count += 1
            incorrect_count += is_feasible
            continue
        is_balanced = np.all(np.abs(draws @ matrix.T) <= 1e-9 * np.abs(matrix).max(1))
        is_within_bounds = np.all((lower <= draws) & (draws <= upper))
        sampled_count += 1
        incorrect_count += not (is_feasible and is_balanced and is_within_bounds)
    return {
        "Sampled": sampled_count,
        "Infeasible": infeasible_count,
        "Incorrect": int(incorrect_count),
    }


def run_suite(options):
    laplace, exponential = build_product_laplace(), build_product_exponential()
    tails = {
        "tail of Gamma(3), d = 20": (
            lambda x: jnp.sum(x - 2 * jnp.log(x)),
            np.ones(20),
            stats.gamma(3),
        ),
        "tail of Laplace, d = 50": (laplace.V, laplace.x0, stats.laplace()),
        "tail of exponential, d = 20": (exponential.V, exponential.x0, stats.expon()),
    }
    print_table(
        options,
        "Tails",
        "Mass beyond the 99.9% quantile at ESS 200,000, pooled over the coordinates.",
        ["Target", "Mass / true mass", "Standard error", "z-score"],
        {name: partial(measure_tail_mass, *case) for name, case in tails.items()},
    )

    rotation_matrix, sd = build_rotation(20), np.logspace(-3, 3, 20)
    cases = {
        "coverage on Laplace, d = 50": (laplace.V, laplace.x0, 0),
        "coverage on a Gaussian of condition 1e12, d = 20": (
            lambda x: jnp.sum((jnp.dot(rotation_matrix.T, x) / sd) ** 2) / 2,
            rotation_matrix @ (100 * sd),
            0,
        ),
    }
    print_table(
        options,
        "Error bars",
        f"The number of 95% intervals that contain the true mean, over {KEY_COUNT} keys with "
        "default settings. SD is the standard deviation.",
        ["Target", "First coordinate", "Mean over coordinates", "SD of z-scores"],
        {name: partial(measure_coverage, *case) for name, case in cases.items()},
    )
    print_table(
        options,
        "Knock-outs",
        "Every single-reaction knock-out. A result is incorrect if cobra disagrees on feasibility, "
        "a draw violates a bound, or a mass-balance residual exceeds 1e-9 of its row's scale.",
        ["Model", "Sampled", "Infeasible", "Incorrect"],
        {"knock-outs of e_coli_core": check_knock_outs},
    )
