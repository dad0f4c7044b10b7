"""Integrals with known values. Cases of one shape share their compiled programs."""

import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxino
from jaxino import Gaussian, Linear, Polytope, log_normalizer, log_volume
from jaxino.integration import annealer, batches, driver, pilot
from jaxino.integration.batches import BatchPolicy
from jaxino.integration.proposal import TRY_COUNT, Proposal, draw_batch
from jaxino.integration.weights import Weights, compute_moments
from jaxino.kernels.composition import KernelParameters
from jaxino.kernels.coordinate_metropolis import CoordinateParameters
from jaxino.kernels.student_t import StudentTParameters
from jaxino.preconditioners.dense import DensePreconditioner
from jaxino.runtime.problem import read_problem
from jaxino.runtime.progress import ProgressMonitor
from jaxino.utils.platforms import platform_override

KEY = jax.random.key(0)
TRIANGLE = Polytope(A_ub=[1, 1], b_ub=1, bounds=(0, None))
SIMPLEX = Polytope(A_ub=np.ones(30), b_ub=1, bounds=(0, None))


def assert_matches(estimate, expected, dimension, tolerance=0.05):
    assert 0 < estimate.stderr <= tolerance
    assert abs(estimate.value - expected) < 4 * estimate.stderr
    assert estimate.dimension == dimension


def assert_calibrated(estimates, expected):
    """The errors, divided by their standard errors, are consistent with a standard normal."""
    scores = np.array([(estimate.value - expected) / estimate.stderr for estimate in estimates])
    assert abs(scores.sum()) < 4 * math.sqrt(len(scores))
    assert 1e-4 < stats.chi2.cdf(np.sum(scores**2), len(scores)) < 1 - 1e-4


def compute_nonsmooth_potential(x, constant):
    return (x - 1) ** 2 / 2 + 2 * jnp.abs(x) + constant


def integrate_nonsmooth(key=KEY, constant=0.0, **keywords):
    return log_normalizer(key, compute_nonsmooth_potential, 0.0, args=(constant,), **keywords)


def compute_exponential_potential(x):
    return jnp.where(jnp.all(x >= 0), 2 * x.sum(), jnp.inf)


def build_inputs(V, mean, factor):
    """Return a target and kernel parameters with the given preconditioner, without a warm-up."""
    arrays = (np.asarray(part, np.float32) for part in (mean, factor, np.linalg.inv(factor)))
    preconditioner = DensePreconditioner(*arrays)
    zero, counts = np.float32(0), np.ones(2, np.float32)
    kernels = CoordinateParameters(zero, np.False_), StudentTParameters(zero, zero)
    parameters = KernelParameters(preconditioner, kernels, counts, zero, zero)
    return read_problem(V, preconditioner.mean, None, ()).target, parameters


def draw_chains(target, parameters, proposal, batch_size):
    """Return the batch of `draw_batch` at exponent 0, on the host."""
    scalars = jax.tree.map(np.float32, (proposal, 0, 0))
    stream_key = tuple(np.random.default_rng(0).integers(2**32, size=2, dtype=np.uint32))
    arguments = target, parameters, parameters.preconditioner.mean[:, None], *scalars, stream_key
    return jax.device_get(draw_batch(*arguments, batch_size=batch_size)[0])


def test_area_of_a_badly_scaled_triangle():
    rows = {"A_ub": [[3e12, 4e12], [3e-9, 4e-9], [0, 0]], "b_ub": [12e12, 12e-9, 1]}
    assert_matches(log_volume(KEY, Polytope(**rows, bounds=(0, None))), math.log(6), 2)


def test_measure_is_euclidean_in_the_affine_hull():
    face = Polytope(A_eq=[1, 1, 1], b_eq=1, bounds=(0, None))
    assert_matches(log_volume(KEY, face), math.log(math.sqrt(3) / 2), 2)


def test_linear_potential():
    estimate = log_normalizer(KEY, Linear([-5, 0]), domain=TRIANGLE, tolerance=0.002)
    assert_matches(estimate, math.log(5.696526), 2, 0.002)


@pytest.mark.parametrize("bound", [0, 12, 40])
def test_gaussian_tail(bound):
    estimate = log_normalizer(KEY, Gaussian(0, 1), domain=Polytope(bounds=[(bound, None)]))
    assert_matches(estimate, stats.norm.logsf(bound), 1)


def test_direct_standard_errors_are_calibrated():
    assert_calibrated([integrate_nonsmooth(jax.random.key(seed)) for seed in range(30)], -0.540541)


@pytest.mark.slow
def test_annealed_standard_errors_are_calibrated_on_a_polytope(monkeypatch):
    monkeypatch.setattr(pilot, "_DIRECT_EFFICIENCY", 2)
    estimates = [log_volume(jax.random.key(seed), SIMPLEX) for seed in range(12)]
    assert all(estimate.stderr <= 0.05 for estimate in estimates)
    assert_calibrated(estimates, -math.lgamma(31))


@pytest.mark.slow
def test_annealed_standard_errors_are_calibrated_on_a_density(monkeypatch):
    monkeypatch.setattr(pilot, "_DIRECT_EFFICIENCY", 2)
    estimates = [
        log_normalizer(jax.random.key(i), compute_exponential_potential, np.ones(12))
        for i in range(20)
    ]
    assert_calibrated(estimates, -12 * math.log(2))


def test_volume_of_a_predicate():
    def is_in_ball(x, radius):
        return jnp.sum(x**2) <= radius**2

    estimate = log_volume(KEY, is_in_ball, np.zeros(3), args=(2.0,))
    assert_matches(estimate, math.log(32 * math.pi / 3), 3)


def test_a_key_fixes_the_estimate():
    assert integrate_nonsmooth() == integrate_nonsmooth() != integrate_nonsmooth(jax.random.key(1))


@pytest.mark.parametrize("proposal", [Proposal(0.5), Proposal(0.5, 7.0)])
def test_proposal_density(proposal):
    whitened = np.random.default_rng(0).normal(0, 0.5, (3, 5))
    distribution = stats.multivariate_normal(np.zeros(3), 0.25)
    if proposal.degrees_of_freedom == 7:
        distribution = stats.multivariate_t(np.zeros(3), 0.25 * 5 / 7, df=7)
    with jax.enable_x64():
        found = -proposal.compute_potential(whitened) - proposal.compute_log_normalizer(3)
    np.testing.assert_allclose(found, distribution.logpdf(whitened.T))


@pytest.mark.parametrize("proposal", [Proposal(1.5), Proposal(1.5, 5.0), Proposal(1.5, 2000.0)])
def test_weighted_draws_follow_the_target(proposal):
    """The weights' mean is the integral, and the selected tries have the target's moments."""
    target, parameters = build_inputs(lambda x: jnp.sum((x - 0.5) ** 2) / 2, np.zeros(2), np.eye(2))
    batch = draw_chains(target, parameters, proposal, 2**16)
    log_offset = proposal.compute_log_normalizer(2) - proposal.compute_log_acceptance()
    weights = np.exp(batch.initial_log_weight.astype(np.float64) + log_offset) / (2 * math.pi)
    for values, expected in ((1, 1), (batch.position[0], 0.5), (batch.position[1] ** 2, 1.25)):
        assert abs(np.mean(weights * values) - expected) < 4 * stats.sem(weights * values)


def test_a_distant_position_matches_its_weight_to_one_rounding():
    dimension, centre = 20, 1e4
    factor = np.linalg.cholesky((np.eye(dimension) + 1) / 2)
    target, parameters = build_inputs(lambda x: 0 * x[0], np.full(dimension, centre), factor)
    batch = draw_chains(target, parameters, Proposal(1.0), 256)
    inverse = np.linalg.inv(factor)
    whitened = inverse @ (batch.position.astype(np.float64) - centre)
    # To first order, R changes by its gradient times an error that is uniform within one spacing.
    stderr = np.linalg.norm(inverse.T @ whitened, axis=0) * np.spacing(np.float32(centre)) / 12**0.5
    scores = (batch.gap - np.sum(whitened**2, 0) / 2) / stderr
    assert stats.chi2.sf(np.sum(scores**2), len(scores)) > 1e-4


def test_float32_moments_match_float64():
    log_weights = np.random.default_rng(0).normal(-300, 0.05, (2, 2**16)).astype(np.float32)
    log_weights[0, 0] = -np.inf
    rows = [*log_weights, np.full(2**16, -np.inf, np.float32)]
    parts = [Weights.from_moments(np.asarray(compute_moments(row)), 2**16, 1e6) for row in rows]
    merged = Weights().merge(*parts)
    assert merged.size == 3 * 2**16
    exact, rounding = log_weights.astype(np.float64) + 1e6, 16 * 2.0**-23
    assert merged.log_total == pytest.approx(special.logsumexp(exact), abs=rounding, rel=0)
    assert merged.log_squares == pytest.approx(special.logsumexp(2 * exact), abs=rounding, rel=0)


@pytest.fixture
def transfer_counts(monkeypatch):
    """Count the bytes transferred and the compiled calls, from the start of the pilot."""
    counts = Counter()

    def count_bytes(name):
        transfer = getattr(jax, name)

        def count_transfer(tree):
            sizes = [np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree)]
            counts[name] += sum(sizes)
            counts[f"{name}_max"] = max(counts[f"{name}_max"], *sizes)
            return transfer(tree)

        monkeypatch.setattr(jax, name, count_transfer)

    def check_calls(module, name):
        function = getattr(module, name)

        def check_call(*arguments, **keywords):
            # Any other argument would be an implicit upload.
            assert all(isinstance(a, jax.Array | np.generic) for a in jax.tree.leaves(arguments))
            counts[name, keywords.get("batch_size")] += 1
            return function(*arguments, **keywords)

        check_call.lower = function.lower
        monkeypatch.setattr(module, name, check_call)

    def start_counting(*arguments):
        counts.clear()
        return pilot.generate_schedules(*arguments)

    monkeypatch.setattr(driver, "generate_schedules", start_counting)
    for name in ("device_get", "device_put"):
        count_bytes(name)
    for name in ("draw_batch", "anneal_batch"):
        check_calls(annealer, name)
    for name in ("fit_student", "measure_tries", "tile_positions", "measure_group"):
        check_calls(pilot, name)
    return counts


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.slow
def test_chains_stay_on_the_device(monkeypatch, transfer_counts, platform, is_direct):
    monkeypatch.setattr(pilot, "_DIRECT_EFFICIENCY", 0 if is_direct else 2)
    runs = []
    for tolerance in (0.05, 0.001):
        with platform_override(platform):
            estimate = log_volume(KEY, TRIANGLE, tolerance=tolerance)
        assert_matches(estimate, math.log(0.5), 2, tolerance)
        counts = transfer_counts.copy()
        draws = {key[1]: count for key, count in counts.items() if key[0] == "draw_batch"}
        assert len(draws) <= (2 if platform == "gpu" else 1)
        # The largest arrays belong to the pilot's 32 candidate exponents.
        assert counts["device_get_max"] <= 32 * 3 * 4
        assert counts["device_put_max"] <= 32 * 4
        chain_count = sum(batch_size * count for batch_size, count in draws.items())
        runs.append((chain_count, counts["device_get"] - 3 * 4 * sum(draws.values())))
    (few_chains, few_bytes), (many_chains, many_bytes) = runs
    assert many_chains > 2 * few_chains
    assert many_bytes == few_bytes  # apart from three scalars for each batch


def test_accelerator_batches_follow_the_chain_count_within_memory():
    def build_policy(row_count):
        inputs = build_inputs(lambda x: jnp.abs(jnp.arange(row_count) - x).sum(), [0], [[1]])
        with platform_override("gpu"):
            return BatchPolicy(*inputs, TRY_COUNT)

    assert build_policy(1).select_batches(10) == (2**11, 1)
    assert build_policy(1).select_batches(10**6) == (2**17, 8)
    policy = build_policy(1)
    assert [policy.select_batches(count) for count in (5000, 100, 20_000)] == [
        (2**13, 1),
        (2**11, 1),
        (2**13, 3),
    ]
    batch_size, _ = build_policy(10**4).select_batches(10**6)
    assert 2**11 < batch_size < 2 * 2**30 / (4 * 10**4)
    assert build_policy(10**7).select_batches(10**6)[0] == 2**11


@pytest.mark.slow
def test_accelerator_standard_errors_are_calibrated_with_split_segments(monkeypatch):
    monkeypatch.setattr(pilot, "_DIRECT_EFFICIENCY", 2)
    monkeypatch.setattr(batches, "_MAX_SEQUENTIAL_STEPS", 1)
    with platform_override("gpu"):
        estimates = [log_volume(jax.random.key(seed), TRIANGLE) for seed in range(12)]
    assert_calibrated(estimates, math.log(0.5))


def test_interrupt_keeps_the_estimate(monkeypatch):
    def raise_interrupt(monitor, activity, done, total=None):
        if activity == "chains" and done > 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressMonitor, "show_progress", raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        integrate_nonsmooth(tolerance=1e-4)
    assert_matches(caught.value.result, -0.540541, 1)


def test_empty_set_and_single_point():
    empty = Polytope(A_ub=[-1, -1, 0], b_ub=-4.1, bounds=(0, 2))
    assert log_volume(KEY, empty) == jaxino.Estimate(-math.inf, 0, -1)
    point = Polytope(bounds=[(2, 2)])
    assert log_volume(KEY, point) == jaxino.Estimate(0, 0, 0)
    estimate = log_normalizer(KEY, Gaussian(0, 1), domain=point)
    assert estimate.value == pytest.approx(stats.norm.logpdf(2))
    assert log_normalizer(KEY, lambda x: 3 * x[0], domain=point).value == pytest.approx(-6)


def test_unbounded_set_raises():
    with pytest.raises(jaxino.ImproperError, match="unbounded"):
        log_volume(KEY, Polytope(A_ub=[[1, 1], [-1, -1]], b_ub=[1, 1]))


def test_a_large_constant_is_kept_or_rejected():
    assert_matches(integrate_nonsmooth(constant=1e4), -0.540541 - 1e4, 1)
    with pytest.raises(jaxino.PrecisionError):
        integrate_nonsmooth(constant=1e7)
    with pytest.raises(jaxino.PrecisionError, match="tolerance"):
        integrate_nonsmooth(constant=1e4, tolerance=1e-4)


def test_cancelling_terms_are_bounded_or_rejected():
    def integrate_binomial(trials):
        def compute_potential(p, n):
            return -jax.scipy.stats.binom.logpmf(0.3 * n, n, p[0])

        return log_normalizer(
            KEY, compute_potential, domain=Polytope(bounds=[(0, 1)]), args=(trials,)
        )

    assert_matches(integrate_binomial(2e4), -math.log(2e4 + 1), 1)
    with pytest.raises(jaxino.PrecisionError, match="cancel"):
        integrate_binomial(1e6)


@pytest.mark.slow
def test_a_rounded_centre_on_a_distant_polytope_is_bounded_or_rejected():
    centre = 1e4 + 0.1
    V, corner = (lambda x: 10 * (x - centre).sum()), Polytope(bounds=[(centre, None)] * 4)
    assert_matches(log_normalizer(KEY, V, domain=corner), -4 * math.log(10), 4)
    with pytest.raises(jaxino.PrecisionError, match="centre x"):
        log_normalizer(KEY, V, domain=corner, tolerance=0.002)


@pytest.mark.slow
def test_rounding_is_measured_through_operations_that_depend_on_their_dtypes():
    gamma = jax.random.gamma(KEY, 1.0, (2,))

    def compute_potential(x):
        power = jnp.sum(jnp.abs(jnp.fft.fft(x) * np.complex64(1j)) ** 2) / 2  # |x|^2, by Parseval
        looped = jax.lax.fori_loop(0, 2, lambda i, total: total + x[i] ** 2, 0.0)
        # In float64 the comparison would fail, and the draw would be another number.
        decided = jnp.where(jnp.asarray(7.0) / 10 <= 0.7, 0, 5)
        centre = jax.random.gamma(KEY, 1.0, (2,)) - gamma
        return power + looped + decided + jnp.sum((x - centre)[jnp.argsort(x)] ** 2)

    assert_matches(log_normalizer(KEY, compute_potential, np.ones(2)), math.log(math.pi / 3), 2)


def test_errors_about_a_predicate_name_the_domain():
    def is_in_slab(x, half_widths):
        return jnp.all(jnp.abs(x) <= half_widths)

    for start, half_widths, error, message in (
        ([2.0, 0.0], [1.0, 1.0], jaxino.InputError, "^x0 is outside the domain"),
        ([0.0, 0.0], [1.0, np.inf], jaxino.ImproperError, "domain appears to be unbounded"),
        ([0.0, 0.0], [1.0, 0.0], jaxino.InputError, "equalities with a Polytope"),
    ):
        with pytest.raises(error, match=message):
            log_volume(KEY, is_in_slab, np.array(start), args=(np.array(half_widths),))


def test_too_few_chains():
    with pytest.raises(jaxino.InputError, match="chains"):
        log_volume(KEY, TRIANGLE, chains=1)


@pytest.mark.parametrize("tolerance", [0, -1, math.nan, "small"])
def test_bad_tolerance(tolerance):
    with pytest.raises(jaxino.InputError, match="tolerance"):
        log_volume(KEY, TRIANGLE, tolerance=tolerance)


def test_a_timeout_keeps_the_estimate():
    integrate_nonsmooth()  # compiles
    with pytest.raises(jaxino.ConvergenceError, match="max_time") as caught:
        integrate_nonsmooth(tolerance=2e-5, max_time=2)
    assert_matches(caught.value.result, -0.540541, 1)


def test_degenerate_weights_raise(monkeypatch):
    def generate_narrow_schedule(annealer, target_stderr, report):
        yield pilot.AnnealingSchedule(Proposal(0.3), 0.0, annealer.kernel_weights, [], 0.1)

    monkeypatch.setattr(driver, "generate_schedules", generate_narrow_schedule)
    with pytest.raises(jaxino.ConvergenceError, match="degenerated"):
        log_volume(KEY, SIMPLEX)
