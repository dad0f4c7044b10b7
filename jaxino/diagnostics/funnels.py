"""Search for mass in the neck of a funnel, on the host.

In a centred hierarchy the chains can miss the region of small scales, although V is almost convex
among them, and no straight ray enters it. A scale is a coordinate along which V rises much faster
on one side. This search follows that side, and estimates the marginal density there by Laplace's
method, with finite differences over one local standard deviation.
"""

from collections.abc import Callable

import numpy as np

MAX_DIMENSION = 300  # an estimate evaluates V at d^2 / 2 points
_MAX_SCALES, _NEWTON_STEPS = 3, 3
_MIN_ASYMMETRY, _MIN_CURVATURE_CHANGE, _CURVATURE_DRAWS = 1.3, 0.15, 15
_DISTANCES = np.array([1, 2.5, 5, 9, 14, 20])  # beyond the last chain, in standard deviations
_FRACTIONS = np.array([0.2, 0.5, 0.75, 0.9, 0.96])  # of the way to a boundary that comes first
_MAX_SHIFT = 0.01  # of the scale's mean, in standard deviations
_STEP = 0.5


def _fit_gaussian(evaluate: Callable, point: np.ndarray, basis: np.ndarray) -> tuple | None:
    """Minimise V over point + basis @ z. Return the minimum, a whitening basis and the log mass."""
    size = basis.shape[1]
    rows, columns = np.triu_indices(size, 1)
    for _ in range(_NEWTON_STEPS):
        steps = _STEP * basis.T
        values = evaluate(
            point + np.vstack([0 * point, steps, -steps, steps[rows] + steps[columns]])
        )
        if not np.isfinite(values).all():
            return None
        forward, backward, mixed = np.split(values[1:] - values[0], [size, 2 * size])
        hessian = np.diag(forward + backward)
        hessian[rows, columns] = mixed - forward[rows] - forward[columns]
        eigenvalues, vectors = np.linalg.eigh(hessian / _STEP**2, "U")
        whitening = vectors / np.sqrt(np.maximum(eigenvalues, 0.1))
        basis, gradient = basis @ whitening, (forward - backward) / (2 * _STEP) @ whitening
        candidates = point - np.outer([1, 0.5, 0.2, 0], basis @ gradient)
        values = np.nan_to_num(evaluate(candidates), nan=np.inf)
        point = candidates[np.argmin(values)]
        if gradient @ gradient < 0.1 and np.all(abs(np.log(abs(eigenvalues))) < 1):
            break
    return point, basis, np.log(abs(np.diag(np.linalg.qr(basis, "r")))).sum() - values.min()


def _scan_scale(
    evaluate: Callable, positions: np.ndarray, index: int, sign: int
) -> np.ndarray | None:
    """Return a point in the neck, if its mass would visibly shift the coordinate's mean."""
    mean, scales = positions.mean(0), positions.std(0)
    axis = sign * scales[index] * np.eye(len(mean))[index]
    edge = np.max(sign * (positions[:, index] - mean[index])) / scales[index]
    grid = edge + np.geomspace(0.02, _DISTANCES[-1], 128)
    is_inside = np.isfinite(evaluate(mean + np.outer(grid, axis)))
    length = grid[max(np.argmin(is_inside) - 1, 0)] - edge
    offsets = _DISTANCES if is_inside.all() else length * _FRACTIONS
    fit = _fit_gaussian(evaluate, mean, np.delete(np.diag(scales), index, 1))
    if fit is None:
        return None
    central_mass, shift, previous, density = fit[2], 0.0, 0.0, 1.0
    for offset in offsets:
        point = np.where(axis != 0, mean + (edge + offset) * axis, fit[0])
        if (fit := _fit_gaussian(evaluate, point, fit[1])) is None or fit[2] < central_mass - 20:
            return None
        before, density = density, np.exp(fit[2] - central_mass) / np.sqrt(2 * np.pi)
        width, previous = offset - previous, offset
        if offset == _DISTANCES[-1]:  # extrapolate the last rate of decay
            decay_length = width / max(np.log(before / density), 0.01)
            width, offset = width + decay_length, offset + decay_length
        if (shift := shift + density * width * (edge + offset)) > _MAX_SHIFT:
            return fit[0]
    return None


def _violates_convexity(evaluate: Callable, point: np.ndarray, positions: np.ndarray) -> bool:
    """Laplace's method is approximate, so this ensures that it never refuses a convex V."""
    weights = np.array([0, 0.5, 0.8, 0.95, 1])[:, None]
    points = positions + weights[..., None] * (point - positions)
    values = evaluate(points.reshape(-1, len(point))).reshape(len(weights), -1)
    return bool(np.any(values > (1 - weights) * values[0] + weights * values[-1] + 0.5))


def _changes_curvature(evaluate: Callable, positions: np.ndarray, step: np.ndarray) -> bool:
    """Whether the other coordinates' curvature differs between the two ends of `step`.

    Noise in the mean makes V look asymmetric too, and this spares the costly scan in that case.
    """
    mean = positions.mean(0)
    deviations = np.where(step == 0, positions[:_CURVATURE_DRAWS] - mean, 0)
    offsets = np.vstack([0 * mean, deviations, -deviations])
    values = evaluate(np.vstack([mean + step + offsets, mean - step + offsets])).reshape(2, -1)
    curvatures = values[:, 1:].mean(1) - values[:, 0]
    return not np.ptp(curvatures) < _MIN_CURVATURE_CHANGE * abs(curvatures).min()


def find_funnel(evaluate: Callable, positions: np.ndarray) -> np.ndarray | None:
    """Return a point in a neck that has mass. `evaluate` maps rows to V."""
    if not 2 <= positions.shape[1] <= MAX_DIMENSION:
        return None
    positions = positions.astype(float)
    mean, steps = positions.mean(0), 3 * np.diag(positions.std(0))
    values = evaluate(mean + np.vstack([0 * mean, steps, -steps]))
    rises = np.log(np.maximum(values[1:] - values[0], 0.1)).reshape(2, -1)
    asymmetry = np.nan_to_num(rises[0] - rises[1], posinf=0, neginf=0)
    for index in np.argsort(-abs(asymmetry))[:_MAX_SCALES]:
        is_scale = abs(asymmetry[index]) > np.log(_MIN_ASYMMETRY)
        sign = int(np.sign(asymmetry[index]))
        is_scale = is_scale and _changes_curvature(evaluate, positions, steps[index])
        point = _scan_scale(evaluate, positions, index, sign) if is_scale else None
        if point is not None and _violates_convexity(evaluate, point, positions):
            return point
    return None
