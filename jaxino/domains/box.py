"""Bounds on single variables, in the user's own coordinates. Every operation costs O(d)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.domains.unconstrained import HarmonicDrift, Unconstrained
from jaxino.protocols import Drift, Preconditioner
from jaxino.utils.arrays import get_namespace
from jaxino.utils.pytrees import pytree_dataclass, static_field

_MIN_FLOAT_COUNT = 1e4


@pytree_dataclass
class BoxDrift(Drift):
    """A bounded coordinate moves in a straight line, and is reflected at most once.

    The preconditioner must not correlate such a coordinate with any other. The rest follow `free`.
    """

    lower: Array
    upper: Array
    free: HarmonicDrift | None

    def _select_free(self, if_free: Any, if_bounded: Any) -> Array:
        return jnp.where(jnp.isinf(self.lower) & jnp.isinf(self.upper), if_free, if_bounded)

    def compute_acceleration(self, position: Array) -> Any:
        return self._select_free(self.free.compute_acceleration(position), 0) if self.free else 0

    def advance_state(self, position: Array, velocity: Array, time: Array) -> tuple:
        straight = position + time * velocity
        contact = jnp.clip(straight, self.lower, self.upper)
        end = contact + (contact - straight)
        is_inside = (end >= self.lower) & (end <= self.upper)
        reflected = jnp.where(
            is_inside, jnp.where(contact == straight, velocity, -velocity), jnp.nan
        )
        state = jnp.where(is_inside, end, position), reflected
        if self.free is None:
            return *state, 0
        return *map(self._select_free, self.free.advance_state(position, velocity, time), state), 0


@pytree_dataclass
class BoxDomain(Unconstrained):
    """lower <= x <= upper. Its chords and flows ignore the bounds, and leave them to rejection."""

    lower: Any
    upper: Any
    has_free_coordinates: bool = static_field()

    @classmethod
    def from_bounds(cls, lower: np.ndarray, upper: np.ndarray, dtype: Any) -> "BoxDomain":
        """Round the bounds inwards, so that every draw satisfies them in float64 too."""
        with np.errstate(over="ignore"):
            low, high = lower.astype(dtype), upper.astype(dtype)
        low = np.where(low < lower, np.nextafter(low, high), low)
        high = np.where(high > upper, np.nextafter(high, low), high)
        return cls(len(low), low, high, bool(np.any(np.isinf(low) & np.isinf(high))))

    def is_resolved(self) -> bool:
        """Whether each interval holds many floats. A narrower one needs coordinates of its own."""
        spacing = np.spacing(np.nan_to_num(np.minimum(abs(self.lower), abs(self.upper)), posinf=0))
        return bool(np.all(self.upper > self.lower + _MIN_FLOAT_COUNT * spacing))

    def move_inside(self, position: Any) -> Any:
        """Move each coordinate that is on or beyond a bound by up to about 1 from that bound."""
        xp, magnitude = get_namespace(position), np.minimum(abs(self.lower), abs(self.upper))
        margin = np.maximum(1, 1e-4 * np.nan_to_num(magnitude, posinf=0))
        margin = np.minimum(self.upper / 2 - self.lower / 2, margin)
        position = xp.where(position <= self.lower, self.lower + margin, position)
        return xp.where(position >= self.upper, self.upper - margin, position)

    def contains_position(self, position: Array) -> Any:
        return ((position >= self.lower) & (position <= self.upper)).all()

    def build_drift(self, preconditioner: Preconditioner, limit: Array) -> Drift:
        free = HarmonicDrift(preconditioner.mean) if self.has_free_coordinates else None
        return BoxDrift(self.lower, self.upper, free)

    def get_coupled_mask(self) -> Any:
        return jnp.isinf(self.lower) & jnp.isinf(self.upper) if self.has_free_coordinates else None

    def project_position(self, position: Array) -> Array:
        return jnp.clip(position, self.lower, self.upper)
