"""Gradient samplers that tune themselves. Each generates segments of shape (chain, draw, d)."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.report import CORE_COUNT

SEGMENT_LENGTH = 100


def run_numpyro_nuts(potential, x0, chain_count, warmup_steps):
    """One compiled step, which `MCMC` would compile again for every further segment."""
    from numpyro.infer import NUTS

    kernel = NUTS(potential_fn=potential)

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, state.z

    run_segment = jax.pmap(lambda state: jax.lax.scan(step, state, length=SEGMENT_LENGTH))
    init = jax.pmap(lambda key: kernel.init(key, warmup_steps, x0, (), {}))
    state = init(jax.random.split(jax.random.key(0), chain_count))
    for index in itertools.count():
        state, draws = run_segment(state)
        if index * SEGMENT_LENGTH >= warmup_steps:
            yield draws


def generate_parallel_segments(warm_up, build_step):
    """Run one chain on each core. `warm_up(key)` returns a state and `build_step`'s argument."""

    @jax.pmap
    def run_segment(key, state, parameters):
        def step(state, key):
            state, _ = build_step(parameters)(key, state)
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(key, SEGMENT_LENGTH))

    keys = (jax.random.split(jax.random.key(seed), CORE_COUNT) for seed in itertools.count())
    state, parameters = jax.pmap(warm_up)(next(keys))
    for key in keys:
        state, draws = run_segment(key, state, parameters)
        yield draws


def run_low_rank_nuts(potential, x0):
    import blackjax

    def log_density(x):
        return -potential(x)

    options = {"max_rank": min(32, len(x0)), "gradient_based_init": True}
    adaptation = blackjax.window_adaptation_low_rank(blackjax.nuts, log_density, **options)
    return generate_parallel_segments(
        lambda key: tuple(adaptation.run(key, x0, 400)[0]),
        lambda parameters: blackjax.nuts(log_density, **parameters).step,
    )


def run_adjusted_mclmc(potential, x0):
    """Unadjusted MCLMC finds the bulk and the scales. Then the adjusted step size is tuned."""
    import blackjax
    from blackjax.adaptation.step_size import dual_averaging_adaptation
    from blackjax.mcmc import adjusted_mclmc_dynamic as adjusted

    def log_density(x):
        return -potential(x)

    kernel = adjusted.build_kernel(adjusted.make_random_trajectory_length_fn(True))

    def build_step(parameters):
        step_size, length, variances = parameters
        step_counts = (jnp.clip(length / step_size, 1.1, 500),)
        options = {"inverse_mass_matrix": variances, "integration_steps_params": step_counts}
        return lambda key, state: kernel(key, state, log_density, step_size, **options)

    def warm_up(key):
        keys = jax.random.split(key, 4)
        state, tuned, _ = blackjax.mclmc_find_L_and_step_size(
            mclmc_kernel=blackjax.mclmc.build_kernel(),
            logdensity_fn=log_density,
            num_steps=5000,
            state=blackjax.mclmc.init(x0, log_density, keys[0]),
            rng_key=keys[1],
            frac_tune3=0.0,
        )
        init, update, finalize = dual_averaging_adaptation(0.75)
        fixed = 1.3 * math.sqrt(len(x0)), tuned.inverse_mass_matrix  # BlackJAX's length

        def adapt(carry, key):
            state, info = build_step((jnp.exp(carry[1].log_step_size), *fixed))(key, carry[0])
            return (state, update(carry[1], jnp.nan_to_num(info.acceptance_rate))), None

        start = adjusted.init(state.position, log_density, keys[2]), init(tuned.step_size)
        (state, averages), _ = jax.lax.scan(adapt, start, jax.random.split(keys[3], 100))
        return state, (finalize(averages), *fixed)

    return generate_parallel_segments(warm_up, build_step)


def run_chees(potential, x0, chain_count=16):
    import blackjax
    import optax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    def log_density(x):
        return -potential(x)

    options = {"adaptation_info_fn": get_filter_adapt_info_fn(), "max_leapfrog_steps": 500}
    options["mass_matrix_estimation"] = "diagonal"
    adaptation = blackjax.chees_adaptation(log_density, chain_count, **options)
    starts = x0 + 0.01 * np.random.default_rng(0).normal(size=(chain_count, len(x0)))
    optimizer = optax.adam(0.1, b1=0, b2=0.95)
    (states, parameters), _ = adaptation.run(jax.random.key(0), starts, 0.01, optimizer, 200)
    step = jax.vmap(blackjax.dhmc(log_density, **parameters).step)

    def advance(states, keys):
        states, _ = step(keys, states)
        return states, states.position

    @jax.jit
    def run_segment(key, states):
        return jax.lax.scan(advance, states, jax.random.split(key, (20, chain_count)))

    for seed in itertools.count(1):
        states, draws = run_segment(jax.random.key(seed), states)
        yield draws.swapaxes(0, 1)
