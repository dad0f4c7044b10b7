"""The precision of input data: which values carry rounding error, and how much."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxino.geometry.constraints import EPSILON, CooMatrix

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def get_epsilon(data: Any) -> float:
    """Return the machine epsilon of the narrowest float type in `data`, which may be nested."""
    dtypes, epsilon = set(), EPSILON
    for leaf in (each for each in jax.tree.leaves(data) if type(each) not in (int, float)):
        if hasattr(leaf, "columns"):
            dtypes.update(leaf.dtypes)
        elif hasattr(leaf, "dtype"):
            dtypes.add(leaf.dtype)
        if getattr(leaf, "dtype", None) == np.dtype(object):
            epsilon = max(epsilon, get_epsilon(np.asarray(leaf).tolist()))
    for dtype in (getattr(each, "numpy_dtype", getattr(each, "subtype", each)) for each in dtypes):
        if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating):
            epsilon = max(epsilon, float(jnp.finfo(dtype).eps))
    return epsilon


def estimate_relative_errors(values: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the epsilon of each value that was rounded to less than float64, and zero elsewhere.

    `epsilon` is that of the narrowest type among `values`. Values such as 3 and 0.25 are exact in
    any type. A float32 that was converted to float64 is recognised by its significand.
    """
    result = np.zeros(values.shape)
    is_narrow = np.clip(values, -1e38, 1e38).astype(np.float32) == values
    values = abs(values[is_narrow])
    significands, errors = np.frexp(values)[0], np.zeros(values.shape)
    bits = (significands * 2**24).astype(np.int64)
    is_irregular = (np.bitwise_count(bits ^ (bits >> 1)) > 5) & (values % 2.0**-10 != 0)
    for candidate in sorted({FLOAT32_EPSILON, max(epsilon, FLOAT32_EPSILON)}):
        bit_count = 1 - round(np.log2(candidate))
        is_exact = significands * 2 ** (bit_count // 2) % 1 == 0
        is_exact |= (values % 1 == 0) & (values < 2 ** (bit_count - 2))
        is_rounded = (significands * 2**bit_count % 1 == 0) & ~is_exact
        errors[is_rounded & (is_irregular | (candidate <= epsilon))] = candidate
    result[is_narrow] = errors
    return result


def estimate_row_errors(matrix: CooMatrix, epsilons: np.ndarray) -> np.ndarray:
    """Return the largest of `estimate_relative_errors` in each row, given the rows' `epsilons`."""
    errors = np.zeros(len(epsilons))
    for epsilon in np.unique(epsilons[epsilons > 0]):
        entries = epsilons[matrix.rows] == epsilon
        entry_errors = estimate_relative_errors(matrix.values[entries], epsilon)
        np.maximum.at(errors, matrix.rows[entries], entry_errors)
    return errors


def is_narrow_interval(lower: np.ndarray, upper: np.ndarray, epsilon: float) -> np.ndarray:
    """Return a mask of the intervals between nearby floats of one type, which are intended."""
    epsilon, sides = (
        max(epsilon, FLOAT32_EPSILON),
        np.nan_to_num(np.stack([lower, upper]), posinf=0, neginf=0),
    )
    is_representable = (np.frexp(sides)[0] * 2 / epsilon % 1 == 0).all(axis=0)
    return is_representable & (lower < upper) & (lower > upper - 16 * epsilon * abs(sides[1]))


def is_short_decimal(values: np.ndarray, digit_count: int, epsilon: Any = EPSILON) -> np.ndarray:
    """Return a mask of the values with at most `digit_count` digits: literals, not residuals."""
    values = np.where(np.isfinite(values) & (abs(values) > 1e-290), abs(values), 1.0)
    scaled = values / 10.0 ** (np.floor(np.log10(values)) + 1 - digit_count)
    return abs(scaled - np.round(scaled)) <= 4 * epsilon * scaled
