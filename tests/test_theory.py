"""The papers' parameters, and restarting."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxino
from jaxino import theory

CHAINS = 20_000


def test_rescaling_puts_the_unit_sphere_on_the_boundary_of_the_ground_set():
    radius = theory.ground_radius(3, smoothness=7)
    V = theory.rescale(
        lambda x, hessian_diagonal: np.sum(hessian_diagonal * x["a"] ** 2) / 2, radius
    )
    assert V({"a": np.array([0, 0, 1])}, np.array([1, 2, 7])) == pytest.approx(10 * 3)


def test_the_covariance_bound_holds_where_the_variance_of_v_is_largest():
    for dimension in (1, 4, 50):
        for scale in (0.01, 1, 100):
            # x = scale * E and t = (sum E + E') / d, for independent exponentials.
            rows = np.vstack([scale * np.eye(dimension, dimension + 1), np.ones(dimension + 1)])
            rows[-1] /= dimension
            bound = theory.lifted_covariance_bound(dimension, scale**2)
            assert bound / 2 <= np.linalg.norm(rows @ rows.T, 2) <= bound


def test_the_parameters_are_consistent():
    shared = {"warmness": 5, "failure_probability": 0.1}
    steps = theory.num_steps(20, 0.3, accuracy=0.05, constant=2, step_constant=0.01, **shared)
    h, failure_scale = theory.step_size(20, steps, constant=0.01, **shared), 800 * steps
    assert h == pytest.approx(0.01 / (400 * math.log(failure_scale)))
    assert steps * h == pytest.approx(2 * (0.3 + 21 / 400) * math.log(21) * math.log(100))
    max_trials = theory.max_trials(steps, log_power=2, **shared)
    assert max_trials == pytest.approx((failure_scale * math.log(failure_scale)) ** 2)


def test_steps_grow_as_d_on_a_gaussian_and_as_its_square_on_a_cube():
    def compute_exponent(covariance_norm):
        few, many = (theory.num_steps(d, covariance_norm(d)) for d in (10**6, 10**7))
        return math.log10(many / few)

    assert 1 < compute_exponent(lambda d: theory.ground_radius(d, 1) ** -2) < 1.15
    assert 2 < compute_exponent(lambda d: 1) < 2.15


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: theory.ground_radius(0, 1), "dimension"),
        (lambda: theory.ground_radius(2, math.inf), "smoothness"),
        (lambda: theory.step_size(2, 10, warmness=0.5), "warmness"),
        (lambda: theory.max_trials(10, failure_probability=1), "failure_probability"),
        (lambda: theory.num_steps(2, 1, accuracy=0), "accuracy"),
        (lambda: theory.run_with_restarts(jax.random.key(0), None, lambda _: 0, 1), "batch"),
    ],
)
def test_bad_arguments(call, name):
    with pytest.raises(jaxino.InputError, match=name):
        call()


def test_restarting_has_the_bias_of_conditioning_and_rejecting_has_none():
    """With one trial on [-1, 1], conditioning weights x by P(|x + N(0, 2h)| < 1)."""
    chain = jaxino.in_and_out(None, 0.25, max_trials=1, domain=lambda x: jnp.abs(x) < 1)

    def draw_starts(key):
        return jax.vmap(chain.init)(jax.random.uniform(key, (CHAINS,), minval=-1, maxval=1))

    @jax.jit
    def run_both_variants(key):
        rejecting, _ = chain.run(key, draw_starts(jax.random.fold_in(key, 99)), 1)
        return rejecting, theory.run_with_restarts(key, chain, draw_starts, 1, max_runs=3)

    rejecting, (restarted, info) = jax.device_get(run_both_variants(jax.random.key(0)))
    grid = np.linspace(-1, 1, 20_001)
    passing = stats.norm.cdf(1, grid, 0.5**0.5) - stats.norm.cdf(-1, grid, 0.5**0.5)
    failure, conditioned = 1 - passing.mean(), np.average(grid**2, weights=passing)

    def compute_z_score(values, expected):
        return abs(values.mean() - expected) / stats.sem(values)

    squares = restarted.position[info.finished] ** 2
    assert compute_z_score(rejecting.position**2, 1 / 3) < 5
    assert compute_z_score(squares, conditioned) < 5 < compute_z_score(squares, 1 / 3)
    assert compute_z_score(~info.finished, failure**3) < 5
    assert compute_z_score(info.runs, 1 + failure + failure**2) < 5
    assert np.array_equal(info.trials, info.runs)
    assert np.isnan(restarted.position[~info.finished]).all()
