"""`sample` gets hard targets right with default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_breast_cancer

from jaxino import PrecisionError
from tests.checks import assert_mean, assert_moments, build_rotation, compute_z_scores, sample

METHODS = [("auto", 50), ("lifted", 10)]


@pytest.mark.parametrize(("method", "dimension"), METHODS)
@pytest.mark.slow
def test_ill_conditioned_gaussian_from_a_distant_start(method, dimension):
    axes, sd = build_rotation(dimension), np.logspace(-3, 3, dimension)
    result = sample(lambda x: jnp.sum((axes.T @ x / sd) ** 2) / 2, axes @ (100 * sd), method=method)
    assert_moments(result.draws, 0, axes**2 @ sd**2)
    # The narrow directions are invisible above, and need a longer run to show a small bias.
    assert_moments(sample(result.sampler, ess=30_000).draws @ axes / sd, 0, 1)


@pytest.mark.parametrize(("method", "dimension"), METHODS)
def test_product_laplace(method, dimension):
    result = sample(lambda x: jnp.abs(x).sum(), np.zeros(dimension), method=method)
    assert_moments(result.draws, 0, 2)


def compute_gamma_potential(x, shape):
    return jnp.sum(x - (shape - 1) * jnp.log(x))


@pytest.mark.parametrize(("method", "dimension"), [("auto", 20), ("lifted", 10)])
class TestConstraints:
    def test_exponential_from_the_corner_and_gamma(self, method, dimension):
        result = sample(
            compute_gamma_potential, np.full(dimension, 1e-6), args=(1.0,), method=method
        )
        assert_moments(result.draws, 1, 1)
        result = sample(compute_gamma_potential, np.ones(dimension), args=(3.0,), method=method)
        assert_moments(result.draws, 3, 3)
        assert 0 < result.nans < result.trials
        assert "V was NaN" in result.summary()

    def test_thin_box_and_simplex(self, method, dimension):
        def contains_point(x, matrix, rhs):
            return jnp.all(matrix @ x <= rhs)

        axes, sides = build_rotation(dimension), np.logspace(-2, 2, dimension)
        box = np.vstack([axes, -axes]), np.tile(sides, 2)
        result = sample(x0=0.9 * sides @ axes, domain=contains_point, args=box, method=method)
        assert_moments(result.draws @ axes.T / sides, 0, 1 / 3)

        matrix = np.vstack([-np.eye(dimension), np.ones((dimension, dimension))])
        simplex = matrix, np.repeat([0.0, 1.0], dimension)
        result = sample(
            x0=np.full(dimension, 1e-3), domain=contains_point, args=simplex, method=method
        )
        marginal = stats.beta(1, dimension)
        assert_moments(result.draws, marginal.mean(), marginal.var())


@pytest.mark.parametrize(("method", "columns"), [("auto", 30), ("lifted", 9)])
@pytest.mark.slow
def test_logistic_regression_on_raw_data(method, columns):
    covariates, labels = load_breast_cancer(return_X_y=True)
    design = np.c_[np.ones(len(labels)), covariates[:, :columns]] * (2 * labels - 1)[:, None]
    result = sample(
        lambda b: jnp.logaddexp(0, -design @ b).sum() + b @ b / 200,
        np.zeros(columns + 1),
        method=method,
    )
    # Integration by parts: E[grad V] = 0 and E[(x - c) grad V] = 1 for every c.
    draws = result.draws.astype(float)
    gradient = draws / 100 - stats.logistic.cdf(-draws @ design.T) @ design
    assert_mean(gradient, 0)
    assert_mean((draws - result.mean) * gradient, 1)

    # Importance sampling from a fitted t is independent of the chains.
    flat = draws.reshape(-1, columns + 1)
    factor = np.linalg.cholesky(np.cov(flat.T))
    proposal = stats.multivariate_t(np.zeros(columns + 1), df=15, seed=0)
    whitened = proposal.rvs(60_000)
    points = result.mean + whitened @ factor.T
    log_weights = -np.logaddexp(0, -points @ design.T).sum(1) - (points**2).sum(1) / 200
    weights = np.exp(log_weights - proposal.logpdf(whitened))
    weights /= weights.sum()
    for power in (1, 2):
        chain_values, weighted_values = ((a - result.mean) ** power for a in (draws, points))
        expected = weights @ weighted_values
        variance = weights**2 @ (weighted_values - expected) ** 2 + chain_values.mean(1).var(
            0
        ) / len(chain_values)
        assert np.max(np.abs(chain_values.mean((0, 1)) - expected) / np.sqrt(variance)) < 4


def compute_scalar_potential(x, precision, centre, l1_weight, log, lower, offset):
    potential = (
        precision * (x - centre) ** 2 / 2
        + l1_weight * jnp.abs(x)
        - log * jnp.log(jnp.where(log, x, 1))
    )
    return jnp.where(x >= lower, potential + offset, jnp.inf)


SCALAR_CASES = {
    "gaussian": ((1.0, 0.0, 0.0, 0.0, -np.inf), 0.0, 0, 1),
    "tail at 12": ((1.0, 0.0, 0.0, 0.0, 12.0), 13.0, 12.082214, 0.00667073),
    "tail at 40": ((1.0, 0.0, 0.0, 0.0, 40.0), 41.0, 40.024969, 0.000622668),
    "gamma": ((0.0, 0.0, 1.0, 2.0, -np.inf), 1.0, 3, 3),
    "l1 penalty": ((1.0, 1.0, 2.0, 0.0, -np.inf), 0.0, 0.268770, 0.299806),
    "small scale": ((1e20, 0.0, 0.0, 0.0, -np.inf), 1.0, 0, 1e-20),
    "large scale": ((1e-20, 0.0, 0.0, 0.0, -np.inf), 1.0, 0, 1e20),
}


@pytest.mark.parametrize("name", SCALAR_CASES)
def test_one_dimension(name):
    args, start, mean, variance = SCALAR_CASES[name]
    result = sample(compute_scalar_potential, start, args=(*args, 0.0))
    assert result.draws.ndim == 2
    assert_moments(result.draws, mean, variance)


@pytest.mark.parametrize("name", ["tail at 12", "gamma", "l1 penalty"])
def test_a_large_constant_needs_float64(name):
    args, start, mean, variance = SCALAR_CASES[name]
    with pytest.raises(PrecisionError, match="precision of float32"):
        sample(compute_scalar_potential, start, args=(*args, 1e7))
    with jax.enable_x64():
        result = sample(compute_scalar_potential, start, args=(*args, 1e7))
    assert result.draws.dtype == np.float64
    assert_moments(result.draws, mean, variance)


def compute_ordered_potential(x):
    return jnp.where(jnp.all(jnp.diff(x) >= 0), x @ x / 2, jnp.inf)


@pytest.mark.parametrize("start", [[-1.0, 0.0, 1.0], [0, 0, 0]])
def test_ordered_normals_also_from_the_boundary(start):
    assert_mean(sample(compute_ordered_potential, start).draws, [-0.846284, 0, 0.846284])


@pytest.mark.parametrize("keywords", [{"chains": 16}, {"max_trials": 4, "chains": 100}])
def test_other_options(keywords):
    result = sample(compute_gamma_potential, np.ones(10), args=(2.0,), **keywords)
    assert len(result.draws) == keywords["chains"]
    # With 16 chains the z-scores have 15 degrees of freedom.
    limit = stats.t.isf(stats.norm.sf(4), keywords["chains"] - 1)
    assert np.abs(compute_z_scores(result.draws, 2)).max() < limit


@pytest.mark.parametrize(("start", "args"), [(1.0, (3.0,)), (np.full(20, 1e-6), (1.0,))])
@pytest.mark.slow
def test_standard_errors_are_calibrated(start, args):
    results = (
        sample(compute_gamma_potential, start, args=args, ess=1, seed=seed) for seed in range(100)
    )
    scores = np.array([np.ravel((r.mean - args[0]) / r.mcse) for r in results])
    assert np.sum(np.abs(scores[:, 0]) < 1.96) >= 89
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * scores.size)
    assert abs(scores.mean()) < 4 / np.sqrt(scores.size)


@pytest.mark.slow
def test_warm_up_ends_although_the_preconditioner_fits_sampling_noise():
    result = sample(lambda x: x @ x / 2, np.zeros(200), max_time=300)
    assert_mean(np.sum(result.draws**2, -1), 200)


@pytest.mark.slow
def test_chains_mix_where_the_joint_kernel_often_rejects():
    def compute_denoising_potential(x):
        return 2 * jnp.sum((x - np.arange(40) // 10 % 2 * 2) ** 2) + 4 * jnp.abs(jnp.diff(x)).sum()

    # Over keys the ESS per draw is 0.27 with sd 0.015; too few coordinate steps give 0.16.
    result = sample(compute_denoising_potential, np.zeros(40), draws=200)
    assert result.ess.min() / result.draws[..., 0].size > 0.21
