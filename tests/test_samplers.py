"""A `Sampler` stays right when its data change, and refuses what it cannot do."""

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxino
from jaxino import Gaussian, ImproperError, InputError, Polytope, Status
from jaxino.backends import threads
from tests.checks import assert_mean, assert_moments, sample

KEY = jax.random.key(0)


def gaussian(x, precision, centre):
    return jnp.sum(precision * (x - centre) ** 2) / 2


@pytest.fixture(scope="module")
def sampler():
    return jaxino.warm_up(KEY, gaussian, np.zeros(2), args=np.ones((2, 2)).tolist(), progress=False)


def test_data_changed_in_place_affect_the_next_call_but_not_a_sampler():
    centre = np.zeros(2)
    for value in (0, 5, 10):
        centre[:] = value
        result = sample(gaussian, np.zeros(2), args=(np.ones(2), centre))
        centre[:] = -1
        assert_moments(sample(result.sampler).draws, value, 1)


@pytest.mark.parametrize("precision", [[0, 0], [1, 0]])
def test_new_args_that_make_the_density_improper_raise(sampler, precision):
    with pytest.raises(ImproperError):
        sample(sampler.run(KEY, 100, args=(precision, [0, 0]))[0], seed=1)


@pytest.mark.parametrize(("precision", "centre"), [([1e-4, 1], 0), ([1, 1], 100), ([1, 1e4], 20)])
def test_sample_warms_up_again_after_new_args(sampler, precision, centre, tmp_path):
    args = precision, [centre, centre]
    jaxino.save(tmp_path / "stale", sampler.run(KEY, 20, args=args)[0])
    draws = sample(jaxino.load(tmp_path / "stale", gaussian, args=args)).draws
    assert_moments(draws, centre, 1 / np.array(precision))
    assert np.abs((draws - centre) * np.sqrt(precision)).max() < 6
    assert not sampler.run(KEY, 20, args=([1, 1], [1, 1]))[0].has_new_args


def test_the_first_draw_after_warm_up_is_stationary():
    def V(x):
        return jnp.sum(jnp.exp(x) - 0.01 * x)

    def draw_first(key):
        sampler = jaxino.warm_up(key, V, np.zeros(5), chains=64, num_steps=500)
        return sampler.run(key, 1)[1].reshape(-1)

    draws = jax.jit(jax.vmap(draw_first))(jax.random.split(KEY, 400))
    assert_moments(np.asarray(draws), special.digamma(0.01), special.polygamma(1, 0.01))


def build_estimators(sampler):
    def run_sampler(centre):
        return sampler.run(KEY, 100, args=([1, 1], jnp.full(2, centre)))[1].mean()

    def warm_up(centre):
        domain = Polytope(bounds=[(0, None)])
        warm = jaxino.warm_up(
            KEY, Gaussian(centre[None], 1), domain=domain, chains=16, num_steps=500
        )
        return warm.position.mean()

    def run_paper_chain(centre):
        chain = jaxino.in_and_out(None, 0.1, domain=lambda x: jnp.abs(x - centre) < 1)
        return chain.run(KEY, jax.vmap(chain.init)(jnp.zeros(4)), 5)[0].position.mean()

    def step_blackjax(centre):
        algorithm = jaxino.blackjax.in_and_out(lambda x: -jnp.abs(x - centre), 0.1)
        return algorithm.step(KEY, algorithm.init(0.0))[0].position

    return run_sampler, warm_up, run_paper_chain, step_blackjax


@pytest.mark.parametrize("index", range(4))
def test_derivatives_of_draws_are_refused(sampler, index):
    estimate = build_estimators(sampler)[index]
    for transform in (jax.grad, jax.jacfwd):
        with pytest.raises(InputError, match="cannot be differentiated"):
            jax.jit(transform(estimate)).lower(0.5)


def test_draws_behind_stop_gradient_are_allowed(sampler):
    estimate = build_estimators(sampler)[0]
    gradient = jax.grad(lambda centre: centre * jax.lax.stop_gradient(estimate(centre)))(1.0)
    assert gradient == pytest.approx(float(estimate(1.0)))


def test_the_gradient_of_an_integral_in_a_closure_is_refused_with_a_remedy():
    with pytest.raises(InputError, match="pass V's parameters in args"):
        jax.grad(lambda p: jaxino.log_normalizer(KEY, lambda x: p * x**2, 0.0).value)(1.0)


def test_traced_warm_up_refuses_max_time():
    with pytest.raises(InputError, match="max_time"):
        jaxino.warm_up(KEY, gaussian, 0.0, args=(1.0, 0.0), num_steps=500, max_time=1)


def test_new_args_on_a_polytope_use_full_precision():
    domain = Polytope(A_eq=[1, 1, 1], b_eq=1, bounds=(0, None))

    def draw(centre):
        sampler = jaxino.warm_up(KEY, gaussian, domain=domain, args=(1.0, 0.0), num_steps=9)
        return sampler.run(KEY, 2, args=(1.0, centre))[1]

    products = [
        line for line in jax.jit(draw).lower(0.5).as_text().splitlines() if "dot_general" in line
    ]
    assert products and all("HIGHEST" in line for line in products)


def test_long_iterations_of_warm_up_are_split_into_calls(monkeypatch):
    """`max_time` is checked between calls."""
    blocks, run_calls = [], jaxino.backends.local.LocalBackend._run_calls

    def record_call(self, inputs, *rest):
        blocks.append(float(np.max(inputs.parameters.block_counts)))
        return run_calls(self, inputs, *rest)

    monkeypatch.setattr(threads, "get_call_budget", lambda: 1.0)
    monkeypatch.setattr(jaxino.backends.local.LocalBackend, "_run_calls", record_call)
    sampler = jaxino.warm_up(KEY, gaussian, np.zeros(20), args=(1.0, 3.0), progress=False)
    assert max(blocks[:20]) == 1
    assert_moments(sampler.position[:, None], 3, 1)


@pytest.mark.slow
def test_an_equinox_module_in_args_and_an_ode_solver_in_V():
    def V(x, network):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        end = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, x).ys[0]  # x / 4
        return jnp.sum((end - network(jnp.ones(1))) ** 2) / 2

    network = equinox.nn.MLP(1, 1, 4, 1, key=KEY)
    result = sample(V, np.zeros(1), args=(network,), chains=64, ess=500)
    assert_mean(result.draws, 4 * np.asarray(network(jnp.ones(1))))
    assert result.sampler.status == Status.OK
