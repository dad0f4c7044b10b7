"""Tests of whether floats resolve the target. Host and traced warm-up apply the same ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.protocols import Domain, Preconditioner, Target
from jaxino.utils.arrays import get_namespace

MAX_POSITION_SPACING = 0.25  # between floats, in standard deviations along any whitened axis
MAX_POTENTIAL_SPACING = 0.1  # between floats near V
MAX_POTENTIAL_NOISE = 0.3
_MAX_MARGIN = 0.01  # between an inequality and the draws nearest to it, in standard deviations


def is_imprecise(target: Target, parameters: Any, potential_noise: Array) -> Array:
    """Whether positions or values of V are too coarse. Warm-up asks after every iteration."""
    preconditioner, eps = parameters.preconditioner, jnp.finfo(potential_noise.dtype).eps
    is_coarse = (
        (jnp.max(preconditioner.compute_relative_float_spacing()) > MAX_POSITION_SPACING)
        | (eps * jnp.abs(parameters.potential_mean) > MAX_POTENTIAL_SPACING)
        | (potential_noise > MAX_POTENTIAL_NOISE)
    )
    if not target.domain.is_constrained:
        return is_coarse
    # The margin kept from the inequalities grows with the distance from the origin.
    radius = jnp.linalg.norm(jnp.abs(preconditioner.mean) + preconditioner.compute_scales())
    inverse_width = jnp.max(jnp.abs(preconditioner.build_matrices()[1]))
    return is_coarse | (eps * radius * inverse_width > _MAX_MARGIN / 10)


def needs_rounding(preconditioner: Preconditioner) -> bool:
    """Whether the chains are so far from the scale of their coordinates that digits are lost."""
    factor, inverse = (abs(matrix).max() for matrix in preconditioner.build_matrices())
    return bool(inverse * np.max([1, abs(preconditioner.mean).max(), factor]) > 300)


def has_wide_margin(target: Target, preconditioner: Preconditioner, rounding_margin: Any) -> Any:
    """Whether the margin for rounding at some inequality would remove a visible mass."""
    if not target.domain.is_constrained:
        return False
    norm, inequalities = get_namespace(preconditioner).linalg.norm, target.domain.inequalities  # type: ignore[attr-defined]
    width = norm(preconditioner.apply_transpose(inequalities.normals), axis=1)
    radius = norm(preconditioner.mean) + norm(preconditioner.compute_scales())
    margin = rounding_margin + inequalities.compute_margin(radius)
    distance = inequalities.offsets - inequalities.normals @ preconditioner.mean
    return ((distance < 6 * width + margin) & (margin > _MAX_MARGIN * width)).any()


def compute_user_scales(domain: Domain, preconditioner: Preconditioner) -> Any:
    """Return the standard deviations of the user's variables, which are 0 for a fixed one."""
    if not domain.is_constrained:  # each variable follows one coordinate
        return abs(domain.transform_directions(preconditioner.compute_scales()[:, None])[:, 0])
    rows = domain.transform_directions(preconditioner.build_matrices()[0])
    return get_namespace(rows).linalg.norm(rows, axis=1)


def is_output_coarse(domain: Domain, preconditioner: Preconditioner) -> Any:
    """Whether the working dtype cannot resolve some variable of the user's that is not fixed."""
    mean = domain.transform_to_user(preconditioner.mean)
    scales = compute_user_scales(domain, preconditioner)
    return jnp.any((scales > 0) & (jnp.abs(jnp.spacing(mean)) > MAX_POSITION_SPACING * scales))
