"""The rows of the GPU benchmark, in the three phases that `Workers` expects."""

import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxino
from benchmarks.ess import estimate_min_ess
from benchmarks.peers import ALGORITHMS, HMC, RANDOM_WALK
from benchmarks.report import log_message
from benchmarks.suites import constrained, paper
from benchmarks.targets import TARGETS
from benchmarks.tuning import Whitening, tune_and_measure_peer
from jaxino.runtime.arguments import MAX_BYTES

MAX_ESS = 2.2e6
RUN_DRAWS = 40
MAX_FETCHED_VALUES = 10_000_000
PEER_CHAIN_COUNTS, PEER_STEPS, PEER_TIMEOUT = (16_384, 131_072), 50, 6.0
PAPER_CHAIN_COUNT, PAPER_STEPS = 131_072, 2000


def time_calls(function, call_count=3):
    """Return the median seconds of `function(key)` over `call_count` keys, and its last result."""
    seconds = []
    for seed in range(1, call_count + 1):
        key, result = jax.random.key(seed), None
        start = time.perf_counter()
        result = jax.block_until_ready(function(key))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def fetch_chain_subset(draws):
    return np.array(draws[: max(MAX_FETCHED_VALUES // draws[0].size, 64)])


def prepare_peer(name, peer, log_density, draws):
    """Return a function that times the peer, and returns its ESS per second.

    ESS per step does not depend on the device, so tuning and its measurement run on the CPU.
    """
    import blackjax

    whitening = Whitening.from_draws(draws)
    with jax.default_device(jax.devices("cpu")[0]):
        run, hyperparameters, thinning = tune_and_measure_peer(
            name, peer, log_density, whitening, None, PEER_TIMEOUT
        )
    ess_per_step = run.ess / (run.chain_count * run.draw_count * thinning)
    whitened_log_density, initial_positions = whitening.whiten_log_density(log_density)
    # Constant hyperparameters make all trip counts static, which avoids host synchronisation.
    sampler = ALGORITHMS[peer.name](
        blackjax, whitened_log_density, initial_positions.shape[1], **hyperparameters
    )

    @jax.jit
    def run_steps(positions, key):
        def step_states(states, key):
            return jax.vmap(sampler.step)(jax.random.split(key, len(positions)), states)[0], None

        states = jax.vmap(sampler.init)(positions)
        return jax.lax.scan(step_states, states, jax.random.split(key, PEER_STEPS))[0].position

    batches = [
        jnp.asarray(np.resize(initial_positions, (n, initial_positions.shape[1])))
        for n in PEER_CHAIN_COUNTS
    ]
    for batch in batches:
        run_steps(batch, jax.random.key(0)).block_until_ready()
    return lambda: max(
        ess_per_step * PEER_STEPS * len(batch) / time_calls(partial(run_steps, batch))[0]
        for batch in batches
    )


def prepare_sampling(name, V, x0, domain, peers, build_log_density):
    variable_count = domain.num_variables if x0 is None else len(x0)
    ess = min(MAX_ESS, MAX_BYTES / 40 / variable_count)
    initial_result = jaxino.sample(jax.random.key(0), V, x0, domain=domain, ess=ess, progress=False)
    sampler, draws = initial_result.sampler, fetch_chain_subset(initial_result.draws)
    device_sampler = jax.device_put(sampler)
    jax.block_until_ready(device_sampler.run(jax.random.key(0), RUN_DRAWS))
    timers = {p.name: prepare_peer(name, p, build_log_density(draws), draws) for p in peers}
    parameters = sampler.parameters
    max_reflections = getattr(parameters.kernels[1], "max_reflections", 0)
    log_message(
        f"{name}: block_counts {parameters.block_counts}, max_reflections {max_reflections}"
    )

    def measure_row():
        sample_seconds, result = time_calls(
            lambda key: jaxino.sample(key, sampler, ess=ess, progress=False)
        )
        run_seconds, run_draws = time_calls(lambda key: device_sampler.run(key, RUN_DRAWS)[1])
        timings = {
            "`sample`": (sample_seconds, fetch_chain_subset(result.draws)),
            "`Sampler.run`": (run_seconds, fetch_chain_subset(run_draws)),
        }
        return partial(compute_cells, timings, {peer: timer() for peer, timer in timers.items()})

    def compute_cells(timings, peer_rates):
        cells = {"d": len(sampler.chains.position), "Chains": sampler.num_chains, **peer_rates}
        for column, (seconds, subset) in timings.items():
            cells[column] = estimate_min_ess(subset) * sampler.num_chains / len(subset) / seconds
        if peer_rates:
            cells["Ratio to best peer"] = cells["`Sampler.run`"] / max(peer_rates.values())
        return cells

    return measure_row


def prepare_density(name, with_peers):
    [target] = (target for target in TARGETS if target.name == name)
    peers = [RANDOM_WALK, HMC][: (1 + target.has_gradient) * with_peers]
    problem = target.V, target.x0, target.contains
    return prepare_sampling(name, *problem, peers, lambda _: target.compute_log_density)


def prepare_polytope(name, build_problem, with_peers):
    if (problem := build_problem()) is None:
        return None
    V, domain = problem.build_potential(), jaxino.Polytope(**problem.constraints)
    build_log_density = partial(constrained.build_log_density, V, problem.constraints)
    return prepare_sampling(name, V, None, domain, [RANDOM_WALK] * with_peers, build_log_density)


def prepare_paper_chain():
    chain, states = paper.tune_chain(PAPER_CHAIN_COUNT)
    jax.block_until_ready(chain.run(jax.random.key(0), states, 1))

    def measure_row():
        seconds, (_, info) = time_calls(lambda key: chain.run(key, states, PAPER_STEPS), 1)
        rates = (
            PAPER_CHAIN_COUNT * PAPER_STEPS / seconds,
            np.sum(info.trials, dtype=float) / seconds,
        )
        cells = dict(zip(("Steps per second", "Trials per second"), map(float, rates), strict=True))
        return lambda: {"d": paper.DIMENSION, "Chains": PAPER_CHAIN_COUNT, **cells}

    return measure_row


def prepare_exactness(name):
    from tests import test_exactness

    p_value = test_exactness.ACCELERATOR_CASES[name]()
    status = "passes" if p_value > test_exactness.SIGNIFICANCE else "FAILS"
    return lambda: lambda: {"Smallest p-value": f"{p_value:.2g}", "Result": status}
