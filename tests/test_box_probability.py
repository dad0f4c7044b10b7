"""`estimate_log_probability`. All traced cases share one program of 200 problems in 3 variables."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxino import Gaussian, InputError, Linear, estimate_log_probability
from tests.factor_boxes import QUICK_COMPILATION, FactorBox

INF, COUNT, KEY = np.inf, 200, jax.random.key(0)
COVARIANCE = [[1, 0.5], [0.5, 2]]


def estimate_one(key, mean, covariance, lower, upper):
    estimate = estimate_log_probability(
        key, Gaussian(mean, covariance), lower, upper, num_points=1024
    )
    return estimate.value, estimate.stderr


estimate_many = jax.jit(
    jax.vmap(jax.value_and_grad(estimate_one, (1, 2, 3, 4), has_aux=True)),
    compiler_options=QUICK_COMPILATION,
)


def run_estimates(mean, covariance, lower, upper):
    """Return the values, the standard errors, and the gradients in each argument."""
    shapes = (COUNT, 3), (COUNT, 3, 3), (COUNT, 3), (COUNT, 3)
    arrays = map(np.broadcast_to, map(np.float32, (mean, covariance, lower, upper)), shapes)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (values, stderrs), gradients = estimate_many(jax.random.split(KEY, COUNT), *arrays)
    return np.asarray(values, float), np.asarray(stderrs), list(map(np.asarray, gradients))


def assert_calibrated(values, stderrs, expected):
    errors = values - expected
    assert np.sum(abs(errors) <= 1.96 * stderrs) >= 190 - 4 * math.sqrt(COUNT * 0.05 * 0.95)
    rounding = 1e-6 * (1 + np.abs(expected).max())
    assert abs(errors.mean()) < 4 * errors.std() / COUNT**0.5 + rounding + stderrs.min() / 2


@pytest.mark.parametrize(
    ("box", "max_stderr"),
    [
        (FactorBox.build([0.7] * 3, -1, 2), 2e-4),
        (FactorBox.build([0.7, -0.6, 0.9], [3, -INF, 4], [6, -3, INF]), 1e-4),
        (FactorBox.build([0.7] * 3, 40), 1e-3),
        (FactorBox.build([0.7] * 3, 0.5, 0.5 + 2**-20), 1e-4),
        (FactorBox.build([0.9999] * 3, -1, 2), 2e-4),
        (FactorBox.build([0.9999, -0.9999, 0.5], 0), 1e-2),
    ],
    ids=["central", "tail", "far tail", "narrow", "nearly singular", "wedge"],
)
def test_intervals_cover_the_probability(box, max_stderr):
    values, stderrs, _ = run_estimates(0, box.covariance, *box[1:])
    assert_calibrated(values, stderrs, box.compute_log_probability())
    assert np.median(stderrs) < max_stderr


def compute_orthant(correlation):
    """Sheppard's formula for three variables: the probability, and its gradient in the matrix."""
    off_diagonal = correlation[..., *np.triu_indices(3, 1)]
    slopes = np.where(np.eye(3), 0, 1 / np.sqrt(1 + np.eye(3) - correlation**2) / (8 * np.pi))
    probability = 1 / 8 + np.arcsin(off_diagonal).sum(-1) / (4 * np.pi)
    return probability, slopes - np.eye(3) * (slopes * correlation).sum(-1, keepdims=True)


@pytest.mark.parametrize("rank", [2, 4])
def test_random_orthants_match_the_closed_form(rank):
    rng = np.random.default_rng(rank)
    roots = abs(rng.normal(size=(COUNT, 3, rank))) - 0.4 * (rank > 2)
    roots /= np.linalg.norm(roots, axis=2, keepdims=True)
    mean, scale = rng.normal(size=(COUNT, 3)), 10 ** rng.uniform(-2, 2, (COUNT, 3, 1))
    covariance = (scale * roots) @ (scale * roots).mT
    values, stderrs, _ = run_estimates(mean, covariance, mean, INF)
    assert_calibrated(values, stderrs, np.log(compute_orthant(roots @ roots.mT)[0]))


def assert_gradient(gradients, expected):
    """Nine single estimates in ten are within 1%, and their mean within its standard error."""
    errors, scale = (gradients - expected).reshape(COUNT, -1), np.abs(expected).max()
    assert np.quantile(abs(errors).max(1), 0.9) < 0.01 * scale
    assert np.all(abs(errors.mean(0)) < 4 * errors.std(0) / COUNT**0.5 + 2e-4 * scale)


@pytest.mark.parametrize(("lower", "upper"), [(-1, 2), (30, INF), (-INF, -3), (2, 2.01)])
def test_gradients_in_one_variable(lower, upper):
    box = FactorBox.build([0.7, 0.5, -0.3], [lower, -INF, -INF], [upper, INF, INF])
    _, _, gradients = run_estimates(0, box.covariance, *box[1:])
    truncated, first = stats.truncnorm(lower, upper), np.eye(3)[0]
    assert_gradient(gradients[0], truncated.mean() * first)
    assert_gradient(
        np.stack(gradients[2:], 1), np.outer(truncated.pdf([lower, upper]) * [-1, 1], first)
    )
    assert_gradient(gradients[1], (truncated.moment(2) - 1) / 2 * np.outer(first, first))


@pytest.mark.parametrize("dimension", [2, 3])
def test_gradients_of_an_orthant(dimension):
    box = FactorBox.build([0.8, -0.5, 0.6 * (dimension == 3)], 0)
    correlation = box.covariance
    _, _, gradients = run_estimates(0, correlation, *box[1:])
    probability, slopes = compute_orthant(correlation)
    precision = np.linalg.inv(correlation)
    partial = -precision[[1, 0, 0], [2, 2, 1]] / np.sqrt(
        np.diag(precision).prod() / np.diag(precision)
    )
    expected = stats.norm.pdf(0) * (1 / 4 + np.arcsin(partial) / (2 * np.pi)) / probability
    assert_gradient(gradients[0], expected)
    assert_gradient(gradients[1], slopes / probability)
    assert_gradient(gradients[2], -expected)
    assert not gradients[3].any()


def test_a_singular_covariance_has_gradients():
    """x = mean + (z, -2 z, 0), so the bounds leave -1 < z < 0.5."""
    loadings = np.array([1, -2, 0])
    values, stderrs, gradients = run_estimates(0, np.outer(loadings, loadings), -1, [2, 3, 0])
    probability = stats.norm.cdf(0.5) - stats.norm.cdf(-1)
    assert_calibrated(values, stderrs, np.log(probability))
    expected = stats.norm.pdf([-1, 0.5, INF]) * [1, 0.5, 0] / probability
    assert_gradient(gradients[0], expected)
    # The derivative in a common scale of the covariance.
    expected = -(stats.norm.pdf(1) + 0.5 * stats.norm.pdf(0.5)) / probability / 2
    assert_gradient(gradients[1] @ loadings @ loadings, expected)


@pytest.mark.parametrize(
    ("covariance", "lower", "upper", "expected"),
    [
        (np.eye(3), -INF, INF, 0),
        (np.eye(3) + 1, -1e30, 50, 0),
        (np.eye(3), [0, 1, 0], 1, -INF),
        (np.eye(3), INF, INF, -INF),
        (np.diag([1, 1, 0]), 1, 2, -INF),
        (np.ones((3, 3)), [1, -INF, -INF], [INF, 0, INF], -INF),
    ],
)
def test_certain_and_impossible_boxes(covariance, lower, upper, expected):
    values = run_estimates(0, covariance, lower, upper)[0]
    np.testing.assert_allclose(values, expected, atol=1e-6)
    assert values.max() <= 0


def test_invalid_traced_input_gives_nan_in_its_own_problem():
    mean, lower = np.zeros((2, COUNT, 3))
    covariance = np.tile(np.eye(3), (COUNT, 1, 1))
    mean[0, 0], mean[1, 1], lower[2, 0], lower[3, 2] = np.nan, INF, np.nan, 2
    covariance[4, 0, 0], covariance[5, 0, 1], covariance[6, 1, 1] = -1, 0.5, np.nan
    covariance[7] = 1.7 * np.eye(3) - 0.7
    values, stderrs, gradients = run_estimates(mean, covariance, lower, 1)
    for array in (values, stderrs, gradients[0].sum(1)):
        np.testing.assert_array_equal(np.isnan(array), np.arange(COUNT) < 8)


def test_ordinary_input_gives_the_result_of_clean_input():
    def estimate(*arguments):
        return float(estimate_log_probability(KEY, *arguments).value)

    gaussian = Gaussian([0, 1], COVARIANCE)
    expected = estimate(gaussian, np.array([0.0, -INF]), np.array([3.0, 3.0]))
    assert expected == pytest.approx(
        stats.multivariate_normal([0, 1], COVARIANCE).logcdf([3, 3], lower_limit=[0, -INF]),
        abs=1e-4,
    )
    labelled = Gaussian(pd.Series({"a": 0, "b": 1}), COVARIANCE)
    for arguments in (
        (gaussian, (0, None), 3),
        (gaussian, jnp.array([0, -INF]), [3]),
        (labelled, pd.Series({"b": -INF, "a": 0}), 3),
        (Gaussian([0, 1], precision=np.linalg.inv(COVARIANCE)), [0, None], 3),
        (Gaussian([1e9, 1], COVARIANCE), [1e9, None], [1e9 + 3, 3]),
    ):
        assert estimate(*arguments) == pytest.approx(expected, abs=1e-6)
    assert estimate(Gaussian(0, [[1, 1], [1, 1]]), 0) == pytest.approx(math.log(0.5), abs=1e-6)


def test_a_concrete_covariance_keeps_its_float64_digits():
    correlation = -1 + 1e-9
    estimate = estimate_log_probability(KEY, Gaussian(0, [[1, correlation], [correlation, 1]]), 0)
    expected = math.log(math.acos(-correlation) / (2 * math.pi))
    assert abs(estimate.value - expected) < 4 * estimate.stderr < 0.1


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((Linear([1, 1]),), {}, "must be a jaxino.Gaussian"),
        ((Gaussian([0, 0], 1), 1, [2, 0]), {}, r"lower\[1\] is 1, which exceeds upper\[1\], 0"),
        ((Gaussian([0, 0], 1), [0, np.nan]), {}, "NaN"),
        ((Gaussian([0, 0], 1), np.zeros((5, 2))), {}, "use jax.vmap"),
        ((Gaussian(pd.Series({"a": 0}), 1), pd.Series({"b": 0})), {}, "do not match"),
        ((Gaussian(np.zeros(100_000), 1),), {}, "the limit is 1,000"),
        ((Gaussian(0, 1),), {"num_points": 2**23}, "num_points must be"),
    ],
)
def test_invalid_concrete_input_is_reported(arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        estimate_log_probability(KEY, *arguments, **keywords)
