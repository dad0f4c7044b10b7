"""`step_truncated_gaussian` leaves its target invariant, and mixes."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxino import Gaussian, InfeasibleError, InputError, step_truncated_gaussian
from tests.factor_boxes import QUICK_COMPILATION, FactorBox, compute_moment_scores

INF, COUNT, KEY = np.inf, 8_000, jax.random.key(0)


def step_one(key, position, mean, covariance, lower, upper):
    return step_truncated_gaussian(key, position, Gaussian(mean, covariance), lower, upper)


step_chains = jax.jit(jax.vmap(step_one, (0, 0, *[None] * 4)), compiler_options=QUICK_COMPILATION)


def run_steps(step_count, positions, mean, covariance, lower, upper):
    size = len(covariance)
    mean, lower, upper = (np.broadcast_to(np.float32(a), size) for a in (mean, lower, upper))
    positions = np.broadcast_to(np.float32(positions), (COUNT, size))
    for keys in jax.random.split(KEY, (step_count, COUNT)):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            positions = step_chains(keys, positions, mean, np.float32(covariance), lower, upper)
    positions = np.asarray(positions)
    assert not np.any((positions < lower) | (positions > upper))
    return positions


@pytest.mark.parametrize(
    "box",
    [
        FactorBox.build([0.7, -0.5, 0.6], [-1, 0, -INF], [2, INF, 0.5]),
        FactorBox.build([0.97] * 3, 0),
        FactorBox.build([0.7] * 3, 30),
        FactorBox.build([0.9, 0.9, 0.2], [0, -INF, 1], [1e-3, INF, 1.1]),
        FactorBox.build([0.9999] * 3, -1, 2),
        FactorBox.build([0.9999, -0.9999, 0.5], 0),
        FactorBox.build([0.995, 0.995, -0.995], [8, 7, -INF], [INF, 9, -8]),
    ],
    ids=["central", "0.94", "far tail", "narrow", "near +1", "near -1", "correlated tail"],
)
def test_two_steps_keep_the_distribution_and_decorrelate(box):
    start, (mean, scale) = box.draw_points(COUNT, 0), np.array([[1, -2, 0], [1, 0.1, 30]])
    problem = mean, box.covariance * np.outer(scale, scale), *(mean + scale * box[1:])
    end = (run_steps(2, mean + scale * start, *problem) - mean) / scale
    assert abs(compute_moment_scores(end, box.draw_points(COUNT, 1))).max() < 4
    assert stats.pearsonr(start, end).statistic.max() < 0.25


@pytest.mark.parametrize("loading", [0.7, 0.9999])
def test_a_slightly_wrong_step_fails_that_test(loading):
    box = FactorBox.build([loading] * 3, 0)
    end = run_steps(2, box.draw_points(COUNT, 0), 0.2, box.covariance, *box[1:])
    assert abs(compute_moment_scores(end, box.draw_points(COUNT, 1))).max() > 4


@pytest.mark.parametrize("loading", [0.7, 0.9999])
def test_a_chain_forgets_a_start_outside_or_far_in_a_tail(loading):
    box, starts = FactorBox.build([loading] * 3, 1), np.resize([-5, 1000], (COUNT, 1))
    end = run_steps(8, starts, 0, box.covariance, *box[1:])
    assert abs(compute_moment_scores(end, box.draw_points(COUNT, 1))).max() < 4


def test_a_singular_gaussian_stays_on_its_subspace():
    root = np.array([[1, 0], [0.6, 0.8], [-0.4, -0.8]])
    points = np.random.default_rng(0).normal(size=(12 * COUNT, 2)) @ root.T
    start, expected = np.split(points[((points > -0.5) & (points < 1.5)).all(1)], [COUNT])
    for positions, step_count in ((start, 2), ([9, 0, 0], 4)):
        end = run_steps(step_count, positions, 0, root @ root.T, -0.5, 1.5)
        assert abs(compute_moment_scores(end, expected)).max() < 4
        assert abs(end @ np.cross(*root.T)).max() < 1e-4


@pytest.mark.parametrize("loading", [0.7, 0.999])
def test_equal_bounds_condition_on_a_variable(loading):
    box = FactorBox.build([loading] * 3, [1, 1, -INF], [1 + 1e-7, INF, INF])
    end = run_steps(2, box.draw_points(COUNT, 0), 0, box.covariance, box.lower, [1, INF, INF])
    assert abs(compute_moment_scores(end[:, 1:], box.draw_points(COUNT, 1)[:, 1:])).max() < 4


@pytest.mark.parametrize(
    ("position", "mean", "covariance", "lower"),
    [
        (np.nan, 0, np.eye(3), 0),
        (0, [0, INF, 0], np.eye(3), 0),
        (0, 0, 1.7 * np.eye(3) - 0.7, 0),
        (0, 0, np.eye(3), [0, 0, 2]),
        (0, 0, np.diag([1, 0, 1]), 0.5),
    ],
)
def test_invalid_traced_input_gives_nan(position, mean, covariance, lower):
    assert np.isnan(run_steps(1, position, mean, covariance, lower, 1)).all()


def test_ordinary_input_gives_the_result_of_clean_input():
    gaussian = Gaussian(pd.Series({"a": 0, "b": 10}), [[1, 0.5], [0.5, 1]])
    expected = step_truncated_gaussian(KEY, np.array([1.0, 9.0]), gaussian, np.array([0, -INF]))
    np.testing.assert_array_equal(
        step_truncated_gaussian(KEY, (1, 9), gaussian, [0, None]), expected
    )
    reordered = step_truncated_gaussian(KEY, pd.Series({"b": 9, "a": 1}), gaussian, [0, None])
    np.testing.assert_array_equal(reordered, expected[::-1])


@pytest.mark.parametrize(
    ("position", "lower", "error", "message"),
    [
        ([0, np.nan], 0, InputError, "position holds NaN"),
        (np.zeros((5, 2)), 0, InputError, "use jax.vmap"),
        ({"a": 0, "b": 0}, 0, InputError, "must be a vector"),
        ([0, 0], INF, InfeasibleError, "holds no point"),
    ],
)
def test_invalid_concrete_input_is_reported(position, lower, error, message):
    with pytest.raises(error, match=message):
        step_truncated_gaussian(KEY, position, Gaussian([0, 0], 1), lower)


def test_a_step_has_no_derivative():
    def compute_step(mean):
        return step_truncated_gaussian(KEY, [0.0, 0.0], Gaussian(mean, 1), 0).sum()

    with pytest.raises(InputError, match="cannot be differentiated"):
        jax.make_jaxpr(jax.grad(compute_step))(np.zeros(2))
