"""`step_truncated_gaussian`: one Markov step for a Gaussian in a box, as a pure function."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxino.densities.quadratic import Gaussian
from jaxino.errors import InfeasibleError, InputError
from jaxino.gaussians.step import step_box
from jaxino.geometry.labels import find_order, get_labels
from jaxino.runtime import arguments
from jaxino.runtime.boxes import read_box
from jaxino.utils.arrays import convert_to_arrays, get_namespace, is_traced
from jaxino.utils.derivatives import call_without_derivative
from jaxino.utils.pytrees import get_working_dtype


def _read_position(position: Any, size: int) -> Any:
    arrays = convert_to_arrays(position, "position")
    if position is None or isinstance(arrays, dict):
        raise InputError(f"position must be a vector of {size} numbers, not {position!r:.60}.")
    position = get_namespace(arrays).asarray(arrays)
    if position.ndim > 1 or position.size != size:
        raise InputError(
            f"position has shape {position.shape}, but the Gaussian has {size} variables. For a "
            "batch of chains, use jax.vmap, with one key for each."
        )
    if not is_traced(position) and np.isnan(position).any():
        raise InputError(
            "position holds NaN. Pass any numbers; they need not be within the bounds."
        )
    return position


def step_truncated_gaussian(
    key: Array, position: Any, gaussian: Gaussian, lower: Any = None, upper: Any = None
) -> Array:
    """Take one Markov step that leaves `gaussian`, restricted to the box, exactly invariant.

    It is pure and needs no warm-up, so the Gaussian and the bounds may be new on every call, as in
    a Gibbs sampler. Invalid input gives NaN if it is traced. The result has no derivative.

    Args:
        key: A JAX key, new for each step and each chain.
        position: The current point, a vector. One outside the box is replaced by a point inside.
        gaussian: A `Gaussian` of at most 1,000 variables. Its covariance may be singular.
        lower, upper: A number, or one for each variable. None and infinity mean no bound. Equal
            bounds fix a variable, and the others are then conditioned on it.

    Raises:
        InputError, InfeasibleError: Concrete input is invalid.

    >>> import jax
    >>> gaussian = Gaussian([0, 0], [[1, 0.5], [0.5, 1]])
    >>> position = step_truncated_gaussian(jax.random.key(0), [0, 0], gaussian, lower=40)
    >>> bool(((40 <= position) & (position < 41)).all())
    True
    """
    key_data = arguments.read_key(key)
    covariance, box, labels = read_box(gaussian, lower, upper)
    if not is_traced(box, covariance) and not box.check_bounds(covariance.scale)[1].all():
        raise InfeasibleError(
            "The box holds no point of the Gaussian: a lower bound is +inf, an upper bound is "
            "-inf, or a variable with zero variance has its mean out of bounds. Change that bound."
        )
    own_labels, position = get_labels(position), _read_position(position, gaussian.size)
    order = find_order(own_labels, "position", labels, "the box")
    flat = position.reshape(-1) if order is None else position[order]
    moved = call_without_derivative(step_box, key_data, covariance, box, flat)
    moved = moved if order is None else moved[np.argsort(order)]
    return jax.numpy.asarray(moved, get_working_dtype(position)).reshape(position.shape)
