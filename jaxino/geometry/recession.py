"""Recession directions, along which a density on a polytope does not decay."""

import numpy as np

from jaxino.geometry import linalg, linear_programs
from jaxino.geometry.affine_hull import AffineHull
from jaxino.geometry.barrier import find_step_size
from jaxino.geometry.constraints import EPSILON, CooMatrix, LinearConstraints
from jaxino.geometry.precision import estimate_row_errors, is_short_decimal
from jaxino.geometry.sparse_linalg import SparseNullSpace, compute_sparse_null_space
from jaxino.utils.algebra import AffineTransform, QuadraticForm

_MAX_NEWTON_STEPS = 30


def find_recession_direction(hull: AffineHull, potential: QuadraticForm) -> np.ndarray | None:
    """Return a ray of the polytope along which V does not increase, or None, in scaled variables.

    exp(-V) is integrable exactly when there is none. On such a ray the rows of `precision_factor`
    act as equalities, and `linear_term` as an inequality.
    """
    matrix = CooMatrix.stack_rows(
        hull.inequalities.matrix,
        CooMatrix.from_array(potential.linear_term[None]),
        hull.equalities.matrix,
        CooMatrix.from_array(potential.precision_factor),
    )
    rows = np.arange(matrix.shape[0])
    cone = LinearConstraints(matrix, np.zeros(len(rows)), rows > len(hull.inequalities.rhs), rows)
    nonzero_mask = cone.find_nonzero_variables()
    if not nonzero_mask.any():
        return None
    cone = cone.select_columns(nonzero_mask)
    cone = cone.select_rows(cone.matrix.count_row_entries() > 0)
    is_sparse = isinstance(hull.null_space, SparseNullSpace)
    cone, column_scales, _ = cone.compute_equilibration()
    if (ray := (_find_sparse_ray if is_sparse else _find_ray)(cone)) is None:
        return None
    ray = np.where(abs(ray) > 1e-10 * abs(ray).max(), ray, 0.0)
    return linalg.scatter_rows(ray * column_scales, nonzero_mask)


def find_inexact_direction(
    constraints: LinearConstraints,
    epsilons: np.ndarray,
    potential: QuadraticForm,
    ellipsoid: AffineTransform,
) -> np.ndarray | None:
    """Return a direction that only the rounding error of the coefficients bounds, or None.

    Such a set is very long, so the centre or the major axis of its `ellipsoid` points that way.
    The variables are the original ones, because equilibration magnifies an entry like sin(pi).
    """
    factor, _, linear_term = potential
    if factor.any(axis=0).all():  # V is quadratic in every variable
        return None
    matrix, epsilons = constraints.matrix, epsilons[:, 0]
    scales = matrix.select_rows(epsilons > 0).T.compute_row_maxima()  # Bounds have no epsilon.
    scales[scales == 0] = 1.0
    norms = abs(matrix) @ (1 / scales)
    is_literal = is_short_decimal(matrix.values, 3, epsilons[matrix.rows].clip(EPSILON))
    errors = estimate_row_errors(matrix, epsilons).clip(
        EPSILON * matrix.sum_by_row(~is_literal).clip(0, 1)
    )
    errors = 2 * errors**0.875
    # A small literal, such as 1e-7, is intended.
    is_small = abs(matrix.values) / scales[matrix.columns] < (errors * norms)[matrix.rows]
    errors[matrix.rows[is_small & is_literal]] = 0.0

    centre, basis = ellipsoid.shift, ellipsoid.basis
    axis = (
        basis @ linalg.normalize_rows(basis)[0][(linalg.compute_row_norms(basis) * scales).argmax()]
    )
    for direction in (axis, -axis, centre):
        lengths = abs(direction) * scales
        rates = constraints.compute_violation(-(matrix @ direction))
        limits = norms * lengths.max()
        tolerance = errors[abs(matrix @ direction) < errors * limits].max(initial=0.0)
        ray = direction * (lengths > tolerance * lengths.max())
        is_flat = linear_term @ ray <= tolerance * (abs(linear_term) @ abs(ray))
        is_flat &= not factor[:, ray != 0].any()
        if tolerance and is_flat and (rates <= tolerance * limits).all():
            return ray
    return None


def _find_ray(cone: LinearConstraints) -> np.ndarray | None:
    null_space = linalg.compute_null_space(cone.matrix.select_rows(cone.is_equality))
    if null_space.basis.shape[1] == 0:
        return None
    rows, is_varying = null_space.restrict_rows(cone.matrix.select_rows(~cone.is_equality))
    rows, _ = linalg.normalize_rows(rows[is_varying])
    lines = null_space.basis @ _compute_lineality_space(rows)
    if lines.shape[1] > 0:
        # The line nearest to a coordinate axis is the easiest to read in an error message.
        return lines @ lines[np.round(linalg.compute_row_norms(lines), 9).argmax()]
    # The cone is a point exactly when rows @ z <= 1 is bounded. That is so exactly when its
    # barrier has a minimum, which a Newton decrement below one proves.
    slack = np.ones(len(rows))
    for _ in range(_MAX_NEWTON_STEPS):
        scaled_rows = rows / slack[:, None]
        factor, condition = linalg.compute_whitening_factor(scaled_rows)
        if condition > 1e6 or slack.max() > 1e6:
            break
        gradient = scaled_rows.sum(axis=0) @ factor
        if gradient @ gradient < 0.25:
            return None
        step = -factor @ gradient
        velocity = scaled_rows @ step
        if velocity.max() <= 0:
            return null_space.basis @ step
        slack = slack * (1 - find_step_size(velocity, np.ones(len(rows))) * velocity)
    analysis = linear_programs.analyse_cone(cone)
    return None if analysis.equality_mask.all() else analysis.direction


def _find_sparse_ray(cone: LinearConstraints) -> np.ndarray | None:
    if not (analysis := linear_programs.analyse_cone(cone)).equality_mask.all():
        return analysis.direction
    is_bound = cone.matrix.count_row_entries() == 1  # every row is now known to be an equality
    is_free = cone.matrix.select_rows(is_bound).T.count_row_entries() == 0
    if not is_free.any():
        return None
    lines = compute_sparse_null_space(cone.select_columns(is_free).matrix)
    nearest_axis = np.eye(1, is_free.sum(), linalg.compute_row_norms(lines.basis).argmax())[0]
    return (
        linalg.scatter_rows(lines.project_vector(nearest_axis), is_free)
        if lines.dimension
        else None
    )


def _compute_lineality_space(rows: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the directions r with rows @ r = 0."""
    if len(rows) == 0:
        return np.eye(rows.shape[1])
    triangular = np.linalg.qr(rows, mode="r")
    singular_values = np.linalg.svd(triangular, compute_uv=False)
    rank = int((singular_values > 1e-14 * singular_values[0]).sum())
    return np.linalg.svd(triangular)[2][rank:].T if rank < rows.shape[1] else np.zeros((rank, 0))
