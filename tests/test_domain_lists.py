"""`domain` as SciPy's constraints and as a list, and the search for a start."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

import jaxino
from jaxino import Gaussian, InfeasibleError, InputError, NotLogconcaveError, Polytope
from jaxino.runtime.domain_argument import split_domain
from jaxino.runtime.problem import read_problem
from tests.checks import assert_mean, assert_moments, build_rotation, record_compilations, sample

SIMPLEX = [Bounds(0, np.inf), LinearConstraint(np.ones(8), 1, 1)]
SQUARE = Polytope(bounds=[(0, 1)] * 2)


def build_ball(centre, radius):
    centre = np.array(centre, float)
    return NonlinearConstraint(lambda x: jnp.sum((x - centre) ** 2), -np.inf, radius**2)


def find_start(domain, x0=None):
    problem = read_problem(None, x0, domain, ())
    return np.asarray(problem.target.domain.transform_to_user(problem.start[None]))[0]


@pytest.mark.parametrize("convert", [np.array, sparse.coo_array])
def test_linear_parts_become_one_polytope(convert):
    rows = LinearConstraint(
        convert([[1, 1, 1], [1, -1, 0], [0, 1, 2]]), [1, -2, -np.inf], [1, 3, 4]
    )
    parts = [Bounds(0, 5), (rows, None), Bounds([-1, 1, -1], [4, 9, 9])]
    A_ub, b_ub, A_eq, b_eq, lower, upper = split_domain(parts).polytope.get_arrays()
    np.testing.assert_array_equal(A_ub @ np.eye(3), [[1, -1, 0], [0, 1, 2], [-1, 1, 0]])
    np.testing.assert_array_equal(A_eq @ np.eye(3), [[1, 1, 1]])
    np.testing.assert_array_equal([*b_ub, *b_eq, *lower, *upper], [3, 4, 2, 1, 0, 1, 0, 4, 5, 5])


def test_named_parts_are_aligned_and_conflicts_name_them():
    cube = Polytope(bounds=(0, 1), names=["a", "b", "c"])
    limit = Polytope(pd.Series({"c": 1.0, "a": 2.0}), 1, bounds=[(0.5, None), (None, 0.2)])
    polytope = split_domain([limit, cube]).polytope
    assert polytope.names == cube.names
    np.testing.assert_array_equal(polytope.get_arrays()[0], [[2, 0, 1]])
    np.testing.assert_array_equal(polytope.get_bounds(), [[0, 0, 0.5], [0.2, 1, 1]])
    with pytest.raises(InfeasibleError, match=r"A_ub\[0\] in domain\[1\]"):
        sample(domain=[cube, LinearConstraint([1, 1, 1], 4)])


def test_scalar_bounds_take_their_size_from_the_problem(tmp_path):
    V = Gaussian(np.zeros(2), 1)
    result = sample(V, domain=Bounds(0, np.inf))
    assert_moments(result.draws, math.sqrt(2 / math.pi), 1 - 2 / math.pi)
    jaxino.save(tmp_path / "sampler", result.sampler)
    jaxino.load(tmp_path / "sampler", V, domain=Bounds(0, np.inf))
    assert find_start(Bounds(0, 2), np.zeros(3)) == pytest.approx([1, 1, 1], abs=0.1)
    chain = jaxino.in_and_out(None, 0.1, domain=[Bounds(0, 1), build_ball([0, 0], 1)])
    assert [bool(chain.contains(jnp.array(x))) for x in ([0.5, 0.5], [0.5, -0.1], [0.9, 0.9])] == [
        True,
        False,
        False,
    ]


def test_changing_limits_of_a_mixture_compile_once_and_agree_with_rejection():
    rng, scores = np.random.default_rng(0), []
    exact = rng.dirichlet(np.ones(8), 400_000)
    for index in range(30):
        costs, centre = rng.uniform(size=(1 + index % 4, 8)), rng.dirichlet(np.full(8, 3.0))
        limits, radius = costs @ centre + rng.uniform(0, 0.1, len(costs)), rng.uniform(0.2, 0.4)
        domain = [*SIMPLEX, LinearConstraint(costs, ub=limits), build_ball(centre, radius)]
        with record_compilations() as names:
            points = sample(domain=domain, seed=index).get_draws(500)
        assert index == 0 or not names, (index, names)

        def contains(x, costs=costs, limits=limits, centre=centre, radius=radius):
            return (x @ costs.T <= limits).all(1) & (
                np.linalg.norm(x - centre, axis=1) <= radius + 1e-6
            )

        assert points.shape == (500, 8) and contains(points).all()
        accepted = exact[contains(exact)]
        values, expected = (np.hstack([x, (x - centre) ** 2]) for x in (points, accepted))
        error = expected.std(0) * np.sqrt(1 / 500 + 1 / len(accepted))
        scores.append((values.mean(0) - expected.mean(0)) / error)
    assert np.abs(scores).max() < 4.5 and np.abs(np.mean(scores, 0)).max() < 4 / np.sqrt(30)


def test_a_small_ball_far_from_the_centre(tmp_path):
    centre, radius = np.array([900.0, 20.0]), 0.05
    domain = [Bounds([0, 0], 1000), build_ball(centre, radius)]
    result = sample(domain=domain, checkpoint=tmp_path / "run")
    assert_moments(result.draws, centre, radius**2 / 4)
    np.testing.assert_array_equal(
        sample(domain=domain, checkpoint=tmp_path / "run").draws, result.draws
    )
    for other in (domain[0], [domain[0], build_ball(centre, 2 * radius)]):
        with pytest.raises(InputError, match="different problem"):
            jaxino.load(tmp_path / "run", domain=other)
    estimate = jaxino.log_volume(0, domain, progress=False)
    assert abs(estimate.value - math.log(math.pi * radius**2)) < 4 * estimate.stderr


def test_a_gaussian_is_cut_by_a_predicate_with_args():
    domain = [Bounds([0, -np.inf], np.inf), lambda x, limit: x[1] < limit]
    draws = sample(Gaussian(np.zeros(2), 1), domain=domain, args=(0.0,)).draws
    assert_mean(draws, np.array([1, -1]) * math.sqrt(2 / math.pi))


FACTOR = np.logspace(0, 3, 30)[:, None] * build_rotation(30)
FAR = np.linspace(-9, 9, 30)


@pytest.mark.parametrize("bounds", [None, Bounds(-10, 10)])
@pytest.mark.parametrize(
    ("function", "lower", "upper"),
    [
        (lambda x: jnp.sum((FACTOR @ (x - FAR)) ** 2), 0, 1),
        (lambda x: jnp.abs(x - FAR).sum(), -np.inf, 0.1),
        (lambda x: [jnp.linalg.norm(x), jnp.linalg.norm(x - 1)], -np.inf, [5, 0.5]),
        (lambda x: jnp.log(x).sum(), 60, np.inf),
        (lambda x: jnp.maximum(FAR - x, 0).sum(), -np.inf, 0),
    ],
    ids=["ellipsoid", "kinks", "lens", "concave", "flat"],
)
def test_the_start_is_found(function, lower, upper, bounds):
    start = find_start([bounds, NonlinearConstraint(function, lower, upper)], np.zeros(30))
    values = np.array(function(start))
    assert np.all(values >= lower) and np.all(values <= upper)


def test_an_empty_set_is_reported_and_has_no_volume():
    for domain in ([SQUARE, build_ball([2, 2], 1)], [build_ball([0, 0], 1), build_ball([3, 0], 1)]):
        with pytest.raises(InfeasibleError, match="Relax the limits"):
            sample(None, np.zeros(2), domain=domain)
        assert jaxino.log_volume(0, domain, np.zeros(2)).value == -np.inf
    with pytest.raises(InputError, match="no interior"):
        sample(domain=[SQUARE, build_ball([2, 0.5], 1)])


def test_a_constraint_that_is_not_convex_is_never_called_infeasible():
    well = NonlinearConstraint(lambda x: -jnp.exp(-jnp.sum((x - 0.9) ** 2) * 20), -np.inf, -0.9999)
    try:
        assert well.fun(find_start([SQUARE, well])) <= well.ub
    except NotLogconcaveError as error:
        assert "pass an x0" in str(error)
    assert find_start([SQUARE, well], [0.9, 0.9]) == pytest.approx([0.9, 0.9], abs=0.01)


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ([], "nothing to sample"),
        ([(0, 1), (0, 1)], r"domain\[0\] must be.*Polytope\(bounds"),
        ([SQUARE, {"type": "ineq", "fun": sum}], r"domain\[1\].*NonlinearConstraint\(g"),
        ([SQUARE, LinearConstraint([1, 1, 1], 0, 1)], r"domain\[0\] has 2 and domain\[1\] has 3"),
        ([SQUARE, LinearConstraint([1, 1], np.nan, 1)], r"domain\[1\].*NaN"),
        ([SQUARE, NonlinearConstraint(jnp.prod, 1, 1)], "lb >= ub"),
        ([SQUARE, NonlinearConstraint(jnp.square, 0, [1, 1, 1])], "returns 2 values"),
        ([SQUARE, NonlinearConstraint(lambda x: x[0] < 1, 0, 1)], "returns a bool"),
        ([SQUARE, NonlinearConstraint(np.linalg.norm, 0, 1)], "jax.numpy"),
        ([SQUARE, jnp.all, jnp.sum], "must return a bool"),
        (build_ball([0, 0], 1), "x0 is missing.*shape"),
    ],
)
def test_bad_domains_name_the_cause(domain, message):
    with pytest.raises(InputError, match=message):
        sample(domain=domain)


@pytest.mark.parametrize(
    "V", [None, pytest.param(Gaussian(np.zeros(5), 1), marks=pytest.mark.slow)]
)
def test_new_right_hand_sides_and_rows_compile_nothing(V):
    rng = np.random.default_rng(0)
    for index in range(30):
        matrix = rng.normal(size=(8 + index % 5, 5))
        rhs = np.exp(rng.normal(size=len(matrix)) * 2)
        with record_compilations() as names:
            sample(V, domain=Polytope(matrix, rhs, bounds=(-1, 1)), ess=500)
        assert index == 0 or not names, (index, names)
