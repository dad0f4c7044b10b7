"""Means over chains that may be divided equally among the devices of a named axis."""

import jax.numpy as jnp
from jax import Array, lax


def average_devices(local: Array, axis_name: str | None) -> Array:
    return local if axis_name is None else lax.pmean(local, axis_name)


def average_chains(values: Array, axis_name: str | None) -> Array:
    floats = values if jnp.issubdtype(values.dtype, jnp.floating) else values.astype(jnp.float32)
    return average_devices(jnp.mean(floats, -1), axis_name)


def count_chains(values: Array, axis_name: str | None) -> int:
    return values.shape[-1] * (1 if axis_name is None else lax.axis_size(axis_name))
