"""Sparse linear constraints with labelled rows, their equilibration and a sign-based presolve."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxino.errors import InputError

EPSILON = float(np.finfo(np.float64).eps)

# The rounded polytope is dense for any input. These maxima bound each of its arrays by 8 GB.
_MAX_VARIABLES = 30_000
_MAX_DENSE_ENTRIES = 1_000_000_000
_MAX_SCALING_STEPS = 500


def check_size(num_variables: int, num_rows: int = 0) -> None:
    if num_variables > _MAX_VARIABLES or num_variables * num_rows > _MAX_DENSE_ENTRIES:
        rows = f" and {num_rows:,} constraints" if num_rows else ""
        raise InputError(
            f"A polytope with {num_variables:,} variables{rows} is too large. The maximum is "
            f"{_MAX_VARIABLES:,} variables, and {_MAX_DENSE_ENTRIES:,} for variables times "
            "constraints. Remove redundant rows or fixed variables, or split independent parts."
        )


@dataclass(frozen=True, eq=False)
class CooMatrix:
    """A sparse matrix with the non-zero `values` at (`rows`, `columns`). It needs no SciPy."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def from_array(cls, matrix: Any) -> "CooMatrix":
        if isinstance(matrix, np.ndarray):
            rows, columns = np.nonzero(matrix)
            return cls(rows, columns, matrix[rows, columns], (len(matrix), matrix.shape[1]))
        matrix = matrix.tocoo()
        nonzero = matrix.data != 0
        return cls(matrix.row[nonzero], matrix.col[nonzero], matrix.data[nonzero], matrix.shape)

    @classmethod
    def stack_rows(cls, *blocks: "CooMatrix") -> "CooMatrix":
        starts = np.cumsum([0] + [block.shape[0] for block in blocks])
        return cls(
            np.concatenate([block.rows + starts[index] for index, block in enumerate(blocks)]),
            np.concatenate([block.columns for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            (int(starts[-1]), blocks[0].shape[1]),
        )

    @property
    def T(self) -> "CooMatrix":
        return CooMatrix(self.columns, self.rows, self.values, self.shape[::-1])

    def select_rows(self, mask: np.ndarray) -> "CooMatrix":
        selected = mask[self.rows]
        rows, shape = (np.cumsum(mask) - 1)[self.rows[selected]], (int(mask.sum()), self.shape[1])
        return CooMatrix(rows, self.columns[selected], self.values[selected], shape)

    def sum_by_row(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, which has one number for each non-zero entry, within each row."""
        return np.bincount(self.rows, values, self.shape[0]).astype(float)

    def compute_row_maxima(self) -> np.ndarray:
        """Return the largest absolute entry of each row, or zero if it has none."""
        maxima = np.zeros(self.shape[0])
        np.maximum.at(maxima, self.rows, abs(self.values))
        return maxima

    def count_row_entries(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.shape[0])

    def to_dense(self) -> np.ndarray:
        matrix = np.zeros(self.shape)
        matrix[self.rows, self.columns] = self.values
        return matrix

    def to_csr(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.values, (self.rows, self.columns)), shape=self.shape)

    def __abs__(self) -> "CooMatrix":
        return replace(self, values=abs(self.values))

    def __neg__(self) -> "CooMatrix":
        return replace(self, values=-self.values)

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        if other.ndim == 1:
            return self.sum_by_row(self.values * other[self.columns])
        size = self.shape[0] * self.shape[1]
        use_dense = size * other.shape[1] < 1e8 or len(self.values) > size / 20
        return (self.to_dense() if use_dense else self.to_csr()) @ other


class LinearConstraints(NamedTuple):
    """matrix @ x <= rhs, or == where `is_equality` is true. `labels` names the rows in errors."""

    matrix: CooMatrix
    rhs: np.ndarray
    is_equality: np.ndarray
    labels: np.ndarray

    def select_rows(self, mask: np.ndarray) -> "LinearConstraints":
        return LinearConstraints(self.matrix.select_rows(mask), *(each[mask] for each in self[1:]))

    def select_columns(self, mask: np.ndarray) -> "LinearConstraints":
        return self._replace(matrix=self.matrix.T.select_rows(mask).T)

    def compute_slack(self, point: np.ndarray) -> np.ndarray:
        return self.rhs - self.matrix @ point

    def compute_magnitude(self, point: np.ndarray) -> np.ndarray:
        """Sum the absolute terms of each row. The slack's rounding error is proportional to it."""
        return abs(self.matrix) @ abs(point) + abs(self.rhs)

    def compute_violation(self, slack: np.ndarray) -> np.ndarray:
        return np.where(self.is_equality, abs(slack), np.maximum(-slack, 0))

    def is_interior(self, point: np.ndarray) -> bool:
        return bool((self.compute_slack(point) > 0).all())

    def compute_equilibration(self) -> tuple["LinearConstraints", np.ndarray, np.ndarray]:
        """Return the constraints in the variables x / column_scales, and the column and row scales.

        This makes tolerances independent of the scale of the input. The scales are powers of two,
        so applying them is exact. They minimise the squared logarithms of the entries of `matrix`
        and `rhs`, after which the largest entry of each row is scaled to one.
        """
        matrix, rhs, _, _ = self
        (num_rows, num_columns), rhs_rows = matrix.shape, np.flatnonzero(rhs)
        exponents = _fit_exponents(
            np.concatenate([matrix.rows, rhs_rows]),
            num_rows + np.concatenate([matrix.columns, np.full(len(rhs_rows), num_columns)]),
            np.log2(abs(np.concatenate([matrix.values, rhs[rhs_rows]]))),
            num_rows + num_columns + 1,
        )
        column_scales = 2.0 ** np.round(exponents[num_rows:-1] - exponents[-1])
        column_scales[matrix.T.count_row_entries() == 0] = 1.0
        values = matrix.values * column_scales[matrix.columns]
        row_maxima = np.where(matrix.count_row_entries() == 0, abs(rhs), 0.0)
        np.maximum.at(row_maxima, matrix.rows, abs(values))
        row_scales = 2.0 ** -np.round(np.log2(np.where(row_maxima > 0, row_maxima, 1.0)))
        matrix = replace(matrix, values=values * row_scales[matrix.rows])
        return self._replace(matrix=matrix, rhs=rhs * row_scales), column_scales, row_scales

    def find_nonzero_variables(self) -> np.ndarray:
        """Return a mask that is false where signs alone fix a variable at zero: a blocked flux.

        A row with rhs = 0 whose terms cannot cancel forces each to zero. This test is exact.
        """
        matrix, _, is_equality, _ = self.select_rows(self.rhs == 0)
        columns, is_positive = matrix.columns, matrix.values > 0
        may_be_positive, may_be_negative = allowed_signs = np.ones((2, matrix.shape[1]), dtype=bool)
        for _ in range(2 * matrix.shape[1]):
            previous_count = allowed_signs.sum()
            for sign, applies in ((is_positive, True), (~is_positive, is_equality[matrix.rows])):
                may_cancel = np.where(sign, may_be_negative[columns], may_be_positive[columns])
                # A term can be positive only if some other term in its row can be negative.
                nonpositive = applies & (matrix.sum_by_row(may_cancel)[matrix.rows] == may_cancel)
                may_be_positive[columns[nonpositive & sign]] = False
                may_be_negative[columns[nonpositive & ~sign]] = False
            if allowed_signs.sum() == previous_count:
                break
        return may_be_positive | may_be_negative


def _fit_exponents(rows: Any, columns: Any, logs: np.ndarray, size: int) -> np.ndarray:
    """Minimise |logs + e[rows] + e[columns]| over e, by preconditioned conjugate gradients."""

    def apply_transpose(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows, values, size) + np.bincount(columns, values, size)

    diagonal = np.maximum(apply_transpose(np.ones(len(logs))), 1)
    exponents, residual = np.zeros(size), -apply_transpose(logs).astype(float)
    direction = residual / diagonal
    squared_norm = residual @ direction
    for _ in range(_MAX_SCALING_STEPS):
        if squared_norm < 1e-6:
            break
        product = apply_transpose(direction[rows] + direction[columns])
        step_size = squared_norm / (direction @ product)
        exponents += step_size * direction
        residual -= step_size * product
        previous_norm, squared_norm = squared_norm, residual @ (residual / diagonal)
        direction = residual / diagonal + squared_norm / previous_norm * direction
    return exponents
