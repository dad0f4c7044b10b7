"""`estimate_log_probability`: the probability of a box, as a pure function."""

from typing import Any

from jax import Array

from jaxino.densities.quadratic import Gaussian
from jaxino.gaussians.estimator import REPLICATE_COUNT, estimate_box
from jaxino.integration.estimate import Estimate
from jaxino.runtime import arguments
from jaxino.runtime.boxes import read_box

_MIN_POINTS, _MAX_POINTS = 4 * REPLICATE_COUNT, 2**22


def estimate_log_probability(
    key: Array, gaussian: Gaussian, lower: Any = None, upper: Any = None, *, num_points: int = 1024
) -> Estimate:
    """Estimate log P(lower <= x <= upper) for x from `gaussian`, by randomised quasi-Monte Carlo.

    It is pure: it runs under `jit` and `vmap`, and `value` is differentiable in the mean, the
    covariance and the bounds. Invalid input gives NaN if it is traced.

    Args:
        key: A JAX key. Estimates from different keys are independent.
        gaussian: A `Gaussian` of at most 1,000 variables. Its covariance may be singular.
        lower, upper: A number, or one for each variable. None and infinity mean no bound.
        num_points: The number of points, from 32 to 2^22. It is rounded up to a power of two.

    Returns:
        An `Estimate` of JAX scalars, in which `value` +- 1.96 `stderr` is a 95% interval.

    Raises:
        InputError: Concrete input is invalid.

    >>> import jax, math
    >>> gaussian = Gaussian([0, 0], [[1, 0.5], [0.5, 1]])
    >>> estimate = estimate_log_probability(jax.random.key(0), gaussian, lower=0)
    >>> bool(abs(estimate.value - math.log(1 / 3)) < 5 * estimate.stderr < 0.01)
    True
    """
    key_data = arguments.read_key(key)
    num_points = arguments.read_count(num_points, "num_points", _MIN_POINTS, _MAX_POINTS)
    covariance, box, _ = read_box(gaussian, lower, upper)
    value, stderr, *_ = estimate_box(key_data, covariance, box, 1 << (num_points - 1).bit_length())
    return Estimate(value, stderr, gaussian.size)
