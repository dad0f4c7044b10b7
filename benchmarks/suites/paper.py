"""The paper's chain in the flattened loop, against a loop over trials inside each step."""

import time
from functools import partial

import jax
import jax.numpy as jnp
from scipy.optimize import brentq

import jaxino
from benchmarks.measure import measure_jaxino
from benchmarks.report import log_message, print_table
from benchmarks.targets import build_product_laplace

CHAIN_COUNT, DIMENSION, MAX_TRIALS, STEP_COUNT = 1024, 20, 256, 400
MAX_TRIALS_VALUES = 1, 4, 16
CAPTION = (
    f"Steps per second of the paper's chain on a {DIMENSION}-d Gaussian, with {CHAIN_COUNT:,} "
    f"chains, `max_trials={MAX_TRIALS}` and a step size at which half of the first trials are "
    "rejected. Both baselines apply `vmap` to a loop over the trials of one step; the ratio is to "
    "the faster baseline."
)


def V(x):
    return jnp.sum(x**2) / 2


def run_textbook_step(step_size, key, state):
    def add_gaussian_noise(key, point):
        return point + step_size**0.5 * jax.random.normal(key, point.shape)

    def run_trial(carry):
        key, subkey = jax.random.split(carry[0])
        trial = add_gaussian_noise(subkey, forward_point).at[-1].add(-DIMENSION * step_size)
        return key, trial, V(trial[:-1]) <= DIMENSION * trial[-1], carry[3] + 1

    key, subkey = jax.random.split(key)
    forward_point = add_gaussian_noise(subkey, state)
    _, trial, is_inside, _ = jax.lax.while_loop(
        lambda carry: ~carry[2] & (carry[3] < MAX_TRIALS), run_trial, (key, state, False, 0)
    )
    return jnp.where(is_inside, trial, state)


def measure_step_rate(run_chains, states):
    jax.block_until_ready(run_chains(jax.random.key(1), states))
    start = time.perf_counter()
    jax.block_until_ready(run_chains(jax.random.key(2), states))
    return CHAIN_COUNT * STEP_COUNT / (time.perf_counter() - start)


def vectorise_step(step_chain):
    def step_chains(states, key):
        return jax.vmap(step_chain)(jax.random.split(key, CHAIN_COUNT), states), None

    return jax.jit(
        lambda key, states: jax.lax.scan(step_chains, states, jax.random.split(key, STEP_COUNT))[0]
    )


def tune_chain(chain_count):
    """Return the chain, and `chain_count` exact draws as its states."""
    keys = jax.random.split(jax.random.key(0), chain_count + 1)
    positions = jax.random.normal(keys[0], (chain_count, DIMENSION))
    states = jax.vmap(jaxino.in_and_out(V, 1.0).init)(positions, keys[1:])

    def compute_excess_rejection_rate(step_size):
        _, info = jaxino.in_and_out(V, step_size, max_trials=1).run(keys[0], states, 20)
        return float(info.capped.mean()) / 20 - 0.5

    step_size = brentq(compute_excess_rejection_rate, 1e-5, 1, rtol=1e-2)
    log_message(f"step size {step_size:.3g}")
    return jaxino.in_and_out(V, step_size, max_trials=MAX_TRIALS), states


def measure_row():
    chain, states = tune_chain(CHAIN_COUNT)
    lifted = jnp.column_stack([states.position, (states.potential + states.headroom) / DIMENSION])
    run_rate = measure_step_rate(lambda key, states: chain.run(key, states, STEP_COUNT), states)
    baseline_rates = {
        "`vmap(chain.step)`": measure_step_rate(
            vectorise_step(lambda *a: chain.step(*a)[0]), states
        ),
        "Textbook JAX": measure_step_rate(
            vectorise_step(lambda *a: run_textbook_step(chain.step_size, *a)), lifted
        ),
    }
    return {
        "`chain.run`": run_rate,
        **baseline_rates,
        "Ratio": run_rate / max(baseline_rates.values()),
    }


def measure_trial_limits(method):
    target = build_product_laplace(10)
    return {
        f"`max_trials={max_trials}`": measure_jaxino(
            method, target.V, target.x0, method=method, max_trials=max_trials
        )[0]
        for max_trials in MAX_TRIALS_VALUES
    }


def run_suite(options):
    columns = ["Target", "`chain.run`", "`vmap(chain.step)`", "Textbook JAX", "Ratio"]
    print_table(options, "The paper's chain", CAPTION, columns, {"Gaussian": measure_row})
    print_table(
        options,
        "Maximum trials per step",
        "ESS per second of `sample` on a 10-d product Laplace. Step sizes are tuned separately for "
        "each `max_trials`.",
        ["Method", *(f"`max_trials={max_trials}`" for max_trials in MAX_TRIALS_VALUES)],
        {
            f'`method="{method}"`': partial(measure_trial_limits, method)
            for method in ("auto", "lifted")
        },
    )
