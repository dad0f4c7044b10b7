"""Rounding and overflow either leave the answer right, or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.scipy.stats import norm

import jaxino
from jaxino import Polytope, PrecisionError, Status
from jaxino.backends.programs import select_evaluator
from jaxino.densities.tracing import compute_potentials
from jaxino.diagnostics.inspection import inspect_target
from jaxino.runtime.problem import read_problem
from tests.checks import assert_moments, sample

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
COVARIATE = np.r_[GENERATOR.normal(size=50), 60]
OUTCOME = np.r_[GENERATOR.random(50) < 1 / (1 + np.exp(-2 * COVARIATE[:50])), 1]
OBSERVATIONS = GENERATOR.normal(size=61)
TIMES, TREND = 1.8e9 + np.arange(200), 2 + 0.05 * np.arange(200)


def softplus(x, centre):
    return jnp.sum(jnp.log(1 + jnp.exp(x)) + (x - centre) ** 2 / 200)


def logistic(slope):
    p = 1 / (1 + jnp.exp(-slope * COVARIATE))
    return slope**2 / 200 - jnp.sum(OUTCOME * jnp.log(p) + (1 - OUTCOME) * jnp.log(1 - p))


def trend(x, times):
    return jnp.sum((TREND - x[0] - x[1] * (times - times[0])) ** 2) / 2


def test_overflow_raises_and_the_same_program_samples_below_it():
    with pytest.raises(PrecisionError, match="overflows"):
        sample(softplus, 0.0, args=(190.0,))
    result = sample(softplus, 0.0, args=(140.0 - 300,))
    assert_moments(result.draws, -160, 100)
    _, draws, info = result.sampler.run(KEY, 2, args=(190.0,), thin=200)
    assert info.status == Status.IMPRECISE and np.isnan(draws).all()


def test_narrowed_timestamps_raise_and_centred_ones_sample():
    for times in (TIMES, jnp.asarray(TIMES), 2_460_000.5 + np.arange(200) / 100):
        with pytest.raises(PrecisionError, match="Centre x and the data"):
            sample(trend, np.zeros(2), args=(times,))
    result = sample(trend, np.zeros(2), args=(TIMES - TIMES[0],))
    assert np.all(np.abs(result.mean - [2, 0.05]) < 4 * result.mcse)


def inspect_grid(V, low, high, args=()):
    """Inspect V around draws of its density as the working dtype computes it, in one dimension."""
    problem = read_problem(V, 0.0, None, args)
    grid = np.linspace(low, high, 20_000, dtype=problem.start.dtype)[:, None]
    values = np.asarray(compute_potentials(problem.target.density, grid))
    weights = np.nan_to_num(np.exp(np.nanmin(values) - values.astype(float)))
    chosen = np.random.default_rng(0).choice(len(grid), 256, p=weights / weights.sum())
    chains = grid[chosen].T, values[chosen]
    return inspect_target(
        problem.target, grid[chosen].mean(0), chains, False, select_evaluator(problem.target)
    )


def looped_softplus(x):
    return lax.map(lambda centre: softplus(x, centre), jnp.array([190.0]))[0]


def guarded_softplus(x):
    return lax.cond(jnp.isfinite(softplus(x, 190.0)), lambda: softplus(x, 190.0), lambda: jnp.inf)


@pytest.mark.parametrize(
    ("V", "low", "high", "x64"),
    [
        (logistic, -1, 6, False),
        (lambda x: -jnp.log(norm.cdf(x)) + (x + 26) ** 2 / 2, -20, -5, False),
        (lambda x: -jnp.log(jnp.prod(norm.pdf(OBSERVATIONS, x))), -2, 2, False),
        (looped_softplus, 0, 200, False),
        (guarded_softplus, 0, 200, False),
        (logistic, -1, 6, True),
        (lambda x: softplus(x, 810.0), 600, 800, True),
        (lambda x: -jnp.log(norm.cdf(x)) + (x + 76) ** 2 / 2, -45, -30, True),
    ],
)
def test_truncation_is_detected(V, low, high, x64):
    with jax.enable_x64(x64):
        assert inspect_grid(V, low, high).is_truncated


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "V",
    [
        lambda x: x - 0.01 * jnp.log(x),
        lambda x: jnp.exp(100 * x) - x - jnp.log(x + 1 > 0),
        lambda x: jnp.where(x > 0.1, x, jnp.inf),
        lambda x: lax.map(lambda t: (t / 10 <= 0.7) * (x - t) ** 2, jnp.arange(10.0)).sum(),
    ],
)
def test_true_boundaries_and_decisions_about_data_pass(V, x64):
    with jax.enable_x64(x64):
        assert inspect_grid(V, -2, 20).compute_status() == Status.OK


def test_a_step_in_narrowed_timestamps_is_detected():
    def V(x, times):
        return jnp.sum((x - 3.0 * (times - times[0] > 100)) ** 2) / 2

    assert inspect_grid(V, 0, 3, (TIMES,)).compute_status() == Status.IMPRECISE


TABLE = pd.DataFrame(
    {"day": 2_459_000 + np.linspace(0, 1, 200), "count": 3 * 10**9 + np.arange(200)}
)
DAYS = 2_459_000.0 + np.arange(100)


@pytest.mark.parametrize(
    ("V", "args"),
    [
        (lambda x: jnp.sum(jnp.diff(x * TABLE["day"].to_numpy()) ** 2) + (x - 1) ** 2, ()),
        (lambda x, days: jnp.sum((DAYS - 2_459_000.37 - x - (days - 2_459_000.37)) ** 2), (DAYS,)),
        (lambda x, counts: jnp.sum((x - counts**2 / 1e9) ** 2), (np.array([60_000, 70_000]),)),
        (lambda x, counts: (x - counts.sum() / 1e9) ** 2, (np.full(2, 1_500_000_000),)),
    ],
)
def test_narrowed_views_scalars_and_integer_arithmetic_are_detected(V, args):
    assert inspect_grid(V, -5, 5, args).compute_status() == Status.IMPRECISE


def test_a_column_that_int32_cannot_hold_is_refused():
    with pytest.raises(jaxino.InputError, match="truncate to int32"):
        sample(lambda x: jnp.sum((x * 1e9 - TABLE["count"].to_numpy()) ** 2), 0.0)


def test_a_large_centre_that_float32_holds_exactly_passes():
    assert inspect_grid(lambda x: 50 * (x - 123_457.0) ** 2, 123_456, 123_458).bias < 1e-3


def binomial(p):
    counts = jnp.array([1e6, 3e5, 7e5]) + 1 + 0 * p
    log_coefficient = lax.lgamma(counts) @ jnp.array([1.0, -1, -1])
    return -(log_coefficient + 3e5 * jnp.log(p) + 7e5 * jnp.log1p(-p))


def test_cancellation_inside_control_flow_raises():
    def V(p):
        return lax.cond(p > 0, lambda: lax.map(binomial, p[None])[0], lambda: jnp.inf)

    with pytest.raises(PrecisionError, match="large terms cancel"):
        jaxino.log_normalizer(KEY, V, 0.3, progress=False)


@pytest.mark.parametrize("centre", [1e6 + 0.03, 3e5 + 0.01])
def test_a_centre_that_float32_cannot_hold_raises_on_a_polytope(centre):
    with pytest.raises(PrecisionError, match="Centre x"):
        sample(lambda x: jnp.abs(x - centre).sum(), domain=Polytope(bounds=[(0, None)]), ess=1e5)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((1e8, 1e8 + 1), Status.IMPRECISE),
        ((1e6 + 0.01, 1e6 + 0.11), Status.IMPRECISE),
        ((1e3, 1e3 + 1), Status.OK),
    ],
)
def test_run_reports_draws_that_the_working_dtype_cannot_hold(bounds, expected):
    sampler = jaxino.warm_up(KEY, domain=Polytope(bounds=[bounds] * 2), progress=False)
    assert sampler.run(KEY, 20)[2].status == expected
