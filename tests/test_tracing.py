"""`warm_up` and `Sampler.run` under jit, vmap and scan, with traced data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxino
from jaxino import Gaussian, InputError, Polytope, Status

KEY = jax.random.key(0)
CHAINS, DRAWS, STEPS = 64, 200, 500
TRIANGLE = np.array([[-1.0, 0], [0, -1], [1, 1]])
TRACES = []


def assert_mean(values, expected):
    """Values are shaped (chain, draw, ...), and the chains are independent."""
    means = np.mean(values, 1, np.float64)
    error = means.std(0, ddof=1) / np.sqrt(len(means))
    assert np.all(np.abs(means.mean(0) - expected) < 5 * error), (means.mean(0), expected, error)
    assert np.all(error < np.std(values, (0, 1), np.float64) / 20)


def warm_up_and_run(key, V, x0, **keywords):
    sampler = jaxino.warm_up(key, V, x0, chains=CHAINS, num_steps=STEPS, **keywords)
    sampler, draws, info = sampler.run(key, DRAWS)
    return draws, info.status, sampler


@jax.jit
@jax.vmap
def sample_uniform(key, A, b, x0):
    TRACES.append(None)
    return warm_up_and_run(key, None, x0, domain=Polytope(A, b))


def run_batch(function, *cases):
    """Pad to one size of batch, so that every test shares a compilation."""
    padded = [cases[index % len(cases)] for index in range(6)]
    columns = [np.array(column, np.float32) for column in zip(*padded, strict=True)]
    draws, status, samplers = function(jax.random.split(KEY, 6), *columns)
    return np.array(draws, np.float64)[: len(cases)], list(status[: len(cases)]), samplers


def test_triangles_of_several_sizes_share_one_compilation():
    for sizes in ([1, 2, 4], [3, 5, 1e-3]):
        cases = [(TRIANGLE, [0, 0, s], [s / 4, s / 4]) for s in sizes]
        draws, status, _ = run_batch(sample_uniform, *cases)
        assert status == [Status.OK] * 3
        for values, size in zip(draws, sizes, strict=True):
            assert_mean(values, size / 3)
            assert_mean((values - size / 3) ** 2, size**2 / 18)
    assert len(TRACES) == 1


def test_any_scaling_and_any_interior_start():
    def build_case(column_scales, rows, start, corner=0.0):
        A, rows = TRIANGLE / column_scales, np.array(rows, float)
        b = np.array([0, 0, 1]) + A @ np.full(2, corner)
        return A * rows[:, None], b * rows, corner + np.multiply(start, column_scales)

    specifications = [
        ([1e-12, 1e12], [1, 1, 1], [0.3, 0.3]),
        ([1, 1], [1e-15, 1, 1e15], [0.3, 0.3]),
        ([1, 1], [1, 1, 1], [1e-30, 1e-30]),
        ([1e8, 1e-4], [1, 1e5, 1], [1e-20, 1 - 1e-6]),
        ([1, 1], [1, 1, 1], [0.5, 0.5 - 1e-7]),
        ([1, 1], [1, 1, 1], [0.3, 0.3], 512.0),
    ]
    cases = [build_case(*specification) for specification in specifications]
    draws, status, _ = run_batch(sample_uniform, *cases)
    assert status == [Status.OK] * 6
    for values, (A, b, _), (column_scales, _, _, *corner) in zip(
        draws, cases, specifications, strict=True
    ):
        assert np.all(values @ A.T <= b)
        standard = (values - sum(corner)) / column_scales
        assert_mean(standard, 1 / 3)
        assert_mean((standard - 1 / 3) ** 2, 1 / 18)


def test_a_failure_is_a_status_with_nan_draws_and_does_not_affect_the_batch():
    with_zero_row = [[-1, 0], [0, -1], [0, 0]]
    draws, status, _ = run_batch(
        sample_uniform,
        (TRIANGLE, [0, 0, 1], [0.8, 0.8]),
        (TRIANGLE, [0, 0, 1], [0, 0.5]),
        (TRIANGLE, [0, 0, np.nan], [0.2, 0.2]),
        (with_zero_row, [0, 0, 0], [1, 1]),
        (TRIANGLE, [-1e6, -1e6, 2e6 + 1], [1e6 + 0.25] * 2),
        (TRIANGLE, [0, 0, 1], [0.2, 0.2]),
    )
    assert status == [*[Status.BAD_START] * 3, Status.IMPROPER, Status.IMPRECISE, Status.OK]
    assert np.isnan(draws[:5]).all()
    assert_mean(draws[5], 1 / 3)


def test_a_sampler_from_a_traced_polytope_can_be_saved(tmp_path):
    *_, samplers = run_batch(sample_uniform, (TRIANGLE, [0, 0, 3], [1, 1]))
    jaxino.save(tmp_path / "file", jax.tree.map(lambda a: a[0], samplers))
    with pytest.raises(InputError, match="different problem"):
        jaxino.load(tmp_path / "file", domain=Polytope(TRIANGLE, [0, 0, 3.01]))
    sampler = jaxino.load(tmp_path / "file", domain=Polytope(TRIANGLE, [0, 0, 3]))
    np.testing.assert_array_equal(sampler.chains.position, samplers.chains.position[0])
    with pytest.raises(InputError, match=r"Sampler\.run"):
        jaxino.sample(KEY, samplers)


@jax.jit
@jax.vmap
def sample_positive_gaussian(key, mean, cov):
    return warm_up_and_run(key, Gaussian(mean, cov), None, domain=Polytope(bounds=[(0, None)] * 2))


@pytest.mark.slow
def test_the_mean_and_covariance_of_a_gaussian():
    independent = [([0, 1], [1, 2]), ([-12, -40], [1, 1]), ([1e-9, 1e7], [1e-9, 1e6])]
    cases = [(mean, np.diag(np.square(sd))) for mean, sd in independent]
    cases += [([0, 0], [[1, rho], [rho, 1]]) for rho in (0.999, -0.9, 2)]
    draws, status, _ = run_batch(sample_positive_gaussian, *cases)
    assert status == [Status.OK] * 5 + [Status.BAD_START]
    assert np.all(draws[:5] >= 0)
    assert np.isnan(draws[5]).all()
    for values, (mean, sd) in zip(draws, independent, strict=False):
        distribution = stats.truncnorm(-np.divide(mean, sd), np.inf, mean, sd)
        assert_mean(values, distribution.mean())
        assert_mean((values - distribution.mean()) ** 2, distribution.var())
    for values, rho in zip(draws[3:], (0.999, -0.9), strict=False):
        mass = 1 / 4 + np.arcsin(rho) / (2 * np.pi)
        assert_mean(values, (1 + rho) / (2 * np.sqrt(2 * np.pi) * mass))


def test_a_gaussian_below_float_resolution_is_a_status():
    thin = [[1, 1 - 1e-5], [1 - 1e-5, 1]]
    cases = ([1e8, 9], np.eye(2)), ([1e5, 1e5], thin), ([1e5, 1e5], np.eye(2))
    draws, status, _ = run_batch(sample_positive_gaussian, *cases)
    assert status == [Status.IMPRECISE, Status.IMPRECISE, Status.OK]
    assert_mean((draws[2] - 1e5) ** 2, 1)


def test_a_sampler_from_a_traced_gaussian_can_be_saved(tmp_path):
    cov, domain = [[2, 1], [1, 3]], Polytope(bounds=[(0, None)] * 2)
    *_, samplers = run_batch(sample_positive_gaussian, ([1, -1], cov))
    jaxino.save(tmp_path / "file", jax.tree.map(lambda a: a[0], samplers))
    with pytest.raises(InputError, match="different problem"):
        jaxino.load(tmp_path / "file", Gaussian([1, -1.1], cov), domain=domain)
    sampler = jaxino.load(tmp_path / "file", Gaussian([1, -1], cov), domain=domain)
    np.testing.assert_array_equal(sampler.chains.potential, samplers.chains.potential[0])


@pytest.mark.slow
def test_the_first_draws_of_a_thousand_gaussians_are_independent_of_the_start():
    """A batch this large also makes jaxlib distribute its LAPACK calls over threads."""

    @jax.jit
    @jax.vmap
    def take_first_draws(key, mean):
        domain = Polytope(-jnp.eye(10), 0 * mean)
        V, x0 = Gaussian(mean, 1 + 0 * mean), jnp.ones(10)
        sampler = jaxino.warm_up(key, V, x0, domain=domain, chains=CHAINS, num_steps=STEPS)
        return sampler.run(key, 1)[1][:, 0], sampler.counters.steps[0]

    for tail in (1, -1.5, -30):
        mean = np.array([tail, *[2.0] * 9])
        batch = jax.random.split(KEY, 1000), np.tile(mean, (1000, 1))
        draws, coordinate_steps = jax.device_get(take_first_draws(*batch))
        distribution = stats.truncnorm(-mean, np.inf, mean)
        assert_mean(draws, distribution.mean())
        assert_mean((draws - distribution.mean()) ** 2, distribution.var())
        assert tail < 0 or np.median(coordinate_steps) == 0


def compute_gamma_potential(x, scale):
    return jnp.sum(x / scale - 2 * jnp.log(x / scale))


@jax.jit
@jax.vmap
def sample_bounded_gamma(key, scale, x0, upper):
    domain = Polytope(bounds=jnp.stack([jnp.zeros(2), upper], 1))
    return warm_up_and_run(key, compute_gamma_potential, x0, domain=domain, args=(scale,))


@pytest.mark.slow
def test_an_opaque_potential_sets_the_scale_where_the_inequalities_do_not():
    cases = [
        ([1, 1], [1, 1], [np.inf, np.inf]),
        ([1e-9, 1e9], [1e-9, 1], [np.inf, np.inf]),
        ([1, 1], [1e-30, 1e6], [np.inf, np.inf]),
        ([1e-6, 1], [0.5, 0.5], [1, 1e12]),
    ]
    draws, status, _ = run_batch(sample_bounded_gamma, *cases)
    assert status == [Status.OK] * 4
    for values, (scale, _, _) in zip(draws, cases, strict=True):
        assert_mean(values / scale, 3)
        assert_mean((values / scale - 3) ** 2, 3)


def test_a_gibbs_sampler_scans_over_args():
    """x given y is N(rho y, 1 - rho^2), and likewise y given x."""
    rho = 0.6

    def compute_conditional_potential(x, y):
        return (x["x"] - rho * y) ** 2 / (2 * (1 - rho**2))

    @jax.jit
    def run_gibbs(key, first):
        def update_blocks(carry, key):
            sampler, y = carry
            sampler, draws, info = sampler.run(key, 1, args=(y,), thin=20)
            x = draws["x"][0, 0]
            y = rho * x + np.sqrt(1 - rho**2) * jax.random.normal(key)
            return (sampler, y), (x, y, info.status)

        sampler = jaxino.warm_up(
            key, compute_conditional_potential, {"x": 0.0}, args=first, chains=16, num_steps=STEPS
        )
        return jax.lax.scan(update_blocks, (sampler, first), jax.random.split(key, 4000))[1]

    x, y, status = (np.reshape(a, (40, 100)) for a in run_gibbs(KEY, np.float32(0)))
    assert np.all(status == Status.OK)
    assert_mean(np.stack([x, x**2, x * y], -1), [0, 1, rho])


def test_statuses_without_a_polytope():
    def compute_potential(x, l1_weight, concave_weight):
        return l1_weight * jnp.abs(x).sum() - concave_weight * jnp.minimum(jnp.abs(x), 3).sum()

    def run_case(l1_weight, concave_weight, x0):
        return warm_up_and_run(KEY, compute_potential, x0, args=(l1_weight, concave_weight))[:2]

    cases = (2, 0, 0), (0, 0, 0), (1, 2, 0), (1, 0, np.inf)
    draws, status = jax.vmap(run_case)(*np.array(cases, np.float32).T)
    assert list(status) == [Status.OK, Status.IMPROPER, Status.NOT_LOGCONCAVE, Status.BAD_START]
    assert_mean(np.abs(draws[0]), 1 / 2)
    assert np.isnan(draws[1:]).all()


@pytest.mark.parametrize("V", [None, Gaussian(np.zeros(3), 1), jnp.sum, "traced"])
def test_concrete_polytopes_with_equalities_can_be_traced_and_lower_for_accelerators(V):
    def sample_simplex(key, c):
        domain = Polytope(A_eq=[1, 1, 1], b_eq=1, bounds=(0, None))
        return warm_up_and_run(key, jaxino.Linear(c) if V == "traced" else V, None, domain=domain)[
            0
        ]

    traced = jax.jit(sample_simplex).trace(KEY, np.ones(3, np.float32))
    assert traced.out_info.shape == (CHAINS, DRAWS, 3)
    if V == "traced":
        assert "HIGHEST" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_what_cannot_be_traced_raises_with_a_remedy():
    def assert_rejected(function, message):
        with pytest.raises(InputError, match=message):
            jax.eval_shape(function, np.ones(3, np.float32))

    assert_rejected(
        lambda b: warm_up_and_run(KEY, None, b[:2], domain=Polytope(A_eq=TRIANGLE, b_eq=b)),
        "equalities",
    )
    assert_rejected(lambda x0: jaxino.warm_up(KEY, jnp.sum, x0), "num_steps")
    assert_rejected(lambda x0: jaxino.sample(KEY, jnp.sum, x0), "num_steps")
