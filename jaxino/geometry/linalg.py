"""Dense factorisations that stay accurate when rows or columns differ greatly in scale."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxino.geometry.constraints import EPSILON, CooMatrix
from jaxino.utils.deadlines import check_deadline

# Up to this many matrix entries, a NumPy loop takes less time than importing SciPy.
_MAX_NUMPY_QR_SIZE = 50_000
RANK_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class NullSpace:
    """The solutions of matrix @ x = 0, for an equilibrated matrix."""

    basis: np.ndarray  # Orthonormal columns. The rows of fixed variables are exactly zero.
    pseudoinverse: Any  # Maps a consistent right-hand side to its minimum-norm solution.
    error_bounds: np.ndarray  # Bounds on the rounding error in each row of `basis`.

    @property
    def dimension(self) -> int:
        return self.basis.shape[1]

    @property
    def free_mask(self) -> np.ndarray:
        return np.any(self.basis, axis=1)

    def solve_rows(self, rhs: np.ndarray) -> np.ndarray:
        """Return pseudoinverse @ rhs."""
        return self.pseudoinverse @ rhs

    def solve_columns(self, vector: np.ndarray) -> np.ndarray:
        """Return vector @ pseudoinverse."""
        return vector @ self.pseudoinverse

    def project_vector(self, vector: np.ndarray) -> np.ndarray:
        return self.basis @ (self.basis.T @ vector)

    def propagate_errors(self, errors: np.ndarray) -> np.ndarray:
        """Return the most that `errors` in a right-hand side change each variable of a solution."""
        return abs(self.pseudoinverse) @ errors

    def restrict_rows(self, matrix: CooMatrix) -> tuple[np.ndarray, np.ndarray]:
        """Return matrix @ basis, and a mask of its rows that exceed their rounding error."""
        rows = matrix @ self.basis
        return rows, compute_row_norms(rows) > abs(matrix) @ self.error_bounds


def compute_row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


def normalize_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows scaled to norm one, and the divisors. A zero row has the divisor one."""
    norms = compute_row_norms(matrix)
    norms[norms == 0] = 1.0
    return matrix / norms[:, None], norms


def scatter_rows(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return an array with `values` in the rows where `mask` is true, and zeros elsewhere."""
    result = np.zeros((len(mask), *values.shape[1:]), values.dtype)
    result[mask] = values
    return result


def compute_null_space(matrix: CooMatrix) -> NullSpace:
    check_deadline()
    pseudoinverse = np.zeros(matrix.shape[::-1])
    if len(matrix.values) == 0:
        return NullSpace(np.eye(matrix.shape[1]), pseudoinverse, np.zeros(matrix.shape[1]))
    rows, norms = normalize_rows(matrix.to_dense())
    if rows.size > _MAX_NUMPY_QR_SIZE:
        from scipy.linalg import qr

        orthogonal, triangular, pivots = qr(rows.T, pivoting=True, check_finite=False)
    else:
        pivots = compute_column_pivots(rows.T)
        orthogonal, triangular = np.linalg.qr(rows.T[:, pivots], mode="complete")
    rank = int((abs(triangular.diagonal()) > RANK_TOLERANCE).sum())
    inverse = _invert_upper_triangular(triangular[:rank, :rank])
    pseudoinverse[:, pivots[:rank]] = orthogonal[:, :rank] @ inverse.T
    basis, error_bounds = zero_fixed_rows(orthogonal[:, rank:], pseudoinverse)
    return NullSpace(basis, pseudoinverse / norms, error_bounds)


def zero_fixed_rows(basis: np.ndarray, pseudoinverse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `basis` with zeros in the rows that are only rounding error, and `error_bounds`."""
    error_bounds = 100 * EPSILON * np.maximum(compute_row_norms(pseudoinverse), 10.0)
    is_free = compute_row_norms(basis) > error_bounds
    return np.where(is_free[:, None], basis, 0.0), error_bounds * is_free


def compute_column_pivots(matrix: np.ndarray) -> np.ndarray:
    """Order the columns as pivoted QR does: each is farthest from the span of those before it."""
    if matrix.size > _MAX_NUMPY_QR_SIZE:
        from scipy.linalg import qr

        return qr(matrix, mode="r", pivoting=True, check_finite=False)[1]
    residual, is_unused, pivots = matrix.T.copy(), np.ones(matrix.shape[1], dtype=bool), []
    for _ in range(min(matrix.shape)):
        norms = np.where(is_unused, compute_row_norms(residual), 0.0)
        pivot = int(norms.argmax())
        if norms[pivot] == 0:
            break
        direction = residual[pivot] / norms[pivot]
        residual -= np.outer(residual @ direction, direction)
        is_unused[pivot] = False
        pivots.append(pivot)
    return np.concatenate([np.array(pivots, dtype=int), np.flatnonzero(is_unused)])


def select_basic_rows(
    rows: np.ndarray, priorities: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of a basis of the unit `rows`, and the QR factors of its transpose.

    Rows with lower `priorities` are taken first. `tolerances` are the errors of the rows.
    """
    basic, orthogonal = np.zeros(0, int), np.zeros((rows.shape[1], 0))
    for priority in np.unique(priorities):
        check_deadline()
        group = np.flatnonzero(priorities == priority)
        residual = rows[group].T - orthogonal @ (rows[group] @ orthogonal).T
        residual -= orthogonal @ (orthogonal.T @ residual)
        pivots = compute_column_pivots(residual)[: len(residual) - len(basic)]
        vectors, triangular = np.linalg.qr(residual[:, pivots])
        rank = (abs(triangular.diagonal()) > tolerances[priorities <= priority].max()).sum()
        basic = np.append(basic, group[pivots[:rank]])
        orthogonal = np.hstack([orthogonal, vectors[:, :rank]])
    return basic, orthogonal, (rows[basic] @ orthogonal).T


def compute_whitening_factor(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """Return an upper triangular W that makes rows @ W orthonormal, and its condition estimate.

    Raises `LinAlgError` if the columns of `rows` are linearly dependent.
    """
    check_deadline()
    gram = rows.T @ rows
    column_norms = np.sqrt(gram.diagonal())
    with suppress(np.linalg.LinAlgError):
        factor = _invert_upper_triangular(np.linalg.cholesky(gram).T)
        if (condition := float((column_norms @ abs(factor)).max())) < 1e6:
            return factor, condition
    # The Gram matrix squares the condition number, which QR avoids at several times the cost.
    triangular = np.asarray(np.linalg.qr(rows[np.argsort(-compute_row_norms(rows))], mode="r"))
    factor = _invert_upper_triangular(triangular * np.sign(triangular.diagonal())[:, None])
    return factor, float((column_norms @ abs(factor)).max())


def compute_log_volume(basis: np.ndarray) -> float:
    """Return the logarithm of the Euclidean volume that the columns of `basis` span."""
    # With sorted rows and pivoted columns, QR's error in each row is relative to that row.
    rows = basis[np.argsort(-compute_row_norms(basis))]
    triangular = np.asarray(np.linalg.qr(rows[:, compute_column_pivots(rows)], mode="r"))
    return float(np.log(abs(triangular.diagonal())).sum())


def _invert_upper_triangular(matrix: np.ndarray) -> np.ndarray:
    """Invert by block recursion, in a quarter of the operations of a general inverse."""
    if len(matrix) <= 48:
        return np.linalg.inv(matrix)
    half, inverse = len(matrix) // 2, np.zeros(matrix.shape)
    inverse[:half, :half] = top = _invert_upper_triangular(matrix[:half, :half])
    inverse[half:, half:] = bottom = _invert_upper_triangular(matrix[half:, half:])
    inverse[:half, half:] = -top @ matrix[:half, half:] @ bottom
    return inverse
