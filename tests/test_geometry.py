"""Affine hulls, centres and rounding transforms of polytopes with closed-form geometry."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection

from jaxino.errors import ImproperError, InfeasibleError, InputError, PrecisionError
from jaxino.geometry import Polytope, round_polytope
from jaxino.geometry.linalg import compute_log_volume
from jaxino.utils.algebra import QuadraticForm

SLAB = [[1, 1], [-1, -1], [1, -1], [-1, 1]]
STRIP = {"A_ub": [[1, 1], [-1, -1]], "b_ub": [1, 1]}


def build_gaussian(count, mean=0.0):
    return QuadraticForm(np.eye(count), np.full(count, mean), np.zeros(count))


def build_linear(*coefficients):
    count = len(coefficients)
    return QuadraticForm(np.zeros((0, count)), np.zeros(count), np.array(coefficients, float))


def compute_vertices(rounded):
    if rounded.basis.shape[1] == 1:
        endpoints = rounded.offsets / rounded.normals[:, 0]
        return np.array([[endpoints[endpoints < 0].max()], [endpoints[endpoints > 0].min()]])
    halfspaces = np.column_stack([rounded.normals, -rounded.offsets])
    return HalfspaceIntersection(halfspaces, np.zeros(rounded.basis.shape[1])).intersections


def compute_volume(rounded):
    points = compute_vertices(rounded)
    size = np.ptp(points) if points.shape[1] == 1 else ConvexHull(points).volume
    return size * np.exp(compute_log_volume(rounded.basis))


def compute_scales(rounded):
    return np.linalg.norm(rounded.basis, axis=1)


def build_birkhoff(size):
    sums = np.vstack([np.kron(np.eye(size), np.ones(size)), np.kron(np.ones(size), np.eye(size))])
    return Polytope(A_eq=sums, b_eq=np.ones(2 * size), bounds=(0, None))


def build_flux_polytope(*bounds):
    return Polytope(A_eq=[1, -1, -1], b_eq=0, bounds=list(bounds))


VOLUME_CASES = {
    "simplex times a long interval": (
        Polytope(A_eq=[1, 1, 1, 0], b_eq=1, bounds=[(0, None)] * 3 + [(0, 1e5)]),
        3,
        np.sqrt(3) / 2 * 1e5,
    ),
    "edge of a cube": (Polytope([-1, -1, 0], -4, bounds=(0, 2)), 1, 2),
    "face of a cube": (Polytope([0, 1, 1], 1, [1, 0, 0], 1, bounds=(0, 1)), 2, 0.5),
    "branching flux": (build_flux_polytope((0, 10), (0, 6), (0, 1000)), 2, 42 * np.sqrt(3)),
    "thin slab": (Polytope(SLAB, [1000, 0, 1e-6, 0]), 2, 5e-4),
    "integers": (Polytope([[1], [-1]], [5, -2]), 1, 3),
    "interval far from the origin": (Polytope(bounds=[(1e9, 1e9 + 1)]), 1, 1),
    "cross-polytope": (
        Polytope(list(itertools.product([-1, 1], repeat=6)), np.ones(64)),
        6,
        4 / 45,
    ),
    "birkhoff": (build_birkhoff(3), 4, np.exp(0.117783)),
    "triangle with redundant rows": (
        Polytope(
            [[3e-9, 4e-9], [-1e12, 0], [0, 0], [3, 4], [0, -1e-9], [1, 1], [3e12, 4e12], [-1, 0]],
            [12e-9, 0, 0, 12, 0, np.inf, 12e12, 0],
        ),
        2,
        6,
    ),
    "mixed scales": (
        Polytope(A_eq=[1, -1, 0], b_eq=0, bounds=[(0, 1e6), (0, 1e6), (0, 1e-6)]),
        2,
        np.sqrt(2),
    ),
}


@pytest.mark.parametrize("name", VOLUME_CASES)
def test_dimension_and_volume(name):
    polytope, dimension, expected = VOLUME_CASES[name]
    rounded = round_polytope(polytope)
    assert polytope.dimension == dimension
    assert compute_volume(rounded) == pytest.approx(expected, rel=1e-5)
    assert np.linalg.norm(rounded.normals, axis=1) == pytest.approx(1)
    assert rounded.offsets.min() > 0.3


def test_fixed_variables_are_exact():
    rounded = round_polytope(VOLUME_CASES["edge of a cube"][0])
    assert rounded.shift[:2].tolist() == [2, 2]
    assert not rounded.basis[:2].any()


def test_single_point():
    rounded = round_polytope(build_flux_polytope((0, 10), (0, 0), (0, 0)), build_gaussian(3))
    assert rounded.shift.tolist() == [0, 0, 0]
    assert rounded.basis.shape == (3, 0)
    assert compute_log_volume(rounded.basis) == 0
    assert rounded.locate_point([1, 2, 3]).shape == (0,)
    assert round_polytope(Polytope([-1, -1], -2, bounds=(0, 1))).shift.tolist() == [1, 1]


def test_duplicates_and_redundant_rows():
    assert len(round_polytope(VOLUME_CASES["triangle with redundant rows"][0]).offsets) == 3
    # The first row meets the square in a vertex, and the second is strictly redundant.
    rounded = round_polytope(Polytope([[1, 1], [1, 2]], [2, 9], bounds=(0, 1)))
    assert (len(rounded.offsets), rounded.facets.tolist()) == (6, [2, 3, 4, 5])


def test_facets_agree_with_linear_programs():
    rng = np.random.default_rng(0)
    rounded = round_polytope(Polytope(rng.standard_normal((120, 8)), rng.uniform(1, 4, 120)))
    expected = set()
    for row, offset in enumerate(rounded.offsets):
        relaxed = rounded.offsets + (np.arange(120) == row)
        if (
            -linprog(-rounded.normals[row], rounded.normals, relaxed, bounds=(None, None)).fun
            > offset
        ):
            expected.add(row)
    assert set(rounded.facets) <= expected
    assert len(rounded.facets) >= 0.85 * len(expected)


def test_rotated_cube_far_from_the_origin():
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((64, 64)))[0]
    rounded = round_polytope(
        Polytope(np.vstack([rotation, -rotation]), np.repeat([1001, -1000], 64))
    )
    assert rotation @ rounded.shift == pytest.approx(1000.5, abs=0.01)
    assert len(rounded.facets) == 128
    widths = rounded.offsets[:64] + rounded.offsets[64:]
    log_volume = (
        np.log(widths).sum()
        - np.linalg.slogdet(rounded.normals[:64])[1]
        + compute_log_volume(rounded.basis)
    )
    assert log_volume == pytest.approx(0, abs=1e-8)


def test_simplex_is_whitened():
    size = 200
    rounded = round_polytope(Polytope(np.ones(size), 1, bounds=(0, None)))
    covariance = ((size + 1) * np.eye(size) - 1) / ((size + 1) ** 2 * (size + 2))
    inverse = np.linalg.inv(rounded.basis)
    assert np.linalg.eigvalsh(inverse @ covariance @ inverse.T) == pytest.approx(1, abs=0.5)
    assert rounded.shift == pytest.approx(1 / (size + 1), rel=0.05)


def test_polyhedral_ball_has_the_expected_scale():
    rows = np.random.default_rng(0).standard_normal((3000, 30))
    rounded = round_polytope(Polytope(rows, np.linalg.norm(rows, axis=1)))
    # The boundary has a radius near 1.55, which gives a standard deviation of 1.55 / sqrt(32).
    assert np.all((compute_scales(rounded) > 0.27 / 2) & (compute_scales(rounded) < 0.27 * 2.5))


@pytest.mark.parametrize("width", [1e-6, 1e-8, 1e-10, 1e-11])
@pytest.mark.parametrize("has_implicit_equality", [False, True])
def test_thin_sets_are_resolved(width, has_implicit_equality):
    rows, rhs = [[1, 1, 0, 0], [-1, -1, 0, 0], [0, 0, -1, -1]], [1 + width, -1, -1]
    rhs[2] -= has_implicit_equality
    rounded = round_polytope(Polytope(rows, rhs, bounds=(0, 1)))
    expected = width if has_implicit_equality else width / 2
    assert compute_volume(rounded) == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    "polytope",
    [
        Polytope(bounds=[(1e15, 1e15 + 1)]),
        Polytope([[1, 1], [-1, -1]], [1 + 1e-14, -1], bounds=(0, 1)),
        Polytope(SLAB, [2e6, -1e6, 1e-12, 0]),
        Polytope(SLAB, [1000, 0, 1e-15, 0]),
        Polytope([[1, -1], [-1 - 1e-13, 1]], [0, 0], bounds=(0, 1)),
    ],
)
def test_too_thin_is_an_error(polytope):
    with pytest.raises(PrecisionError, match="too thin"):
        round_polytope(polytope)


@pytest.mark.parametrize("rhs", [(0.1 + 0.2, -0.3), (0.3, -(0.1 + 0.2))])
def test_rhs_equal_up_to_rounding_gives_an_equality(rhs):
    assert Polytope([[1, 1], [-1, -1]], rhs, bounds=(0, 1)).dimension == 1


@pytest.mark.parametrize(
    ("polytope", "rows"),
    [
        (
            Polytope([[0, 0, 1], [-1, -1, 0]], [1, -4.1], bounds=(0, 2), names=["a", "b", "c"]),
            {"A_ub[1]", "upper bound of a", "upper bound of b"},
        ),
        (Polytope(bounds=[(0, 1), (3, 2)]), {"lower bound of x[1]", "upper bound of x[1]"}),
        (Polytope([[1, 0], [0, 0]], [1, -1e-30]), {"A_ub[1]"}),
        (Polytope([[1, 0], [0, 1]], [1, -np.inf]), {"A_ub[1]"}),
        (Polytope(A_eq=[[1, 1], [1, 0], [2, 2]], b_eq=[1, 0, 3]), {"A_eq[0]", "A_eq[2]"}),
        (Polytope([[1, 1], [-1, -1]], [1, -1 - 1e-11], bounds=(0, 1)), {"A_ub[0]", "A_ub[1]"}),
        (
            Polytope([[1, 0], [-1, 0], [0, -1]], [1e-9, -2e-9, -1e12]),
            {"A_ub[0]", "A_ub[1]"},
        ),
    ],
)
def test_empty_sets_report_an_infeasible_subsystem(polytope, rows):
    with pytest.raises(InfeasibleError) as error_info:
        round_polytope(polytope)
    assert set(error_info.value.rows) == rows
    assert all(row in str(error_info.value) for row in rows)


def test_strip_reports_its_recession_direction():
    with pytest.raises(ImproperError, match=r"\(1, -1\)") as error_info:
        round_polytope(Polytope(**STRIP))
    assert error_info.value.direction == pytest.approx([1, -1])
    with pytest.raises(ImproperError, match="left: 1, right: -1"):
        round_polytope(Polytope(**STRIP, names=["left", "right"]))


@pytest.mark.parametrize(
    ("polytope", "quadratic"),
    [
        (Polytope(bounds=[(0, None), (0, 1)]), None),
        (Polytope(bounds=[(0, 1e20), (0, 1)]), None),
        (Polytope(**STRIP, bounds=[(0, None), (None, None)]), None),
        (Polytope(bounds=[(0, None)] * 2), build_linear(1, 0)),
        (Polytope(bounds=[(0, None)] * 2), build_linear(1, -1e-9)),
        (Polytope(**STRIP), build_linear(1, -1)),
        (Polytope(**STRIP), QuadraticForm(np.ones((1, 2)), np.zeros(2), np.zeros(2))),
        (Polytope(A_eq=[1, -1], b_eq=0, bounds=(0, None)), build_linear(1, -1)),
    ],
)
def test_improper_error_gives_a_recession_direction(polytope, quadratic):
    with pytest.raises(ImproperError) as error_info:
        round_polytope(polytope, quadratic)
    direction, (rows, rhs) = error_info.value.direction, polytope.build_inequalities()
    assert abs(direction).max() == 1
    assert (rows[np.isfinite(rhs)] @ direction <= 1e-12).all()
    if quadratic is not None:
        assert quadratic.linear_term @ direction <= 1e-12
        assert quadratic.precision_factor @ direction == pytest.approx(
            np.zeros(len(quadratic.precision_factor))
        )


@pytest.mark.parametrize(
    ("polytope", "quadratic", "mean", "deviation"),
    [
        (Polytope(bounds=[(12, None)]), build_gaussian(1), 12.082214, 0.081675),
        (Polytope(bounds=[(40, None)]), build_gaussian(1), 40.024969, 0.024953),
        (Polytope(bounds=[(40, 1e18)]), build_gaussian(1), 40.024969, 0.024953),
        (Polytope(bounds=[(0, None)] * 20), build_gaussian(20), 0.797885, 0.602810),
        (Polytope(bounds=[(-1e9, 1e9)] * 3), build_gaussian(3, 5.0), 5, 1),
        (Polytope(bounds=[(None, None)] * 3), build_gaussian(3, 1e6), 1e6, 1),
        (Polytope(bounds=[(0, 1e-6)]), build_gaussian(1), 5e-7, 2.886751e-7),
        (Polytope(**STRIP), build_gaussian(2), 0, 0.76),
        (Polytope(A_eq=[1, 1], b_eq=2, bounds=(-1e15, 1e9)), build_gaussian(2), 1, 0.707107),
        (Polytope(bounds=[(0, None)] * 2), build_linear(1e6, 1e-6), [1e-6, 1e6], [1e-6, 1e6]),
        (
            Polytope([1, 1], 1, bounds=(0, None)),
            build_linear(-5, 0),
            [0.635109, 0.182445],
            [0.225, 0.17],
        ),
        (
            Polytope([[1, -1, 0], [0, 1, -1]], [0, 0]),
            build_gaussian(3),
            [-0.846284, 0, 0.846284],
            0.72,
        ),
    ],
)
def test_transform_matches_the_moments(polytope, quadratic, mean, deviation):
    rounded = round_polytope(polytope, quadratic)
    assert np.all(abs(rounded.shift - mean) < 0.6 * np.array(deviation))
    assert np.all(abs(np.log2(compute_scales(rounded) / deviation)) < 1)


def test_variable_fixed_at_zero_conditions_a_gaussian():
    precision_factor = np.linalg.cholesky(np.linalg.inv([[1, 0.8], [0.8, 1]])).T
    quadratic = QuadraticForm(precision_factor, np.array([10.0, 0.0]), np.zeros(2))
    rounded = round_polytope(Polytope(bounds=[(0, 0), (None, None)]), quadratic)
    assert rounded.shift == pytest.approx([0, -8], abs=0.01)
    assert compute_scales(rounded) == pytest.approx([0, 0.6])


def test_centre_of_none_is_zero():
    polytope, quadratic = Polytope(**STRIP), build_gaussian(2)
    rounded = round_polytope(polytope, quadratic._replace(centre=None))
    assert np.array_equal(rounded.basis, round_polytope(polytope, quadratic).basis)


def test_near_matters_only_on_unbounded_sets():
    triangle = Polytope([3, 4], 12, bounds=(0, None))
    assert np.array_equal(
        round_polytope(triangle, near=[50, -9]).basis, round_polytope(triangle).basis
    )
    rounded = round_polytope(
        Polytope(bounds=[(1000, None), (0, 1e5), (None, None)]), near=[0, 0, 7]
    )
    assert 1010 < rounded.shift[0] < 3000
    assert rounded.shift[1:] == pytest.approx([5e4, 7], rel=0.05)
    with pytest.raises(InputError, match="2 variables"):
        round_polytope(triangle, near=[1, 2, 3])


def test_axes_change_one_free_variable():
    rounded = round_polytope(Polytope([1, 2, 3], 1, bounds=(0, None)))
    assert np.array_equal(abs(rounded.basis @ rounded.axes) > 1e-12, np.eye(3, dtype=bool))
    rounded = round_polytope(build_birkhoff(4))
    changes = abs(rounded.basis @ rounded.axes) > 1e-12
    assert changes[changes.sum(axis=1) == 1].any(axis=0).all()


def test_change_coordinates_and_locate_point_preserve_the_set():
    rng = np.random.default_rng(0)
    rounded = round_polytope(VOLUME_CASES["simplex times a long interval"][0])
    centre, factor = 0.1 * rng.standard_normal(3), rng.standard_normal((3, 3))
    transformed = rounded.change_coordinates(centre, factor)
    assert compute_volume(transformed) == pytest.approx(compute_volume(rounded))
    u = rng.standard_normal((5, 3))
    x = transformed.shift + u @ transformed.basis.T
    assert transformed.locate_point(x) == pytest.approx(u)
    assert rounded.locate_point(x[0]) == pytest.approx(centre + factor @ u[0])
    assert np.array_equal(*(abs(each.basis @ each.axes) > 1e-9 for each in (rounded, transformed)))
    with pytest.raises(InputError, match="inside"):
        rounded.change_coordinates(np.full(3, 100.0), factor)


@pytest.mark.parametrize("seed", range(25))
def test_invariance_to_scaling_order_and_redundant_rows(seed):
    rng = np.random.default_rng(seed)
    interior_point = rng.standard_normal(7)
    # The first three rows sum to zero and have no slack, so they imply two equalities.
    implicit_rows = rng.integers(-3, 4, (2, 7))
    rows = np.vstack(
        [implicit_rows, -implicit_rows.sum(0), np.eye(7), -np.eye(7), rng.standard_normal((6, 7))]
    )
    rhs = rows @ interior_point + np.append(np.zeros(3), rng.uniform(0.5, 2, 20))
    rhs[2] = -rhs[:2].sum()
    equality = rng.standard_normal((1, 7))
    reference = round_polytope(Polytope(rows, rhs, equality, equality @ interior_point))

    combinations = rng.uniform(0, 1, (10, 23))
    row_indices = rng.permutation(np.append(np.arange(33), rng.integers(0, 33, 15)))
    rows = np.vstack([rows, combinations @ rows])[row_indices]
    rhs = np.append(rhs, combinations @ rhs + 1)[row_indices]
    column_scales, row_scales = 10 ** rng.uniform(-6, 6, 7), 10 ** rng.uniform(-9, 12, len(rows))
    A_eq = np.vstack([equality, 1e7 * equality]) / column_scales
    b_eq = [1, 1e7] * (equality @ interior_point)
    rounded = round_polytope(
        Polytope(row_scales[:, None] * rows / column_scales, row_scales * rhs, A_eq, b_eq)
    )

    distant_point = rounded.shift + rounded.basis @ np.full(4, 50.0)
    assert np.all(abs(A_eq @ distant_point - b_eq) < 1e-12 * (abs(A_eq) @ abs(distant_point)))
    rounded = rounded._replace(
        shift=rounded.shift / column_scales, basis=rounded.basis / column_scales[:, None]
    )
    assert compute_volume(rounded) == pytest.approx(compute_volume(reference), rel=1e-8)
    assert np.linalg.norm(reference.locate_point(rounded.shift)) < 1
    assert np.all(abs(np.log2(compute_scales(rounded) / compute_scales(reference))) < 0.5)


def test_small_polytopes_do_not_import_scipy():
    script = (
        "import sys; from jaxino.geometry import Polytope, round_polytope;"
        "before = set(sys.modules);"
        "round_polytope(Polytope([1, 2, 0], 1, [1, 1, 1], 1, bounds=(0, None)));"
        "sys.exit(any(name.startswith('scipy') for name in set(sys.modules) - before))"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert process.returncode == 0
