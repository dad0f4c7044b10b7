"""Integrals with known values."""

import math
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_ndtr

import jaxino
from benchmarks import problems
from benchmarks.report import print_table
from jaxino import Gaussian, Linear, Polytope


def time_log_normalizer(seed, **keywords):
    """Return the estimate and the elapsed seconds of one call of `log_normalizer`."""
    start = time.perf_counter()
    estimate = jaxino.log_normalizer(jax.random.key(seed), progress=False, **keywords)
    return estimate, time.perf_counter() - start


def build_volume_case(problem, true_log):
    return {"domain": Polytope(**problem.constraints)}, true_log


def build_equicorrelated_covariance(dimension):
    """Build the covariance matrix with unit variances and all correlations 1/2."""
    return (np.eye(dimension) + 1) / 2


def build_orthant_case(dimension, bound, true_log):
    V = Gaussian(np.zeros(dimension), build_equicorrelated_covariance(dimension))
    return {"V": V, "domain": Polytope(bounds=[(bound, None)] * dimension)}, true_log


def compute_ordered_potential(x):
    return jnp.where(jnp.all(jnp.diff(x) >= 0), x @ x / 2, jnp.inf)


def is_correlation_matrix(entries):
    upper = jnp.zeros((4, 4)).at[np.triu_indices(4, 1)].set(entries)
    return jnp.isfinite(jnp.linalg.cholesky(jnp.eye(4) + upper + upper.T)).all()


def compute_nonsmooth_potential(x):
    return jnp.sum((x - 1) ** 2 / 2 + 2 * jnp.abs(x))


def build_cases():
    """Map each row name to the keywords of `log_normalizer` and the true log integral."""

    def build_polytope_case(true_integral, V=None, **constraints):
        return {"V": V, "domain": Polytope(**constraints)}, math.log(true_integral)

    signs, rotation_matrix = (
        1 - 2 * np.array(list(np.ndindex((2,) * 6))),
        problems.build_rotation(64),
    )
    slab, flux_bounds = np.array([[1, 1], [-1, -1]]), [(0, 10), (0, 6), (0, 1000)]
    birkhoff_log_volumes = {3: 0.117783, 5: -8.867197, 6: -18.728217, 10: -103.746210}
    return {
        "interval": build_polytope_case(3, A_ub=[[1], [-1]], b_ub=[5, -2]),
        "triangle": build_polytope_case(6, A_ub=[3, 4], b_ub=12, bounds=(0, None)),
        "flux split": build_polytope_case(
            42 * 3**0.5, A_eq=[1, -1, -1], b_eq=0, bounds=flux_bounds
        ),
        "sliver": build_polytope_case(
            5e-4, A_ub=[*slab, *(slab * [1, -1])], b_ub=[1000, 0, 1e-6, 0]
        ),
        "distant rotated cube": build_polytope_case(
            1, A_ub=[*rotation_matrix, *-rotation_matrix], b_ub=[1001] * 64 + [-1000] * 64
        ),
        "l1 ball as 64 rows": build_polytope_case(4 / 45, A_ub=signs, b_ub=np.ones(64)),
        "Gaussian in a slab": build_polytope_case(
            math.erf(0.5), Gaussian([0, 0], 1), A_ub=slab, b_ub=[1, 1]
        ),
        "tilted simplex": build_polytope_case(
            5.696526, Linear([-5, 0]), A_ub=[1, 1], b_ub=1, bounds=(0, 1)
        ),
        "Gaussian tail beyond 12": build_orthant_case(1, 12, log_ndtr(-12)),
        "Gaussian tail beyond 40": build_orthant_case(1, 40, log_ndtr(-40)),
        "orthant, correlations 1/2": build_orthant_case(20, 0, -math.log(21)),
        "orthant beyond 3": build_orthant_case(10, 3, -15.809655),
        "ordered Gaussian": ({"V": compute_ordered_potential, "x0": np.arange(3.0)}, 0.965056),
        "Gamma(3), unguarded": ({"V": lambda x: x - 2 * jnp.log(x), "x0": 1.0}, math.log(2)),
        "kinked density": ({"V": compute_nonsmooth_potential, "x0": 0.0}, -0.540541),
        "correlation matrices": (
            {"domain": is_correlation_matrix, "x0": np.zeros(6)},
            math.log(32 * math.pi**2 / 27),
        ),
        "ball as a predicate": ({"domain": lambda x: x @ x <= 1, "x0": np.zeros(100)}, -91.241273),
        **{
            f"Birkhoff {n}": build_volume_case(problems.build_birkhoff(n), true_log)
            for n, true_log in birkhoff_log_volumes.items()
        },
        "200-d simplex": (
            {"domain": Polytope(**problems.build_simplex(200).constraints), "tolerance": 0.1},
            -math.lgamma(201),
        ),
    }


def measure_row(keywords, true_log):
    estimate, seconds = time_log_normalizer(0, **keywords)
    return {
        "d": estimate.dimension,
        "True log": f"{true_log:.4f}",
        "Estimate": f"{estimate.value:.4f}",
        "Standard error": f"{estimate.stderr:.4f}"
        if estimate.stderr > 1e-4
        else f"{estimate.stderr:.0e}",
        "z-score": (estimate.value - true_log) / estimate.stderr,
        "Seconds": seconds,
    }


def run_suite(options):
    caption = "One key per problem. Times include preparation, warm-up and compilation."
    columns = ["Problem", "d", "True log", "Estimate", "Standard error", "z-score", "Seconds"]
    rows = {name: partial(measure_row, *case) for name, case in build_cases().items()}
    print_table(options, "Known integrals", caption, columns, rows)
