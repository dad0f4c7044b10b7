"""Constraint data with rounding error describe the set that exact data would."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.linalg import null_space

from jaxino import Linear
from jaxino.errors import ImproperError, InfeasibleError, InputError, PrecisionError
from jaxino.geometry import Polytope, round_polytope
from tests.test_geometry import compute_vertices, compute_volume

DEPENDENT_ROWS = [[0.1, -0.3, 0.2, 0], [0.2, 0.1, -0.7, 0.4], [0.3, -0.2, -0.5, 0.4]]
TABLE_SUMS = np.vstack([np.kron(np.eye(2), np.ones(3)), np.kron(np.ones(2), np.eye(3))])
CONVERSIONS = {
    "jax": jnp.array,
    "float16": np.float16,
    "bfloat16": lambda values: jnp.array(values, jnp.bfloat16),
    "list of float32": lambda values: list(np.float32(values)),
    "mixed list": lambda values: [values[0], *np.float32(values[1:])],
    "converted to float64": lambda values: np.float32(values).tolist(),
    "pandas": lambda values: pd.DataFrame(values, dtype="Float32"),
}


def measure_volume(*arguments, **keywords):
    return compute_volume(round_polytope(Polytope(*arguments, **keywords)))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_dependent_equalities(name):
    expected = measure_volume(A_eq=DEPENDENT_ROWS, b_eq=np.zeros(3), bounds=(-1, 1))
    found = measure_volume(A_eq=CONVERSIONS[name](DEPENDENT_ROWS), b_eq=np.zeros(3), bounds=(-1, 1))
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_rounded_sums_of_a_table(name):
    sums = [1 / 2] * 2 + [1 / 3] * 3
    volume = measure_volume(A_eq=TABLE_SUMS, b_eq=CONVERSIONS[name](sums), bounds=(0, None))
    assert np.log(volume) == pytest.approx(-1.2425, abs=0.01)
    rhs = CONVERSIONS[name](sums + [-value for value in sums])
    volume = measure_volume(np.vstack([TABLE_SUMS, -TABLE_SUMS]), rhs, bounds=(0, None))
    assert np.log(volume) == pytest.approx(-1.2425, abs=0.01)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_precision_survives_jit_and_pickle(dtype):
    polytope = Polytope(A_eq=dtype(DEPENDENT_ROWS), b_eq=np.zeros(3), bounds=(-1, 1))
    assert jax.jit(lambda each: each)(polytope).dimension == 2
    assert pickle.loads(pickle.dumps(polytope)).dimension == 2


@pytest.mark.parametrize("total", [0.7, 0.8, 0.9])
def test_an_implicit_equality_between_precisions(total):
    bounds = [(0, 0.3), (0, total - 0.3), (0, 1)]
    assert Polytope([-1, -1, 0], -np.float32(total), bounds=bounds).dimension == 1
    assert Polytope(A_eq=[1, 1, 0], b_eq=np.float32(total), bounds=bounds).dimension == 1
    assert Polytope(bounds=[(np.float32(total), total), (total, np.float32(total))]).dimension == 0


@pytest.mark.parametrize("offset", [1e-4, 3e-4, 7e-4])
def test_float64_right_hand_sides_with_cancellation(offset):
    rows = np.array([[0.7, -0.7, 0], [-0.21, 0.21, 0]])
    rhs = rows @ [0.03, 0.03 + offset, 0] - [2e-17, 0]
    assert Polytope(rows, rhs, bounds=(-1, 1)).dimension == 2


def test_float32_widths_and_violations_are_preserved():
    rows = np.float32([[0.1, 0.3], [-0.1, -0.3]])
    assert Polytope(rows, np.float32([0.20001, -0.2]), bounds=(0, 1)).dimension == 2
    assert Polytope(rows, np.float32([1.1, 1.1]), bounds=(-1e12, 1e12)).dimension == 2
    assert Polytope(bounds=np.float32([[1e7, 1e7 + 1], [1000.1, 1000.1002]])).dimension == 2
    assert (
        Polytope(np.full(100, 0.3, np.float16), np.float16(0.7), bounds=(0, None)).dimension == 100
    )
    with pytest.raises(InfeasibleError):
        round_polytope(Polytope(A_eq=rows, b_eq=np.float32([0.2, -0.21]), bounds=(-1e12, 1e12)))
    with pytest.raises(InfeasibleError):
        round_polytope(Polytope(rows, np.float32([0.2, -0.20001]), bounds=(0, 1)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("equalities", [[[1, 1, 1, 1], [1, 1, 1, 3]], [[2, 2, 2, 7], [3, 3, 3, 1]]])
def test_a_zero_row_of_a_null_space_basis(equalities, dtype):
    basis, point = null_space(dtype(equalities)), np.array([1, 1, 1, 0]) / 3
    assert measure_volume(-basis, point) == pytest.approx(3**0.5 / 2)


def test_small_rows():
    with pytest.raises(PrecisionError, match=r"A_ub\[1\].*divide"):
        round_polytope(Polytope([[1, 2], [0.1 + 0.2 - 0.3, 0]], [2, 0], bounds=(-1, 1)))
    for row, rhs in [([1e-16, 1e-16], 1e-16), ([1e-16 / 3] * 2, 1e-16 / 3), ([-1e-16, 1e-16], 0)]:
        assert measure_volume([[1, 2], row], [3, rhs], bounds=(0, 1)) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "residual", [0.3 - (0.1 + 0.2), 1000.1 - 1000.3 + 0.2, np.float32(-(2**-25))]
)
def test_a_zero_row_with_a_residual(residual):
    rows, rhs = [[1, 1], [0, 0]], [1, -abs(residual)]
    assert measure_volume(rows, rhs, bounds=(0, None)) == pytest.approx(0.5)
    assert measure_volume(rows[0], 1, rows[1], residual, (0, None)) == pytest.approx(0.5)


@pytest.mark.parametrize("convert", [np.array, jnp.array, sparse.csr_array])
def test_large_rows(convert):
    assert measure_volume(convert([[6e23, 6e23]]), [6e23], bounds=(0, 1)) == pytest.approx(0.5)
    line = measure_volume(A_eq=convert([[1e30, 1e30]]), b_eq=[1e30], bounds=(0, 1))
    assert line == pytest.approx(2**0.5)
    assert Polytope(convert([[2.0, 3]]), [1e20]).build_inequalities()[1] == np.inf


def test_large_variables_are_not_read_as_unbounded():
    with pytest.raises(InputError, match="Rescale"):
        Polytope(bounds=[(1e21, 2e21)])
    with pytest.raises(InputError, match="Rescale"):
        round_polytope(Polytope([1e-10, 1e-10], 1e14, bounds=(0, 6e23)))


def build_redundant_polytope(seed, dtype):
    """Return A_ub, b_ub, A_eq and b_eq of a 3-d set in 7 variables, computed in `dtype`."""
    rng = np.random.default_rng(seed)
    point, pairs, facets = (dtype(rng.normal(size=shape)) for shape in (7, (2, 7), (4, 7)))
    A_eq = dtype(rng.normal(size=(2, 7)))
    # Two inequalities and a negative combination of them imply two more equalities.
    implicit = np.vstack([pairs, -dtype(rng.uniform(0.5, 2, (1, 2))) @ pairs])
    implicit = np.vstack([implicit, dtype(rng.normal(size=(1, 2))) @ A_eq])
    A_eq = np.vstack([A_eq, dtype(rng.normal(size=(2, 2))) @ A_eq])
    A_ub = np.vstack([implicit, facets, dtype(0.3) * facets])
    slack = dtype([0] * 4 + [1] * 4 + [0.3] * 4)
    return A_ub, A_ub @ point + slack, A_eq, A_eq @ point


def convert_to_shuffled_tables(arrays):
    for matrix, rhs in (arrays[:2], arrays[2:]):
        table = pd.DataFrame(matrix, columns=list("abcdefg"))
        yield table.sample(frac=1, random_state=len(rhs)).sample(
            frac=1, axis=1, random_state=len(rhs)
        )
        yield pd.Series(rhs).sort_values()


@pytest.mark.parametrize("seed", range(8))
def test_every_representation_gives_the_same_distribution(seed):
    """Equal support functions mean equal sets, and so equal uniform distributions."""
    directions = np.random.default_rng(0).normal(size=(7, 50))

    def compute_support(arrays):
        polytope = Polytope(*arrays, bounds=(-5, 5), names=list("abcdefg"))
        rounded = round_polytope(polytope)
        assert polytope.dimension == 3
        return ((rounded.shift + compute_vertices(rounded) @ rounded.basis.T) @ directions).max(0)

    double, single = (build_redundant_polytope(seed, dtype) for dtype in (np.float64, np.float32))
    expected = compute_support(double)
    for arrays in (
        single,
        map(jnp.array, single),
        [sparse.csr_array(each) if each.ndim == 2 else each for each in single],
        [*single[:2], *double[2:]],
        convert_to_shuffled_tables(single),
        convert_to_shuffled_tables(double),
    ):
        assert compute_support(arrays) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.round(6),
        lambda rows: rows.round(9),
        lambda rows: np.float32(rows).astype(str).astype(float),
        lambda rows: np.float32(rows) / np.linalg.norm(rows, axis=1, keepdims=True),
    ],
)
def test_a_rank_that_depends_on_rounded_digits_is_an_error(convert):
    rng = np.random.default_rng(0)
    rows = convert(rng.normal(size=(4, 2)) @ rng.normal(size=(2, 4)))
    with pytest.raises(PrecisionError, match=r"linearly dependent.*A_eq\[\d\]"):
        round_polytope(Polytope(A_eq=rows, b_eq=np.zeros(4), bounds=(-1, 1)))
    for remedy, expected in ((rows[:2], 2), (np.linalg.qr(rows.T)[0].T, 0)):
        assert Polytope(A_eq=remedy, b_eq=0 * remedy[:, 0], bounds=(-1, 1)).dimension == expected


@pytest.mark.parametrize(
    "rows",
    [
        np.linspace(0, 1, 30) ** np.arange(11)[:, None],
        np.array([[1, 1, 1], [1e7, 1e7 + 1, 1e7]]),
        np.array([[1 / 3, 1e-8 / 3, 0], [1 / 7, 0, 1e-8 / 7]]),
    ],
)
def test_ill_conditioned_equalities_keep_their_rank(rows):
    polytope = Polytope(A_eq=rows, b_eq=np.zeros(len(rows)), bounds=(-1, 1))
    assert polytope.dimension == rows.shape[1] - len(rows)


@pytest.mark.parametrize("rotation", [0, 0.7, np.pi / 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_error_does_not_bound_a_half_strip(dtype, rotation):
    angles = dtype(rotation + np.array([0, 1, 1.5]) * np.pi)
    rows = np.column_stack([np.cos(angles), np.sin(angles)])
    strip = Polytope(rows, np.ones(3))
    with pytest.raises(ImproperError) as raised:
        round_polytope(strip)
    assert raised.value.direction @ rows[2] < -0.99
    assert abs(round_polytope(strip, near=np.zeros(2)).shift).max() < 10
    assert abs(round_polytope(strip, Linear(-rows[2]).quadratic).shift).max() < 10


@pytest.mark.parametrize(("dtype", "slope"), [(np.float32, 1e-7), (np.float64, 1e-16)])
def test_an_intended_small_coefficient_bounds_the_set(dtype, slope):
    literal = measure_volume(dtype([[0.3, slope], [-1, 0], [0, -1]]), [0.3, 0, 0])
    assert literal == pytest.approx(0.15 / slope, rel=1e-4)
    scaled = measure_volume(dtype([1, slope / 3]), 1, bounds=(0, None))
    assert scaled == pytest.approx(1.5 / slope, rel=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_implicit_equalities_need_bounds(dtype):
    arrays = [each.astype(dtype) for each in build_redundant_polytope(0, dtype)]
    with pytest.raises(PrecisionError, match="float16"):
        round_polytope(Polytope(*arrays))
    assert Polytope(*arrays, bounds=(-5, 5)).dimension == 3
    assert Polytope(np.array([[0.1, 0.7], [-0.3, 0.9]], dtype), [1, 1]).dimension == 2
