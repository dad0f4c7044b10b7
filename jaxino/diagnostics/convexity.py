"""The test of convexity, which warm-up, `sample` and `Sampler.run` all apply."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.protocols import Preconditioner, Target
from jaxino.utils.batching import vmap_last

# Heavy tails and unknown scales violate convexity at under 1% of the pairs of stationary chains,
# and are sampled correctly. Visible funnels and second modes do at a third or more.
MAX_VIOLATION_SHARE = 0.05


class MidpointTest(NamedTuple):
    """For each chain: is V too high, or infinite, halfway to another chain? And V's noise there.

    `potential_noise` is the change in V when the position changes by a float or two.
    """

    convexity_violation: Array
    infeasible_midpoint: Array
    potential_noise: Array


def run_midpoint_test(target: Target, positions: Array, potentials: Array) -> MidpointTest:
    """Evaluate V twice for each chain."""
    eps, points = jnp.finfo(potentials.dtype).eps, vmap_last(target.get_argument)(positions)
    others, other_potentials = jnp.roll(points, 1, -1), jnp.roll(potentials, 1)
    bits = others.view(jnp.int32 if others.dtype == jnp.float32 else jnp.int64)
    random_bits = bits >> jnp.arange(len(points), dtype=bits.dtype)[:, None] % 11 & 1
    perturbed = points + eps * points * (2 * random_bits - 1).astype(points.dtype)
    both = jnp.concatenate([(points + others) / 2, perturbed], -1)
    middle, nearby = jnp.split(vmap_last(target.density.compute_potential)(both), 2)

    noise = jnp.where(jnp.isfinite(nearby), jnp.abs(nearby - potentials), 0)
    rounding = 8 * (eps * jnp.abs(potentials) + noise + jnp.mean(noise))
    tolerance = 0.05 + rounding + 0.01 * jnp.abs(potentials - other_potentials)
    is_infeasible, excess = ~jnp.isfinite(middle), middle - potentials / 2 - other_potentials / 2
    return MidpointTest(~is_infeasible & (excess > tolerance), is_infeasible, noise)


def is_nonconvex(violations: Any, infeasible: Any, pairs: Any, scales: Preconditioner) -> Any:
    """Whether too many of `pairs` midpoints of stationary chains were too high, or `infeasible`.

    Rounding can put a midpoint outside if both its ends touch one part of the boundary.
    """
    spacing, allowed = scales.compute_relative_float_spacing().max(), MAX_VIOLATION_SHARE * pairs
    is_infeasible = infeasible > 2 + pairs * 8 * len(scales.mean) * spacing**2
    return is_infeasible | (violations > allowed + 4 * allowed**0.5)
