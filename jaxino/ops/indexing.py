"""Find, read and change one entry for each chain, in the forms that XLA:CPU vectorises."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxino.utils.platforms import is_accelerator

UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MAX_MASKED_SIZE = 16  # up to this size a mask, vectorised across chains, is faster


def get_vector_width(count: int) -> int:
    """`find_maximum` is fastest on a multiple of this many values."""
    return count if count <= _MAX_MASKED_SIZE else 16 if count <= 512 else 32


def find_maximum(values: Array) -> tuple[Array, Array]:
    """The index of the largest value, if that is positive, and the value, perhaps rounded up.

    XLA:CPU does not vectorise argmax, so an integer max carries the index in its low bits. Values
    that agree in all their other bits may be taken in either order.
    """
    integer = jnp.int32 if values.dtype == jnp.float32 else jnp.int64
    mask = (1 << (len(values) - 1).bit_length()) - 1
    packed = values.view(integer) & ~mask | lax.iota(integer, len(values))
    width = get_vector_width(len(values))
    if len(values) > width and len(values) % width == 0 and not is_accelerator():
        # Without the barrier, XLA would merge the two short stages.
        packed = lax.optimization_barrier(packed.reshape(-1, width).max(0))
    best = packed.max()
    return (best & mask).astype(jnp.int32), (best | mask).view(values.dtype)


def get_entry(values: Array, index: Array) -> Array:
    """`values[index]`, for an index that is in range."""
    if len(values) > _MAX_MASKED_SIZE:
        return values.at[index].get(**UNCHECKED)
    return lax.select_n(index, *values)


def add_to_entry(values: Array, index: Array, amount: Array | float) -> Array:
    if len(values) > _MAX_MASKED_SIZE:
        return values.at[index].add(amount, **UNCHECKED)
    return jnp.where(lax.iota(index.dtype, len(values)) == index, values + amount, values)
