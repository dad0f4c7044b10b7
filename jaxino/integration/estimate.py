"""An estimate, and the error that all its chains share, from rounding V and the boundary."""

import math
from typing import Any

import jax
import numpy as np

from jaxino.densities.float64 import compute_float64_potentials
from jaxino.diagnostics.inspection import MAX_INSPECTED_CHAINS, needs_inspection
from jaxino.runtime.failures import build_precision_error
from jaxino.runtime.sampler import Sampler
from jaxino.utils.pytrees import pytree_dataclass, static_field

_SHIFT_COUNT = 4


@pytree_dataclass
class Estimate:
    """The logarithm of an integral. It is a pytree, with the leaves `value` and `stderr`.

    Attributes:
        value: The natural logarithm, or -inf if the set is empty.
        stderr: The standard error of `value`, which is the relative error of the integral.
        dimension: That of the set's affine hull, whose Euclidean measure is used. A single point
            has dimension 0 and measure 1; the empty set has dimension -1.
    """

    value: Any
    stderr: Any
    dimension: int = static_field()


def _measure_float32_errors(sampler: Sampler) -> tuple[float, float]:
    """Return the errors from V's arithmetic, and from a centre that is written in V.

    The first is large when large terms cancel. The second arises because a polytope is kept in
    float64, while such a centre may have shifted by half the spacing of floats.
    """
    positions, potentials = (part[..., :MAX_INSPECTED_CHAINS] for part in sampler.chains[:2])
    is_opaque = needs_inspection(sampler.target) and not sampler.target.density.is_uniform
    if not is_opaque or potentials.dtype != np.float32:
        return 0.0, 0.0
    points = sampler.build_float64_domain().transform_to_user(positions.T.astype(np.float64))
    # The first shift is the same in every coordinate, as that of a shared centre would be.
    signs = np.random.default_rng(0).choice([-1, 1], (_SHIFT_COUNT, points.shape[1]))
    signs[0] = 1
    shifts = signs * np.spacing(np.abs(points.mean(0), dtype=np.float32)) / 2
    offsets = (0, *shifts) if sampler.target.domain.is_constrained else (0,)
    density = jax.device_put(sampler.target.density)
    with jax.enable_x64():
        results = [compute_float64_potentials(density, points + offset) for offset in offsets]
        exact, *shifted = jax.device_get(results)

    def measure_change(other: Any) -> float:
        is_finite = np.isfinite(exact) & np.isfinite(other)
        changes = other[is_finite] - exact[is_finite]
        return float(abs(changes.mean()) + changes.var() / 2) if changes.size else 0.0

    return measure_change(potentials), max(map(measure_change, shifted), default=0.0)


def estimate_rounding_error(sampler: Sampler, tolerance: float) -> float:
    """Raise `PrecisionError` if the error would use up most of `tolerance`."""
    preconditioner, dtype = sampler.parameters.preconditioner, sampler.chains.potential.dtype
    potential_error = float(np.finfo(dtype).eps * abs(sampler.parameters.potential_mean)) / 2
    position_error = float(preconditioner.compute_relative_float_spacing().sum()) / 4
    if sampler.target.domain.is_constrained:  # its margin grows with a point's norm
        position_error *= 16 + 8 * math.sqrt(len(preconditioner.mean))
    arithmetic_error, centre_error = _measure_float32_errors(sampler)
    remedies = {
        "subtract a constant inside V": potential_error,
        "rewrite V so that no large terms cancel": max(arithmetic_error - potential_error, 0),
        "centre x": position_error + centre_error,
    }
    error = math.hypot(*remedies.values())
    if error > 0.7 * tolerance:
        cause = f"rounding alone may change the logarithm by {error:.2g}"
        remedy = max(remedies, key=remedies.__getitem__)
        raise build_precision_error(dtype, cause, f"Raise the tolerance, {remedy}")
    return error
