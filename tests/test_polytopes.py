"""`sample` on polytopes in the forms that users give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy import stats

import jaxino
from jaxino import Gaussian, Linear, Polytope
from tests.checks import assert_mean, assert_moments, build_rotation, sample

POSITIVE = (0, None)
TRIANGLE = Polytope(A_ub=[[1, 1]], b_ub=[1], bounds=POSITIVE)
STRIP = Polytope(A_ub=[[1, 1], [-1, -1]], b_ub=[1, 1])
ORDERED = Polytope(A_ub=[[1, -1, 0], [0, 1, -1]], b_ub=[0, 0])


def test_mixed_scales_with_an_equality():
    domain = Polytope(A_eq=[[1, 1, 1, 0]], b_eq=[1], bounds=[POSITIVE] * 3 + [(0, 1e5)])
    draws = sample(domain=domain).draws
    assert draws.dtype == np.float64
    assert_moments(draws, [1 / 3] * 3 + [5e4], [1 / 18] * 3 + [1e10 / 12])
    assert np.abs(draws[..., :3].sum(-1) - 1).max() < 1e-12


def test_implicit_equalities_and_an_empty_set():
    result = sample(domain=Polytope(A_ub=[[-1, -1, 0]], b_ub=[-4], bounds=(0, 2)))
    np.testing.assert_allclose(result.draws[..., :2], 2, rtol=1e-12)
    assert_moments(result.draws[..., 2], 1, 1 / 3)
    with pytest.raises(jaxino.InfeasibleError, match=r"A_ub\[0\]"):
        sample(domain=Polytope(A_ub=[[-1, -1, 0]], b_ub=[-4.1], bounds=(0, 2)))


def test_a_constant_column_leaves_the_diagnostics_finite():
    domain = Polytope([[0, 1, 1]], [1], [[1, 0, 0]], [1], (0, 1), names=["=1+1", "b", "c"])
    result = sample(domain=domain)
    assert np.all(result.draws[..., 0] == 1)
    assert_mean(result.draws[..., 1:], 1 / 3)
    assert np.isfinite([result.mean, result.sd, result.mcse, result.ess, result.rhat]).all()
    assert "=1+1" in str(result)


def test_a_single_point():
    result = sample(domain=Polytope(A_eq=[[1, -1, -1]], b_eq=[0], bounds=[(0, 10), (0, 0), (0, 0)]))
    assert result.draws.shape[2] == 3
    assert not result.draws.any()
    assert not result.sd.any()


def test_a_small_network():
    network = scipy.sparse.csr_array([[1, -1, -1]])
    domain = Polytope(A_eq=network, b_eq=[0], bounds=[(0, 10), (0, 6), (0, 1000)])
    assert_mean(sample(domain=domain).draws, np.array([44, 18, 26]) / 7)


def test_a_thin_polytope():
    domain = Polytope(A_ub=[[1, 1], [-1, -1], [1, -1], [-1, 1]], b_ub=[1000, 0, 1e-6, 0])
    gap = sample(domain=domain).draws @ [1, -1]
    assert_moments(gap, 5e-7, 1e-12 / 12)
    assert 0 <= gap.min() < gap.max() <= 1e-6


def test_python_integers():
    assert_moments(sample(domain=Polytope([[1], [-1]], [5, -2])).draws, 3.5, 0.75)


def test_a_distant_rotated_cube():
    axes = build_rotation(64)
    domain = Polytope(np.vstack([axes, -axes]), np.repeat([1001, -1000], 64))
    rotated = sample(domain=domain).draws @ axes.T
    assert_moments(rotated, 1000.5, 1 / 12)
    assert 1000 <= rotated.min() < rotated.max() <= 1001


@pytest.mark.parametrize("seed", range(6))
def test_the_distribution_ignores_scaling_order_and_redundancy(seed):
    rng = np.random.default_rng(seed)
    rows = np.array([[-1, 0, 0], [0, -1, 0], [3, 4, 12], [0, 0, 1], [1, 1, np.inf]])
    rows = rng.permutation(np.vstack([rows, rows[rng.integers(5, size=4)], [1, 1, 50]]))
    rows *= 10 ** rng.uniform(-9, 12, (len(rows), 1))
    column_scales = 10 ** rng.uniform(-6, 6, 2) if seed else np.ones(2)
    draws = sample(domain=Polytope(rows[:, :2] / column_scales, rows[:, 2]), seed=seed).draws
    assert_moments(draws / column_scales, [4 / 3, 1], [8 / 9, 1 / 2])


def test_sparse_inequalities_select_sparse_hit_and_run():
    result = sample(domain=Polytope(A_ub=np.ones(30), b_ub=1, bounds=POSITIVE))
    assert result.sampler.target.domain.axis_rows.shape == (30, 2)
    assert_moments(result.draws, stats.beta(1, 30).mean(), stats.beta(1, 30).var())
    assert result.draws.min() >= 0
    assert result.draws.sum(-1).max() <= 1


@pytest.mark.slow
def test_an_unbounded_set_needs_a_density():
    with pytest.raises(jaxino.ImproperError) as caught:
        sample(domain=STRIP)
    assert caught.value.direction[0] == pytest.approx(-caught.value.direction[1])
    draws = sample(Gaussian([0, 0], np.eye(2)), domain=STRIP).draws
    assert_moments(draws @ [1, -1], 0, 2)
    assert_moments(draws @ [1, 1], 0, 2 * stats.truncnorm(-(0.5**0.5), 0.5**0.5).var())
    with pytest.raises(jaxino.ImproperError):
        sample(lambda x: (x[0] + x[1]) ** 2, domain=STRIP)


@pytest.mark.parametrize("method", ["auto", "lifted"])
def test_a_linear_potential(method):
    draws = sample(Linear([-5, 0]), domain=TRIANGLE, method=method).draws
    assert_moments(draws[..., 0], 0.635109, 0.050680)
    assert_mean(draws[..., 1], 0.182445)


@pytest.mark.parametrize(
    ("bound", "mean", "variance"), [(12, 12.082214, 0.00667073), (40, 40.024969, 0.000622668)]
)
def test_gaussian_tails(bound, mean, variance):
    draws = sample(Gaussian(0, precision=1), domain=Polytope(bounds=[(bound, None)])).draws
    assert_moments(draws, mean, variance)
    assert draws.min() >= bound


def test_a_gaussian_with_no_domain():
    covariance = np.array([[2.0, 1], [1, 3]])
    assert_moments(sample(Gaussian([1, 2], covariance)).draws, [1, 2], [2, 3])


def compute_gaussian_potential(x, centre, scale):
    return jnp.sum(((x - centre) / scale) ** 2) / 2


@pytest.mark.slow
def test_a_start_outside_is_repaired():
    result = sample(compute_gaussian_potential, [1, 0, -1], domain=ORDERED, args=(0.0, 1.0))
    assert_mean(result.draws, [-0.846284, 0, 0.846284])


@pytest.mark.parametrize(("centre", "scale"), [(5.0, 1.0), (3e4, 100.0), (0.0, 1e-4)])
@pytest.mark.slow
def test_a_narrow_potential_in_a_huge_box(centre, scale):
    result = sample(
        compute_gaussian_potential, domain=Polytope(bounds=[(0, 1e9)] * 3), args=(centre, scale)
    )
    distribution = stats.truncnorm(-centre / scale, np.inf, centre, scale)
    assert_moments(result.draws, distribution.mean(), distribution.var())
    assert result.draws.min() >= 0


@pytest.mark.slow
def test_equalities_with_each_kind_of_potential():
    line = Polytope(A_eq=[1, 1], b_eq=1, bounds=POSITIVE)
    normal = stats.truncnorm(-(0.5**0.5), 0.5**0.5, 0.5, 0.5**0.5)
    for potential, x0, distribution in (
        (Linear([3, 0]), None, stats.truncexpon(3, scale=1 / 3)),
        (Gaussian([0, 0], 1), None, normal),
        (lambda p: -2 * jnp.log(p["a"]) - jnp.log(p["b"]), {"a": 0, "b": 0}, stats.beta(3, 2)),
    ):
        draws = sample(potential, x0, domain=line).draws
        first, second = np.moveaxis(draws, -1, 0) if x0 is None else (draws["a"], draws["b"])
        assert_moments(first, distribution.mean(), distribution.var())
        np.testing.assert_allclose(first + second, 1, rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian([0, 0], [[1, 2], [2, 1]]), "not positive definite"),
        (lambda: Gaussian([0, 0], [[1, 0], [0.5, 1]]), "not symmetric"),
        (lambda: Gaussian([0, 0], np.eye(3)), "shape"),
        (lambda: Gaussian([0, np.nan], np.eye(2)), "NaN"),
        (lambda: Gaussian([0, 0]), "exactly one"),
        (lambda: sample(Linear([1, 2, 3]), domain=TRIANGLE), "must agree"),
        (lambda: sample(jnp.sum, np.zeros(3), domain=TRIANGLE), "must agree"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jaxino.InputError, match=message):
        call()


@pytest.mark.cobra
def test_a_flux_model():
    import cobra

    model = cobra.io.load_model("textbook")
    result = sample(domain=Polytope.from_cobra(model))
    matrix = cobra.util.create_stoichiometric_matrix(model)
    lower, upper = np.array([reaction.bounds for reaction in model.reactions]).T
    assert np.all((lower <= result.draws) & (result.draws <= upper))
    assert np.all(np.abs(result.draws @ matrix.T) <= 1e-9 * np.abs(matrix).max(1))
    assert result.labels == [reaction.id for reaction in model.reactions]
    assert result.ess.min() >= 4000


def test_rounding_the_transform_does_not_displace_v():
    domain = Polytope(bounds=[(0, 2.3e5)] * 3)
    assert_mean(
        sample(compute_gaussian_potential, domain=domain, args=(1e5, 0.1), ess=1e5).draws, 1e5
    )


def test_a_free_polytope_has_no_boundary_in_float64():
    with jax.enable_x64(), pytest.raises(jaxino.ImproperError):
        sample(lambda x: jnp.logaddexp(0, -x).sum(), domain=Polytope(bounds=[(None, None)]))


def test_names_in_another_order_than_x0_are_rejected():
    domain = Polytope(bounds=[POSITIVE, (None, None)], names=["slope", "intercept"])
    with pytest.raises(jaxino.InputError, match="sorted order"):
        sample(lambda p: p["slope"], {"slope": 1, "intercept": 0}, domain=domain)
