"""From the user's Gaussian and bounds to the arrays of `jaxino.gaussians`."""

from typing import Any, NamedTuple

import numpy as np

from jaxino.densities.quadratic import Gaussian
from jaxino.errors import InputError
from jaxino.gaussians.box import MAX_DIMENSION, Box, Covariance, standardize_covariance
from jaxino.geometry.inputs import convert_to_dense, read_side
from jaxino.geometry.labels import (
    Labels,
    align_axis,
    convert_to_pandas,
    get_labels,
    select_labels,
)
from jaxino.utils.arrays import get_namespace, is_traced


class BoxProblem(NamedTuple):
    """The variables are in the order of `labels`. Concrete arrays are NumPy arrays in float64."""

    covariance: Covariance
    box: Box
    labels: Labels


def _read_bound(values: Any, side: str, size: int, reference: tuple[str, Labels]) -> Any:
    labels, (target, target_labels) = get_labels(values), reference
    infinity = -np.inf if side == "lower" else np.inf
    values = read_side(list(values) if isinstance(values, tuple) else values, side, infinity)
    if values.shape not in ((), (1,), (size,)):
        raise InputError(
            f"{side} has shape {values.shape}, but the Gaussian has {size} variables. Pass one "
            "number, or one for each variable. For a batch of boxes, use jax.vmap."
        )
    values = align_axis(values, 0, labels, side, target_labels, target)
    xp = get_namespace(values)
    return xp.broadcast_to(xp.asarray(values, float), (size,))


def read_box(gaussian: Any, lower: Any, upper: Any) -> BoxProblem:
    """Raise if concrete input is invalid."""
    if not isinstance(gaussian, Gaussian):
        raise InputError(
            f"gaussian must be a jaxino.Gaussian(mean, cov), not {type(gaussian).__name__}."
        )
    if np.ndim(gaussian.constant):
        raise InputError("gaussian is a batch of Gaussians. Map over it with jax.vmap.")
    if gaussian.size > MAX_DIMENSION:
        raise InputError(
            f"The Gaussian has {gaussian.size:,} variables, and the limit is {MAX_DIMENSION:,}. "
            "Map over independent blocks with jax.vmap, or use sample or log_normalizer."
        )
    sides = {"lower": convert_to_pandas(lower), "upper": convert_to_pandas(upper)}
    sources = {side: get_labels(values) for side, values in sides.items()}
    reference = select_labels({"the Gaussian": gaussian.labels} | sources)
    lower, upper = (_read_bound(sides[side], side, gaussian.size, reference) for side in sides)
    if not is_traced(lower, upper) and (lower > upper).any():
        index = np.argmax(lower > upper)
        raise InputError(
            f"lower[{index}] is {lower[index]:g}, which exceeds upper[{index}], {upper[index]:g}. "
            "Pass the lower bounds first, and None or infinity for no bound."
        )
    moments = (a if is_traced(a) else np.asarray(a, float) for a in gaussian.compute_moments())
    mean, covariance = moments
    return BoxProblem(standardize_covariance(covariance), Box(mean, lower, upper), reference[1])


def convert_to_box(
    form: Any, rounded: Any, polytope: Any, is_square: bool = False
) -> tuple[np.ndarray, Box, np.ndarray] | None:
    """Write a Gaussian on a polytope as one in a box, in y = rows @ x, if that is possible.

    Return the covariance of y, its box, and `rows`: one for each inequality and each bounded
    variable. If `is_square`, free variables count too, so there can be no inequalities. The other
    arguments are those of a `Problem`.
    """
    if form is None or len({*form.precision_factor.shape, *rounded.basis.shape}) > 1:
        return None
    size = len(form.centre)
    (matrix, rhs, *_), (lower, upper) = polytope.get_arrays(), polytope.get_bounds()
    kept = np.flatnonzero(np.isfinite(lower) | np.isfinite(upper) | is_square)
    row_count = len(kept) + (0 if rhs is None else len(rhs))
    if row_count > min(size, MAX_DIMENSION) or not rounded.basis.any():
        return None
    rows = np.equal.outer(kept, np.arange(size)).astype(float)
    lower, upper = (np.asarray(side, float)[kept] for side in (lower, upper))
    if rhs is not None:
        rows, upper = np.vstack([rows, convert_to_dense(matrix)]), np.append(upper, rhs)
        lower = np.append(lower, np.full(len(rhs), -np.inf))
    root = np.linalg.solve(form.precision_factor.T, rows.T)
    return root.T @ root, Box(rows @ form.centre, lower, upper), rows
