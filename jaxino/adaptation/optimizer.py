"""L-BFGS for one point, which is far cheaper than moving every chain from a poor start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxino.protocols import Target
from jaxino.utils.pytrees import select_tree

_MAX_EVALUATIONS, _MAX_STALLED_EVALUATIONS = 300, 8
_LBFGS = optax.scale_by_lbfgs(memory_size=8)


class _Search(NamedTuple):
    """The next trial is position - length * direction. `stalled` counts trials without progress."""

    position: Array
    potential: Array
    direction: Array
    length: Array
    memory: Any
    evaluations: Array
    stalled: Array


def minimize_potential(target: Target, start: Array) -> tuple[Array, Array]:
    """Return a point at which V is no higher than at `start`, and V there.

    A trial that does not lower V is followed by a shorter one, so any gradient is harmless. The
    search stops when its progress is small beside sd(V), which is about sqrt(d).
    """

    def run_trial(now: _Search) -> _Search:
        position = target.domain.project_position(now.position - now.length * now.direction)
        potential, gradient = jax.value_and_grad(target.compute_constrained_potential)(position)
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        direction, memory = _LBFGS.update(gradient, now.memory, position)
        # Where the squared gradient overflows, take a step of unit length downhill.
        is_valid = jnp.isfinite(direction @ gradient) & (direction @ gradient > 0)
        direction = jnp.where(is_valid, direction, gradient / (abs(gradient).max() + 1e-30))
        is_lower = (potential < now.potential) & (potential > -jnp.inf)
        accepted = position, potential, direction, jnp.minimum(4 * now.length, 1), memory
        rejected = *now[:3], now.length / 4, now.memory
        has_progressed = is_lower & (now.potential - potential > 0.003 * len(start) ** 0.5)
        stalled = jnp.where(has_progressed, 0, now.stalled + 1)
        return _Search._make(
            (*select_tree(is_lower, accepted, rejected), now.evaluations + 1, stalled)
        )

    def is_searching(now: _Search) -> Array:
        return (now.evaluations < _MAX_EVALUATIONS) & (now.stalled < _MAX_STALLED_EVALUATIONS)

    one, zero = jnp.ones((), start.dtype), jnp.int32(0)
    first = _Search(start, jnp.inf * one, 0 * start, one, _LBFGS.init(start), zero, zero)
    return lax.while_loop(is_searching, run_trial, first)[:2]
