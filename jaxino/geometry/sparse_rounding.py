"""Centre and round a large sparse polytope in its own variables, without a null-space basis.

With a slack variable for each general inequality, every inequality is a bound. The Hessian of the
log barrier is then diagonal, so a Newton step is one sparse factorisation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxino.errors import InputError
from jaxino.geometry.affine_hull import AffineHull
from jaxino.geometry.barrier import MIN_WEIGHT, find_step_size
from jaxino.geometry.constraints import CooMatrix
from jaxino.geometry.linalg import compute_row_norms, normalize_rows, scatter_rows
from jaxino.geometry.polytope import Polytope
from jaxino.geometry.recession import find_inexact_direction, find_recession_direction
from jaxino.geometry.rounding import (
    build_improper_error,
    check_resolution,
    scale_quadratic,
    validate_quadratic,
)
from jaxino.geometry.sparse_linalg import SKETCH_SIZE, Projector, compute_sparse_null_space
from jaxino.utils.algebra import AffineTransform, QuadraticForm
from jaxino.utils.deadlines import check_deadline

MAX_DISTINCT_VARIABLES = 20_000  # their Gram matrix takes 3.2 GB in float64
_REWEIGHTING_COUNT = 3
_MAX_NEWTON_STEPS = 100  # for each set of weights
_LEVERAGE_SKETCH_SIZE, _CURVATURE_PROBES = 64, 8
_MAX_SCALE_RATIO = 30  # of a variable's scale to its standard deviation
_PROPORTIONAL_TOLERANCE = 1e-8

type Gradient = Callable[[np.ndarray], np.ndarray]  # maps rows of points to rows


class SparseVariables(NamedTuple):
    """The user's variables and then the slack variables: x = shift + coefficients * u[groups].

    Attributes:
        scales: The inverse square root of the diagonal Hessian. They are 0 for a fixed variable.
        equations: A CSR matrix of independent rows, which x - shift must satisfy.
    """

    shift: np.ndarray
    coefficients: np.ndarray
    scales: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    groups: np.ndarray
    equations: Any

    def build_projection(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return the map from rows u to variables that satisfy the constraints in float64."""
        projector = Projector(self.equations, self.scales)
        ratios = np.divide(
            self.coefficients, self.scales, where=self.scales > 0, out=0 * self.scales
        )

        def project_rows(points: np.ndarray) -> np.ndarray:
            changes = projector.project_columns((points[:, self.groups] * ratios).T).T * self.scales
            # The projection moves a point by rounding error. If that crosses a bound, retreat.
            limits = np.where(changes > 0, self.upper, self.lower) - self.shift
            gauges = np.divide(changes, limits, where=changes != 0, out=0 * changes).max(1)
            return np.clip(
                self.shift + changes / np.maximum(gauges, 1)[:, None], self.lower, self.upper
            )

        return project_rows


class RoundedSparsePolytope(NamedTuple):
    """The set of u in the range of `correlations` with offsets - widths <= u <= offsets.

    Proportional variables share a coordinate of u, whose standard deviation is about 1.

    Attributes:
        leverages: correlations @ diag(leverages) is the projection onto that range.
    """

    variables: SparseVariables
    correlations: np.ndarray
    leverages: np.ndarray
    offsets: np.ndarray
    widths: np.ndarray


class _StandardForm(NamedTuple):
    """equations @ y = rhs and lower <= y <= upper: the hull's free variables, and then slacks."""

    equations: Any
    rhs: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray


def _build_standard_form(hull: AffineHull) -> _StandardForm:
    from scipy import sparse

    is_free, fixed_part = hull.null_space.free_mask, hull.point * ~hull.null_space.free_mask
    inequalities, equalities = (
        rows._replace(rhs=rows.compute_slack(fixed_part)).select_columns(is_free)
        for rows in (hull.inequalities, hull.equalities)
    )
    is_bound = inequalities.matrix.count_row_entries() == 1
    (bounds, rhs, *_), general = map(inequalities.select_rows, (is_bound, ~is_bound))
    start = np.append(hull.point[is_free], general.compute_slack(hull.point[is_free]))
    lower = np.where(np.arange(len(start)) < is_free.sum(), -np.inf, 0)
    upper, limits = np.full(len(start), np.inf), rhs[bounds.rows] / bounds.values
    np.minimum.at(upper, bounds.columns, np.where(bounds.values > 0, limits, np.inf))
    np.maximum.at(lower, bounds.columns, np.where(bounds.values < 0, limits, -np.inf))
    equalities = equalities.select_rows(equalities.matrix.count_row_entries() > 0)
    equalities = equalities.select_rows(compute_sparse_null_space(equalities.matrix).is_independent)
    blocks = (
        [equalities.matrix.to_csr(), None],
        [general.matrix.to_csr(), sparse.eye_array(len(general.rhs))],
    )
    equations = sparse.block_array(blocks, format="csr")
    return _StandardForm(equations, np.append(equalities.rhs, general.rhs), lower, upper, start)


def _estimate_curvatures(gradient: Gradient, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the diagonal of V's Hessian, by differences. It is exact for a separable quadratic."""
    changes = steps * np.random.default_rng(0).choice([-1, 1], (_CURVATURE_PROBES, len(point)))
    forward, backward = np.split(gradient(point + np.vstack([changes, -changes])), 2)
    return np.maximum(np.mean((forward - backward) / (2 * changes), 0), 0)


def _find_centre(
    form: _StandardForm, gradient: Gradient
) -> tuple[np.ndarray, np.ndarray, Projector, np.ndarray]:
    """Minimise V plus the log barrier, reweighted by leverage scores as in `barrier.find_centre`.

    Return the centre, the scales, their projector, and random whitened directions.
    """
    (equations, rhs, lower, upper, point), generator = form, np.random.default_rng(0)
    weights, max_scales = np.ones((2, len(point))), np.inf
    for reweighting in range(_REWEIGHTING_COUNT + 1):
        # A bound that is still near after the first pass would lose its weight, and stay near.
        is_last = reweighting == _REWEIGHTING_COUNT
        tolerance = 0.05 if is_last else 10 if reweighting else 0.5
        for _ in range(_MAX_NEWTON_STEPS):
            slacks = np.stack([point - lower, upper - point])
            extent = max(
                abs(point).max(), slacks.min(0).max(where=slacks.min(0) < np.inf, initial=0)
            )
            limits = np.minimum(max_scales, 100 * extent)
            curvatures = _estimate_curvatures(
                gradient, point, np.minimum(slacks.min(0), limits / 100) / 3
            )
            scales = ((weights / slacks**2).sum(0) + curvatures + limits**-2.0) ** -0.5
            projector, [slope] = Projector(equations, scales), gradient(point[None])
            corrected = point + scales * projector.solve_rows(rhs - equations @ point)
            if ((corrected > lower) & (corrected < upper)).all():
                point, slacks = corrected, np.stack([corrected - lower, upper - corrected])
            total = slope + np.diff(weights / slacks, axis=0)[0]
            whitened = projector.project_columns(projector.project_columns(-scales * total))
            if (decrement := whitened @ whitened) < tolerance:
                break
            step = scales * whitened
            velocities = (np.stack([-step, step]) / slacks).ravel()
            fraction = 0.5 / max(velocities.max(), decrement**0.5)
            curvature = (gradient((point + fraction * step)[None])[0] - slope) @ step / fraction
            point = point + step * find_step_size(
                velocities, weights.ravel(), slope @ step, max(curvature, 0)
            )
        sketch = generator.standard_normal(
            (len(point), SKETCH_SIZE if is_last else _LEVERAGE_SKETCH_SIZE)
        )
        directions = projector.project_columns(sketch / sketch.shape[1] ** 0.5)
        deviations = scales * compute_row_norms(directions)
        weights = np.maximum(weights * (deviations / slacks) ** 2, MIN_WEIGHT)
        # Far larger scales would change the ellipsoid little, and cost the projector its digits.
        max_scales = _MAX_SCALE_RATIO * deviations
    return point, scales, projector, projector.project_columns(directions)


def _group_variables(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each variable's group of proportional ones, and its entry in their unit vector."""
    rows, norms = normalize_rows(directions)
    signs = np.where(rows[:, 0] < 0, -1, 1)
    rows, groups = rows * signs[:, None], np.empty(len(rows), np.int32)
    order = np.argsort(rows[:, 1])
    is_new = compute_row_norms(np.diff(rows[order], axis=0)) > _PROPORTIONAL_TOLERANCE
    groups[order] = np.append(0, np.cumsum(is_new))
    return groups, signs * norms / np.sqrt(np.bincount(groups, norms**2))[groups]


def _build_projection_matrix(projector: Projector, embedding: Any, dimension: int) -> np.ndarray:
    """Return the projection in the groups' coordinates, from its range or from its kernel."""
    from scipy.linalg import qr

    size = embedding.shape[1]
    is_kernel = size - dimension < dimension
    sketch = np.random.default_rng(0).standard_normal((size, min(dimension, size - dimension)))
    for columns in np.array_split(sketch, sketch.shape[1] // 256 + 1, 1):
        projected = embedding.T @ projector.project_columns(embedding @ columns)
        columns[:] = columns - projected if is_kernel else projected
    orthogonal = qr(sketch, overwrite_a=True, mode="economic", check_finite=False)[0]
    check_deadline()
    matrix = orthogonal @ orthogonal.T
    if is_kernel:
        matrix *= -1
        matrix[np.diag_indices(size)] += 1
    return matrix


def round_sparse_polytope(
    polytope: Polytope, quadratic: QuadraticForm | None, gradient: Gradient | None
) -> RoundedSparsePolytope:
    """As `round_polytope`, for a V that is `quadratic`, or else has this `gradient`, or is 0."""
    hull, quadratic = (
        polytope.find_hull(True),
        validate_quadratic(quadratic, polytope.num_variables),
    )
    if (ray := find_recession_direction(hull, scale_quadratic(hull, quadratic))) is not None:
        raise build_improper_error(polytope, hull.unscale_variables(ray), quadratic, False)
    form, is_free = _build_standard_form(hull), hull.null_space.free_mask
    free_count, slack_count = is_free.sum(), len(form.start) - is_free.sum()
    # Where the standard form's variables are among the user's and the slacks, and their units.
    mask = np.append(scatter_rows(is_free, hull.nonzero_mask), np.ones(slack_count, bool))
    units = np.append(hull.column_scales[is_free], np.ones(slack_count))
    # A fixed variable may miss its bound by the rounding error of the data.
    fixed = np.clip(hull.unscale_variables(hull.point), *polytope.get_bounds())
    fixed = np.pad(fixed, (0, slack_count)) * ~mask

    def compute_gradients(points: np.ndarray) -> np.ndarray:
        variables = (fixed + scatter_rows((points * units).T, mask).T)[:, : polytope.num_variables]
        factor, centre, linear_term = quadratic
        rows = (
            gradient(variables)
            if gradient
            else (variables - centre) @ factor.T @ factor + linear_term
        )
        return np.pad(rows, ((0, 0), (0, slack_count)))[:, mask] * units

    centre, scales, projector, directions = _find_centre(form, compute_gradients)
    point = np.where(is_free, scatter_rows(centre[:free_count], is_free), hull.point)
    sketch = scatter_rows((scales[:, None] * directions)[:free_count], is_free)
    ellipsoid = AffineTransform(*map(hull.unscale_variables, (point, sketch)))
    if (
        ray := find_inexact_direction(*polytope.build_constraints(), quadratic, ellipsoid)
    ) is not None:
        raise build_improper_error(polytope, ray, quadratic, True)
    check_resolution(polytope, hull, point, compute_row_norms(sketch))

    groups, entries = _group_variables(directions)
    if (size := groups.max() + 1) > MAX_DISTINCT_VARIABLES:
        raise InputError(
            f"The polytope has {size:,} distinct variables and slacks that are not fixed, "
            f"and the limit is {MAX_DISTINCT_VARIABLES:,}. Sample its independent parts separately."
        )
    embedding = CooMatrix(np.arange(len(groups)), groups, entries, (len(groups), size)).to_csr()
    matrix = _build_projection_matrix(projector, embedding, hull.null_space.dimension)
    leverages = matrix.diagonal().copy()
    coefficients = scales * entries * np.sqrt(leverages)[groups]
    limits = np.sort((np.stack([form.lower, form.upper]) - centre) / coefficients, 0)
    low, high = np.full((2, size), np.inf)
    np.minimum.at(low, groups, -limits[0])
    np.minimum.at(high, groups, limits[1])
    signs = np.where(
        high <= low, 1, -1
    )  # the nearer bound is the upper one, which keeps its digits
    matrix *= signs / np.sqrt(leverages)
    matrix *= (signs / np.sqrt(leverages))[:, None]

    columns = centre, coefficients * signs[groups], scales, form.lower, form.upper
    shift, coefficients, scales, lower, upper = (scatter_rows(a * units, mask) for a in columns)
    equations = CooMatrix.from_array(form.equations / units)
    equations = CooMatrix(
        equations.rows,
        np.flatnonzero(mask)[equations.columns],
        equations.values,
        (len(form.rhs), len(mask)),
    )
    table = shift + fixed, coefficients, scales, lower + fixed, upper + fixed
    variables = SparseVariables(*table, scatter_rows(groups, mask), equations.to_csr())
    return RoundedSparsePolytope(variables, matrix, leverages, np.minimum(low, high), low + high)
