"""Null spaces of large sparse matrices, by one LU factorisation and without a basis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxino.errors import PrecisionError
from jaxino.geometry import linalg
from jaxino.geometry.constraints import EPSILON, CooMatrix
from jaxino.utils.deadlines import check_deadline

SKETCH_SIZE = 16
_DIAGONAL = 1e-6  # near the smallest singular value, which best conditions the augmented system
_CLEAR_PIVOT = 1e-10  # the squared distance from which a unit row is certainly independent
_MAX_RANK_UPDATES = 50
_SOLVE_BATCH = 64


class Projector:
    """The orthogonal projection onto the null space of `matrix` @ diag(`scales`).

    `matrix` is in CSR form, and has independent rows. The normal equations would square the
    condition number, so this factorises the augmented system.
    """

    def __init__(self, matrix: Any, scales: Any = 1.0) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        check_deadline()
        scaled = sparse.csr_array(matrix * scales)
        self._norms, self._size = np.sqrt((scaled * scaled).sum(1))[:, None], matrix.shape[1]
        rows, diagonal = scaled / self._norms, _DIAGONAL * sparse.eye_array(self._size)
        system = sparse.block_array([[diagonal, rows.T], [rows, None]], format="csc")
        try:
            self._factors = splu(system, "MMD_AT_PLUS_A", 0.1, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise build_rank_error() from error

    def _solve_system(self, top: Any, bottom: Any) -> list[np.ndarray]:
        shape = np.shape(top if np.ndim(top) else bottom)[1:]
        rhs = np.empty((self._size + len(self._norms), *shape), order="F")
        norms = self._norms if shape else self._norms[:, 0]
        rhs[: self._size], rhs[self._size :] = top, bottom / norms
        for start in range(0, shape[0] if shape else 1, _SOLVE_BATCH):
            check_deadline()
            batch = rhs[:, start : start + _SOLVE_BATCH] if shape else rhs
            batch[:] = self._factors.solve(batch)
        return [rhs[: self._size], rhs[self._size :] / norms]

    def project_columns(self, columns: np.ndarray) -> np.ndarray:
        return self._solve_system(_DIAGONAL * columns, 0.0)[0]

    def solve_rows(self, rhs: np.ndarray) -> np.ndarray:
        """Return the solution of minimum norm."""
        return self._solve_system(0.0, rhs)[0]

    def solve_columns(self, vector: np.ndarray) -> np.ndarray:
        """Return the multipliers of the combination of rows that is nearest to `vector`."""
        return self._solve_system(vector, 0.0)[1]


def build_rank_error() -> PrecisionError:
    return PrecisionError(
        "The equalities are too nearly dependent for float64 to decide their rank. Remove the "
        "dependent rows, or reduce the range of the coefficients."
    )


@dataclass(frozen=True, eq=False)
class SparseNullSpace(linalg.NullSpace):
    """`basis` holds only a few random directions, whose rows have about the norms of a basis's."""

    projector: Projector
    is_independent: np.ndarray

    @property
    def dimension(self) -> int:
        return len(self.basis) - int(self.is_independent.sum())

    def solve_rows(self, rhs: np.ndarray) -> np.ndarray:
        return self.projector.solve_rows(rhs[self.is_independent])

    def solve_columns(self, vector: np.ndarray) -> np.ndarray:
        return linalg.scatter_rows(self.projector.solve_columns(vector), self.is_independent)

    def project_vector(self, vector: np.ndarray) -> np.ndarray:
        project = self.projector.project_columns
        return project(project(vector)) * self.free_mask

    def propagate_errors(self, errors: np.ndarray) -> np.ndarray:
        signs = np.random.default_rng(0).standard_normal((len(errors), SKETCH_SIZE))
        return linalg.compute_row_norms(self.solve_rows(errors[:, None] * signs))


def compute_sparse_null_space(matrix: CooMatrix) -> SparseNullSpace:
    """Find the clearly independent rows from their Gram matrix, and then verify the others.

    A row is dependent only if it is orthogonal to random directions of the null space.
    """
    from scipy.linalg.lapack import dpstrf

    check_deadline()
    norms = np.sqrt(matrix.sum_by_row(matrix.values**2))
    unit = CooMatrix(matrix.rows, matrix.columns, matrix.values / norms[matrix.rows], matrix.shape)
    rows, is_independent = unit.to_csr(), np.zeros(len(norms), bool)
    if len(matrix.values):
        _, pivots, rank, _ = dpstrf((rows @ rows.T).toarray().T, _CLEAR_PIVOT, overwrite_a=True)
        is_independent[pivots[:rank] - 1] = True
    generator = np.random.default_rng(0)
    for _ in range(_MAX_RANK_UPDATES):
        projector = Projector(matrix.to_csr()[is_independent])
        noise = generator.standard_normal((sum(matrix.shape), SKETCH_SIZE)) / SKETCH_SIZE**0.5
        directions, rhs = np.split(noise, [matrix.shape[1]])
        directions = projector.project_columns(projector.project_columns(directions))
        solutions = projector.solve_rows((norms[:, None] * rhs)[is_independent])
        basis, error_bounds = linalg.zero_fixed_rows(directions, solutions)
        residuals = rows @ directions * ~is_independent[:, None] / linalg.RANK_TOLERANCE
        candidates = np.flatnonzero(linalg.compute_row_norms(residuals) > 1)
        # A combination of rows inherits their rounding errors, times its multipliers.
        multipliers = (
            projector.solve_columns(rows[candidates].toarray().T).T * norms[is_independent]
        )
        errors = 10 * EPSILON * linalg.compute_row_norms(multipliers) / linalg.RANK_TOLERANCE
        residuals[candidates] /= 1 + errors[:, None]
        if not (candidates := np.flatnonzero(linalg.compute_row_norms(residuals) > 1)).size:
            return SparseNullSpace(basis, None, error_bounds, projector, is_independent)
        # Half as many rows as directions are reliably told apart.
        pivots = linalg.compute_column_pivots(residuals[candidates].T)[: SKETCH_SIZE // 2]
        distances = abs(np.linalg.qr(residuals[candidates[pivots]].T, "r").diagonal())  # type: ignore[union-attr]
        is_independent[candidates[pivots[distances > max(1e-3 * distances[0], 1)]]] = True
    raise build_rank_error()
