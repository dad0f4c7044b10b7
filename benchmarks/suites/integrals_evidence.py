"""Error and time for the evidence of the logistic regression, against BlackJAX's tempered SMC."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.report import CORE_COUNT, print_table
from benchmarks.suites.integrals import time_log_normalizer
from benchmarks.targets import build_logistic_regression

KEY_COUNT = 20
MAX_TEMPERATURES = 500
CAPTION = (
    f"RMS error of the log evidence over {KEY_COUNT} keys, against a reference run of jaxino with "
    "standard error 0.002. The first call compiles. The last column scales the time of later "
    "calls by the squared error. BlackJAX's tempered SMC adapts its temperatures. Its kernel is "
    "HMC, with the particle covariance as inverse mass matrix and a tuned step size and "
    "trajectory length. It runs one key per core, and its time is the elapsed time per key."
)


def build_tempered_smc(
    V, dimension, particle_count, mcmc_step_count, step_size=0.45, leapfrog_count=3
):
    """Build a function that maps a seed to an estimate of the log of the integral of exp(-V)."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    def compute_log_prior(x):
        return -x @ x / 2

    @jax.jit
    def run_smc_step(key, state):
        metric = jnp.cov(state.particles.T, aweights=state.weights)
        parameters = extend_params({"step_size": step_size, "inverse_mass_matrix": metric})
        smc = blackjax.adaptive_tempered_smc(
            compute_log_prior,
            lambda x: -V(x) - compute_log_prior(x),
            partial(blackjax.hmc.build_kernel(), num_integration_steps=leapfrog_count),
            blackjax.hmc.init,
            parameters,
            resampling.systematic,
            target_ess=0.8,
            num_mcmc_steps=mcmc_step_count,
        )
        state, info = smc.step(key, state)
        return state, info.log_likelihood_increment

    def estimate_log_evidence(seed):
        init_key, *keys = jax.random.split(jax.random.key(seed), 1 + MAX_TEMPERATURES)
        state = blackjax.smc.tempered.init(jax.random.normal(init_key, (particle_count, dimension)))
        log_evidence = dimension / 2 * math.log(2 * math.pi)
        for key in keys:
            state, increment = run_smc_step(key, state)
            log_evidence += float(increment)
            if state.tempering_param >= 1:
                return log_evidence
        return math.nan

    return estimate_log_evidence


def run_suite(options):
    target = build_logistic_regression()

    def run_jaxino(tolerance, seed):
        return time_log_normalizer(seed, V=target.V, x0=target.x0, tolerance=tolerance)[0].value

    get_reference = cache(partial(run_jaxino, 0.002, 2 * KEY_COUNT))

    def measure_row(build_estimator, thread_count):
        true_value = get_reference()
        jax.clear_caches()
        start, estimate_log_evidence = time.perf_counter(), build_estimator()
        estimate_log_evidence(KEY_COUNT)
        first_call_end = time.perf_counter()
        with ThreadPoolExecutor(thread_count) as pool:
            errors = np.array(list(pool.map(estimate_log_evidence, range(KEY_COUNT)))) - true_value
        seconds = (time.perf_counter() - first_call_end) / KEY_COUNT
        error = np.sqrt(np.mean(errors**2))
        return {
            "RMS error": f"{error:.2g}",
            "First call, s": first_call_end - start,
            "Later calls, s": seconds,
            "Seconds for 0.01": float(seconds * (error / 0.01) ** 2),
        }

    rows = {
        f"jaxino, tolerance {tolerance}": partial(
            measure_row, partial(partial, run_jaxino, tolerance), 1
        )
        for tolerance in (0.05, 0.005)
    }
    if options.includes_peer("blackjax"):
        for particle_count, mcmc_step_count in ((1000, 2), (4000, 1)):
            build_estimator = partial(
                build_tempered_smc, target.V, len(target.x0), particle_count, mcmc_step_count
            )
            rows[f"SMC, {particle_count:,} particles, moves: {mcmc_step_count}"] = partial(
                measure_row, build_estimator, CORE_COUNT
            )
    columns = ["Method", "RMS error", "First call, s", "Later calls, s", "Seconds for 0.01"]
    print_table(options, "Evidence of the logistic regression", CAPTION, columns, rows)
