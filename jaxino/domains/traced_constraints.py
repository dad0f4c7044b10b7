"""A polytope's constraints under tracing: the elimination of equalities, and an interior point."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxino.errors import InputError
from jaxino.geometry import Polytope
from jaxino.geometry.inputs import convert_to_dense
from jaxino.utils.arrays import get_namespace, is_traced

_MAX_SEARCH_STEPS = 200
_STEP_FRACTION = 2 / 3  # of the distance to the boundary; affine scaling converges up to this
_MAX_WIDTH_RATIO = 1e12  # between variables, for the choice of pivots
_RESIDUAL_ULPS = 32
_MIN_PIVOT = 1e-5  # rows computed in float32 can be dependent up to this, in any working dtype


class Elimination(NamedTuple):
    """Some variables, the basic ones, as functions of the others. None stands for no equalities.

    Attributes:
        directions: Each column changes one other variable by 1, and keeps the equalities.
        inverse: It maps the residuals of the independent equalities to a change that removes them.
    """

    directions: Array | None = None
    inverse: Array | None = None

    def reduce_rows(self, rows: Array) -> Array:
        return rows if self.directions is None else rows @ self.directions

    def expand_columns(self, columns: Array) -> Array:
        return columns if self.directions is None else self.directions @ columns


class TracedConstraints(NamedTuple):
    """matrix @ x <= rhs and equality_matrix @ x == equality_rhs.

    Attributes:
        independent_rows: The equalities that are solved. The others are only checked.
    """

    matrix: Any
    rhs: Any
    equality_matrix: Any
    equality_rhs: Any
    independent_rows: Any

    @classmethod
    def from_polytope(cls, polytope: Polytope) -> Self:
        """Concrete bounds that fix a variable become an equality, and their rows inactive."""
        size, (matrix, rhs) = polytope.num_variables, polytope.build_inequalities()
        _, _, A_eq, b_eq, *bounds = polytope.get_arrays()
        if len(rhs) == 0:
            matrix, rhs = np.zeros((1, size)), np.ones(1)
        A_eq, b_eq = (matrix[:0], rhs[:0]) if A_eq is None else (convert_to_dense(A_eq), b_eq)
        lower, upper = map(np.asarray, (0, 1) if is_traced(bounds) else polytope.get_bounds())
        if (is_fixed := lower == upper).any():
            is_inactive = np.pad(np.tile(is_fixed, 2), (len(rhs) - 2 * size, 0))
            rhs = get_namespace(rhs).where(is_inactive, np.inf, rhs)
            A_eq = get_namespace(A_eq).concatenate([A_eq, np.eye(size)[is_fixed]])
            b_eq = get_namespace(b_eq).concatenate([b_eq, lower[is_fixed]])
        rows = np.arange(len(b_eq))
        if len(rows) and not is_traced(A_eq):
            rows = _find_independent_rows(np.asarray(A_eq))
        if len(rows) >= size:
            raise InputError(
                f"This traced polytope has {len(rows)} equalities in {size} variables, which leave "
                "nothing to sample. Remove some; the rows of a traced A_eq must be independent."
            )
        return cls(matrix, rhs, A_eq, b_eq, rows.astype(np.int32))

    def convert_to_dtype(self, dtype: Any) -> Self:
        return self._replace(
            **{name: getattr(self, name).astype(dtype) for name in self._fields[:4]}
        )

    def compute_slack(self, point: Array) -> Array:
        is_trivial = ~self.matrix.any(1) & (self.rhs >= 0)
        return jnp.where(is_trivial, jnp.inf, self.rhs - self.matrix @ point)

    def eliminate_equalities(self, rows: Array) -> Elimination:
        """The basic variables are wide in the metric of `rows`, so that none loses digits."""
        count, size = len(self.independent_rows), rows.shape[1]
        if count == 0:
            return Elimination()
        scales = jnp.max(jnp.abs(rows), 0)
        widths = 1 / jnp.maximum(scales / (scales.max() + _get_tiny(rows)), 1 / _MAX_WIDTH_RATIO)
        scaled = self.equality_matrix[self.independent_rows] * widths[None]
        factors, _, order = lax.linalg.lu(scaled.T)
        square, identity = factors[:count], jnp.eye(size, dtype=rows.dtype)
        inverse = solve_triangular(square, identity[:count, :count], trans=1)
        stacked = jnp.concatenate([-factors[count:].T, inverse], 1)
        basic = solve_triangular(square, stacked, trans=1, lower=True, unit_diagonal=True)
        solved = jnp.concatenate([basic, identity[: size - count]])[jnp.argsort(order)]
        directions, inverse = jnp.split(solved * widths[:, None], [size - count], 1)
        return Elimination(directions / widths[None, order[count:]], inverse)

    def project_points(self, elimination: Elimination, points: Array) -> Array:
        """Change the basic variables in each row of `points`, to satisfy the equalities."""
        if elimination.inverse is None:
            return points
        residuals = self.equality_rhs[None] - points @ self.equality_matrix.T
        return points + residuals[:, self.independent_rows] @ elimination.inverse.T

    def is_affine_hull(self, shift: Array, basis: Array) -> Array | bool:
        """Whether shift + basis @ u solves all equalities, and those solved are independent."""
        matrix, eps = self.equality_matrix, jnp.finfo(shift.dtype).eps
        if len(matrix) == 0:
            return True
        extents = jnp.abs(shift) + jnp.abs(basis).sum(1)
        residuals = jnp.abs(matrix @ shift - self.equality_rhs) + jnp.abs(matrix @ basis).max(1)
        is_solved = jnp.all(residuals <= _RESIDUAL_ULPS * eps * (jnp.abs(matrix) @ extents))
        rows = _equilibrate_matrix(matrix[self.independent_rows])
        pivots = jnp.diagonal(jnp.linalg.qr(rows.T, mode="r"))
        return is_solved & jnp.all(jnp.abs(pivots) > _MIN_PIVOT)

    def find_interior_point(self, point: Array) -> Array:
        """Run affine scaling from any `point`, with positive slacks that start off inconsistent.

        If the set has no interior, neither is the result in it.
        """
        regularization = jnp.finfo(point.dtype).eps ** 0.5

        def take_step(carry: Any) -> Any:
            count, _, point, slack = carry
            rows = self.matrix / slack[:, None]
            elimination = self.eliminate_equalities(rows)
            projected = self.project_points(elimination, point[None])[0]
            changes = jnp.where(slack == jnp.inf, 0, self.compute_slack(projected) / slack - 1)
            rows = elimination.reduce_rows(rows)
            scales = jnp.max(jnp.abs(rows), 0)
            factor = jnp.diag(jnp.where(scales > 0, regularization * scales, 1))
            basis = compute_whitening_basis(jnp.concatenate([rows, factor]))
            step = basis @ (changes @ (rows @ basis))
            changes -= rows @ step
            length = 1 / jnp.maximum(jnp.max(-changes) / _STEP_FRACTION, 1)
            point += length * (projected - point + elimination.expand_columns(step))
            return count + 1, length < 1, point, slack * (1 + length * changes)

        slack = jnp.abs(self.compute_slack(point))
        start = jnp.int32(0), jnp.array(True), point, jnp.where(slack > 0, slack, 1)
        return lax.while_loop(lambda a: (a[0] < _MAX_SEARCH_STEPS) & a[1], take_step, start)[2]


def compute_whitening_basis(rows: Array) -> Array:
    """Return the upper triangular basis in which rows' rows is the identity."""
    scales, identity = jnp.max(jnp.abs(rows), 0), jnp.eye(rows.shape[1], dtype=rows.dtype)
    triangle = jnp.linalg.qr(rows / scales[None], mode="r")
    return solve_triangular(triangle, identity) / scales[:, None]


def _get_tiny(array: Any) -> Any:
    return np.finfo(array.dtype).tiny


def _equilibrate_matrix(matrix: Any) -> Any:
    """Scale the rows, the columns and the rows again to a largest entry of one."""
    for axis in (1, 0, 1):
        matrix = matrix / (abs(matrix).max(axis, keepdims=True) + _get_tiny(matrix))
    return matrix


def _find_independent_rows(matrix: np.ndarray) -> np.ndarray:
    from scipy.linalg import qr

    triangle, pivots = qr(_equilibrate_matrix(matrix.astype(float)).T, mode="r", pivoting=True)
    is_independent = abs(np.diagonal(triangle)) > _MIN_PIVOT
    return np.sort(pivots[: is_independent.sum()])
