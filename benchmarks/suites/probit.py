"""A multivariate probit: its likelihood against GHK, and Gibbs against coordinate updates."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from benchmarks.ess import estimate_column_ess
from benchmarks.report import print_table
from jaxino import Gaussian, estimate_log_probability, step_truncated_gaussian

OBSERVATION_COUNT, DIMENSION, COVARIATE_COUNT = 2000, 4, 3
ITERATION_COUNT, BURN_IN, TRACKED_COUNT = 10_000, 500, 25
GHK_DRAW_COUNT = 500


def simulate_data(correlation, is_shared=False):
    """Return the covariates, the coefficients, the covariance and the bounds of the latents."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(OBSERVATION_COUNT, COVARIATE_COUNT))
    design[:, 0] = 1
    coefficients = rng.normal(0, 0.5, (COVARIATE_COUNT, 1 if is_shared else DIMENSION))
    covariance = correlation + (1 - correlation) * np.eye(DIMENSION)
    noise = rng.multivariate_normal(np.zeros(DIMENSION), covariance, OBSERVATION_COUNT)
    is_positive = design @ coefficients + noise > 0
    bounds = np.where(is_positive, 0, -np.inf), np.where(is_positive, np.inf, 0)
    return tuple(map(jnp.asarray, (design, coefficients, covariance, *bounds)))


def time_function(function, *arguments, repeat_count=5):
    """Return the output, the least CPU seconds of a call, and the seconds of compilation."""
    start = time.process_time()
    compiled, seconds = jax.jit(function).lower(*arguments).compile(), []
    compilation = time.process_time() - start
    for _ in range(repeat_count):
        start = time.process_time()
        output = jax.block_until_ready(compiled(*arguments))
        seconds.append(time.process_time() - start)
    return output, min(seconds), compilation


def estimate_with_jaxino(point_count, key, mean, covariance, lower, upper):
    gaussian = Gaussian(mean, covariance)
    return estimate_log_probability(key, gaussian, lower, upper, num_points=point_count).value


def estimate_with_ghk(key, mean, covariance, lower, upper):
    """The Geweke-Hajivassiliou-Keane simulator, for an orthant."""
    signs, factor = jnp.where(lower == 0, 1, -1), jnp.linalg.cholesky(covariance)
    uniforms = jax.random.uniform(key, (DIMENSION - 1, GHK_DRAW_COUNT), minval=1e-7)
    normals, weights = [], 1
    for row in range(DIMENSION):
        centre = mean[row] + sum(factor[row, column] * z for column, z in enumerate(normals))
        mass = special.ndtr(signs[row] * centre / factor[row, row])
        weights *= mass
        if row < DIMENSION - 1:
            normals.append(-signs[row] * special.ndtri(uniforms[row] * mass))
    return jnp.log(weights.mean())


def measure_likelihood(estimate):
    design, *parameters, lower, upper = simulate_data(0.5)

    def compute_likelihood(parameters, key, design, lower, upper):
        keys, means = jax.random.split(key, len(design)), design @ parameters[0]
        values = jax.vmap(estimate, (0, 0, None, 0, 0))(keys, means, parameters[1], lower, upper)
        return values.sum(), values

    function = jax.value_and_grad(compute_likelihood, has_aux=True)
    data = design, lower, upper
    ((_, first), _), seconds, compilation = time_function(
        function, parameters, jax.random.key(0), *data
    )
    second = jax.jit(compute_likelihood)(parameters, jax.random.key(1), *data)[1]
    error = float(jnp.sqrt(jnp.mean((first - second) ** 2) / 2))
    return {"Error": f"{error:.4f}", "Milliseconds": 1e3 * seconds, "Compilation, s": compilation}


def step_with_jaxino(key, latents, means, covariance, lower, upper):
    def step_observation(key, position, mean, lower, upper):
        return step_truncated_gaussian(key, position, Gaussian(mean, covariance), lower, upper)

    return jax.vmap(step_observation)(
        jax.random.split(key, len(means)), latents, means, lower, upper
    )


def step_coordinates(key, latents, means, covariance, lower, upper):
    precision = jnp.linalg.inv(covariance)
    for column, column_key in enumerate(jax.random.split(key, DIMENSION)):
        sd = precision[column, column] ** -0.5
        centre = latents[:, column] - (latents - means) @ precision[column] * sd**2
        sides = ((side[:, column] - centre) / sd for side in (lower, upper))
        # About once in 1e7 draws its uniform rounds to an end, and it returns the largest float.
        normal = jnp.clip(jax.random.truncated_normal(column_key, *sides), -6, 6)
        latents = latents.at[:, column].set(centre + sd * normal)
    return latents


def run_gibbs(step, key, design, coefficients, covariance, lower, upper):
    """Alternate the latents and the coefficients, under a flat prior and a known covariance."""
    loadings = jnp.eye(DIMENSION) if coefficients.shape[1] > 1 else jnp.ones((DIMENSION, 1))
    weighted = jnp.linalg.solve(covariance, loadings)
    row_covariance = jnp.linalg.inv(design.T @ design)
    column_covariance = jnp.linalg.inv(loadings.T @ weighted)
    left, right = map(jnp.linalg.cholesky, (row_covariance, column_covariance))
    projection, combination = row_covariance @ design.T, weighted @ column_covariance

    def run_iteration(state, key):
        (latents, coefficients), keys = state, jax.random.split(key)
        latents = step(
            keys[0], latents, design @ coefficients @ loadings.T, covariance, lower, upper
        )
        noise = left @ jax.random.normal(keys[1], coefficients.shape) @ right.T
        coefficients = projection @ latents @ combination + noise
        return (latents, coefficients), (coefficients.ravel(), latents[:TRACKED_COUNT].ravel())

    start = jnp.where(lower == 0, 0.5, -0.5), coefficients
    return jax.lax.scan(run_iteration, start, jax.random.split(key, ITERATION_COUNT))[1]


def measure_gibbs(correlation, is_shared):
    cells, rates = {}, []
    for name, step in (("jaxino", step_with_jaxino), ("Coordinates", step_coordinates)):
        arguments = jax.random.key(0), *simulate_data(correlation, is_shared)
        draws, seconds, _ = time_function(partial(run_gibbs, step), *arguments, repeat_count=2)
        sizes = [
            float(estimate_column_ess(np.asarray(each)[None, BURN_IN:]).min()) for each in draws
        ]
        cells |= {f"{name}, s": seconds, f"{name}, ESS": " / ".join(f"{n:,.0f}" for n in sizes)}
        rates.append(np.array(sizes) / seconds)
    ratios = (rates[0] / rates[1]).tolist()
    return cells | {"Ratio, coefficients": ratios[0], "Ratio, latents": ratios[1]}


def run_suite(options):
    caption = (
        f"The log likelihood of {OBSERVATION_COUNT:,} observations and its gradient, in CPU time. "
        "The error is the RMS error of one observation's term."
    )
    methods = {f"jaxino, {n} points": partial(estimate_with_jaxino, n) for n in (32, 128)}
    methods |= {f"GHK, {GHK_DRAW_COUNT} draws": estimate_with_ghk} if options.peers else {}
    rows = {name: partial(measure_likelihood, method) for name, method in methods.items()}
    columns = ["Method", "Error", "Milliseconds", "Compilation, s"]
    print_table(options, "Probit likelihood", caption, columns, rows)

    caption = (
        f"{ITERATION_COUNT:,} iterations, in CPU time. The ESS is the least of the coefficients, "
        f"then of the latents of {TRACKED_COUNT} observations. Ratios are of ESS per second."
    )
    rows = {
        f"{correlation}, {name} coefficients": partial(measure_gibbs, correlation, name == "shared")
        for correlation in (0.5, 0.95)
        for name in ("shared", "separate")
    }
    columns = [
        "Correlation and model",
        "jaxino, s",
        "jaxino, ESS",
        "Coordinates, s",
        "Coordinates, ESS",
    ]
    columns += ["Ratio, coefficients", "Ratio, latents"]
    print_table(options, "Probit by Gibbs sampling", caption, columns, rows)
