"""The minimiser of V plus a weighted log barrier, and a basis in which its Hessian is I."""

from typing import NamedTuple

import numpy as np

from jaxino.geometry.affine_hull import AffineHull, build_precision_error
from jaxino.geometry.constraints import LinearConstraints
from jaxino.geometry.linalg import compute_row_norms, compute_whitening_factor
from jaxino.utils.algebra import AffineTransform, QuadraticForm

_MAX_NEWTON_STEPS = 300
_STEPS_PER_FACTORISATION = 6
_MAX_LINE_SEARCH_STEPS = 60
MIN_WEIGHT = 1e-3


class _Objective(NamedTuple):
    """potential(z) - sum(weights * log(slack of inequalities)), differentiated along `basis`."""

    inequalities: LinearConstraints
    weights: np.ndarray
    potential: QuadraticForm
    basis: np.ndarray
    rows: np.ndarray  # inequalities.matrix @ basis
    precision_rows: np.ndarray  # potential.precision_factor @ basis

    def compute_gradients(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of the objective, and that of the potential alone."""
        factor, centre, linear_term = self.potential
        gradient = (factor @ (point - centre)) @ self.precision_rows + linear_term @ self.basis
        # Slacks are recomputed from the point, so rounding error does not accumulate in them.
        slack = self.inequalities.compute_slack(point)
        return gradient + (self.weights / slack) @ self.rows, gradient


def find_centre(
    hull: AffineHull, potential: QuadraticForm, start: AffineTransform, num_reweightings: int = 0
) -> AffineTransform:
    """Minimise V(z) - sum(weights * log(slack)) on `hull` by Newton's method.

    With equal weights, many redundant inequalities displace the centre and shrink the basis.
    Each reweighting sets the weights to the leverage scores, which approaches John's ellipsoid.
    """
    point, basis, inequalities = start.shift, start.basis, hull.inequalities
    rows, precision_rows = inequalities.matrix @ basis, potential.precision_factor @ basis
    weights = np.ones(len(rows))
    for _ in range(_MAX_NEWTON_STEPS):
        slack = inequalities.compute_slack(point)
        if not (slack > 0).all():
            break
        hessian_factor = np.vstack([rows * (np.sqrt(weights) / slack)[:, None], precision_rows])
        try:
            factor, condition = compute_whitening_factor(hessian_factor)
        except np.linalg.LinAlgError:
            break
        if not np.isfinite(condition):
            break
        if condition > 1e4:
            basis, factor = hull.project_basis(basis @ factor), np.eye(len(factor))
            rows, precision_rows = inequalities.matrix @ basis, potential.precision_factor @ basis
            if condition > 1e8:
                continue
        objective = _Objective(inequalities, weights, potential, basis, rows, precision_rows)
        point = hull.project_point(_take_descent_steps(objective, factor, point))
        # The factorised Hessian remains accurate if no slack has changed much.
        is_accurate = (abs(inequalities.compute_slack(point) / slack - 1) < 0.3).all()
        if is_accurate and np.sum((objective.compute_gradients(point)[0] @ factor) ** 2) < 0.1:
            if num_reweightings == 0:
                return AffineTransform(point, hull.project_basis(basis @ factor))
            num_reweightings -= 1
            leverage_scores = weights * (compute_row_norms(rows @ factor) / slack) ** 2
            weights = np.maximum(leverage_scores, MIN_WEIGHT)
            point = _take_descent_steps(objective._replace(weights=weights), factor, point)
    slack, magnitude = inequalities.compute_slack(point), inequalities.compute_magnitude(point)
    order = np.argsort(slack / np.maximum(magnitude, 1e-300))
    raise build_precision_error(inequalities.labels[order[:2]])


def _take_descent_steps(objective: _Objective, factor: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Take a Newton step, then conjugate gradient steps preconditioned by the same `factor`."""
    direction, previous = np.zeros(len(factor)), None
    for _ in range(_STEPS_PER_FACTORISATION):
        gradient, potential_gradient = objective.compute_gradients(point)
        gradient = gradient @ factor
        if gradient @ gradient < 1e-6:
            break
        if previous is not None:
            direction *= max(gradient @ (gradient - previous) / (previous @ previous), 0.0)
        direction, previous = direction - gradient, gradient
        step = factor @ direction
        velocity = objective.rows @ step / objective.inequalities.compute_slack(point)
        hessian = np.sum((objective.precision_rows @ step) ** 2)
        step_size = find_step_size(velocity, objective.weights, potential_gradient @ step, hessian)
        candidate = point + objective.basis @ step * step_size
        if not objective.inequalities.is_interior(candidate):
            break
        point = candidate
    return point


def find_step_size(
    velocity: np.ndarray, weights: np.ndarray, linear: float = 0.0, quadratic: float = 0.0
) -> float:
    """Minimise linear t + quadratic t^2 / 2 - sum(weights * log(1 - t velocity)) over t >= 0.

    No slack may shrink by more than a factor of 100, which keeps it above its rounding error.
    """
    low, high = 0.0, 0.99 / velocity.max(initial=1e-6)
    step_size = min(1.0, high / 2)
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        inverse_hit_time = velocity / (1 - step_size * velocity)
        gradient = linear + quadratic * step_size + weights @ inverse_hit_time
        hessian = quadratic + weights @ inverse_hit_time**2
        low, high = (step_size, high) if gradient < 0 else (low, step_size)
        if gradient**2 <= 1e-6 * hessian or high - low < 1e-4 * high:
            break
        newton_iterate = step_size - gradient / hessian if hessian > 0 else high
        step_size = newton_iterate if low < newton_iterate < high else (low + high) / 2
    return float(step_size)
