"""Importance weights: reduced to three moments on the device, and combined on the host."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def compute_moments(log_weights: Array) -> Array:
    """Return the largest log weight, then the sums of the scaled weights and of their squares.

    The weights are scaled by the largest, so they lie in [0, 1] and float32 suffices.
    """
    log_scale = jnp.max(log_weights, initial=jnp.finfo(log_weights.dtype).min)
    powers = lax.broadcasted_iota(log_weights.dtype, (2, log_weights.size), 0) + 1
    sums = jnp.sum(jnp.exp(powers * (log_weights.reshape(1, -1) - log_scale)), 1)
    return jnp.append(log_scale, sums)


class Weights(NamedTuple):
    """Independent weights with one mean: their number, and the logs of their sum and of squares."""

    size: int = 0
    log_total: float = -math.inf
    log_squares: float = -math.inf

    @classmethod
    def from_moments(cls, moments: np.ndarray, size: int, log_offset: float = 0.0) -> "Weights":
        """Convert `compute_moments` of `size` log weights, and add `log_offset` to each of them."""
        log_scale, total, squares = moments.tolist()
        if not total > 0:
            return cls(size)
        log_scale += log_offset
        return cls(size, log_scale + math.log(total), 2 * log_scale + math.log(squares))

    def merge(self, *others: "Weights") -> "Weights":
        sizes, *logs = zip(self, *others, strict=True)
        return Weights(sum(sizes), *np.logaddexp.reduce(logs, axis=1).tolist())

    @property
    def log_mean(self) -> float:
        return self.log_total - math.log(self.size)

    @property
    def efficiency(self) -> float:
        """The effective share of the weights: 1 if they are equal, 1 / size if one has it all."""
        if not math.isfinite(self.log_total):
            return 0.0
        return min(math.exp(2 * self.log_total - self.log_squares) / self.size, 1.0)

    @property
    def variance(self) -> float:
        """The variance of one weight, relative to the square of the mean."""
        return 1 / self.efficiency - 1 if self.efficiency else math.inf

    @property
    def stderr(self) -> float:
        """The standard error of `log_mean`."""
        return math.sqrt(self.variance / (self.size - 1))


def fetch_weights(moments: list[Array], size: int, log_offset: float = 0.0) -> Weights:
    """Fetch and merge the `moments` of several sets of `size` weights."""
    fetched = jax.device_get(moments)
    return Weights().merge(*(Weights.from_moments(each, size, log_offset) for each in fetched))
