"""Targets that few chains sample with gradients, through every interface."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from scipy import special, stats

import jaxino
from jaxino.preconditioners.low_rank import LowRankPreconditioner
from jaxino.runtime.components import StaticConfig
from jaxino.runtime.problem import read_problem
from tests.checks import build_rotation, sample
from tests.test_exactness import distort_gradient

DIMENSION, KEY = 104, jax.random.key(0)
ROTATION = build_rotation(DIMENSION)
ONES, X0 = np.ones(DIMENSION), np.zeros(DIMENSION)
SPIKES = np.r_[30, 10, 0.1, 0.03, ONES[4:]]


def compute_potential(x, matrix, centre, factors):
    """The coordinates of matrix @ (x - centre) are independent, with logistic distributions."""
    z = matrix @ (distort_gradient(x, factors) - centre)
    return jnp.sum(jax.nn.softplus(z) + jax.nn.softplus(-z))


def assert_moments(values, mean, variance):
    """Over all coordinates, and for each within the limit for so many tests with few chains."""
    standard = (np.asarray(values, float) - mean) / np.sqrt(variance)
    for errors in (standard.mean(1), (standard**2).mean(1) - 1):
        errors = np.column_stack([errors, errors.mean(1)])
        scores = stats.ttest_1samp(errors, 0).pvalue
        assert scores.min() > 1e-4 / len(scores) and scores[-1] > 1e-4, scores


def assert_logistic(draws, matrix, centre=0.0):
    assert_moments((draws - centre) @ matrix.T, 0, np.pi**2 / 3)


@pytest.mark.parametrize(
    ("matrix", "centre", "max_kicks"),
    [
        (np.eye(DIMENSION), X0, 8),
        (np.diag(np.geomspace(1e-4, 1e4, DIMENSION)), X0, 8),
        (np.eye(DIMENSION), 1000 * ROTATION[0], 8),
        (ROTATION / SPIKES[:, None], ONES, 20),
        (ROTATION / np.geomspace(0.03, 30, DIMENSION)[:, None], ONES, 20),
    ],
    ids=["isotropic", "mixed units", "distant start", "spikes", "ill-conditioned"],
)
def test_few_chains_learn_the_scales(matrix, centre, max_kicks):
    result = sample(compute_potential, X0, args=(matrix, centre, ONES), ess=1000)
    assert len(result.draws) == 32 and result.ess.min() >= 1000
    assert result.sampler.parameters.kernels[0].count_mean_kicks() < max_kicks
    assert_logistic(result.draws, matrix, centre)
    np.testing.assert_allclose(result.sd, result.draws.std((0, 1), dtype=float), rtol=1e-3)
    assert np.all(abs(result.mean - result.draws.mean((0, 1), dtype=float)) < result.mcse / 10)


def test_standard_errors_from_few_chains_are_calibrated():
    args = np.eye(DIMENSION), X0, ONES
    results = [sample(compute_potential, ONES, args=args, ess=200, seed=seed) for seed in range(10)]
    squares = np.array([(result.mean / result.mcse) ** 2 for result in results])
    assert squares.mean() < 1 + 4 * (2 / squares.size) ** 0.5
    assert squares.mean() > 0.5  # the estimate of ESS is at most the number of draws


@pytest.mark.parametrize(
    "factor", [-1.0, *(pytest.param(each, marks=pytest.mark.slow) for each in (0.0, np.nan, 30.0))]
)
def test_a_wrong_gradient_costs_only_speed(factor):
    matrix = np.eye(DIMENSION)
    result = sample(compute_potential, X0, args=(matrix, ONES, factor * ONES), ess=500)
    assert_logistic(result.draws, matrix, ONES)


@pytest.mark.parametrize(
    ("matrix", "error"),
    [
        (np.diag(np.r_[0, ONES[1:]]), jaxino.ImproperError),
        (1e9 * np.eye(DIMENSION), jaxino.PrecisionError),
    ],
)
def test_unsuitable_targets_raise(matrix, error):
    with pytest.raises(error):
        sample(compute_potential, ONES, args=(matrix, ONES, ONES))


def test_a_saved_sampler_and_a_checkpoint_continue(tmp_path):
    options = {"args": (ROTATION / SPIKES[:, None], X0, ONES)}
    result = sample(compute_potential, X0, ess=300, checkpoint=tmp_path / "run", **options)
    resumed = sample(compute_potential, X0, ess=300, checkpoint=tmp_path / "run", **options)
    np.testing.assert_array_equal(resumed.draws, result.draws)
    jaxino.save(tmp_path / "sampler", result.sampler)
    loaded = jaxino.load(tmp_path / "sampler", compute_potential, **options)
    expected, found = (sample(each, ess=300).draws for each in (result.sampler, loaded))
    np.testing.assert_array_equal(found, expected)


def test_the_normalizer():
    matrix = ROTATION / SPIKES[:, None]
    estimate = jaxino.log_normalizer(KEY, compute_potential, X0, args=(matrix, ONES, ONES))
    assert abs(estimate.value - np.log(SPIKES).sum()) < 4 * estimate.stderr


@pytest.mark.slow
def test_a_traced_batch_of_blackjax_algorithms():
    def run_chains(key, factor):
        def compute_log_density(x):
            return -compute_potential(x, np.eye(DIMENSION), ONES, factor * ONES)

        states, algorithm = jaxino.blackjax.run_adaptation(
            key, compute_log_density, X0, num_steps=500
        )

        def step(states, keys):
            states, _ = jax.vmap(algorithm.step)(keys, states)
            return states, states.position

        return jax.lax.scan(step, states, jax.random.split(key, (30, 32)))[1].swapaxes(0, 1)

    for draws in jax.jit(jax.vmap(run_chains))(jax.random.split(KEY), np.array([1.0, 0.9])):
        assert_logistic(draws, np.eye(DIMENSION), ONES)
        assert np.corrcoef(draws[:, 0].ravel(), draws[:, -1].ravel())[0, 1] < 0.1


def test_bounds_on_some_variables_of_a_numpyro_model():
    covariance = 0.98 + 0.02 * np.eye(DIMENSION)

    def model():
        numpyro.sample("a", numpyro.distributions.MultivariateNormal(X0, covariance))
        numpyro.sample("b", numpyro.distributions.Exponential(2.0).expand([3]))
        numpyro.sample("c", numpyro.distributions.Uniform(1, 3).expand([3]))

    options = {"num_chains": 32, "chain_method": "vectorized", "progress_bar": False}
    kernel = jaxino.numpyro.InAndOut(model)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=100, **options)
    mcmc.run(KEY)
    sites, state = mcmc.get_samples(True), pickle.loads(pickle.dumps(mcmc.last_state))
    assert state.parameters.preconditioner.block_count > 0
    assert_moments(sites["a"] @ np.linalg.inv(np.linalg.cholesky(covariance)).T, 0, 1)
    assert_moments(sites["b"], 0.5, 0.25)
    assert_moments(sites["c"], 2, 1 / 3)


def test_a_box_beyond_the_dense_limit(tmp_path):
    dimension, upper = 10_500, 0.1
    options = {"domain": jaxino.Polytope(bounds=[(-1, upper)] * dimension)}
    result = sample(lambda x: x @ x / 2, ess=30, **options)
    assert result.draws.min() >= -1 and float(result.draws.max()) <= upper
    exact = stats.truncnorm(-1, upper)
    groups = result.draws.reshape(16, -1, 10)
    assert_moments(groups, exact.mean(), exact.var())
    jaxino.save(tmp_path / "box", result.sampler)
    loaded = jaxino.load(tmp_path / "box", lambda x: x @ x / 2, **options)
    np.testing.assert_array_equal(loaded.target.domain.upper, result.sampler.target.domain.upper)


def test_a_costly_potential_on_a_general_polytope():
    counts, weights = np.array([2.0, 5, 20, 1]), np.full(20_000, 1 / 20_000)
    offsets = np.zeros(20_000)

    def V(x):  # a Dirichlet density, with redundant work
        return -weights @ jnp.log(x[None] + offsets[:, None]) @ (counts - 1)

    result = sample(V, domain=jaxino.Polytope(A_eq=ONES[:4], b_eq=1, bounds=(0, None)), ess=500)
    exact = stats.dirichlet(counts)
    assert len(result.draws) == 32
    assert_moments(result.draws, exact.mean(), exact.var())


def test_gradient_free_never_differentiates():
    @jax.custom_jvp
    def V(x):
        return 4 * x @ x

    calls = []
    V.defjvp(lambda primals, _: calls.append(1) or (V(*primals), 0.0))
    config = StaticConfig("gradient_free")
    assert read_problem(V, X0, None, (), config).config == config
    result = sample(V, domain=jaxino.Polytope(bounds=[(0, None)] * 3), method="gradient_free")
    assert not calls
    np.testing.assert_allclose(result.sampler.parameters.kernels[1].step_size, 1)
    assert_moments(result.draws, (4 * np.pi) ** -0.5, (1 - 2 / np.pi) / 8)


def test_an_ensemble_measures_split_hmc_beside_the_other_kernels(tmp_path):
    rotation = build_rotation(32)

    def V(x):
        return jnp.abs(rotation @ x).sum()

    result = sample(V, np.zeros(32))
    assert result.sampler.parameters.block_counts[2] > 0
    assert_moments(result.draws @ rotation.T, 0, 2)
    jaxino.save(tmp_path / "sampler", result.sampler)
    np.testing.assert_equal(
        jaxino.load(tmp_path / "sampler", V).parameters.kernels, result.sampler.parameters.kernels
    )


def test_a_missing_gradient_and_the_size_limits():
    def V(x):
        return jax.lax.while_loop(lambda total: total > 1e30, jnp.sqrt, x @ x)

    assert not read_problem(V, X0, None, ()).config.uses_gradient
    with pytest.raises(jaxino.InputError, match=r"limit is 10,000.*differentiate"):
        sample(V, np.zeros(10_001))
    with pytest.raises(jaxino.InputError, match="limit is 1,000,000"):
        sample(jnp.sum, np.zeros(1_000_001))


@pytest.mark.parametrize("seed", range(3))
def test_low_rank_operations_agree_with_its_matrix(seed):
    generator = np.random.default_rng(seed)
    directions, stretches = (
        build_rotation(7, seed)[:4].reshape(2, 2, 7),
        generator.lognormal(size=(2, 2)),
    )
    scales, vectors = generator.lognormal(size=7), generator.normal(size=(7, 3))
    preconditioner = LowRankPreconditioner(0 * scales, scales, directions, stretches, np.int32(2))
    factor, inverse = preconditioner.build_matrices()
    np.testing.assert_allclose(factor @ inverse, np.eye(7), atol=1e-12)
    np.testing.assert_allclose(preconditioner.compute_scales(), np.linalg.norm(factor, axis=1))
    assert preconditioner.compute_log_determinant() == pytest.approx(np.linalg.slogdet(factor)[1])
    found = jax.jit(lambda p: (p.apply_transpose(vectors.T), p.build_covariance_product()(vectors)))
    for pair in zip(
        found(preconditioner), (vectors.T @ factor, factor @ factor.T @ vectors), strict=True
    ):
        np.testing.assert_allclose(*pair, atol=1e-3, rtol=1e-3)


def compute_awkward_potential(x, gaps, location, slope):
    """Log-gamma coordinates; but where `gaps` is not 0, two Gaussians that far apart."""
    mixture = -jnp.logaddexp(-(x**2) / 2, -((x - gaps) ** 2) / 2)
    log_gamma = jnp.exp(jnp.where(gaps == 0, x - location, 0)) - slope * (x - location)
    return jnp.where(gaps == 0, log_gamma, mixture).sum()


def assert_log_gamma(draws, location=0.0):
    assert_moments(draws, location + special.digamma(3), special.polygamma(1, 3))


@pytest.mark.parametrize(("index", "gap"), [(0, 8.0), (77, -8.0), (103, 20.0)])
def test_a_second_mode_along_any_axis_raises(index, gap):
    gaps = gap * np.eye(DIMENSION)[index]
    with pytest.raises(jaxino.NotLogconcaveError, match="second mode"):
        sample(compute_awkward_potential, X0, args=(gaps, 0.0, 3 * ONES))


def test_a_start_at_which_the_squared_gradient_overflows():
    result = sample(compute_awkward_potential, 60 * ONES, args=(X0, 0.0, 3 * ONES), ess=300)
    assert_log_gamma(result.draws)


def test_new_args_that_stop_the_chains_are_reported():
    sampler = sample(compute_awkward_potential, X0, args=(X0, 0.0, 3 * ONES), ess=300).sampler
    _, draws, info = sampler.run(KEY, 40, args=(X0, 0.2, 3 * ONES))
    assert_log_gamma(draws[:, 10:], 0.2)
    sampler, draws, info = sampler.run(KEY, 40, args=(X0, -3.0, 3 * ONES))
    assert info.status == jaxino.Status.UNSETTLED and np.isnan(draws).all()
    assert_log_gamma(sample(sampler, ess=300).draws, -3)


def test_the_error_names_the_improper_coordinate():
    slopes = np.where(np.arange(DIMENSION) == 77, -1, 3.0)
    with pytest.raises(jaxino.ImproperError, match=r"x\[77\]: -1"):
        sample(compute_awkward_potential, X0, args=(X0, 0.0, slopes))


@pytest.mark.slow
def test_a_hierarchy_whose_mode_is_in_a_neck_without_mass():
    def V(x):  # x[0] is the log of the scale of the rest, and has a standard normal prior
        prior = x[0] ** 2 / 2 + len(data) * x[0] + x[1:] @ x[1:] * jnp.exp(-2 * x[0]) / 2
        return prior + jnp.sum((data - x[1:]) ** 2) / 2

    data, grid = 3 * np.random.default_rng(0).normal(size=DIMENSION), np.linspace(0, 2, 2001)
    log_likelihoods = stats.norm.logpdf(data[:, None], 0, np.hypot(1, np.exp(grid))).sum(0)
    weights = special.softmax(log_likelihoods - grid**2 / 2)
    draws = sample(V, np.r_[0, data], ess=300).draws[..., :1]
    assert_moments(draws, weights @ grid, weights @ (grid - weights @ grid) ** 2)
