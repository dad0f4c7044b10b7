"""The interface of `sample`, `warm_up` and `Sampler.run`, and every error that they raise."""

import dataclasses
from unittest.mock import Mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino.backends import local
from jaxino.backends.local import LocalBackend
from jaxino.diagnostics.moments import (
    FAMILY_COUNT,
    Moments,
    compute_diagnostics,
    has_drifted,
    reduce_moments,
)
from jaxino.runtime import progress
from jaxino.runtime.arguments import read_key
from tests.checks import assert_mean, assert_moments, record_compilations, sample

KEY = jax.random.key(0)


def compute_quadratic_potential(x, matrix, centre, linear_term):
    return jnp.sum((matrix @ (x - centre)) ** 2) / 2 + linear_term @ x


def sample_quadratic(matrix=((1, 0), (0, 1)), centre=(0, 0), linear_term=(0, 0), **keywords):
    args = tuple(np.array(a, float) for a in (matrix, centre, linear_term))
    return sample(compute_quadratic_potential, args[1], args=args, **keywords)


def test_pytrees_are_kept_and_named():
    def compute_potential(p, data):
        return jnp.abs(p["slope"] - data["at"]).sum() + (p["noise"][0] - 5) ** 2 / 2

    start = {"slope": np.zeros((2, 2), int), "noise": (0.0,)}
    result = sample(compute_potential, start, args={"at": [[1, 2], [3, 4]]}, draws=50)
    assert result.draws["slope"].shape[2:] == (2, 2)
    assert result.draws["slope"].shape[1] >= 50
    assert_moments(result.draws["slope"], [[1, 2], [3, 4]], 2)
    assert_moments(result.draws["noise"][0], 5, 1)
    for statistic in (result.mean, result.sd, result.mcse, result.ess, result.rhat):
        chex.assert_trees_all_equal_shapes(statistic, jax.tree.map(np.asarray, start))
    assert "slope[1, 0]" in str(result)
    assert "noise.0" in str(result)


def test_statistics_describe_the_draws():
    result = sample_quadratic([[1, 2], [0, 3]], [10, -10], ess=2e4)
    draws = result.draws.astype(float)
    np.testing.assert_allclose(result.mean, draws.mean((0, 1)), rtol=1e-6)
    np.testing.assert_allclose(result.sd, draws.std((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(result.mcse, draws.mean(1).std(0, ddof=1) / len(draws) ** 0.5, 1e-3)
    assert result.converged
    assert result.ess.min() >= 2e4
    assert result.rhat.max() <= 1.01


def test_a_key_fixes_the_draws_and_any_kind_of_key_works():
    np.testing.assert_array_equal(sample_quadratic().draws, sample_quadratic().draws)
    assert sample_quadratic(seed=1).draws[0, 0, 0] != sample_quadratic().draws[0, 0, 0]
    args = np.eye(2), np.zeros(2), np.zeros(2)
    for key in (jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")):
        draws = jaxino.sample(key, compute_quadratic_potential, np.zeros(2), args=args).draws
        assert_moments(draws, 0, 1)
        assert len(np.unique(draws[:, -1], axis=0)) == len(draws)


def test_new_args_and_new_closures_compile_nothing():
    def build_shifted_potential(centre):
        return lambda x: jnp.abs(x - centre).sum()

    sample(build_shifted_potential(np.zeros(2)), np.zeros(2))
    sample_quadratic()
    with record_compilations() as names:
        assert_mean(sample_quadratic([[2, 1], [0, 1]], [3, 4], ess=1e4).draws, [3, 4])
        assert_mean(sample(build_shifted_potential(np.ones(2)), np.zeros(2)).draws, 1)
        assert not names
        jax.jit(lambda x: x + 1)(0.0)
        assert names


def test_each_program_compiles_once_for_args_tied_to_a_device():
    centre = jax.device_put(np.ones(2, np.float32), jax.devices()[0])
    with record_compilations() as names, jax.default_matmul_precision("float32"):
        result = sample(lambda x, c: jnp.abs(c - x).sum() * 1.5, np.zeros(2), args=(centre,))
    assert_mean(result.draws, 1)
    assert names.count("jit(run_cycles)") == names.count("jit(update_state)") == 1


def test_a_changed_global_is_seen():
    centre = np.zeros(2)

    def compute_potential(x):
        return jnp.abs(x - centre).sum()

    assert_mean(sample(compute_potential, np.zeros(2)).draws, 0)
    centre = np.full(2, 5.0)
    assert_mean(sample(compute_potential, np.zeros(2)).draws, 5)


def test_run_traces_once_and_takes_new_args():
    sampler = sample_quadratic().sampler

    @jax.jit
    @chex.assert_max_traces(1)
    def draw_samples(centre):
        return sampler.run(KEY, 20, args=(np.eye(2), centre, np.zeros(2)), thin=10)

    for centre in (0.0, 0.5):
        _, draws, info = draw_samples(np.full(2, centre))
        assert info.status == jaxino.Status.OK
        assert_moments(draws[:, 5:], centre, 1)
    with pytest.raises(jaxino.InputError, match="warmed up with args like"):
        sampler.run(KEY, 1, args=(np.eye(3),))


def test_a_sampler_continues_where_it_stopped():
    first = sample_quadratic()
    second = sample(first.sampler, ess=1e4)
    assert second.sampler.counters.cycles > first.sampler.counters.cycles
    assert not np.array_equal(first.draws[:, :5], second.draws[:, :5])
    assert_moments(second.draws, 0, 1)


def run_action_at_call(monkeypatch, call_count, action):
    run, seen = LocalBackend.run_sampling, []

    def count_call(self, *arguments):
        seen.append(None)
        if len(seen) == call_count:
            action()
        return run(self, *arguments)

    monkeypatch.setattr(LocalBackend, "run_sampling", count_call)


def test_ctrl_c_keeps_the_draws(monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    sampler = sample_quadratic().sampler
    run_action_at_call(monkeypatch, 4, raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        sample(sampler, ess=1e6)
    partial = caught.value.result
    assert not partial.converged
    assert "NOT CONVERGED" in str(partial)
    assert_moments(partial.draws, 0, 1)


def test_a_timeout_raises_with_the_partial_result(monkeypatch):
    with pytest.raises(jaxino.ConvergenceError, match="during warm-up") as caught:
        sample_quadratic(max_time=1e-9)
    assert not caught.value.result.converged
    sampler = sample_quadratic().sampler
    run_action_at_call(
        monkeypatch, 3, lambda: monkeypatch.setattr(progress.ProgressMonitor, "is_expired", True)
    )
    with pytest.raises(jaxino.ConvergenceError, match="max_time") as caught:
        sample(sampler, ess=1e6, max_time=1000)
    assert caught.value.result.draws.shape[1] > 20


def scale_step_sizes(sampler, factor):
    (coordinate, joint), factor = sampler.parameters.kernels, np.float32(factor)
    kernels = (
        coordinate._replace(step_sizes=coordinate.step_sizes * factor),
        joint._replace(step_size=joint.step_size * factor),
    )
    return dataclasses.replace(sampler, parameters=sampler.parameters._replace(kernels=kernels))


def test_chains_with_tiny_steps_exhaust_the_budget():
    with pytest.raises(jaxino.ConvergenceError, match="too slowly"):
        sample(scale_step_sizes(sample_quadratic().sampler, 1e-4))


def test_slow_chains_are_thinned_to_bound_memory(monkeypatch):
    monkeypatch.setattr("jaxino.runtime.draws._THINNING_THRESHOLD_BYTES", 2**20)
    result = sample(scale_step_sizes(sample_quadratic().sampler, 0.1), ess=2e4)
    assert result.ess.min() / result.draws[..., 0].size > 0.02  # 0.002 without thinning
    assert_moments(result.draws, 0, 1)


def test_draws_from_before_stationarity_are_dropped():
    sampler = sample_quadratic().sampler
    position = sampler.chains.position + np.float32(30)
    chains = sampler.chains._replace(position=position, potential=(position**2).sum(0) / 2)
    result = sample(dataclasses.replace(sampler, chains=chains))
    assert_moments(result.draws, 0, 1)


def reduce_series(*halves):
    sums = ([np.stack([(half**n).sum(0) for n in (1, 2, 4)])] for half in halves)
    return Moments(*np.asarray(reduce_moments(*sums, np.array(list(map(len, halves)))), float))


def test_diagnostics_on_known_series():
    rng = np.random.default_rng(0)
    series = rng.normal(size=(400, 2, 1024))
    for step in range(1, len(series)):
        series[step] = 0.6 * series[step - 1] + 0.8 * series[step]
    series[:, 1, ::32] += 2  # one group has a different mean

    moments = reduce_series(series[:200], series[200:])
    found = compute_diagnostics(moments, 1024)
    assert found.ess[0] / series[:, 0].size == pytest.approx(0.25, rel=4 * (2 / 1024) ** 0.5)
    assert found.rhat[0] < 1.01 < found.rhat[1]
    assert not has_drifted(moments, 1024)
    assert has_drifted(reduce_series(series[:200], series[200:] + 0.05), 1024)


def test_every_chain_of_an_uneven_ensemble_adds_to_the_ess():
    chain_count = 3 * FAMILY_COUNT - 1
    series = np.random.default_rng(0).normal(size=(20, 1, chain_count))
    found = compute_diagnostics(reduce_series(series[:10], series[10:]), chain_count)
    assert found.ess[0] / series.size == pytest.approx(1, rel=4 * (2 / FAMILY_COUNT) ** 0.5)


@pytest.mark.parametrize("phase", ["resize", "update"])
def test_ctrl_c_during_warm_up_keeps_the_positions(phase, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    if phase == "resize":
        monkeypatch.setattr(LocalBackend, "resize_chains", raise_interrupt)
    else:
        update = Mock(side_effect=KeyboardInterrupt)
        monkeypatch.setattr(
            LocalBackend, "_select_programs", lambda *_: (local._unoptimised_init, update)
        )
    with pytest.raises(KeyboardInterrupt) as caught:
        sample_quadratic(chains=2 * FAMILY_COUNT)
    assert caught.value.result.draws.shape == (FAMILY_COUNT, 1, 2)


def test_copies_of_a_chain_that_never_separate_add_no_ess():
    series = np.random.default_rng(0).normal(size=(20, 1, FAMILY_COUNT))
    copies = np.tile(series, 4)
    found = compute_diagnostics(reduce_series(copies[:10], copies[10:]), 4 * FAMILY_COUNT)
    assert found.ess[0] / series.size == pytest.approx(1, rel=4 * (2 / FAMILY_COUNT) ** 0.5)


@pytest.mark.parametrize(
    ("matrix", "linear_term", "direction"),
    [([[1, 0], [0, 0]], [0, 0], [0, 1]), ([[1, 1], [0, 0]], [0, 0], [1, -1]),
     ([[1, 0], [0, 0]], [0, 2], [0, 1]), ([[1, 0.3], [0, 0]], [0, 0], [0.3, -1])],
)  # fmt: skip
def test_improper_densities_name_their_direction(matrix, linear_term, direction):
    with pytest.raises(jaxino.ImproperError, match="improper") as caught:
        sample_quadratic(matrix, linear_term=linear_term)
    found = caught.value.direction
    assert abs(found @ direction) / np.linalg.norm(found) / np.linalg.norm(direction) > 0.99


def test_a_density_with_an_asymptote_is_improper():
    with pytest.raises(jaxino.ImproperError):
        sample(lambda x: jnp.log(1 + jnp.exp(-x)), 0.0)


@pytest.mark.parametrize(
    "keywords",
    [
        {"centre": [1e8, 0]},
        {"centre": [1e6, 0]},
        {"matrix": np.array([[1e5, 3e4], [-3e-5, 1e-4]])},
    ],
)
def test_float32_too_coarse(keywords):
    with pytest.raises(jaxino.PrecisionError, match="float64"):
        sample_quadratic(**keywords)


def compute_mixture_potential(x, gap, min_squared_norm):
    potential = x[1] ** 2 / 2 - jnp.logaddexp(-((x[0] - gap) ** 2) / 2, -((x[0] + gap) ** 2) / 2)
    return jnp.where(x @ x >= min_squared_norm, potential, jnp.inf)


@pytest.mark.parametrize("args", [(1.5, 0.0), (4.0, 0.0), (0.0, 0.5)])
def test_non_convexity_is_rejected(args):
    with pytest.raises(jaxino.NotLogconcaveError, match="check_convexity=False"):
        sample(compute_mixture_potential, np.array([0.0, 1.0]), args=args)


@pytest.mark.parametrize("check_convexity", [True, False])
@pytest.mark.parametrize("args", [(4.0, 0.0), (0.0, 0.5)], ids=["bimodal", "infeasible midpoints"])
def test_run_applies_the_convexity_test(args, check_convexity):
    """The second V is convex wherever it is finite, so only infeasible midpoints reveal it."""
    start, keywords = np.array([0.0, 1.0]), {"check_convexity": check_convexity}
    sampler = jaxino.warm_up(
        KEY, compute_mixture_potential, start, args=(0.0, 0.0), progress=False, **keywords
    )
    sampler, _, info = sampler.run(KEY, 10, args=(0.0, 0.0), thin=5)
    assert info.status == jaxino.Status.OK
    # Every chain must start where the new V is finite.
    position = sampler.chains.position
    position = np.where((position**2).sum(0) > 1, position, start[:, None]).astype(np.float32)
    sampler = dataclasses.replace(sampler, chains=sampler.chains._replace(position=position))
    sampler, draws, info = sampler.run(KEY, 10, args=args, thin=5)
    expected = jaxino.Status.NOT_LOGCONCAVE if check_convexity else jaxino.Status.OK
    assert info.status == sampler.status == expected
    assert np.all(np.isnan(draws) == check_convexity)


def test_non_convexity_may_be_allowed():
    result = sample(compute_mixture_potential, np.ones(2), args=(1.5, 0.0), check_convexity=False)
    assert_moments(result.draws, 0, [3.25, 1])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((lambda x: -jnp.log(x).sum(), -np.ones(2)), {}, r"V\(x0\) is not finite"),
        ((None, np.ones(2)), {"domain": lambda x: x.sum() < 0}, "outside the domain"),
        ((lambda x: x**2, np.ones(2)), {}, r"one scalar, but returned shape \(2,\)"),
        ((lambda x: None, np.ones(2)), {}, "returned NoneType"),
        ((lambda x: np.linalg.norm(x), np.ones(2)), {}, "cannot trace V"),
        ((lambda x: x[0] if x[0] > 0 else jnp.inf, np.ones(2)), {}, "jnp.where instead of `if`"),
        ((lambda x: x[0] > 0, np.ones(2)), {}, "domain="),
        ((None, np.ones(2)), {"domain": lambda x: x > 0}, "jnp.all"),
        ((None, np.ones(2)), {"domain": jnp.sum}, "must return a bool"),
        ((jnp.sum,), {}, "x0 is missing"),
        ((jnp.sum, [1, np.nan]), {}, "NaN"),
        ((jnp.sum, {"name": "text"}), {}, "real numbers"),
        ((jnp.sum, []), {}, "no numbers"),
        ((jnp.sum, np.ones(20_000)), {"method": "gradient_free"}, "limit is 10,000"),
        ((), {}, "nothing to sample"),
        ((jaxino.Polytope(bounds=[(0, 1)]),), {}, "goes in domain="),
        ((jnp.sum, 1.0), {"ess": -1}, "ess must be"),
        ((jnp.sum, 1.0), {"ess": 1e12}, "GiB"),
        ((jnp.sum, 1.0), {"chains": 4}, "chains must be"),
        ((jnp.sum, 1.0), {"max_trials": 0.5}, "max_trials must be"),
        ((jnp.sum, 1.0), {"method": "nuts"}, "method must be"),
    ],
)
def test_bad_input(arguments, keywords, message):
    with pytest.raises(jaxino.InputError, match=message):
        sample(*arguments, **keywords)


def test_bad_keys_and_tracing():
    for key in (0.5, jax.random.split(KEY)):
        with pytest.raises(jaxino.InputError, match="single JAX key"):
            read_key(key)
    with pytest.raises(jaxino.InputError, match="num_steps"):
        jax.jit(lambda key: jaxino.sample(key, jnp.sum, np.ones(1)).mean)(KEY)


def test_the_bar_appears_only_on_long_runs(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_can_show_bar", lambda: True)
    sampler = sample_quadratic().sampler
    jaxino.sample(KEY, sampler)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0)
    jaxino.sample(KEY, sampler)
    assert "draws per chain" in capsys.readouterr().err


def build_unstable_logistic_potential():
    """In float32, V is NaN wherever the sigmoid rounds to 1, which includes the upper tail."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(0, 1.6, 200)
    labels = 1.0 * (rng.logistic(size=200) < 3.5 * inputs)

    def compute_potential(weight):
        p = jax.nn.sigmoid(weight * inputs)
        return -jnp.sum(labels * jnp.log(p) + (1 - labels) * jnp.log(1 - p)) + weight**2 / 200

    return compute_potential


def test_nans_from_rounding_do_not_truncate_a_tail():
    with pytest.raises(jaxino.PrecisionError, match="log_sigmoid"):
        sample(build_unstable_logistic_potential(), 0.0)


@pytest.mark.slow
def test_traced_warm_up_reports_nans_from_rounding():
    def compute_status(key):
        return jaxino.warm_up(key, build_unstable_logistic_potential(), 0.0, num_steps=500).status

    assert jax.jit(compute_status)(KEY) == jaxino.Status.IMPRECISE


@pytest.mark.slow
def test_traced_warm_up_accepts_nans_outside_the_support():
    @jax.jit
    def sample_gamma(key):
        sampler = jaxino.warm_up(key, lambda x: x - 2 * jnp.log(x), 1.0, num_steps=500)
        return sampler.run(key, 20)[1:]

    draws, info = jax.device_get(sample_gamma(KEY))
    assert info.status == jaxino.Status.OK
    assert info.nans.any()
    assert_moments(draws, 3, 3)


@pytest.mark.slow
def test_a_batch_of_warm_ups_distinguishes_rounding_from_a_true_boundary():
    """The second V is NaN for x < 0 in float64 too, so its NaNs are no error."""
    unstable = build_unstable_logistic_potential()

    def compute_potential(x, is_unstable):
        return jnp.where(is_unstable, unstable(x), x - jnp.log(x) / 10)

    @jax.jit
    @jax.vmap
    def compute_status(is_unstable):
        return jaxino.warm_up(
            KEY, compute_potential, 1.0, args=(is_unstable,), num_steps=500
        ).status

    statuses = compute_status(np.array([True, False]))
    assert statuses.tolist() == [jaxino.Status.IMPRECISE, jaxino.Status.OK]


def test_cancellation_is_not_mistaken_for_non_convexity():
    def V(x, constant):
        return ((x + constant - (constant + 1)) / 0.01) ** 2 / 2

    assert_moments(sample(V, 1.0, args=(1e4,)).draws, 1, 1e-4)  # steps of 0.1 sd are harmless
    for constant in (1e5, 3e5):
        with pytest.raises(jaxino.PrecisionError, match="large terms"):
            sample(V, 1.0, args=(constant,))


def test_an_error_inside_v_says_how_it_was_called():
    with pytest.raises(TypeError, match=r"called V\(x, \*args\) with"):
        sample(lambda x: jnp.sum(x**2), (0.0, 0.0), args=None)
    with pytest.raises(jaxino.InputError, match="masked"):
        sample(compute_quadratic_potential, 0.0, args=(np.ma.masked_equal([1, -999], -999),))
