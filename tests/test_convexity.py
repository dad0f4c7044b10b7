"""Convexity is judged on stationary chains, and along rays far beyond them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxino import NotLogconcaveError, log_normalizer
from tests.checks import assert_mean, sample

GENERATOR = np.random.default_rng(0)
DESIGN = np.column_stack([np.ones(30), 4000 + np.arange(30), GENERATOR.normal(size=30)])
RESPONSE = DESIGN @ [-60, 0.02, 300] + 2 * GENERATOR.normal(size=30)


def regression(x):
    return jnp.sum((RESPONSE - DESIGN @ x[:3]) ** 2) / (2 * x[3] ** 2) + 30 * jnp.log(x[3])


@pytest.mark.parametrize("start", [[0, 0, 0, 1], [100, -5, 7, 1e-2], [0, 1, 0, 1e4]])
def test_a_regression_with_unknown_noise_samples_from_any_start(start):
    coefficients, (squares,), *_ = np.linalg.lstsq(DESIGN, RESPONSE)
    draws = sample(regression, start).draws
    assert_mean(draws[..., :3], coefficients)
    assert_mean(draws[..., 3] ** 2, squares / (30 - 3 - 3))  # of an inverse Gamma


def hierarchy(x, is_centred):
    """Nine effects with a log-normal scale and little data, whose last coordinate is log sd."""
    scale = jnp.exp(x[9])
    effects = jnp.where(is_centred, x[:9], scale * x[:9])
    prior = jnp.sum((effects / scale) ** 2) / 2 + is_centred * 9 * x[9]
    return prior + x[9] ** 2 / 4 + jnp.sum(effects**2) / 200


def test_a_funnel_raises_and_its_remedy_samples():
    with pytest.raises(NotLogconcaveError, match="mean \\+ scale \\* z"):
        sample(hierarchy, np.ones(10), args=(True,))
    grid = np.linspace(-9, 9, 2001)
    weights = stats.norm.pdf(grid, 0, 2**0.5) * (1 + np.exp(2 * grid) / 100) ** -4.5
    draws = sample(hierarchy, np.ones(10), args=(False,)).draws
    assert_mean(draws[..., 9], grid @ weights / weights.sum())


def centred_hierarchy(x, data, prior_sd):
    prior = 9 * x[9] + x[:9] @ x[:9] * jnp.exp(-2 * x[9]) / 2 + (x[9] / prior_sd) ** 2 / 2
    return prior + jnp.sum((data - x[:9]) ** 2) / 2


def test_a_funnel_that_no_chain_enters_raises_only_if_it_has_mass():
    data = stats.zscore(stats.norm.ppf(np.arange(0.5, 9) / 9))
    for scale, prior_sd in [(2.0, 10.0), (2.2, np.inf)]:
        with pytest.raises(NotLogconcaveError, match="scale \\* z"):
            sample(centred_hierarchy, np.ones(10), args=(scale * data, prior_sd))
    grid = np.linspace(-20, 9, 4001)
    variances = 1 + np.exp(2 * grid)
    weights = stats.norm.pdf(grid) * variances**-4.5 * np.exp(-4.5 * 16 / variances)
    draws = sample(centred_hierarchy, np.ones(10), args=(4 * data, 1.0)).draws
    assert_mean(draws[..., 9], grid @ weights / weights.sum())


def mixture(x, centre, log_weight, sd):
    second = log_weight - jnp.sum((x - centre) ** 2 / (2 * sd**2) + jnp.log(sd))
    return -jnp.logaddexp(-x @ x / 2, second)


@pytest.mark.parametrize(("dimension", "sd"), [(1, 1e4), (10, 30.0), (10, 1e3)])
def test_a_wide_component_around_the_mode_raises(dimension, sd):
    with pytest.raises(NotLogconcaveError):
        sample(mixture, np.zeros(dimension), args=(np.zeros(dimension), 0.0, sd))


@pytest.mark.parametrize(
    "centre",
    [
        [15.0],
        [-300.0],
        15 * np.eye(10)[3],
        5 * GENERATOR.normal(size=10),
        30 * GENERATOR.normal(size=10),
    ],
)
def test_a_mode_that_no_chain_visits_raises(centre):
    with pytest.raises(NotLogconcaveError, match="second mode"):
        sample(mixture, np.zeros(len(centre)), args=(centre, 0.0, 1.0))


def test_a_negligible_mode_passes_until_new_args_give_it_mass():
    result = sample(mixture, np.zeros(1), args=([15.0], -50.0, 1.0))
    assert_mean(result.draws, 0)
    with pytest.raises(NotLogconcaveError, match="second mode"):
        sample(result.sampler.run(jax.random.key(1), 1, args=([15.0], 0.0, 1.0))[0])


def test_a_log_density_in_place_of_V_raises():
    with pytest.raises(NotLogconcaveError, match="minus the log density"):
        sample(lambda x: -x @ x, np.ones(2))


def test_an_integral_does_not_omit_a_plateau_that_few_chains_reach():
    for seed in range(3):
        with pytest.raises(NotLogconcaveError):
            args = [0.0], np.log(0.1), 100.0
            log_normalizer(jax.random.key(seed), mixture, np.zeros(1), args=args, progress=False)
