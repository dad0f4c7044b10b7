"""`jaxino.blackjax.in_and_out` inside the real BlackJAX, against known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxino

blackjax = pytest.importorskip("blackjax")
in_and_out = jaxino.blackjax.in_and_out
KEY = jax.random.key(0)


def assert_mean(estimates, expected, max_stderr):
    """Compare within 5 standard errors of the independent `estimates`."""
    error = np.std(estimates, 0, ddof=1) / np.sqrt(len(estimates))
    assert np.all(error < max_stderr)
    assert np.all(np.abs(np.mean(estimates, 0) - expected) < 5 * error)


def compute_gamma_laplace_log_density(position):
    return (
        2 * jnp.log(position["rate"]) - position["rate"] - jnp.abs(position["weights"]).sum() / 100
    )


def test_run_inference_algorithm_with_retries_and_a_covariance():
    algorithm = in_and_out(
        compute_gamma_laplace_log_density, 0.7, jnp.array([3, 2e4, 2e4]), max_trials=4
    )
    start = {"rate": 1.0, "weights": jnp.zeros(2)}
    _, (states, info) = blackjax.util.run_inference_algorithm(
        KEY, algorithm, 80_000, initial_position=start
    )
    rate, weights = (np.asarray(states.position[name], float) for name in ("rate", "weights"))
    test_functions = np.column_stack([rate, rate**2, weights / 100, np.abs(weights) / 100])
    assert_mean(
        test_functions.reshape(40, -1, 6).mean(1), [3, 12, 0, 0, 1, 1], [0.05, 0.4, *[0.05] * 4]
    )
    assert info.trials.max() == 4 and info.capped.any() and info.nans.any()
    assert np.allclose(
        states.logdensity, 2 * np.log(rate) - rate - test_functions[:, 4:].sum(1), atol=1e-4
    )


def test_tempered_smc_reaches_the_posterior_of_a_box_prior():
    centre, width = np.array([0.9, -1.1]), 0.2

    def compute_log_prior(x):
        return jnp.where(jnp.all(jnp.abs(x) <= 1), 0.0, -jnp.inf)

    def compute_log_likelihood(x):
        return -jnp.sum((x - centre) ** 2) / (2 * width**2)

    parameters = {"step_size": jnp.array(0.03), "covariance": jnp.eye(2)}
    smc = blackjax.tempered_smc(
        compute_log_prior,
        compute_log_likelihood,
        in_and_out.build_kernel(),
        in_and_out.init,
        blackjax.smc.extend_params(parameters),
        blackjax.smc.resampling.systematic,
        num_mcmc_steps=20,
    )
    # BlackJAX mutates at the old temperature and then reweights, so repeating 1 tests the kernel.
    temperatures = np.r_[np.geomspace(0.005, 1, 10), 1, 1].astype(np.float32)
    start = np.random.default_rng(0).uniform(-1, 1, (4000, 2)).astype(np.float32)

    def step_smc(state, inputs):
        return smc.step(inputs[0], state, inputs[1])[0], None

    keys = jax.random.split(KEY, len(temperatures))
    particles = np.asarray(
        jax.lax.scan(step_smc, smc.init(start), (keys, temperatures))[0].particles
    )
    exact = stats.truncnorm((-1 - centre) / width, (1 - centre) / width, centre, width)
    assert np.abs(particles).max() <= 1 and len(np.unique(particles[:, 0])) > 3950
    assert_mean(particles, exact.mean(), 0.003)
    assert_mean((particles - exact.mean()) ** 2, exact.var(), 0.001)


def compute_exponential_log_density(x):
    return jnp.where(x > 0, -x, -jnp.inf)


def test_traced_errors_give_nan_but_an_untempered_zero_likelihood_rejects():
    def run_step(start, temperature, step_size):
        def compute_log_density(x):
            return temperature * compute_exponential_log_density(x)

        state = in_and_out.init(start, compute_log_density)
        return in_and_out.build_kernel()(KEY, state, compute_log_density, step_size)[0].position

    cases = np.array([[-1, 1, 1], [1, 1, 0], [-1, 0, 100], [1, 1, 1]], np.float32)
    outside, zero_step, untempered, valid = jax.jit(jax.vmap(run_step))(*cases.T)
    assert np.isnan(outside) and np.isnan(zero_step) and untempered == -1 and valid > 0


@pytest.mark.parametrize(
    ("arguments", "start", "message"),
    [
        ((compute_exponential_log_density, 1.0), -1.0, "at the start"),
        ((compute_exponential_log_density, 0.0), 1.0, "step_size"),
        ((compute_exponential_log_density, 1.0, np.ones(2)), 1.0, "shape"),
        ((compute_exponential_log_density, 1.0, -np.ones(1)), 1.0, "positive definite"),
        ((None, 1.0), 1.0, "function"),
    ],
)
def test_invalid_input_is_rejected(arguments, start, message):
    with pytest.raises(jaxino.InputError, match=message):
        in_and_out(*arguments).init(start)
