"""Divide the cost of a cycle among the kernels, by their measured mixing.

Warm-up measures one *slot* per iteration: the coordinate kernel along the preconditioner's columns
(0) and along the user's axes (1), and then each joint kernel (2, ...).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.kernels.composition import Composition
from jaxino.protocols import Kernel, Target

# The coordinate kernel's possible shares of the cost. It is never dropped: it frees the tails.
_SHARES = 0.04, 0.12, 0.25, 0.4, 0.6, 0.8, 0.9, 1.0
_DECAY_PER_DRAW = 0.9, 3.0  # the range of minus the log autocorrelation from draw to draw


class MixingRates(NamedTuple):
    """What warm-up has measured.

    Attributes:
        rates: The decay of log autocorrelation per block, for each slot and test function.
        step_counts: Each joint kernel's blocks per iteration, enough to measure its rate.
    """

    rates: Array
    step_counts: Array

    def plan_iteration(self, slot: Array, coordinate_blocks: int) -> Array:
        """Return the block counts that run only `slot`: for 0 and 1, one step per coordinate."""
        joint = jnp.where(jnp.arange(2, len(self.rates)) == slot, self.step_counts, 0)
        return jnp.append(jnp.where(slot < 2, coordinate_blocks, 0).astype(joint.dtype), joint)

    def add_iteration(
        self, slot: Array, decorrelation: Array, counts: Array, learning_rate: Array, dimension: int
    ) -> "MixingRates":
        rate = -jnp.log(jnp.maximum(1 - decorrelation, 0.08)) / jnp.sum(counts)
        did_run = jnp.arange(len(self.rates)) == slot
        weight = jnp.where(did_run, jnp.minimum(1.5 * learning_rate, 1), 0)[:, None]
        rates = self.rates + weight * (rate[None] - self.rates)
        maximum = jnp.minimum(2 * self.step_counts, 4 + dimension // 2)
        step_counts = jnp.clip(jnp.round(0.8 / (jnp.mean(rates[2:], 1) + 1e-6)), 1, maximum)
        return MixingRates(rates, jnp.where(did_run[2:], step_counts, self.step_counts))


def count_coordinate_blocks(composition: Composition, dimension: int) -> int:
    return -(-dimension // composition.kernels[0].block_size)


def has_exact_reference(target: Target, kernel: Kernel) -> bool:
    return kernel.uses_quadratic_form and target.density.get_quadratic_form() is not None


def _compute_soft_minimum(rates: Array) -> Array:
    """Reduce over the test functions. The plain minimum would mostly measure noise."""
    minimum = jnp.min(rates, -1, keepdims=True) + 1e-20
    return minimum[..., 0] * jnp.mean((minimum / (rates + 1e-20)) ** 8, -1) ** (-1 / 8)


class CyclePlan(NamedTuple):
    """A composition's final cycle.

    Attributes:
        rate: The decay of the slowest test function per unit of cost.
        needs_coordinate_steps: False if the coordinate kernel need not even be measured.
        needs_final_window: Whether a kernel that `uses_covariance` does most of the work.
    """

    rate: Array
    use_axes: Any
    block_counts: Array
    needs_coordinate_steps: Any = True
    needs_final_window: Any = False


def plan_cycle(target: Target, composition: Any, parameters: Any, rates: Array) -> CyclePlan:
    """Pair the coordinate kernel with each joint kernel in turn, and return the fastest plan."""
    costs = composition.estimate_block_costs(target, parameters)
    plans = [_plan_pair(target, composition, index, costs, rates) for index in range(1, len(costs))]
    best = jnp.argmax(jnp.stack([plan.rate for plan in plans]))
    return CyclePlan(*(jnp.stack(options)[best] for options in zip(*plans, strict=True)))


def _plan_pair(target: Target, composition: Any, index: int, costs: list, rates: Array) -> Any:
    kernel, joint_rates = composition.kernels[index], rates[index + 1]
    dimension, variable_count, *_ = target.domain.get_shape()
    coordinate_cost, joint_cost = (costs[0], costs[index])
    joint_rate = _compute_soft_minimum(joint_rates)

    def build_counts(coordinate: Any, joint: Any) -> Array:
        return jnp.zeros(len(costs), rates.dtype).at[0].set(coordinate).at[index].set(joint)

    joint_only = jnp.clip(_DECAY_PER_DRAW[0] / joint_rate, 1, 1e6)
    if kernel.is_exclusive:
        return CyclePlan(jnp.full_like(joint_rate, jnp.inf), False, build_counts(0, joint_only))

    share = jnp.array(_SHARES, rates.dtype)
    blocks, steps = share / coordinate_cost, (1 - share) / joint_cost
    mixed = blocks[None, :, None] * rates[:2, None] + (steps[:, None] * joint_rates[None])[None]
    # A fitted reference that is often rejected leaves a few chains stuck for long, which no single
    # iteration shows. Only the coordinate kernel frees them, so it then gets a larger share.
    minimum_share = jnp.minimum(0.53 - joint_rate, 0.4) if kernel.uses_covariance else 0
    slowest = jnp.where(share >= minimum_share, _compute_soft_minimum(mixed), 0).ravel()
    best = jnp.argmax(slowest)
    counts = jnp.stack([blocks, steps])[:, best % len(_SHARES)]
    # This spacing balances the cost of keeping draws against the ESS that thinning discards.
    draw_cost = dimension * (8 + dimension / 40) + variable_count * (16 + dimension / 12)
    decay = jnp.clip(jnp.cbrt(6 * draw_cost * slowest[best]), *_DECAY_PER_DRAW)
    counts *= jnp.clip(decay / slowest[best], 1 / jnp.max(counts), 1e4 / jnp.max(counts))

    suffices: Any = False
    if has_exact_reference(target, kernel):
        # One step per coordinate seldom gives a decay of 1. With a lower bound than 0.6, chains in
        # an exponential tail would end their warm-up still correlated with its start.
        pass_cost = coordinate_cost * count_coordinate_blocks(composition, dimension)
        suffices = (jnp.mean(joint_rates) * pass_cost > 1.2 * joint_cost) & (joint_rate > 0.6)
    coordinate, joint = jnp.where(suffices, jnp.stack([0, joint_only]), counts)
    coordinate = jnp.maximum(coordinate, 1 / 64)
    is_dominant = kernel.uses_covariance and joint * joint_cost > coordinate * coordinate_cost
    plan = slowest[best], best >= len(_SHARES), build_counts(coordinate, joint)
    return CyclePlan(*plan, jnp.logical_not(suffices), is_dominant)
