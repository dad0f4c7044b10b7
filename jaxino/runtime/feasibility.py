"""Find a point that satisfies convex constraints, or show that there is none.

Each infeasible point gives a cut: the half-space in which the linearisation of the violation is
negative. The next point is the projection on all cuts and on the polytope, tightened by a margin
that shrinks whenever they leave no room or the violation does not fall.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxino.densities.tracing import compute_potentials
from jaxino.domains.unconstrained import Unconstrained
from jaxino.errors import InfeasibleError, InputError, NotLogconcaveError
from jaxino.geometry import RoundedPolytope
from jaxino.protocols import Density, Target
from jaxino.runtime.recentring import generate_interior_points
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.deadlines import check_deadline

_MAX_EVALUATIONS, _MAX_CUTS = 1500, 1000
_INFEASIBILITY_FACTOR, _STAGNATION_FACTOR, _MIN_MARGIN = 1 / 8, 0.9, 1e-30
_CERTIFICATE_ULPS = 16
_MIN_RESIDUAL = 1e-6  # a projection further than its inverse, in violations, counts as infeasible
_CHECK_BATCHES, _CHECK_BATCH_SIZE = 40, 25
_REMEDY = "Pass an x0 that satisfies them."


@jax.jit
@enable_full_precision()
def _linearize_violation(violation: Density, point: Any) -> tuple:
    target = Target(violation, Unconstrained(len(point)))
    return violation.compute_potential(point), target.compute_gradient(point)


def _project_point(point: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> Any:
    """Return the nearest point with normals @ y <= offsets, or None (Lawson and Hanson, ch. 23)."""
    from scipy.optimize import nnls

    violations = normals @ point - offsets
    if (scale := violations.max()) <= 0:
        return point
    matrix, rhs = np.vstack([-normals.T, violations / scale]), np.eye(1, len(point) + 1, len(point))
    weights, residual_norm = nnls(matrix, rhs[0], maxiter=30 * len(offsets))
    residual = matrix @ weights - rhs[0]
    return point - scale * residual[:-1] / residual[-1] if residual_norm > _MIN_RESIDUAL else None


class _CuttingPlaneSearch:
    """The search runs in the coordinates of `rounded`, or in the user's if that is None."""

    def __init__(self, violation: Density, rounded: RoundedPolytope | None, dtype: Any) -> None:
        self.violation, self.rounded, self.dtype = violation, rounded, dtype
        self.rng = np.random.default_rng(0)
        self.cuts: list[tuple[np.ndarray, float, np.ndarray]] = []  # point, value and gradient

    @cached_property
    def inverse_basis(self) -> np.ndarray:
        return np.linalg.pinv(self.rounded.basis)  # type: ignore[union-attr]

    def convert_to_user(self, points: np.ndarray) -> np.ndarray:
        return (
            points if self.rounded is None else self.rounded.shift + points @ self.rounded.basis.T
        )

    def find_point(self, point: np.ndarray) -> np.ndarray:
        anchor, margin = point, 0.0
        for step in range(_MAX_EVALUATIONS):
            check_deadline()
            position = self.convert_to_user(point).astype(self.dtype)
            value, gradient = jax.device_get(_linearize_violation(self.violation, position))
            value, gradient = float(value), gradient.astype(np.float64)
            slope = np.linalg.norm(self._convert_gradients(gradient))
            if value < 0 or (value == 0 and slope == 0):
                return point
            if not np.isfinite(value) or slope == 0:
                point = (point + anchor) / 2 if self.cuts else self._perturb_point(anchor, step)
                continue
            if not self.cuts:
                margin = value / slope or 1.0
            elif value >= min(cut[1] for cut in self.cuts):
                margin *= _STAGNATION_FACTOR
            self.cuts.append((position.astype(np.float64), value, gradient))
            anchor, (normals, offsets, errors) = point, self._build_rows()
            best = np.argmin([cut[1] for cut in self.cuts]) - len(self.cuts)
            min_margin = max(errors[best], _MIN_MARGIN)
            margin = max(margin, 2 * min_margin)
            while (point := _project_point(anchor, normals, offsets + errors - margin)) is None:
                if (margin := margin * _INFEASIBILITY_FACTOR) < min_margin:
                    return self._confirm_infeasibility(anchor)
            if len(self.cuts) == _MAX_CUTS:
                break
        raise InputError(
            f"No point that satisfies the nonlinear constraints was found in {step + 1} "
            f"evaluations, of which {len(self.cuts)} had a finite value and a gradient. {_REMEDY}"
        )

    def _convert_gradients(self, gradients: np.ndarray) -> np.ndarray:
        return gradients if self.rounded is None else gradients @ self.rounded.basis

    def _perturb_point(self, point: np.ndarray, step: int) -> np.ndarray:
        """Return a random point of the polytope, at a distance that cycles from 1e-3 to 1e3."""
        change = self.rng.standard_normal(len(point)) * 10 ** (step % 13 / 2 - 3)
        if self.rounded is None:
            return point + (abs(change) if step % 2 else change)  # logs need positive values
        if step % 2:
            change = abs(self.rounded.basis @ change) @ self.inverse_basis.T
        rates = (
            self.rounded.normals @ change / (self.rounded.offsets - self.rounded.normals @ point)
        )
        return point + change / max(1.01 * rates.max(), 1)

    def _build_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the unit normals, offsets and rounding errors of the polytope's rows and cuts."""
        points, values, gradients = map(np.array, zip(*self.cuts, strict=True))
        shift = 0 if self.rounded is None else self.rounded.shift
        normals = self._convert_gradients(gradients)
        norms = np.linalg.norm(normals, axis=1)
        offsets = np.sum(gradients * (points - shift), 1) - values
        errors = np.finfo(self.dtype).eps * (values + np.sum(abs(gradients * points), 1))
        rows = normals / norms[:, None], offsets / norms, errors / norms
        if self.rounded is None:
            return rows
        given = self.rounded.normals, self.rounded.offsets, 0 * self.rounded.offsets
        return tuple(map(np.concatenate, zip(given, rows, strict=True)))  # type: ignore[return-value]

    def _generate_test_points(self, centre: np.ndarray) -> Iterator[np.ndarray]:
        if self.rounded is not None:
            yield from itertools.islice(generate_interior_points(self.rounded), _CHECK_BATCHES)
        for batch in range(_CHECK_BATCHES):
            steps = range(batch, batch + _CHECK_BATCH_SIZE)
            yield np.array([self._perturb_point(centre, step) for step in steps])

    def _confirm_infeasibility(self, centre: np.ndarray) -> np.ndarray:
        """Raise, unless a random point is feasible. Cuts prove nothing if convexity fails."""
        points, values, gradients = map(np.array, zip(*self.cuts, strict=True))
        evaluated = [(points, values)]
        for batch in self._generate_test_points(centre):
            positions = self.convert_to_user(batch).astype(self.dtype)
            found = np.asarray(compute_potentials(self.violation, positions), np.float64)
            if (found < 0).any():
                return batch[np.nanargmin(found)]
            evaluated.append((positions, found))
        for positions, found in evaluated:
            linear = values + positions @ gradients.T - np.sum(gradients * points, 1)
            sizes = values + abs(positions) @ abs(gradients.T) + np.sum(abs(gradients * points), 1)
            if (found[:, None] < linear - np.finfo(self.dtype).eps ** 0.5 * sizes).any():
                raise NotLogconcaveError(
                    "No start was found, and a NonlinearConstraint is not convex: a function with "
                    "an upper limit must be convex, and one with a lower limit concave. If the "
                    "set itself is convex, pass an x0 inside it."
                )
        normals, offsets, errors = self._build_rows()
        if _project_point(centre, normals, offsets + _CERTIFICATE_ULPS * errors) is None:
            raise InfeasibleError(
                "No point satisfies all the constraints: the nearest found exceeds a limit of a "
                f"NonlinearConstraint by {values.min():.3g}. Relax the limits."
            )
        raise InputError(
            f"The constraints leave a set with no interior, or one too thin for {self.dtype}. "
            "Relax the limits of the NonlinearConstraint, or centre x near the set."
        )


def find_feasible_point(
    violation: Density, rounded: RoundedPolytope | None, x0: np.ndarray, dtype: Any
) -> np.ndarray:
    """Return a flat position inside `rounded`, if given, at which `violation` is not positive.

    Raises:
        InfeasibleError: There is none.
    """
    search, point = _CuttingPlaneSearch(violation, rounded, np.dtype(dtype)), x0
    if rounded is not None:
        point = rounded.locate_point(x0)
        point /= max(np.max(rounded.normals @ point / rounded.offsets) / (1 - 1e-9), 1)
    with jax.core.eval_context():  # the problem is concrete even if the caller is being traced
        return search.convert_to_user(search.find_point(point))
