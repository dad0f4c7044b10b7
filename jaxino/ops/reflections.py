"""The reflection loop of a trajectory in a polytope, in the space of its inequalities.

The loop follows each inequality's slack and normal velocity, at O(rows) per reflection, and never
evaluates V. Time t is measured as tan(w t / 2) / w, where w^2 is the precision of the Gaussian
reference. That needs no trigonometry, and is t / 2 when w = 0.

`reflect_once` holds the arithmetic. The XLA form here and the fused GPU kernel differ only in the
`RowOperations` that they give it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxino.ops.indexing import add_to_entry, find_maximum, get_entry
from jaxino.protocols import MIN_SLACK
from jaxino.utils.batching import get_batch_maximum
from jaxino.utils.loops import get_block_size, repeat_padded
from jaxino.utils.platforms import disable_cpu_loop_hoisting

_LAUNCHES_PER_REFLECTION = 4
_MAX_PACKED_ROWS = 256  # with more rows, an index in its low bits leaves a hit time too coarse


class Dynamics(NamedTuple):
    """What all trajectories share.

    Attributes:
        scaled_gram_matrix: Row j is the change in every normal velocity per unit of normal
            velocity reflected at inequality j.
        max_reflections: A trajectory that needs more reflections stops with time remaining.
        precision: w^2, which is 0 for parabolic trajectories and None for straight ones.
        force: The acceleration towards each inequality at zero slack; None if straight.
        widths: For straight trajectories, each row may also have an opposite inequality this far
            from it.
    """

    scaled_gram_matrix: Array
    max_reflections: Array
    precision: Array | None = None
    force: Array | None = None
    widths: Array | None = None


class Trajectory(NamedTuple):
    """The state of the loop. The last reflection is not yet applied to `normal_velocity`.

    Attributes:
        impulses: For each inequality, its impulses weighted by their effect on the end point.
        remaining_time: Positive at the end only if `max_reflections` was exceeded.
        hit_index, impact: The row and the normal velocity of the last reflection.
        total_impacts: For each inequality, the sum of its impacts, if the caller needs them.
    """

    impulses: Array
    remaining_time: Array
    reflection_count: Array
    slack: Array
    normal_velocity: Array
    hit_index: Array
    impact: Array
    total_impacts: Any = None


class RowOperations(Protocol):
    """Operations between arrays with an entry per inequality, and scalars of one trajectory."""

    def broadcast_scalar(self, scalar: Array) -> Array:
        """Return `scalar` in a form that combines elementwise with such an array."""

    def divide(self, numerator: Array, denominator: Array) -> Array:
        """Divide elementwise by positive, normal floats, to within a few units of rounding."""

    def find_maximum(self, function: Callable[..., Array], *arrays: Any) -> tuple[Array, Array]:
        """Return the index and the value of the maximum of the elementwise `function(*arrays)`."""

    def get_entry(self, array: Array, index: Array) -> Array:
        """Return `array[index]`."""

    def add_to_entry(self, array: Array, index: Array, amount: Array) -> Array:
        """Return `array` with `amount` added at `index`."""

    def get_gram_row(self, index: Array) -> Array:
        """Return row `index` of the scaled Gram matrix."""


def compute_sine(precision: Array | None, time: Array) -> Array:
    """Return sin(w t) / w: the displacement per unit of initial velocity."""
    return 2 * time if precision is None else 2 * time / (1 + precision * time * time)


def _compute_inverse_hit_time(
    divide: Any,
    precision: Array | None,
    slack: Array,
    velocity: Array,
    force: Array | None,
    widths: Array | None,
) -> Array:
    """Return 1 / time to contact, in a form that does not cancel; negative if there is none."""
    if widths is not None:
        slack, velocity = jnp.where(velocity > 0, slack, widths - slack), jnp.abs(velocity)
    if precision is None or force is None:
        return divide(2 * velocity, jnp.maximum(slack, MIN_SLACK))
    quadratic_term = 2 * force + precision * slack
    discriminant = velocity * velocity + slack * quadratic_term
    root = jnp.sqrt(jnp.maximum(discriminant, 0))
    numerator = jnp.where(velocity > 0, velocity + root, quadratic_term)
    denominator = jnp.where(velocity > 0, slack, root - velocity)
    return divide(jnp.where(discriminant > 0, numerator, -1), jnp.maximum(denominator, MIN_SLACK))


def reflect_once(
    rows: RowOperations, dynamics: Dynamics, iteration: Array, state: Trajectory
) -> Trajectory:
    """Advance to the next contact, or to the end. Iterations past either limit change nothing."""
    _, max_reflections, precision, force, widths = dynamics
    broadcast, slack, remaining = rows.broadcast_scalar, state.slack, state.remaining_time

    # Applying each reflection one iteration late lets XLA update the velocities in place.
    velocity = state.normal_velocity - broadcast(state.impact) * rows.get_gram_row(state.hit_index)
    index, inverse_time = rows.find_maximum(
        partial(_compute_inverse_hit_time, rows.divide, precision), slack, velocity, force, widths
    )
    is_exhausted = jnp.broadcast_to(iteration > max_reflections, remaining.shape)
    allowed = jnp.where(is_exhausted, 0, remaining)
    is_hit = inverse_time * allowed > 1
    time = jnp.where(is_hit, 1 / inverse_time, allowed)

    sine = compute_sine(precision, time)
    if precision is None or force is None:
        remaining, slack = remaining - time, slack - velocity * broadcast(sine)
    else:
        remaining = (remaining - time) / (1 + precision * remaining * time)
        acceleration, cosine = force + precision * slack, 1 - precision * time * sine
        slack = slack - broadcast(sine) * (velocity + acceleration * broadcast(time))
        velocity = velocity * broadcast(cosine) + acceleration * broadcast(sine)

    impact = jnp.where(is_hit, rows.get_entry(velocity, index), 0)
    impulses = rows.add_to_entry(state.impulses, index, impact * compute_sine(precision, remaining))
    count = jnp.where(is_hit, state.reflection_count + 1, state.reflection_count)
    totals = state.total_impacts
    totals = None if totals is None else rows.add_to_entry(totals, index, impact)
    return Trajectory(impulses, remaining, count, slack, velocity, index, impact, totals)


class _SingleChainOperations(NamedTuple):
    """`RowOperations` on the vectors of one chain."""

    scaled_gram_matrix: Array

    def broadcast_scalar(self, scalar: Array) -> Array:
        return scalar

    def divide(self, numerator: Array, denominator: Array) -> Array:
        return numerator / denominator

    def find_maximum(self, function: Callable[..., Array], *arrays: Any) -> tuple[Array, Array]:
        index, value = find_maximum(function(*arrays))
        if len(self.scaled_gram_matrix) > _MAX_PACKED_ROWS:
            value = function(*(None if a is None else get_entry(a, index) for a in arrays))
        return index, value

    def get_entry(self, array: Array, index: Array) -> Array:
        return get_entry(array, index)

    def add_to_entry(self, array: Array, index: Array, amount: Array) -> Array:
        return add_to_entry(array, index, amount)

    def get_gram_row(self, index: Array) -> Array:
        return get_entry(self.scaled_gram_matrix, index)


def run_reflections(
    dynamics: Dynamics, slack: Array, normal_velocity: Array, duration: Array, totals: Any = None
) -> Trajectory:
    """Integrate one trajectory with XLA. `totals` is the initial `total_impacts`."""
    zero = jnp.zeros_like(duration)
    start = jnp.zeros_like(slack), duration, zero, slack, normal_velocity, jnp.int32(0), zero
    step = partial(reflect_once, _SingleChainOperations(dynamics.scaled_gram_matrix), dynamics)
    count = get_batch_maximum(dynamics.max_reflections) + 1
    block_size = get_block_size(_LAUNCHES_PER_REFLECTION)
    with disable_cpu_loop_hoisting():
        return repeat_padded(step, count, Trajectory(*start, totals), block_size)


def integrate_with_xla(
    dynamics: Dynamics, slack: Array, normal_velocity: Array, duration: Array
) -> tuple[Array, Array, Array]:
    """Return the fields of the last `Trajectory` that the fused kernel returns."""
    return run_reflections(dynamics, slack, normal_velocity, duration)[:3]
