"""The peers that sample a log density, each as a batch of chains with tunable hyperparameters.

A peer's `start_chains(log_density, positions)` returns `sample_chunk(hyperparameters, thinning)`,
which continues the chains and returns the next CHUNK_LENGTH draws, with shape (draw, chain,
coordinate). `log_density` is whitened.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

CHUNK_LENGTH = 32


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    start_chains: Callable
    hyperparameters: dict  # initial values for tuning
    chain_counts: tuple  # candidate batch sizes on a CPU; tuning uses the first


def compile_chains(init_states, step_states, get_positions, positions):
    """Build a jitted `sample_chunk` function for chains that start at `positions`.

    `init_states(key, positions)` and `step_states(key, state)` also take the hyperparameters as
    keywords. Hyperparameters and thinning are traced, so tuning does not recompile.
    """

    @jax.jit
    def run_chunk(key, positions, hyperparameters, thinning):
        def run_step(_, carry):
            key, step_key = jax.random.split(carry[0])
            return key, step_states(step_key, carry[1], **hyperparameters)

        def generate_draw(carry, _):
            carry = jax.lax.fori_loop(0, thinning, run_step, carry)
            return carry, get_positions(carry[1])

        # Reinitialise the state, because its cached values may depend on the hyperparameters.
        key, init_key = jax.random.split(key)
        state = init_states(init_key, positions, **hyperparameters)
        (key, _), draws = jax.lax.scan(generate_draw, (key, state), length=CHUNK_LENGTH)
        return key, draws[-1], draws

    key = jax.random.key(1)

    def sample_chunk(hyperparameters, thinning):
        nonlocal key, positions
        key, positions, draws = run_chunk(key, positions, hyperparameters, thinning)
        return draws.block_until_ready()

    return sample_chunk


def build_blackjax_peer(name, build_algorithm, hyperparameters, chain_counts):
    """Build a `Peer` from a BlackJAX algorithm.

    `build_algorithm(blackjax, log_density, dimension, **hyperparameters)` returns the sampler for
    one chain.
    """

    def start_chains(log_density, positions):
        import blackjax

        chain_count, dimension = positions.shape

        def step_states(key, states, **hyperparameters):
            sampler = build_algorithm(blackjax, log_density, dimension, **hyperparameters)
            return jax.vmap(sampler.step)(jax.random.split(key, chain_count), states)[0]

        def init_states(_, positions, **hyperparameters):
            sampler = build_algorithm(blackjax, log_density, dimension, **hyperparameters)
            return jax.vmap(sampler.init)(positions)

        return compile_chains(init_states, step_states, lambda states: states.position, positions)

    return Peer(name, "blackjax", start_chains, hyperparameters, chain_counts)


def build_random_walk(blackjax, log_density, dimension, step_size):
    sigma = jnp.asarray(step_size / dimension**0.5)
    return blackjax.additive_step_random_walk.normal_random_walk(log_density, sigma)


def build_elliptical_slice(blackjax, log_density, dimension, variance):
    def compute_log_likelihood(z):
        return log_density(z) + 0.5 * jnp.sum(z**2) / variance - 0.5 * dimension

    variances = jnp.full(dimension, variance)
    return blackjax.elliptical_slice(
        compute_log_likelihood, mean=jnp.zeros(dimension), cov=variances
    )


def build_bracket_options(blackjax, max_expansions):
    """Select stepping out, because BlackJAX's doubling evaluates all `max_expansions` brackets."""
    expansion_limit = jnp.maximum(jnp.round(max_expansions), 1).astype(int)
    return {"interval": blackjax.mcmc.slice.stepping_out, "max_expansions": expansion_limit}


def build_hit_and_run_slice(blackjax, log_density, dimension, width, max_expansions):
    return blackjax.slice_sampling(
        log_density, width=width, **build_bracket_options(blackjax, max_expansions)
    )


def build_coordinate_slice(blackjax, log_density, dimension, width, max_expansions):
    return blackjax.coordinate_slice(
        log_density,
        initial_widths=width,
        coordinate_order=blackjax.mcmc.slice.fixed_order,
        **build_bracket_options(blackjax, max_expansions),
    )


def build_nuts(blackjax, log_density, dimension, step_size):
    return blackjax.nuts(log_density, step_size, jnp.ones(dimension))


def build_hmc(blackjax, log_density, dimension, step_size, trajectory_length):
    leapfrog_count = jnp.maximum(jnp.round(trajectory_length / step_size), 1)
    # Only a Python number gives the integrator's loop a static trip count.
    is_traced = isinstance(leapfrog_count, jax.core.Tracer)
    step_count = leapfrog_count.astype(int) if is_traced else int(leapfrog_count)
    adjusted_step_size = trajectory_length / leapfrog_count
    return blackjax.hmc(log_density, adjusted_step_size, jnp.ones(dimension), step_count)


def start_aies(log_density, positions):
    """Use differential evolution, which mixes much faster here than the stretch proposal."""
    from numpyro.infer import AIES

    def init_kernel(key, positions, step_size):
        propose_unscaled = AIES.DEMove()(len(positions))

        # The step size of DEMove cannot be traced, so rescale its proposal instead.
        def propose_scaled(key, active, inactive):
            proposal, log_proposal_ratios = propose_unscaled(key, active, inactive)
            return active + step_size * (proposal - active), log_proposal_ratios

        with jax.ensure_compile_time_eval():
            kernel = AIES(potential_fn=lambda z: -log_density(z), moves={propose_scaled: 1.0})
        return kernel, kernel.init(jax.random.split(key, len(positions)), 0, positions)

    def init_states(key, positions, step_size):
        return init_kernel(key, positions, step_size)[1]

    def step_states(key, state, step_size):
        # `kernel.sample` requires a call of `kernel.init`. XLA eliminates the unused state.
        return init_kernel(key, state.z, step_size)[0].sample(state, (), {})

    return compile_chains(init_states, step_states, lambda state: state.z, positions)


def start_emcee(log_density, positions):
    import emcee

    batched_log_density = jax.jit(jax.vmap(log_density))
    chain_count, dimension = positions.shape
    proposal = emcee.moves.DEMove()
    sampler = emcee.EnsembleSampler(
        chain_count,
        dimension,
        lambda z: np.asarray(batched_log_density(z)),
        moves=proposal,
        vectorize=True,
    )
    state = emcee.State(np.asarray(positions, float))

    def sample_chunk(hyperparameters, thinning):
        nonlocal state
        proposal.gamma0 = hyperparameters["step_size"] * 2.38 / (2 * dimension) ** 0.5
        draws = []
        for latest_state in sampler.sample(
            state,
            iterations=CHUNK_LENGTH,
            thin_by=thinning,
            store=False,
            skip_initial_state_check=True,
        ):
            draws.append(latest_state.coords.astype(np.float32))
        state = latest_state
        return np.stack(draws)

    return sample_chunk


# Under vmap a loop runs until its last chain finishes, so small batches can be faster.
SLICE_HYPERPARAMETERS = {"width": 6.0, "max_expansions": 2.0}
RANDOM_WALK = build_blackjax_peer("Random walk", build_random_walk, {"step_size": 1.0}, (256, 1024))
NUTS = build_blackjax_peer("NUTS", build_nuts, {"step_size": 0.3}, (128, 32))
HMC = build_blackjax_peer(
    "HMC", build_hmc, {"step_size": 0.3, "trajectory_length": 1.6}, (128, 1024)
)
ALGORITHMS = {RANDOM_WALK.name: build_random_walk, HMC.name: build_hmc}
GRADIENT_PEERS = [NUTS, HMC]
GRADIENT_FREE_PEERS = [
    RANDOM_WALK,
    build_blackjax_peer("Elliptical slice", build_elliptical_slice, {"variance": 1.0}, (128, 512)),
    build_blackjax_peer(
        "Hit-and-run slice", build_hit_and_run_slice, SLICE_HYPERPARAMETERS, (128, 512)
    ),
    build_blackjax_peer("Coordinate slice", build_coordinate_slice, SLICE_HYPERPARAMETERS, (128,)),
    Peer("AIES", "numpyro", start_aies, {"step_size": 0.5}, (128, 512)),
    Peer("emcee", "emcee", start_emcee, {"step_size": 0.5}, (128, 512)),
]
