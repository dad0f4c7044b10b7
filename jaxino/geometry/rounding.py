"""Coordinates in which a density on a polytope is centred and has covariance near I."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jaxino.errors import ImproperError, InputError
from jaxino.geometry import inputs, linalg
from jaxino.geometry.affine_hull import AffineHull, build_precision_error
from jaxino.geometry.barrier import find_centre
from jaxino.geometry.constraints import EPSILON, LinearConstraints
from jaxino.geometry.facets import find_distinct_rows, find_facets
from jaxino.geometry.linalg import compute_row_norms, normalize_rows
from jaxino.geometry.polytope import Polytope
from jaxino.geometry.recession import find_inexact_direction, find_recession_direction
from jaxino.utils.algebra import AffineTransform, QuadraticForm

_REWEIGHTING_COUNT = 5
# With a smaller slack at the centre, in float64 spacings, the draws would be visibly discrete.
_MIN_SLACK_IN_ULPS = 100
_MAX_VARIABLES_LISTED = 8
_MAX_SCALE = 1e18
_MIN_AXIS_GAIN = 4


class RoundedPolytope(NamedTuple):
    """The set {shift + basis @ u : normals @ u <= offsets}, which has u = 0 in its interior.

    Attributes:
        shift: Shape (n,), for n variables.
        basis: Shape (n, d), for dimension d. The rows of fixed variables are exactly zero.
        normals: Shape (m, d), with rows of norm one: every distinct, non-constant inequality.
        offsets: Shape (m,), positive.
        facets: Indices of the rows known to be facets. A few facets may be missing, so reflect
            at these rows but test feasibility against all rows.
        axes: Shape (d, d). Each column has norm one, changes one of d free variables and keeps
            the others fixed. Without equalities these are the original coordinate axes, in order.
            For a uniform density, the d variables may instead be slacks.
    """

    shift: np.ndarray
    basis: np.ndarray
    normals: np.ndarray
    offsets: np.ndarray
    facets: np.ndarray
    axes: np.ndarray

    def list_axis_rows(self) -> np.ndarray | None:
        """List for each axis the rows whose slack it changes, padded with other rows to one length.

        Returns None if that length exceeds a third of the rows.
        """
        inverse_hit_times = np.abs(self.axes.T @ self.normals.T) / self.offsets
        length = (inverse_hit_times > 1e-9 * inverse_hit_times.max(1, keepdims=True)).sum(1).max()
        if length > len(self.offsets) / 3:
            return None
        length += -length % 4 if length > 2 else 0  # so that another row rarely changes the shape
        return np.argsort(-inverse_hit_times, axis=1)[:, :length].astype(np.int32)

    def change_coordinates(self, centre: Any, factor: Any) -> "RoundedPolytope":
        """Return the same set in coordinates v, with u = centre + factor @ v."""
        centre, factor = np.asarray(centre, np.float64), np.asarray(factor, np.float64)
        slack = self.offsets - self.normals @ centre
        if not (slack > 0).all():
            raise InputError("centre must lie strictly inside the polytope.")
        shift, basis = self.shift + self.basis @ centre, self.basis @ factor
        normals, norms = normalize_rows(self.normals @ factor)
        axes = normalize_rows(np.linalg.solve(factor, self.axes).T)[0].T
        return RoundedPolytope(shift, basis, normals, slack / norms, self.facets, axes)

    def locate_point(self, x: Any) -> np.ndarray:
        """Return the coordinates u of points `x` of shape (..., n). They may be infeasible.

        Outside the affine hull this is a least-squares fit. Each variable is divided by the norm
        of its row of `basis`, so that the fit does not depend on the scale of the variables.
        """
        is_free = compute_row_norms(self.basis) > 0
        rows, scales = normalize_rows(self.basis[is_free])
        orthogonal, triangular = np.linalg.qr(rows)
        fitted = ((np.asarray(x, np.float64) - self.shift)[..., is_free] / scales) @ orthogonal
        columns = fitted.reshape(int(np.prod(fitted.shape[:-1])), len(triangular)).T
        return np.linalg.solve(triangular, columns).T.reshape(fitted.shape)


def round_polytope(
    polytope: Polytope, quadratic: QuadraticForm | None = None, *, near: Any = None
) -> RoundedPolytope:
    """Centre and round the density exp(-V) on a polytope.

    Args:
        polytope: The set, with concrete arrays.
        quadratic: The potential V. None means the uniform distribution.
        near: A point, feasible or not, for use when the true potential is unknown. If exp(-V)
            has infinite mass, a weak Gaussian term centred at this point is added to V.

    Raises:
        InfeasibleError: The set is empty.
        ImproperError: exp(-V) is not integrable on the set, and `near` is not given.
        PrecisionError: The set is too thin for float64.

    >>> rounded = round_polytope(Polytope(bounds=[(0, 2), (5, 5)]))
    >>> rounded.shift.round(2), rounded.basis.shape
    (array([1., 5.]), (2, 1))
    """
    count = polytope.num_variables
    quadratic = validate_quadratic(quadratic, count)
    near = None if near is None else _validate_vector(near, "The starting point", count)
    hull = polytope.find_hull()

    def unscale_point(point: np.ndarray) -> np.ndarray:
        # A fixed variable may miss its bound by the rounding error of the data.
        lower, upper = polytope.get_bounds()
        return np.clip(hull.unscale_variables(point), lower, upper)

    if polytope.dimension == 0:
        shift, basis = unscale_point(hull.point), np.zeros((count, 0))
        empty = np.zeros((0, 0))
        return RoundedPolytope(shift, basis, empty, np.zeros(0), np.zeros(0, int), empty)

    transform = AffineTransform(hull.point, hull.null_space.basis)
    # Before rounding, distinct normals can be nearly parallel, so the tolerance is small.
    reduced = _deduplicate_rows(hull, transform, 1e-13)
    potential = scale_quadratic(hull, quadratic)
    if (ray := find_recession_direction(hull, potential)) is None:
        centred = find_centre(reduced, potential, transform)
        ellipsoid = AffineTransform(*map(hull.unscale_variables, centred[:2]))
        direction = find_inexact_direction(*polytope.build_constraints(), quadratic, ellipsoid)
    else:
        direction = hull.unscale_variables(ray)
    if direction is not None:
        if near is None:
            raise build_improper_error(polytope, direction, quadratic, is_inexact=ray is None)
        potential = _regularize_potential(reduced, potential, near, transform, direction)
        centred = find_centre(reduced, potential, transform)
    transform = centred
    reduced = _deduplicate_rows(hull, transform, 1e-9)
    transform = find_centre(reduced, potential, transform, _REWEIGHTING_COUNT)
    centre, basis = transform.shift, _shrink_basis(reduced.inequalities, potential, transform)

    check_resolution(polytope, hull, centre, compute_row_norms(basis))
    normals, norms = normalize_rows(reduced.inequalities.matrix @ basis)
    offsets = reduced.inequalities.compute_slack(centre) / norms
    facets = find_facets(normals, offsets)
    is_uniform = near is None and not (
        potential.precision_factor.any() or potential.linear_term.any()
    )
    axes = _choose_axes(basis, normals[facets] if is_uniform else normals[:0])
    return RoundedPolytope(
        unscale_point(centre), hull.unscale_variables(basis), normals, offsets, facets, axes
    )


def check_resolution(
    polytope: Polytope, hull: AffineHull, centre: np.ndarray, scales: np.ndarray
) -> None:
    """Raise if a density at `centre` with standard deviations `scales` is too thin or wide."""
    extents = abs(centre) + scales
    magnitude = hull.inequalities.compute_magnitude(extents)
    is_thin = hull.inequalities.compute_slack(centre) <= _MIN_SLACK_IN_ULPS * (EPSILON * magnitude)
    if is_thin.any():
        raise build_precision_error(hull.inequalities.labels[is_thin])
    if polytope.has_large_values and hull.unscale_variables(extents).max() > _MAX_SCALE:
        raise InputError(
            f"A bound or right-hand side is {inputs.LARGE_VALUE_CAUSE}, but the variables are "
            f"large enough to reach it. {inputs.LARGE_VALUE_REMEDY} Write np.inf for no bound."
        )


def validate_quadratic(quadratic: QuadraticForm | None, count: int) -> QuadraticForm:
    factor, centre, linear_term = quadratic or (np.zeros((0, count)), None, np.zeros(count))
    factor, centre = np.asarray(factor, np.float64), np.zeros(count) if centre is None else centre
    if factor.ndim != 2 or factor.shape[1] != count or not np.isfinite(factor).all():
        raise InputError(
            "The potential's precision factor must be finite, with a column for each of the "
            f"polytope's {count} variables. It has shape {factor.shape}."
        )
    centre = _validate_vector(centre, "The potential's centre", count)
    linear_term = _validate_vector(linear_term, "The potential's linear term", count)
    return QuadraticForm(factor, centre, linear_term)


def _validate_vector(vector: Any, name: str, count: int) -> np.ndarray:
    vector = np.asarray(vector, np.float64)
    if vector.shape != (count,):
        raise InputError(f"{name} has shape {vector.shape}; the polytope has {count} variables.")
    if not np.isfinite(vector).all():
        raise InputError(f"{name} has NaN or infinite entries. Replace them with finite numbers.")
    return vector


def scale_quadratic(hull: AffineHull, quadratic: QuadraticForm) -> QuadraticForm:
    """Express `quadratic` in the scaled variables of `hull`."""
    (factor, centre, linear_term), mask, scales = quadratic, hull.nonzero_mask, hull.column_scales
    # Variables fixed at zero add a linear term in those that they are correlated with.
    linear_term = linear_term[mask] - factor[:, ~mask] @ centre[~mask] @ factor[:, mask]
    return QuadraticForm(factor[:, mask] * scales, centre[mask] / scales, linear_term * scales)


def _deduplicate_rows(hull: AffineHull, transform: AffineTransform, tolerance: float) -> AffineHull:
    inequalities = hull.inequalities
    rows, slack = inequalities.matrix @ transform.basis, inequalities.compute_slack(transform.shift)
    is_distinct = find_distinct_rows(rows, slack, tolerance)
    return hull._replace(inequalities=inequalities.select_rows(is_distinct))


def _regularize_potential(
    hull: AffineHull,
    potential: QuadraticForm,
    near: np.ndarray,
    start: AffineTransform,
    direction: np.ndarray,
) -> QuadraticForm:
    """Add to `potential` a Gaussian term about `near`, in the variables that may be unbounded."""
    inequalities, centre = hull.inequalities, near[hull.nonzero_mask] / hull.column_scales
    recession_cone = inequalities._replace(rhs=np.zeros_like(inequalities.rhs))
    is_unbounded = recession_cone.find_nonzero_variables() | (direction != 0)[hull.nonzero_mask]

    def add_gaussian(scales: np.ndarray) -> QuadraticForm:
        factor = np.vstack([potential.precision_factor, np.diag(1 / scales)[is_unbounded]])
        return QuadraticForm(factor, centre, potential.compute_gradient(centre))

    # The scales must cover the distance to the polytope, or the mode would be at its boundary.
    scales = np.maximum(abs(centre), 1 / hull.column_scales)
    if (inequalities.compute_slack(centre) < 0).any() or len(hull.equalities.rhs):
        pilot = add_gaussian(np.maximum(scales, 1e-3 * abs(hull.point - centre)))
        scales = np.maximum(scales, abs(find_centre(hull, pilot, start).shift - centre))
    return add_gaussian(scales)


def _shrink_basis(
    inequalities: LinearConstraints, potential: QuadraticForm, transform: AffineTransform
) -> np.ndarray:
    """Shrink the basis where the barrier's Hessian overestimates the variance of the density.

    The barrier's ellipsoid matches the covariance of a simplex, but is sqrt(d) times too wide for
    a ball. In a well-scaled polytope, the gauge of a standard normal point is between 1, for a
    ball, and sqrt(2 log d), for a simplex, so a target between them is close to both.
    """
    basis, dimension = transform.basis, transform.basis.shape[1]
    rows = inequalities.matrix @ basis / inequalities.compute_slack(transform.shift)[:, None]
    points = np.random.default_rng(0).standard_normal((dimension, 64))
    mean_gauge = (rows @ np.hstack([points, -points])).max(axis=0, initial=0.0).mean()
    variance_ratio = mean_gauge**2 / (0.25 + np.log(dimension))
    if variance_ratio <= 1:
        return basis
    factor = potential.precision_factor @ basis
    # The total Hessian is I, so that of the barrier is I - factor' factor.
    hessian = np.eye(dimension) - factor.T @ factor
    values, vectors = np.linalg.eigh(hessian) if len(factor) else (np.ones(dimension), hessian)
    shrinkage = np.sqrt(1 + (variance_ratio - 1) * np.clip(values, 0, 1))
    return basis @ linalg.compute_whitening_factor((vectors * shrinkage).T)[0]


def _choose_axes(basis: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the axes of the variables, or of the slacks of `normals` if those mix much faster.

    A step along nearly parallel axes moves little. The variables of an ordered set are like that,
    whereas its slacks are the coordinates of a simplex.
    """
    axes = _compute_axes(basis)
    if len(normals) < basis.shape[1]:
        return axes
    # The squared smallest singular value is about the rate at which steps along the axes mix.
    if (required := _MIN_AXIS_GAIN * np.linalg.norm(axes, -2) ** 2) < 1:
        with suppress(np.linalg.LinAlgError):
            if np.linalg.norm(slack_axes := _compute_axes(normals), -2) ** 2 > required:
                return slack_axes
    return axes


def _compute_axes(basis: np.ndarray) -> np.ndarray:
    rows, _ = normalize_rows(basis[compute_row_norms(basis) > 0])
    if len(rows) > (dimension := basis.shape[1]):
        # Pivoting selects the least correlated variables, whose axes are nearest to orthogonal.
        rows = rows[np.sort(linalg.compute_column_pivots(rows.T)[:dimension])]
    return normalize_rows(np.linalg.inv(rows).T)[0].T


def build_improper_error(
    polytope: Polytope, direction: np.ndarray, quadratic: QuadraticForm, is_inexact: bool
) -> ImproperError:
    direction = direction / abs(direction).max() + 0.0  # Adding zero turns -0.0 into 0.0.
    if polytope.names is None and len(direction) <= _MAX_VARIABLES_LISTED:
        terms = [f"{value:.4g}" for value in direction]
    else:
        order = np.argsort(-abs(direction), kind="stable")[: np.count_nonzero(direction)]
        listed = np.sort(order[:_MAX_VARIABLES_LISTED])
        terms = [f"{polytope.get_label(index)}: {direction[index]:.4g}" for index in listed]
        if len(order) > len(listed):
            terms.append(f"and {len(order) - len(listed)} more")
    if quadratic.precision_factor.any() or quadratic.linear_term.any():
        cause = "and the potential does not grow along it, so the density has infinite mass"
    else:
        cause = "so it has infinite volume and no uniform distribution"
    note = " Only terms as small as the rounding error of the coefficients bound it." * is_inexact
    return ImproperError(
        f"The set is unbounded in the direction ({', '.join(terms)}), {cause}.{note} Add "
        "bounds (variables are free by default), or use a potential that grows in that direction.",
        direction,
    )
