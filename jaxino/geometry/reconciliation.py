"""Removal of the effects of rounding error and solver noise in constraint data.

Rows that should be linearly dependent are not quite so in float32. Taken literally they remove a
dimension, cut the set in half, or leave it empty. Each dependency that holds within the error of
its rows is made exact here, by dropping a row and making the implicit equalities explicit.
"""

from typing import NamedTuple

import numpy as np

from jaxino.errors import InfeasibleError, JaxinoError, PrecisionError
from jaxino.geometry import linalg, linear_programs
from jaxino.geometry.affine_hull import AffineHull, find_affine_hull, find_interior_by_newton
from jaxino.geometry.constraints import EPSILON, CooMatrix, LinearConstraints
from jaxino.geometry.precision import (
    FLOAT32_EPSILON,
    estimate_relative_errors,
    estimate_row_errors,
    is_short_decimal,
)

_MAX_PASSES = 4
_MAX_DECIMAL_ERROR = 1e-5  # Relative, in rows that were rounded to six decimal places.
_LITERAL_DIGITS = 8  # A right-hand side with more digits is taken to have been computed.


class _Errors(NamedTuple):
    """Bounds on the error of each row."""

    matrix: np.ndarray  # Relative, in the coefficients.
    relative: np.ndarray  # Relative, in the coefficients or the right-hand side.
    absolute: np.ndarray  # In the right-hand side.

    def select_rows(self, mask: np.ndarray) -> "_Errors":
        return _Errors(*(each[mask] for each in self))

    def compute_bounds(self, rows: LinearConstraints, scales: np.ndarray) -> np.ndarray:
        """Bound the error of each slack, where the variables have the magnitudes `scales`."""
        return self.relative * rows.compute_magnitude(scales) + self.absolute

    def include_accumulation(self) -> "_Errors":
        """Allow for computed data: 7 epsilons in float32, and 2 in float16."""
        return _Errors(self.matrix**0.875, self.relative**0.875, self.absolute)


def find_reconciled_hull(
    constraints: LinearConstraints, epsilons: np.ndarray, solver_tolerance: float, is_sparse: bool
) -> AffineHull:
    """Return the affine hull, assuming the least error that leaves the set non-empty."""
    attempts = [(0.0, 0.0)]
    if not is_short_decimal(constraints.rhs, _LITERAL_DIGITS).all():
        # Solvers usually err far below their tolerance. Float64 data can disagree by cancellation.
        noises = [(fraction * solver_tolerance, 0.0) for fraction in (1e-3, 3e-2, 1)]
        attempts = noises if solver_tolerance else [*attempts, (0.0, EPSILON)]
    failures: dict[bytes, JaxinoError] = {}
    for solver_noise, min_error in attempts:
        rows = _reconcile_constraints(constraints, epsilons, solver_noise, min_error)
        if (key := rows.rhs.tobytes() + rows.is_equality.tobytes()) in failures:
            continue
        try:
            hull = find_affine_hull(rows, is_sparse)
        except (InfeasibleError, PrecisionError) as error:
            if isinstance(error, PrecisionError) and not (solver_tolerance or failures):
                raise
            failures[key] = error
        else:
            _check_rank(hull, rows.matrix.values)
            return hull
    raise next(iter(failures.values()))


def _check_rank(hull: AffineHull, coefficients: np.ndarray) -> None:
    """Raise if the rank of the equalities depends on digits that may be rounding error.

    Neither the type nor the bits of `coefficients` show that they were rounded to decimal digits.
    """
    matrix, _, _, labels = hull.equalities
    is_exact = is_short_decimal(coefficients, 4) | (coefficients % 1 == 0)
    # Equilibration scales by powers of two, so a significand identifies its coefficient.
    is_inexact = np.isin(np.frexp(matrix.values)[0], np.frexp(coefficients[~is_exact])[0])
    magnitudes = matrix.sum_by_row(abs(matrix.values) * is_inexact)
    # These are the rows' terms in the componentwise condition number of the inexact entries.
    conditions = hull.null_space.propagate_errors(magnitudes)
    if conditions.max(initial=0.0) * _MAX_DECIMAL_ERROR < 1:
        return
    values = np.linalg.svd(_normalize_matrix(matrix)[0], compute_uv=False)
    # Rounding error leaves a gap in the spectrum, which ill-conditioned moment constraints lack.
    limits = np.minimum(1e-3 * values[:-1], _MAX_DECIMAL_ERROR * values[0])
    if (is_unclear := (values[1:] < limits) & (values[1:] > 1e-12)).any():
        weights = (
            abs(hull.null_space.solve_columns(np.eye(1, len(conditions), conditions.argmax())[0]))
            * magnitudes
        )
        raise PrecisionError(
            f"The equalities are linearly dependent to within {values[1:][is_unclear][0]:.0e}, at "
            f"{labels[weights.argmax()]}, so the dimension of the set depends on digits that may "
            "be rounding error. Remove the dependent rows, or compute them in float64 without "
            "rounding. If they are independent, let Q, R = np.linalg.qr(A_eq.T), and pass "
            "A_eq=Q.T and b_eq=np.linalg.solve(R.T, b_eq)."
        )


def _normalize_matrix(matrix: CooMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Normalise the columns and then the rows. Also return the row and the column divisors."""
    columns, column_norms = linalg.normalize_rows(matrix.to_dense().T)
    return *linalg.normalize_rows(columns.T), column_norms


def _reconcile_constraints(
    constraints: LinearConstraints, epsilons: np.ndarray, solver_noise: float, min_error: float
) -> LinearConstraints:
    """Return constraints that can be taken literally.

    Args:
        constraints: The rows as given.
        epsilons: For each row, the machine epsilons of its coefficients and its right-hand side.
            Zero means exact.
        solver_noise: The error of right-hand sides that a solver computed, relative above one.
        min_error: The relative error of the right-hand sides that seem exact.
    """
    matrix, rhs, _, _ = constraints
    matrix_errors, rhs_errors = estimate_row_errors(matrix, epsilons[:, 0]), np.zeros(len(rhs))
    for epsilon in np.unique(epsilons[epsilons > 0]):
        rows = epsilons[:, 1] == epsilon
        rhs_errors[rows] = estimate_relative_errors(rhs[rows], epsilon)
    noise = np.where(
        is_short_decimal(rhs, _LITERAL_DIGITS), 0.0, solver_noise * np.clip(abs(rhs), 1, 1e300)
    )
    constraints = constraints._replace(rhs=np.where(abs(rhs) <= noise, 0.0, rhs))
    errors = _Errors(matrix_errors, np.maximum(matrix_errors, rhs_errors).clip(min_error), noise)
    is_kept = ~_find_residual_rows(constraints, np.maximum(epsilons.max(1), errors.relative))
    if not is_kept.all():
        constraints, errors = constraints.select_rows(is_kept), errors.select_rows(is_kept)
    if not np.any(errors) or np.isinf(constraints.rhs).any():
        return constraints
    scaled, _, row_scales = constraints.compute_equilibration()
    errors = errors._replace(absolute=errors.absolute * row_scales)
    is_equality, is_redundant = _find_dependent_rows(scaled, errors)
    return constraints._replace(is_equality=is_equality).select_rows(~is_redundant)


def _find_residual_rows(constraints: LinearConstraints, epsilons: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are 0 <= 0 up to rounding error. Raise if that is unclear."""
    matrix, rhs, _, labels = constraints
    tolerances, counts = epsilons**0.75, matrix.count_row_entries()
    is_literal = is_short_decimal(rhs, 3, epsilons) & (rhs != 0)
    references = abs(rhs[(counts > 0) & (rhs != 0)])
    references = references[references > 1e-12]
    is_small = abs(rhs) <= tolerances * (np.median(references) if len(references) else 1.0)
    is_small &= ~is_literal
    is_empty = is_small & (counts == 0) & (rhs != 0)

    sizes, column_maxima = abs(matrix.values), matrix.T.compute_row_maxima()
    is_large = sizes > tolerances[matrix.rows] * np.minimum(column_maxima[matrix.columns], 1e3)
    is_tiny = (counts > 0) & (matrix.sum_by_row(is_large) == 0)
    if not (is_tiny & is_small).any():
        return is_empty
    is_computed = ~is_short_decimal(sizes, 3, epsilons[matrix.rows])
    is_suspect = is_tiny & is_small & (matrix.sum_by_row(is_computed) > 0)
    # A row of a null-space basis is zero where the equalities fix a variable.
    others = matrix.select_rows(~is_tiny & (matrix.sum_by_row(sizes != 1) > 0)).to_dense()
    gram = others.T @ others
    if gram.any() and np.allclose(gram / gram.max(), np.eye(len(gram)), atol=tolerances.max()):
        return is_empty | is_suspect
    # Where the other rows differ greatly in scale, a small scale is no evidence of rounding.
    norms = matrix.sum_by_row(sizes)[~is_tiny & (counts > 0)]
    if (is_suspect := is_suspect & (rhs == 0)).any() and norms.max() < 1e4 * norms.min():
        raise PrecisionError(
            f"The coefficients of {labels[is_suspect][0]} are as small as the rounding error of "
            "the other rows, so it may be a constraint or the residual of a zero row. Remove it, "
            "or divide it by its largest coefficient if it is a constraint."
        )
    return is_empty


def _find_dependent_rows(rows: LinearConstraints, errors: _Errors) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the equalities, explicit or implied, and of the redundant ones among them."""
    is_equality, is_redundant = rows.is_equality.copy(), np.zeros(len(rows.rhs), bool)
    is_inexact, point = np.any(errors, axis=0), np.zeros(rows.matrix.shape[1])
    for _ in range(_MAX_PASSES):
        rows, is_redundant = rows._replace(is_equality=is_equality), np.zeros_like(is_redundant)
        if (is_inexact & is_equality).any():
            subset = rows.select_rows(is_equality), errors.select_rows(is_equality)
            is_redundant[np.flatnonzero(is_equality)[_find_dependencies(*subset, point)[0]]] = True
        is_kept = ~(is_redundant := is_redundant & is_inexact)
        is_thin, point = _find_thin_rows(rows.select_rows(is_kept), errors.select_rows(is_kept))
        is_thin = linalg.scatter_rows(is_thin, is_kept)
        is_tested = is_thin | (is_equality & is_kept)
        if not (is_thin.any() and is_inexact[is_tested].any()):
            break
        subset = rows.select_rows(is_tested), errors.select_rows(is_tested)
        multipliers = _find_dependencies(*subset, point)[1]
        is_affected = multipliers[:, is_inexact[is_tested]].any()
        if not (is_affected and (multipliers := multipliers[:, is_thin[is_tested]]).any()):
            break
        # An implicit equality has a positive multiplier in a non-negative dependency.
        zeros = np.zeros(multipliers.shape[1])
        cone = LinearConstraints(CooMatrix.from_array(-multipliers.T), zeros, zeros > 0, zeros)
        if not (is_implicit := ~linear_programs.analyse_cone(cone).equality_mask).any():
            break
        is_equality = is_equality | linalg.scatter_rows(is_implicit, is_thin)
    return rows.is_equality, is_redundant


def _find_thin_rows(rows: LinearConstraints, errors: _Errors) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the inequalities whose slack is always small, and a near-feasible point."""
    errors, ones = errors.include_accumulation(), np.ones(rows.matrix.shape[1])
    none = np.zeros(len(rows.rhs), bool)
    # Rows far from the origin have large errors, which do not affect the others.
    margin = errors.compute_bounds(rows._replace(rhs=np.clip(rows.rhs, -1, 1)), ones)
    margin = np.maximum(errors.compute_bounds(rows, ones), margin.max(initial=0.0))
    shrunk = rows._replace(rhs=rows.rhs - 4 * margin * ~rows.is_equality)
    if (found := find_interior_by_newton(shrunk)) is not None:
        is_clear = rows.compute_slack(found[3]) > errors.compute_bounds(rows, abs(found[3]))
        if (is_clear | rows.is_equality).all():
            return none, found[3]
    _check_half_precision(rows, errors)
    # Relaxed equalities slow the linear programs down, so the rows are first tried as they are.
    for scale in (0.0, 1.0, 1e3):
        relaxed = _relax_rows(rows, (scale > 0) * errors.compute_bounds(rows, scale * ones))
        if (point := linear_programs.find_feasible_point(relaxed)) is not None:
            break
    else:
        return none, 0 * ones
    radii = np.maximum(abs(point), 1)
    bounds = errors.compute_bounds(rows, np.maximum(2 * radii, scale))
    is_near = rows.compute_slack(point) <= abs(rows.matrix) @ radii
    # A row with a small multiplier takes many times the error of the others as its slack.
    threshold = np.clip(100 * bounds[is_near].max(initial=0.0), 1e-6, 0.5)
    relaxed = relaxed._replace(rhs=relaxed.compute_slack(point))
    is_candidate = np.pad(is_near & ~rows.is_equality, (0, len(relaxed.rhs) - len(rows.rhs)))
    is_thin = linear_programs.find_thin_rows(relaxed, is_candidate, radii, threshold)
    return is_thin[: len(rows.rhs)], point


def _check_half_precision(rows: LinearConstraints, errors: _Errors) -> None:
    """Raise if half-precision coefficients leave the error of a slack without a bound."""
    is_half = errors.matrix > FLOAT32_EPSILON**0.5
    if is_half.any() and rows._replace(rhs=0 * rows.rhs).find_nonzero_variables().any():
        raise PrecisionError(
            f"The float16 or bfloat16 coefficients of {rows.labels[is_half][0]} are too imprecise "
            "to decide which inequalities are implicit equalities. Compute the constraints in "
            "float32 or float64; converting them afterwards keeps their rounding error."
        )


def _relax_rows(rows: LinearConstraints, margins: np.ndarray) -> LinearConstraints:
    """Add `margins` to the rows. The lower side of each inexact equality is appended."""
    is_split = rows.is_equality & (margins > 0)
    lower = rows.select_rows(is_split)
    return LinearConstraints(
        CooMatrix.stack_rows(rows.matrix, -lower.matrix),
        np.append(rows.rhs + margins, margins[is_split] - lower.rhs),
        np.append(rows.is_equality & ~is_split, ~lower.is_equality),
        np.append(rows.labels, lower.labels),
    )


def _find_dependencies(
    rows: LinearConstraints, errors: _Errors, point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that are combinations of more precise ones, right-hand sides included.

    Returns their indices, and for each the multipliers that combine all the rows to 0 = 0.
    """
    matrix, norms, column_norms = _normalize_matrix(rows.matrix)
    tolerances = np.maximum(2 * errors.matrix**0.75, linalg.RANK_TOLERANCE)
    priorities = errors.relative + EPSILON * (errors.absolute > 0)
    basic, orthogonal, triangular = linalg.select_basic_rows(matrix, priorities, tolerances)
    dependent = np.setdiff1d(np.arange(len(matrix)), basic)
    multipliers = np.zeros((len(dependent), len(matrix)))
    multipliers[:, basic] = -np.linalg.solve(triangular, (matrix[dependent] @ orthogonal).T).T
    multipliers[np.arange(len(dependent)), dependent] = 1.0
    is_significant = abs(multipliers) > np.minimum(abs(multipliers) @ tolerances, 0.1)[:, None]
    multipliers /= norms

    # The gaps are evaluated on the basic rows, where the error of the coefficients cancels.
    step = np.linalg.solve(triangular.T, (rows.compute_slack(point) / norms)[basic])
    point = point + orthogonal @ step / column_norms
    gaps = multipliers @ rows.compute_slack(point)
    multipliers *= is_significant

    def bound_gaps(errors: _Errors, factor: float) -> np.ndarray:
        # A right-hand side may have been computed at a point larger than `point` by `factor`,
        # but the bound must stay far below the size of the terms.
        factor = np.clip(1e-3 / errors.relative.max(initial=EPSILON), 1, factor)
        scales = np.maximum(abs(point), min(factor * abs(point).max(initial=0.0), 1))
        rounding = factor * EPSILON * rows.compute_magnitude(scales)
        return abs(multipliers) @ (errors.compute_bounds(rows, scales) + rounding)

    is_consistent = abs(gaps) <= bound_gaps(errors.include_accumulation(), 100)
    # A positive gap between inequalities is a width, so it must be within a stricter bound.
    signs = np.sign(multipliers[:, ~rows.is_equality] * gaps[:, None])
    is_width = (signs >= 0).all(axis=1) & ((signs > 0).sum(axis=1) > 1)
    is_consistent &= ~is_width | (abs(gaps) <= bound_gaps(errors, 10))
    return dependent[is_consistent], (multipliers * norms)[is_consistent]
