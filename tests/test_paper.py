"""The paper's chain, through `jaxino.in_and_out`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxino
from tests.checks import assert_moments

CHAINS = 20_000
KEYS = jax.random.split(jax.random.key(0), CHAINS)


def test_a_step_has_the_distribution_of_the_papers_step():
    """Compare with the algorithm as the paper writes it, in NumPy, from one lifted point."""
    step_size, max_trials, dimension, start, height = 0.2, 4, 2, np.array([0.5, -1.0]), 1.0
    rng = np.random.default_rng(0)
    point = np.tile([*start, height], (CHAINS, 1))
    forward_point = point + step_size**0.5 * rng.normal(size=point.shape)
    done = np.zeros(CHAINS, bool)
    for _ in range(max_trials):
        trial = (
            forward_point
            - [0, 0, dimension * step_size]
            + step_size**0.5 * rng.normal(size=point.shape)
        )
        inside = ~done & (np.abs(trial[:, :2]).sum(1) <= dimension * trial[:, 2])
        point[inside], done = trial[inside], done | inside

    chain = jaxino.in_and_out(lambda x: jnp.abs(x).sum(), step_size, max_trials=max_trials)
    state = chain.init(start, KEYS[0])._replace(headroom=jnp.float32(dimension * height - 1.5))
    state, info = jax.jit(jax.vmap(chain.step, (0, None)))(KEYS, state)
    found = np.column_stack([state.position, (state.potential + state.headroom) / dimension])
    assert stats.ks_2samp(found, point).pvalue.min() > 1e-4
    assert abs(info.capped.mean() - (~done).mean()) < 4 * (2 * done.var() / CHAINS) ** 0.5


def test_a_batch_converges_and_reports_nans():
    def compute_potential(p, shape):
        return p["rate"] - (shape - 1) * jnp.log(p["rate"])

    chain = jaxino.in_and_out(compute_potential, 1.0, args=(3.0,))
    states = jax.vmap(chain.init)({"rate": jnp.ones(CHAINS)}, KEYS)
    assert stats.kstest(states.headroom, "expon").pvalue > 1e-4
    states, info = chain.run(KEYS[0], states, 150)
    assert_moments(states.position["rate"][:, None], 3, 3)
    assert 0 < info.nans.sum() < info.trials.sum()


def test_a_uniform_target_is_not_lifted():
    triangle = jaxino.Polytope(A_ub=[[3, 4]], b_ub=[12], bounds=(0, None))
    chain = jaxino.in_and_out(None, 0.5, domain=triangle)
    states, _ = chain.run(KEYS[0], jax.vmap(chain.init)(jnp.ones((CHAINS, 2))), 60)
    assert_moments(states.position[:, None], [4 / 3, 1], [8 / 9, 1 / 2])
    assert np.all(states.headroom == 1)


def test_bad_input():
    chain = jaxino.in_and_out(jnp.sum, 0.1, domain=lambda x: jnp.all(x > 0))
    with pytest.raises(jaxino.InputError, match="Start inside"):
        chain.init(-np.ones(2), KEYS[0])
    with pytest.raises(jaxino.InputError, match="rng_key"):
        chain.init(np.ones(2))
    with pytest.raises(jaxino.InputError, match="batch"):
        chain.run(KEYS[0], chain.init(np.ones(2), KEYS[0]), 1)
    with pytest.raises(jaxino.InputError, match="step_size"):
        jaxino.in_and_out(jnp.sum, 0)
