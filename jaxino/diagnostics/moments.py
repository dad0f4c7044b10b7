"""Convergence diagnostics for many short chains, from each chain's moment sums.

The device reduces those sums over the chains, and the host finishes in float64.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.protocols import Target
from jaxino.utils.pytrees import join_shards

# A larger ensemble consists of copies: chain i descends from warm-up chain i mod n, where n is a
# multiple of this number. So chains whose indices differ modulo it are independent.
FAMILY_COUNT = 2048
MIN_ESS_PER_CHAIN = 6.0
MAX_RHAT = 1.01


class Diagnostics(NamedTuple):
    """Statistics of each test function, followed by those of its square."""

    mean: np.ndarray
    variance: np.ndarray
    ess: np.ndarray
    rhat: np.ndarray


class Moments(NamedTuple):
    """Reductions over the chains, for each test function and then for its square.

    A family is one chain, or in a large ensemble all that may descend from one warm-up chain.

    Attributes:
        family_variance, group_variance: The variance of the means of the families, and of the
            groups of nested R-hat, divided by their number and not by one less.
        change_mean, change_variance: Of a family's late mean minus its early mean.
    """

    mean: Any
    mean_square: Any
    family_variance: Any
    group_variance: Any
    change_mean: Any
    change_variance: Any


def compute_test_functions(target: Target, parameters: Any, positions: Array, V: Array) -> Array:
    """Return the user's variables, the whitened coordinates and the values `V`, standardised."""
    whitened = parameters.preconditioner.whiten_position(positions)
    variables = target.domain.standardize_positions(parameters.preconditioner, positions)
    # A small part of a coordinate keeps the last function from being constant where V is.
    last = (V - parameters.potential_mean) / parameters.potential_scale + whitened[0] / 16
    return jnp.clip(jnp.concatenate([variables, whitened, last[None]]), -1e6, 1e6)


def count_groups(chain_count: int) -> int:
    """Chain i belongs to group i mod this number. Groups never exchange states."""
    return 2 * min(max(chain_count // 32, 1), 16)


def _count_families(chain_count: int) -> int:
    return FAMILY_COUNT if chain_count >= 2 * FAMILY_COUNT else chain_count


def reduce_moments(early: list[Array], late: list[Array], draw_counts: Array) -> Array:
    """Return the stacked `Moments` of two parts of a run, given each shard's sums in each."""
    early_sums, late_sums = (join_shards(part) for part in (early, late))
    chain_count, counts = early_sums.shape[-1], draw_counts.astype(early_sums.dtype)

    def compute_variance(values: Array, modulus: int) -> Array:
        """Group the chains by their index modulo `modulus`, weighting each group by its size."""
        centred = values - values.mean(-1, keepdims=True)
        padded = jnp.pad(centred, ((0, 0), (0, 0), (0, -chain_count % modulus)))
        sums = padded.reshape(*values.shape[:-1], -1, modulus).sum(-2)
        return jnp.mean(sums**2, -1) * (modulus / chain_count) ** 2

    means = (early_sums + late_sums) / counts.sum()
    change = late_sums[:2] / counts[1] - early_sums[:2] / counts[0]
    overall, family_count = means.mean(-1), _count_families(chain_count)
    moments = Moments(
        mean=overall[:2],
        mean_square=overall[1:],
        family_variance=compute_variance(means[:2], family_count),
        group_variance=compute_variance(means[:2], count_groups(chain_count)),
        change_mean=change.mean(-1),
        change_variance=compute_variance(change, family_count),
    )
    return jnp.stack(moments).reshape(len(moments), -1)


def compute_diagnostics(moments: Moments, chain_count: int) -> Diagnostics:
    """ESS from the variance of the families' means, and nested R-hat from that of the groups'."""
    variance = np.maximum(moments.mean_square - moments.mean**2, 0)
    groups = count_groups(chain_count)
    within_groups = np.maximum(variance - moments.group_variance, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        ess = (_count_families(chain_count) - 1) * variance / moments.family_variance
        rhat = np.sqrt(1 + moments.group_variance * groups / (groups - 1) / within_groups)
    # Test functions are standardised, so one that hardly varies means stuck chains.
    is_constant = np.tile(variance[: len(variance) // 2] < 1e-8, 2) | ~np.isfinite(ess)
    ess, rhat = np.where(is_constant, 0, ess), np.where(is_constant, np.inf, rhat)
    return Diagnostics(moments.mean, variance, ess, rhat)


def estimate_extreme_noise(function_count: int, chain_count: int) -> tuple[float, float]:
    """Return what noise does to the worst of so many functions, for stationary chains.

    The first number is the factor by which the lowest ESS reads too low. The second, divided by
    the ESS, is how far the highest squared R-hat exceeds 1.
    """
    groups = count_groups(chain_count)
    # Wilson and Hilferty's quantile of a chi-square, divided by its degrees of freedom.
    variance = 2 / (9 * (np.array([chain_count, groups]) - 1))
    normal = NormalDist().inv_cdf(1 - 1 / function_count)
    ess_noise, group_noise = (1 - variance + normal * variance**0.5) ** 3
    return ess_noise, groups * group_noise


def has_drifted(moments: Moments, chain_count: int) -> bool:
    """Whether the chains' means differ between the two parts of the run.

    All chains start at one point, so their agreement cannot show convergence. Stationary
    chains fail this test about once in a thousand.
    """
    families, normal = _count_families(chain_count), np.sqrt(2 * np.log(200 * len(moments.mean)))
    limit = normal * (1 + (normal**2 + 1) / (2 * families))  # for Student's t and skewness
    errors = np.sqrt(moments.change_variance / (families - 1))
    return bool(np.any(np.abs(moments.change_mean) > limit * errors))
