"""The input formats of `Polytope`, and its validation errors."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import Bounds

from jaxino.errors import InputError
from jaxino.geometry import Polytope, round_polytope

INF = np.inf
ROWS = [[3, 4], [-1, 0], [0, -1]]


@pytest.mark.parametrize(
    "convert",
    [list, np.array, jnp.array, sparse.csr_matrix, sparse.coo_array, sparse.lil_array],
)
@pytest.mark.parametrize("rhs", [[12, 0, 0], np.array([[12], [0], [0]]), jnp.array([12, 0, 0])])
def test_matrix_formats(convert, rhs):
    polytope = Polytope(convert(ROWS), rhs)
    rows, parsed_rhs = polytope.build_inequalities()
    assert rows.dtype == parsed_rhs.dtype == np.float64
    assert (rows.tolist(), parsed_rhs.tolist()) == (ROWS, [12, 0, 0])
    assert round_polytope(polytope).shift == pytest.approx([4 / 3, 1], abs=0.05)


@pytest.mark.parametrize(
    ("bounds", "rhs"),
    [
        (None, []),
        ((0, 1), [1, 1, 0, 0]),
        ([(0, 1)], [1, 1, 0, 0]),
        ((2, None), [-2, -2]),
        ([(0, None), (None, 5)], [INF, 5, 0, INF]),
        (np.array([[0, None], [None, 5]]), [INF, 5, 0, INF]),
        (np.array([[0, 1e20], [-1e30, 5]]), [INF, 5, 0, INF]),
        (jnp.array([[0, 1], [2, 3]]), [1, 3, 0, -2]),
        (([0, 1], [0, 1]), [1, 1, 0, 0]),
        (Bounds([0, 2], [1, 3]), [1, 3, 0, -2]),
        (Bounds(0, INF), [0, 0]),
    ],
)
def test_bounds_formats(bounds, rhs):
    assert Polytope([1, 1], 9, bounds=bounds).build_inequalities()[1].tolist() == [9, *rhs]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "number of variables is unknown"),
        ({"bounds": (0, 1)}, "number of variables is unknown"),
        ({"A_ub": ROWS}, "b_ub is missing"),
        ({"A_ub": ROWS, "b_ub": [1, 2]}, "transposed"),
        ({"A_ub": [1, -1], "b_ub": [5, -2]}, "read as one row"),
        ({"A_ub": [[1, 2], [3]], "b_ub": [1, 2]}, "equal length"),
        ({"A_ub": [[1j, 2]], "b_ub": [1]}, "real numbers"),
        ({"A_ub": [[1, np.nan]], "b_ub": [1]}, r"A_ub\[0, 1\] is NaN"),
        ({"A_eq": sparse.csr_array([[1, np.nan]]), "b_eq": [1]}, r"A_eq\[0, 1\] is NaN"),
        ({"A_ub": [[INF, 1]], "b_ub": [1]}, "infinite"),
        ({"A_ub": ROWS, "b_ub": [1, np.nan, 1]}, r"b_ub\[1\] is NaN"),
        ({"A_eq": [1, 1], "b_eq": INF}, "infinite"),
        ({"A_ub": ROWS, "b_ub": [1, 1, 1], "A_eq": [1, 1, 1], "b_eq": 1}, "A_ub has 2, A_eq has 3"),
        ({"bounds": [(0, np.nan)]}, "None for no bound"),
        ({"bounds": ([0, 0, 0], [1, 1, 1])}, "Bounds"),
        ({"bounds": (np.zeros(2), np.ones(2))}, "ambiguous"),
        ({"bounds": (0, 1), "names": ["a", "a"]}, "duplicates"),
        ({"bounds": (0, 1), "names": "ab"}, "one string for each"),
        ({"bounds": [(0, 1)] * 3, "names": ["a", "b"]}, "disagree"),
    ],
)
def test_invalid_input_is_reported(arguments, message):
    with pytest.raises(InputError, match=message):
        Polytope(**arguments)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_input_is_copied(convert):
    rows, rhs, bounds = convert([[1.0, 1.0]]), np.array([1.0]), np.array([[0.0, 5], [0, 5]])
    polytope = Polytope(rows, rhs, bounds=bounds)
    rows[0, 0], rhs[0], bounds[0, 0] = 7, 7, 3
    assert round_polytope(polytope).shift == pytest.approx([1 / 3, 1 / 3], abs=0.03)


def test_has_equalities():
    assert Polytope(A_eq=[1, 1], b_eq=1).has_equalities
    assert Polytope(bounds=[(0, 1), (2, 2)]).has_equalities
    assert not Polytope(A_eq=np.zeros((0, 2)), b_eq=[], bounds=(0, 1)).has_equalities


def test_built_from_tracers():
    def build_polytope(size):
        return Polytope([[1, size]], [size], bounds=[(0, size), (0, None)])

    batch = jax.vmap(build_polytope)(jnp.array([1.0, 2.0]))
    rows, rhs = jax.jit(jax.vmap(Polytope.build_inequalities))(batch)
    assert rows[1, 0].tolist() == [1, 2]
    assert rhs[1].tolist() == [2, 2, INF, 0, 0]
    assert jax.tree.map(lambda leaf: leaf[1], batch).dimension == 2
    with pytest.raises(InputError, match="traced"):
        jax.jit(lambda size: build_polytope(size).dimension)(1.0)


def test_sparse_polytope_passes_through_jit():
    polytope = Polytope(sparse.csr_array(ROWS), [12, 0, 0], names=["a", "b"])
    returned = jax.jit(lambda each: each)(polytope)
    assert (returned.names, returned.dimension) == (("a", "b"), 2)


def test_hull_is_cached():
    polytope = Polytope(ROWS, [12, 0, 0])
    assert polytope.find_hull() is polytope.find_hull()


def test_cached_hull_is_not_pickled():
    polytope = Polytope(ROWS, [12, 0, 0])
    expected, hull = pickle.dumps(polytope), polytope.find_hull()
    assert pickle.dumps(polytope) == expected
    assert polytope.find_hull() is hull
    assert pickle.loads(expected).dimension == 2


def test_hull_in_a_pickled_state_is_discarded():
    polytope = object.__new__(Polytope)
    polytope.__setstate__(vars(Polytope(ROWS, [12, 0, 0])) | {"_hull": "stale"})
    assert polytope.dimension == 2


def test_oversized_polytope_is_rejected():
    with pytest.raises(InputError, match="too large"):
        round_polytope(Polytope(sparse.eye_array(40_000), np.ones(40_000)))
