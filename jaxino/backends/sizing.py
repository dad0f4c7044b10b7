"""How many chains warm up, and how many draw."""

import math

import jax

from jaxino.adaptation.few_chains import count_recorded_chains
from jaxino.diagnostics.moments import FAMILY_COUNT
from jaxino.protocols import Target
from jaxino.utils.platforms import get_device, is_accelerator

_ESS_PER_CHAIN = 16  # the least that repays a chain's share of the decorrelation
MAX_CHAINS_PER_DEVICE = 2**17
_SATURATING_COST = 1e8  # of one step of all chains
_ASSUMED_MEMORY = 16 * 2**30


def count_default_chains(target: Target, has_few_chains: bool) -> int:
    """Return the default for a caller that does not know how many draws will be required."""
    domain = target.domain
    if has_few_chains:
        count = count_recorded_chains(domain) * (4 if is_accelerator() else 1)
        return count + -count % (4 * jax.device_count())
    if is_accelerator():
        count = 2048 if domain.is_constrained else 8192
    else:  # every chain must make many draws, which long trajectories make slow
        count = 256 if domain.is_constrained and domain.get_shape().dimension > 100 else 512
    return count + -count % (32 * jax.device_count())


def count_covariance_chains(target: Target, chain_count: int, has_few_chains: bool) -> int:
    """Return `chain_count`, or more if those are too few to estimate the covariance."""
    dimension, maximum = target.domain.get_shape()[0], 256 if target.domain.is_constrained else 4096
    if has_few_chains:
        return max(chain_count, count_recorded_chains(target.domain))
    unit = 32 if dimension <= 64 else 256
    return max(chain_count, min(unit * math.ceil(4 * dimension / unit), maximum))


def count_warm_up_chains(target: Target, chain_count: int, has_few_chains: bool) -> int:
    """Return how many chains warm up when `chain_count` will draw."""
    unit = FAMILY_COUNT * jax.device_count()
    least, count = (count_covariance_chains(target, n, has_few_chains) for n in (1, chain_count))
    enough = unit * math.ceil(least / unit)
    return enough if chain_count >= 2 * enough else count


def count_decorrelation_cycles(copy_count: int) -> int:
    """Return the cycles after which `copy_count` copies of a chain are as good as independent.

    A cycle multiplies the correlation of two copies by 0.4^2 or less, and `copy_count` of those
    correlations add up. This is over twice what that bound requires, for the sake of the tails.
    """
    return 4 + copy_count.bit_length() if copy_count > 1 else 0


def get_memory_budget() -> float:
    """Return the bytes of device memory that the chains may use, and that the draws may use."""
    if not is_accelerator():
        return math.inf
    return (get_device().memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY) / 4


def count_fitting_chains(target: Target, position: jax.Array, extra_floats: int = 0) -> float:
    """Return how many chains like `position` fit in the memory budget of one device."""
    dimension, variable_count, row_count, _ = target.domain.get_shape()
    # The moment sums outweigh the state, and the midpoint test evaluates V twice.
    floats = 24 * (dimension + (variable_count or dimension)) + extra_floats
    floats += 8 * (row_count + target.density.estimate_cost()[1])
    return get_memory_budget() / (floats * position.dtype.itemsize)


def count_accelerator_chains(target: Target, start: jax.Array, ess: float, draws: int) -> int:
    """Return the default number of chains for `sample` on accelerators.

    It is the most that `ess` requires, that add throughput, and that fit in memory. It grows by
    factors of 4, because each new number compiles a program.
    """
    device_count, fitting = jax.device_count(), count_fitting_chains(target, start)
    step_cost = target.estimate_cost() + len(start) * (1 + target.domain.get_shape().row_count / 40)
    required = ess / max(_ESS_PER_CHAIN, draws) / device_count
    useful = min(required, _SATURATING_COST / step_cost, MAX_CHAINS_PER_DEVICE)
    most = max(min(max(useful, FAMILY_COUNT), fitting), FAMILY_COUNT / 16)
    return int(FAMILY_COUNT * 4.0 ** (math.log2(most / FAMILY_COUNT) // 2)) * device_count
