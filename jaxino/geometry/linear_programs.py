"""Linear programs on equilibrated constraints, solved by SciPy's HiGHS."""

from typing import Any, NamedTuple

import numpy as np

from jaxino.errors import PrecisionError
from jaxino.geometry.constraints import CooMatrix, LinearConstraints
from jaxino.geometry.linalg import scatter_rows
from jaxino.utils.deadlines import check_deadline

# HiGHS has absolute tolerances, so a row with a larger right-hand side only adds rounding error.
_INACTIVE_RHS = 1e12
_HIGHS_OPTIONS = {"primal_feasibility_tolerance": 1e-9, "maxiter": 2_000_000}


class ConeAnalysis(NamedTuple):
    """The relative interior of the cone matrix @ r <= 0, with a dual certificate."""

    direction: np.ndarray  # A point r in the relative interior.
    equality_mask: np.ndarray  # The explicit and implicit equalities among the rows.
    multipliers: np.ndarray  # Combine those rows to zero. At least one on each implicit equality.


def find_feasible_point(constraints: LinearConstraints) -> np.ndarray | None:
    """Return the feasible point of minimum 1-norm, or None if HiGHS finds none.

    An arbitrary vertex could lie on very large bounds, where rounding error exceeds small slacks.
    """
    matrix, rhs, is_equality, _ = constraints.select_rows(constraints.rhs < _INACTIVE_RHS)
    count, block = matrix.shape[1], matrix.to_csr()
    result = _solve_program(np.ones(2 * count), [block, -block], rhs, is_equality)
    return result.x[:count] - result.x[count:] if result.success else None


def analyse_cone(constraints: LinearConstraints) -> ConeAnalysis:
    """Maximise sum(t) subject to matrix @ r + t <= 0 and 0 <= t <= 1, with t = 0 in equalities.

    r can be scaled up, so at the optimum each t is zero or one, however narrow the cone.
    """
    cone = constraints._replace(rhs=np.zeros(len(constraints.rhs)))
    count, rows = cone.matrix.shape[1], np.flatnonzero(~cone.is_equality)
    result = _solve_with_slack_variables(cone, rows, np.ones(len(rows)), cost=-1.0, maximum=1.0)
    if not result.success or (abs(result.x[count:] - 0.5) < 0.49).any():
        raise PrecisionError(
            "Some constraints are too nearly parallel to decide whether they imply an equality "
            f"(HiGHS: {result.message}). Write those that must hold exactly as equalities."
        )
    mask = cone.is_equality | scatter_rows(result.x[count:] < 0.5, ~cone.is_equality)
    return ConeAnalysis(result.x[:count], mask, _read_multipliers(result, cone.is_equality) * mask)


def find_thin_rows(
    constraints: LinearConstraints, is_thin: np.ndarray, radii: np.ndarray, threshold: float
) -> np.ndarray:
    """Remove from the mask `is_thin` the rows whose slack reaches `threshold` for |x| <= radii."""
    while len(rows := np.flatnonzero(is_thin)):
        ones = np.ones(len(rows))
        result = _solve_with_slack_variables(constraints, rows, ones, -1.0, threshold, radii)
        if not result.success:
            break
        is_wide = is_thin & (constraints.compute_slack(result.x[: len(radii)]) > 0.9 * threshold)
        if not is_wide.any():
            break
        is_thin = is_thin & ~is_wide
    return is_thin


def minimize_violation(constraints: LinearConstraints) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a point of minimum total violation and a mask of the rows that cause it, or None."""
    is_included = constraints.rhs < _INACTIVE_RHS
    included = constraints.select_rows(is_included)
    rows, signs = _split_equalities(included)
    result = _solve_with_slack_variables(included, rows, -signs, cost=1.0, maximum=np.inf)
    if not result.success:
        return None
    is_binding = (result.fun > 0) & (abs(_read_multipliers(result, included.is_equality)) > 1e-13)
    return result.x[: included.matrix.shape[1]], scatter_rows(is_binding, is_included)


def find_farkas_certificate(constraints: LinearConstraints) -> np.ndarray | None:
    """Return multipliers that combine the rows to 0 <= -1, or None.

    They are a vertex solution, so their support is an irreducible infeasible subsystem.
    """
    matrix, rhs, _, _ = constraints
    rows, signs = _split_equalities(constraints)
    augmented = CooMatrix.stack_rows(matrix.T, CooMatrix.from_array(rhs[None])).to_csr()
    target = np.append(np.zeros(matrix.shape[1]), -1.0)
    block = augmented[:, rows] * signs
    result = _solve_program(np.ones(len(rows)), [block], target, np.ones(len(target), bool))
    if not result.success:
        return None
    multipliers = np.bincount(rows, signs * result.x, len(rhs))
    return multipliers * (abs(multipliers) > 1e-12 * abs(multipliers).max())


def _split_equalities(constraints: LinearConstraints) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and signs that write each equality as two inequalities."""
    upper = np.flatnonzero(constraints.rhs < _INACTIVE_RHS)
    lower = np.flatnonzero(constraints.is_equality)
    return np.concatenate([upper, lower]), np.repeat([1.0, -1.0], [len(upper), len(lower)])


def _solve_with_slack_variables(
    constraints: LinearConstraints,
    rows: np.ndarray,
    signs: np.ndarray,
    cost: float,
    maximum: float,
    radii: Any = np.inf,
) -> Any:
    """Minimise cost * sum(t) for |x| <= radii and 0 <= t <= maximum. `rows` gain signs * t."""
    matrix, rhs, is_equality, _ = constraints
    slack_columns = CooMatrix(rows, np.arange(len(rows)), signs, (len(rhs), len(rows)))
    blocks, sizes = [matrix.to_csr(), slack_columns.to_csr()], [matrix.shape[1], len(rows)]
    bounds = np.repeat([[-np.inf, np.inf], [0, maximum]], sizes, axis=0)
    bounds[: sizes[0]] = np.outer(radii, [-1, 1])
    return _solve_program(np.repeat([0.0, cost], sizes), blocks, rhs, is_equality, bounds)


def _solve_program(
    cost: np.ndarray, blocks: list, rhs: np.ndarray, is_equality: Any, bounds: Any = (0, None)
) -> Any:
    """Call `linprog` on the constraint matrix whose column blocks are `blocks`."""
    from scipy import optimize, sparse

    matrix = sparse.hstack(blocks, format="csr")
    rows = matrix[~is_equality], rhs[~is_equality], matrix[is_equality], rhs[is_equality]
    # Presolve is fast, but on nearly degenerate programs it can fail or wrongly find no solution.
    for presolve in (True, False):
        options = _HIGHS_OPTIONS | {"presolve": presolve, "time_limit": check_deadline()}
        if (result := optimize.linprog(cost, *rows, bounds, "highs-ds", options=options)).success:
            return result
    check_deadline()  # A timeout must not be mistaken for infeasibility.
    return result


def _read_multipliers(result: Any, is_equality: np.ndarray) -> np.ndarray:
    multipliers = scatter_rows(-result.eqlin.marginals, is_equality)
    multipliers[~is_equality] = -result.ineqlin.marginals
    return multipliers
