"""Steady-state ESS per second for a general potential V on a polytope."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxino
from benchmarks.ess import CONSTANT_TOLERANCE
from benchmarks.measure import compute_max_z_score, measure_jaxino
from benchmarks.peers import NUTS, RANDOM_WALK
from benchmarks.problems import build_constraints, build_rotation, load_flux_model
from benchmarks.report import print_table
from benchmarks.targets import Target, build_logistic_regression
from benchmarks.tuning import Whitening, measure_tuned_peer

CAPTION = (
    "ESS per second after warm-up, minimum over the coordinates of x and (x - mean)^2. The peer "
    "is from BlackJAX. It is tuned, and its whitening and initial positions come from jaxino's "
    "draws. The z-score is the largest difference between the two samplers' means, in combined "
    "standard errors."
)
# Value and standard error, in mmol/gDW/h, of a plausible aerobic culture.
MEASURED_FLUXES = {
    "EX_glc__D_e": (-9.0, 0.2),
    "EX_o2_e": (-20.0, 0.5),
    "Biomass_Ecoli_core": (0.6, 0.02),
    "PGI": (4.5, 0.3),
    "CS": (5.5, 0.3),
}


def build_least_squares(design, response):
    return lambda x: 0.5 * jnp.sum((jnp.dot(design, x) - response) ** 2)


def build_nonnegative_regression():
    return build_logistic_regression().V, build_constraints(31, np.r_[-np.inf, np.zeros(30)])


def build_measured_fluxes():
    if (model := load_flux_model("e_coli_core", None)) is None:
        return None
    index = np.array([model.names.index(name) for name in MEASURED_FLUXES])
    means, standard_errors = np.array(list(MEASURED_FLUXES.values())).T
    return lambda x: 0.5 * jnp.sum(((x[index] - means) / standard_errors) ** 2), model.constraints


def build_wide_gaussian(dimension=50):
    """Build a Gaussian with sd 0.05 on half of its principal axes and 100 on the rest, in a box."""
    sd = np.repeat([0.05, 100.0], dimension // 2)
    V = build_least_squares(build_rotation(dimension) / sd[:, None], 0.0)
    return V, build_constraints(dimension, -1, 1)


def build_monotone_process(point_count=100, noise_sd=0.1):
    """Build a nondecreasing Matern 3/2 process that is observed at every tenth point."""
    grid, identity = np.linspace(0, 1, point_count), np.eye(point_count)
    distance = np.sqrt(3) * np.abs(grid[:, None] - grid) / 0.3
    prior_covariance = (1 + distance) * np.exp(-distance) + 1e-6 * identity
    observation_matrix = identity[5::10]
    noise = np.random.default_rng(0).normal(0, noise_sd, len(observation_matrix))
    data = np.tanh(6 * (observation_matrix @ grid - 0.5)) + noise
    precision = (
        np.linalg.inv(prior_covariance) + observation_matrix.T @ observation_matrix / noise_sd**2
    )
    precision_factor = np.linalg.cholesky(precision).T
    mean = np.linalg.solve(precision, observation_matrix.T @ data / noise_sd**2)
    inequalities = {"A_ub": -np.diff(identity, axis=0), "b_ub": np.zeros(point_count - 1)}
    V = build_least_squares(precision_factor, precision_factor @ mean)
    return V, build_constraints(point_count, **inequalities)


def measure_log_scale_nuts(name, V, constraints, draws):
    is_nonnegative = constraints["bounds"][:, 0] == 0

    def compute_log_density(u):
        return jnp.sum(u * is_nonnegative) - V(jnp.where(is_nonnegative, jnp.exp(u), u))

    def invert_log_transform(u):
        return np.where(is_nonnegative, np.exp(u), u)

    transformed_draws = np.where(is_nonnegative, np.log(np.maximum(draws, 1e-12)), draws)
    return measure_tuned_peer(
        name,
        NUTS,
        compute_log_density,
        Whitening.from_draws(transformed_draws),
        invert_log_transform,
    )


def build_log_density(V, constraints, draws):
    # The whitening enforces the equalities. Constant coordinates are left unbounded, because
    # rounding error would violate their bounds.
    ranges = np.ptp(draws[:, -1], axis=0)
    is_nonconstant = ranges > CONSTANT_TOLERANCE * ranges.max()
    lower, upper = np.where(is_nonconstant[:, None], constraints["bounds"], [-np.inf, np.inf]).T

    def contains(x):
        is_inside = jnp.all((lower <= x) & (x <= upper))
        if "A_ub" in constraints:
            is_inside &= jnp.all(jnp.dot(constraints["A_ub"], x) <= constraints["b_ub"])
        return is_inside

    return Target("", V, contains, draws[0, 0]).compute_log_density


def measure_random_walk(name, V, constraints, draws):
    log_density = build_log_density(V, constraints, draws)
    return measure_tuned_peer(name, RANDOM_WALK, log_density, Whitening.from_draws(draws))


PEER_NAMES = {measure_log_scale_nuts: "NUTS on the log scale", measure_random_walk: "random walk"}
CASES = {
    "logistic regression, slopes >= 0": (build_nonnegative_regression, measure_log_scale_nuts),
    "e_coli_core, five fluxes measured": (build_measured_fluxes, measure_random_walk),
    "Gaussian wider than its box": (build_wide_gaussian, measure_random_walk),
    "monotone Gaussian process": (build_monotone_process, measure_random_walk),
}


def measure_row(name, options):
    build_case, measure_peer = CASES[name]
    if (case := build_case()) is None:
        return None
    V, constraints = case
    domain = jaxino.Polytope(**constraints)
    jaxino_run, draws = measure_jaxino(name, V, domain=domain)
    cells = {"d": int(domain.dimension), "jaxino": jaxino_run}
    if options.includes_peer("blackjax"):
        peer_run = measure_peer(name, V, constraints, draws)
        cells["Peer"], cells["Peer ESS/s"] = PEER_NAMES[measure_peer], peer_run
        cells["Ratio"] = jaxino_run.ess_per_second / peer_run.ess_per_second
        cells["Largest z-score"] = compute_max_z_score(jaxino_run, peer_run)
    return cells


def run_suite(options):
    columns = ["Target", "d", "jaxino"]
    if options.includes_peer("blackjax"):
        columns += ["Peer", "Peer ESS/s", "Ratio", "Largest z-score"]
    rows = {name: partial(measure_row, name, options) for name in CASES}
    print_table(options, "Constrained densities", CAPTION, columns, rows, ratio_columns=["Ratio"])
