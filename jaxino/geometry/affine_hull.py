"""The affine hull of linear constraints, and a point in their relative interior.

A strictly feasible point proves that no inequality is an implicit equality, and Newton's method
usually finds one. Otherwise linear programs find a feasible point and the implicit equalities.
Their solution is verified in full precision. If it is an artefact of HiGHS's tolerance, iterative
refinement solves them again on the rescaled residual.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxino.errors import InfeasibleError, JaxinoError, PrecisionError
from jaxino.geometry import linear_programs
from jaxino.geometry.constraints import EPSILON, LinearConstraints
from jaxino.geometry.linalg import NullSpace, compute_null_space, scatter_rows
from jaxino.geometry.linear_programs import ConeAnalysis
from jaxino.geometry.sparse_linalg import compute_sparse_null_space
from jaxino.utils.deadlines import check_deadline

_MAX_REFINEMENTS = 6
_MAX_NEWTON_STEPS = 40
# Large problems with equalities are mostly flux models, whose implicit equalities need the LPs.
_MAX_NEWTON_VARIABLES = 250
_MAX_ROWS_LISTED = 30

# The last four fields of `AffineHull`.
type _RelativeInterior = tuple[LinearConstraints, LinearConstraints, NullSpace, np.ndarray]


class AffineHull(NamedTuple):
    """A non-empty polytope in scaled variables z, with x[nonzero_mask] = column_scales * z."""

    nonzero_mask: np.ndarray  # False for the variables x that are fixed at zero.
    column_scales: np.ndarray
    inequalities: LinearConstraints  # Those whose slack is not constant on the polytope.
    equalities: LinearConstraints  # Explicit and implicit.
    null_space: NullSpace  # Of `equalities`.
    point: np.ndarray  # Satisfies `equalities`, and `inequalities` strictly.

    def unscale_variables(self, array: np.ndarray) -> np.ndarray:
        """Map a point, or a matrix whose columns are directions, from z to x."""
        return scatter_rows((array.T * self.column_scales).T, self.nonzero_mask)

    def project_point(self, point: np.ndarray) -> np.ndarray:
        """Project `point` onto the equalities, unless that would violate an inequality."""
        projected = point + self.null_space.solve_rows(self.equalities.compute_slack(point))
        projected = np.where(self.null_space.free_mask, projected, point)
        return projected if self.inequalities.is_interior(projected) else point

    def project_basis(self, basis: np.ndarray) -> np.ndarray:
        projected = basis - self.null_space.solve_rows(self.equalities.matrix @ basis)
        return projected * self.null_space.free_mask[:, None]


def find_affine_hull(constraints: LinearConstraints, is_sparse: bool = False) -> AffineHull:
    """Raise `InfeasibleError` for an empty polytope, and `PrecisionError` for one too thin."""
    if (is_infeasible := constraints.rhs == -np.inf).any():
        raise _build_infeasible_error(constraints.labels[is_infeasible][:1])
    scaled, column_scales, _ = constraints.compute_equilibration()
    nonzero_mask = scaled.find_nonzero_variables()
    reduced = scaled.select_columns(nonzero_mask)
    is_empty = reduced.matrix.count_row_entries() == 0
    if reduced.compute_violation(reduced.rhs)[is_empty].any():
        raise _diagnose_infeasibility(scaled, np.zeros(len(nonzero_mask)))
    reduced = reduced.select_rows(~is_empty)
    found = None if is_sparse else find_interior_by_newton(reduced)
    factorize = compute_sparse_null_space if is_sparse else compute_null_space
    found = found or _find_interior_by_lp(reduced, scaled, nonzero_mask, factorize)
    return AffineHull(nonzero_mask, column_scales[nonzero_mask], *found)


def build_precision_error(labels: np.ndarray) -> PrecisionError:
    location = f" at {_format_labels(labels)}" if len(labels) else ""
    return PrecisionError(
        f"The set, or the density on it, is too thin for float64 to resolve{location}. If these "
        "constraints are meant to hold exactly, write them as equalities. Otherwise relax them, "
        "reduce very large bounds, or shift the variables so that the set lies nearer the origin."
    )


def find_interior_by_newton(constraints: LinearConstraints) -> _RelativeInterior | None:
    """Run infeasible-start Newton for the analytic centre until the point is strictly feasible."""
    is_equality, num_variables = constraints.is_equality, constraints.matrix.shape[1]
    if is_equality.any() and num_variables > _MAX_NEWTON_VARIABLES:
        return None
    equalities, inequalities = map(constraints.select_rows, (is_equality, ~is_equality))
    null_space = compute_null_space(equalities.matrix)
    point = _solve_equalities(equalities, null_space, np.zeros(num_variables), 10 * EPSILON)
    rows, is_varying = null_space.restrict_rows(inequalities.matrix)
    if point is None or (inequalities.compute_slack(point)[~is_varying] < 0).any():
        return None
    inequalities, rows = inequalities.select_rows(is_varying), rows[is_varying]
    slack, magnitude = inequalities.compute_slack(point), inequalities.compute_magnitude(point)
    slack_variables = np.where(slack > 1e-9 * magnitude, slack, np.maximum(-slack, 1.0))
    for _ in range(_MAX_NEWTON_STEPS):
        check_deadline()
        projection_error = 1e-9 * abs(point).max() if is_equality.any() else 0.0
        if (slack > 1e-13 * inequalities.compute_magnitude(point) + projection_error).all():
            return inequalities, equalities, null_space, point
        scaled_rows = rows / slack_variables[:, None]
        hessian = scaled_rows.T @ scaled_rows
        # The ridge term makes the step zero in directions that no inequality constrains.
        hessian += np.diag(1e-14 * hessian.diagonal() + 1e-200)
        try:
            step = np.linalg.solve(hessian, scaled_rows.T @ (slack / slack_variables - 2))
        except np.linalg.LinAlgError:
            break
        slack_step = slack - slack_variables - rows @ step
        step_size = 0.9 / max((-slack_step / slack_variables).max(), 0.9)
        if not step_size > 1e-12:
            break
        point = point + step_size * (null_space.basis @ step)
        slack_variables += step_size * slack_step
        slack = inequalities.compute_slack(point)
    return None


def _find_interior_by_lp(
    constraints: LinearConstraints,
    unreduced: LinearConstraints,
    nonzero_mask: np.ndarray,
    factorize: Callable,
) -> _RelativeInterior:
    """Solve linear programs with iterative refinement. Errors cite the rows of `unreduced`."""
    point = np.zeros(constraints.matrix.shape[1])
    scale = constraints.compute_violation(constraints.rhs).max(initial=0.0)
    for _ in range(_MAX_REFINEMENTS):
        if scale > 0:
            residual = _compute_residual(constraints, point) / scale
            step = linear_programs.find_feasible_point(constraints._replace(rhs=residual))
            if step is None:
                raise _diagnose_infeasibility(unreduced, scatter_rows(point, nonzero_mask))
            point = point + scale * step
        residual = _compute_residual(constraints, point)
        is_active = constraints.is_equality | (residual <= 1e-8 * scale)
        cone = linear_programs.analyse_cone(constraints.select_rows(is_active))
        if found := _verify_interior(constraints, point, is_active, cone, factorize):
            return found
        scale = abs(residual[is_active]).max(initial=0.0)
        if scale == 0:
            break
    is_implicit = scatter_rows(cone.equality_mask, is_active) & ~constraints.is_equality
    raise build_precision_error(constraints.labels[is_implicit if is_implicit.any() else is_active])


def _verify_interior(
    constraints: LinearConstraints,
    start: np.ndarray,
    is_active: np.ndarray,
    cone: ConeAnalysis,
    factorize: Callable,
) -> _RelativeInterior | None:
    """Step along `cone.direction`, halfway to the next inequality. None if a check fails."""
    equality_mask = scatter_rows(cone.equality_mask, is_active)
    equalities, inequalities = map(constraints.select_rows, (equality_mask, ~equality_mask))
    null_space = factorize(equalities.matrix)
    if not _is_certificate_valid(equalities, null_space, cone.multipliers[cone.equality_mask]):
        return None
    equalities = equalities._replace(is_equality=np.ones_like(equalities.is_equality))
    if (point := _solve_equalities(equalities, null_space, start, 1e-12)) is None:
        return None
    direction = null_space.project_vector(cone.direction)
    slack, velocity = constraints.compute_slack(point), constraints.matrix @ direction
    is_blocking, max_step = ~is_active & (velocity > 0), 2 * abs(point).max(initial=1.0)
    step_size = (slack[is_blocking] / velocity[is_blocking]).min(initial=max_step) / 2
    point = point + step_size * direction
    if not inequalities.is_interior(point):
        return None
    _, is_varying = null_space.restrict_rows(inequalities.matrix)
    return inequalities.select_rows(is_varying), equalities, null_space, point


def _is_certificate_valid(
    constraints: LinearConstraints, null_space: NullSpace, multipliers: np.ndarray
) -> bool:
    """Verify in full precision that the inequalities in `constraints` are implicit equalities.

    `multipliers` sum the slacks to a constant, which bounds each of them and must be zero.
    """
    if constraints.is_equality.all():
        return True
    columns = constraints.matrix.T
    multipliers = multipliers - null_space.solve_columns(columns @ multipliers)
    support = abs(multipliers) > 1e-9
    # HiGHS treats rows at an angle below its tolerance as parallel. The projection above then
    # either shrinks the multipliers or fails to cancel the rows.
    magnitude = (abs(columns) @ abs(multipliers)).max()
    tolerance = min(4 * EPSILON * support.sum() ** 2, 1e-11) * magnitude
    return bool(
        multipliers[~constraints.is_equality].min() >= 0.5
        and abs(columns @ multipliers).max() <= tolerance
        and _compute_relative_gap(multipliers * support, constraints.rhs) == 0
    )


def _solve_equalities(
    equalities: LinearConstraints, null_space: NullSpace, point: np.ndarray, tolerance: float
) -> np.ndarray | None:
    """Project `point` onto `equalities`. None if a relative residual exceeds `tolerance`."""
    # The second pass removes the rounding error of the first.
    for _ in range(2):
        point = point + null_space.solve_rows(equalities.compute_slack(point))
    # Blocked fluxes must be exactly zero, not rounding error of either sign.
    error = 10 * EPSILON * null_space.propagate_errors(equalities.compute_magnitude(point))
    point[~null_space.free_mask & (abs(point) <= error + 1e-25 * abs(point).max(initial=0.0))] = 0.0
    # A variable that a singleton row fixes must have exactly the value given there.
    entry_counts = equalities.matrix.count_row_entries()
    singletons, rhs, _, _ = equalities.select_rows(entry_counts == 1)
    point[singletons.columns] = rhs[singletons.rows] / singletons.values
    # Variables that should be zero carry rounding error from the largest ones.
    absolute_tolerance = 100 * EPSILON * abs(point).max(initial=0.0) * (entry_counts > 1)
    max_residual = tolerance * equalities.compute_magnitude(point) + absolute_tolerance
    return point if (abs(equalities.compute_slack(point)) <= max_residual).all() else None


def _compute_residual(constraints: LinearConstraints, point: np.ndarray) -> np.ndarray:
    """Return the slacks at `point`, with those within rounding error set to zero."""
    slack = constraints.compute_slack(point)
    return np.where(abs(slack) > 2 * EPSILON * constraints.compute_magnitude(point), slack, 0.0)


def _compute_relative_gap(multipliers: np.ndarray, rhs: np.ndarray) -> float:
    """Return multipliers @ rhs relative to its absolute terms, or zero within rounding error.

    Two rows must agree to the last bits, as 0.1 + 0.2 and 0.3 do. With many rows, a right-hand
    side is usually computed, like the optimum of a flux model, and carries more error.
    """
    magnitude = abs(multipliers) @ abs(rhs)
    gap = float(multipliers @ rhs / magnitude) if magnitude > 0 else 0.0
    return gap if abs(gap) > min(EPSILON * np.count_nonzero(multipliers) ** 2 / 2, 1e-12) else 0.0


def _diagnose_infeasibility(constraints: LinearConstraints, point: np.ndarray) -> JaxinoError:
    """Build the error for constraints that HiGHS could not satisfy from `point`."""
    is_reported = constraints.compute_violation(_compute_residual(constraints, point)) > 0
    # An infeasibility far below the maximum violation is detected only after refinement.
    for _ in range(_MAX_REFINEMENTS):
        rescaled, scale = _rescale_residual(constraints, point)
        if (solution := linear_programs.minimize_violation(rescaled)) is None:
            break
        step, is_binding = solution
        point = point + step * scale
        if not is_binding.any():
            continue
        is_reported, subsystem = is_binding, constraints.select_rows(is_binding)
        farkas = linear_programs.find_farkas_certificate(_rescale_residual(subsystem, point)[0])
        if farkas is not None and (gap := _compute_relative_gap(farkas, subsystem.rhs)) < 0:
            return _describe_subsystem(subsystem.select_rows(farkas != 0), constraints, -gap)
    return build_precision_error(constraints.labels[is_reported])


def _rescale_residual(
    constraints: LinearConstraints, point: np.ndarray
) -> tuple[LinearConstraints, float]:
    """Return the constraints on (x - point) / scale, and `scale`, their maximum violation."""
    residual = _compute_residual(constraints, point)
    scale = constraints.compute_violation(residual).max()
    return constraints._replace(rhs=residual / (scale or 1.0)), scale


def _describe_subsystem(
    subsystem: LinearConstraints, constraints: LinearConstraints, relative_gap: float
) -> InfeasibleError:
    """List the likeliest causes first: a non-zero rhs, then bounds on variables in few rows."""
    matrix, rhs, is_equality, labels = subsystem
    row_counts = matrix.sum_by_row(constraints.matrix.T.count_row_entries()[matrix.columns])
    is_balance = is_equality & (rhs == 0) & (matrix.count_row_entries() > 1)
    order = np.lexsort((row_counts * (rhs == 0), is_balance, rhs == 0))
    if is_balance.sum() < 4:
        return _build_infeasible_error(labels[order], relative_gap)
    condition = f", given {is_balance.sum()} equalities with a right-hand side of zero"
    return _build_infeasible_error(labels[order][~is_balance[order]], relative_gap, condition)


def _build_infeasible_error(
    labels: np.ndarray, relative_gap: float = 1.0, condition: str = ""
) -> InfeasibleError:
    together, pronoun = (" together", "one") if len(labels) > 1 else ("", "it")
    message = (
        f"No point satisfies the constraints: {_format_labels(labels)} cannot hold{together}"
        f"{condition}. Relax or remove {pronoun}."
    )
    if relative_gap < 1e-6:
        message += f" The relative violation is only {relative_gap:.0e}; check for a rounded bound."
    return InfeasibleError(message, labels.tolist())


def _format_labels(labels: np.ndarray) -> str:
    omitted = len(labels) - _MAX_ROWS_LISTED
    return ", ".join(labels[:_MAX_ROWS_LISTED]) + (f" and {omitted} more" if omitted > 0 else "")
