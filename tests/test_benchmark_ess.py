"""Tests of the benchmarks' ESS estimator on AR(1) chains with known autocorrelation times."""

import numpy as np
import pytest
from scipy import signal

from benchmarks.ess import estimate_column_ess, estimate_min_ess


def simulate_ar1(correlation, chain_count, draw_count, column_count=1):
    """Simulate stationary N(0, 1) chains, with shape (chain, draw, column)."""
    noise = np.random.default_rng(0).normal(size=(chain_count, draw_count, column_count))
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def compute_exact_ess(correlation, draws):
    return draws[..., 0].size * (1 - correlation) / (1 + correlation)


@pytest.mark.parametrize(
    ("correlation", "chain_count", "draw_count"),
    [(0.0, 4096, 12), (0.5, 4096, 30), (0.9, 2048, 190), (0.9, 2, 200_000), (0.9, 1, 400_000)],
)
def test_ess_matches_theory_for_long_and_short_chains(correlation, chain_count, draw_count):
    draws = simulate_ar1(correlation, chain_count, draw_count)
    # The squares of a Gaussian AR(1) have the squared autocorrelations.
    expected = [compute_exact_ess(correlation, draws), compute_exact_ess(correlation**2, draws)]
    # Each case has an ESS of 20,000 or more, which makes the standard error about 2%.
    np.testing.assert_allclose(estimate_column_ess(draws)[:, 0], expected, rtol=0.08)


def test_min_ess_of_antithetic_chains_is_ess_of_squares():
    draws = simulate_ar1(-0.9, 512, 400)
    assert estimate_min_ess(draws) == pytest.approx(compute_exact_ess(0.81, draws), rel=0.08)


def test_min_ess_is_that_of_slowest_column_at_any_scale():
    fast, slow = simulate_ar1(0.0, 512, 400, column_count=20), simulate_ar1(0.8, 512, 400)
    draws = np.concatenate([fast, 1e3 + 1e-5 * slow], axis=2)
    assert estimate_min_ess(draws) == pytest.approx(compute_exact_ess(0.8, slow), rel=0.08)


def test_constant_columns_are_ignored():
    draws, drift = simulate_ar1(0.5, 64, 200), simulate_ar1(0.999, 64, 200)
    padded = np.concatenate([draws, 0 * drift, 1e-14 * drift, 8.39 + 1e-14 * drift], axis=2)
    assert estimate_min_ess(padded) == pytest.approx(estimate_min_ess(draws))


def test_ess_is_about_chain_count_when_chain_means_differ():
    draws = simulate_ar1(0.0, 64, 1000) + 10 * np.arange(64)[:, None, None]
    assert estimate_min_ess(draws) < 1.1 * 64


def test_ess_from_chain_subset_matches_theory():
    draws = simulate_ar1(0.5, 4096, 100)
    estimate = estimate_column_ess(draws, max_values=draws.size // 4).min()
    assert estimate == pytest.approx(compute_exact_ess(0.5, draws), rel=0.08)
