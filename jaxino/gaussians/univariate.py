"""The standard normal on an interval: its mass, moments and quantiles, in log space.

XLA:CPU's `log_ndtr` and `ndtri` are slow, and the latter underflows beyond 13 sd in float32. So
both are polynomials here, interpolated from SciPy's functions. An interval is passed with its
`width`, which the caller may know more precisely than `upper - lower`.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxino.utils.platforms import add_cpu_barrier

MAX_BOUND = 1e15  # stands for infinity; its square is finite in float32
_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_POLE = 4.0  # (x - _POLE) / (x + _POLE) maps the positive axis to (-1, 1)
_MAX_ROOT = (2 * math.log(2)) ** -0.25  # (-2 log p)^(-1/4) at the median


def _select_larger(first: Array, second: Any) -> Array:
    """Like `jnp.maximum`, which takes several instructions to propagate a NaN from either side."""
    return jnp.where(first < second, second, first)


def _select_smaller(first: Array, second: Any) -> Array:
    return jnp.where(first > second, second, first)


def _clip_values(values: Array, lower: Any, upper: Any) -> Array:
    return _select_smaller(_select_larger(values, lower), upper)


def _compute_tail_ratio(point: np.ndarray) -> np.ndarray:
    x = _POLE * (1 + point) / (1 - point)
    return special.erfcx(x / math.sqrt(2)) / 2 * (x + _POLE)


def _compute_quantile_ratio(point: np.ndarray) -> np.ndarray:
    radius = ((point + 1) / 2 * _MAX_ROOT) ** -2
    return -special.ndtri_exp(-(radius**2) / 2) / radius


@cache
def _interpolate_function(function: Callable, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(function, degree)
    return np.polynomial.chebyshev.cheb2poly(series.coef)[::-1].tolist()


def _evaluate_interpolant(function: Callable, degree: int, point: Array) -> Array:
    """`degree` is odd. Horner's rule in the square has half the latency of the plain rule."""
    total: Any = 0.0
    for odd, even in itertools.batched(_interpolate_function(function, degree), 2):
        total = total * (point * point) + (odd * point + even)
    return total


@jax.jit
def _compute_scaled_tail(x: Array) -> Array:
    """Return P(Z > x) exp(x^2 / 2), for x >= 0."""
    inverse, degree = 1 / (x + _POLE), 9 if x.dtype == jnp.float32 else 25
    return inverse * _evaluate_interpolant(_compute_tail_ratio, degree, 1 - 2 * _POLE * inverse)


def _invert_log_tail(log_tail: Array) -> Array:
    """Return the x >= 0 for which log P(Z > x) is `log_tail`."""
    radius = jnp.sqrt(-2 * log_tail)
    point = 2 / _MAX_ROOT * jax.lax.rsqrt(radius) - 1
    x = radius * _evaluate_interpolant(_compute_quantile_ratio, 13, point)
    if x.dtype == jnp.float32:
        return x
    tail = _compute_scaled_tail(x)  # one Newton step doubles the seven digits
    return x + (jnp.log(tail) - x * x / 2 - log_tail) * tail / _DENSITY_AT_ZERO


class _Interval(NamedTuple):
    """An interval, reflected by `sign` so that `far` >= |`near`|.

    Attributes:
        mode: Its point of highest density. The masses are multiplied by exp(mode^2 / 2).
        near_tail, far_tail: The masses beyond |`near`| and beyond `far`.
    """

    sign: Array
    near: Array
    far: Array
    mode: Array
    near_tail: Array
    far_tail: Array
    mass: Array

    def compute_decay(self, x: Array) -> Array:
        """Return the density at `x`, relative to that at the mode."""
        return jnp.exp((self.mode - x) * (self.mode + x) / 2)


@jax.jit
def _measure_interval(lower: Array, upper: Array, width: Array) -> _Interval:
    # Without the barriers, XLA:CPU would repeat what precedes them in each of its consumers.
    lower, upper = (_clip_values(bound, -MAX_BOUND, MAX_BOUND) for bound in (lower, upper))
    lower, upper, width = add_cpu_barrier((lower, upper, _clip_values(width, 0, MAX_BOUND)))
    sign = jnp.where(lower + upper < 0, -1, 1).astype(lower.dtype)
    near, far = _select_larger(lower, -upper), _select_larger(upper, -lower)
    mode = _select_larger(near, 0)
    gap, is_central = jnp.where(near > 0, width, far), near < 0
    near_decay = jnp.exp(-(_select_smaller(near, 0) ** 2) / 2)
    near_tail = near_decay * _compute_scaled_tail(abs(near))
    far_tail = jnp.exp(-gap * (far + mode) / 2) * _compute_scaled_tail(abs(far))
    near_tail, far_tail = add_cpu_barrier((near_tail, far_tail))
    mass = jnp.where(is_central, 1 - near_tail, near_tail) - far_tail
    # The difference cancels on a narrow interval, where a series about the midpoint converges.
    drop, square = (near + far) * width / 2, width * width
    series = (drop**2 - square) / 24 + (drop**4 - 6 * drop**2 * square + 3 * square**2) / 1920
    decay = near_decay * jnp.exp(square / 8 - drop / 2)
    is_narrow = width + drop < 3 * float(jnp.finfo(mass.dtype).eps) ** (1 / 7)
    mass = jnp.where(is_narrow, _DENSITY_AT_ZERO * decay * width * (1 + series), mass)
    return _Interval(sign, near, far, mode, near_tail, far_tail, add_cpu_barrier(mass))


def compute_log_mass(lower: Array, upper: Array, width: Array) -> Array:
    """Return log P(lower < Z < upper)."""
    interval = _measure_interval(lower, upper, width)
    return add_cpu_barrier(jnp.log(interval.mass) - interval.mode**2 / 2)


@jax.jit
def estimate_moments(lower: Array, upper: Array, width: Array) -> tuple[Array, Array]:
    """Return the mean and the variance, accurately enough to shape a proposal."""
    sign, near, far, mode, *_, mass = interval = _measure_interval(lower, upper, width)
    first, second = (_DENSITY_AT_ZERO * interval.compute_decay(x) / mass for x in (near, far))
    mean = first - second
    variance = 1 + first * (near - mean) - second * (far - mean)
    # Those formulas cancel where the density is about uniform or exponential.
    rate = mode + 2 / (mode + 1)
    is_concentrated = ~(width > 0.1) | (mode > 8)
    precision = 12 / width**2 + rate**2
    mean = jnp.where(is_concentrated, near + jax.lax.rsqrt(4 / width**2 + rate**2), mean)
    variance = jnp.where(is_concentrated, 1 / precision, _clip_values(variance, 0, 1))
    return add_cpu_barrier((sign * mean, variance))


@jax.custom_jvp
def _invert_cdf(lower: Array, upper: Array, width: Array, uniform: Array) -> tuple[Array, ...]:
    """Return the quantile, the log of the scaled mass, and the mode."""
    sign, near, _, mode, near_tail, far_tail, mass = _measure_interval(lower, upper, width)
    below = jnp.where(sign > 0, uniform, 1 - uniform)
    upper_tail, lower_tail = far_tail + (1 - below) * mass, near_tail + below * mass
    is_negative = (near < 0) & (lower_tail < upper_tail)
    tail = _select_larger(jnp.where(is_negative, lower_tail, upper_tail), 1e-30)
    magnitude = _invert_log_tail(_select_smaller(jnp.log(tail) - mode**2 / 2, -math.log(2)))
    quantile = _clip_values(jnp.where(is_negative, -sign, sign) * magnitude, lower, upper)
    return add_cpu_barrier(_clip_values(quantile, -MAX_BOUND, MAX_BOUND)), jnp.log(mass), mode


@_invert_cdf.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    # `width` is `upper - lower`, so its tangent is accounted for. The mode counts as a constant.
    lower, upper, _, uniform = primals
    quantile, log_mass, mode = outputs = _invert_cdf(*primals)
    is_empty = log_mass == -jnp.inf
    quantile_change = mass_change = zeros = jnp.zeros_like(quantile)
    for bound, change, sign, share in (
        (lower, tangents[0], -1, 1 - uniform),
        (upper, tangents[1], 1, uniform),
    ):
        bound = _clip_values(bound, -MAX_BOUND, MAX_BOUND)
        exponents = (mode - bound) * (mode + bound) / 2 - log_mass
        exponents = jnp.stack([exponents, (quantile - bound) * (quantile + bound) / 2])
        hazard, ratio = jnp.exp(jnp.where(is_empty, -jnp.inf, exponents))
        mass_change += sign * _DENSITY_AT_ZERO * hazard * change
        quantile_change += share * ratio * change
    return outputs, (quantile_change, mass_change, zeros)


@jax.jit
def draw_truncated(lower: Array, upper: Array, width: Array, uniform: Array) -> tuple[Array, Array]:
    """Return the `uniform` quantile of the interval, and its log mass. Both are differentiable."""
    quantile, log_mass, mode = _invert_cdf(*jnp.broadcast_arrays(lower, upper, width, uniform))
    return quantile, log_mass - mode**2 / 2
