"""Random numbers addressed by key, chain, step and trial.

A number depends on its address alone, so splitting the chains or the run changes no draw. The
cipher is JAX's own Threefry-2x32. It is unrolled here because XLA:CPU runs JAX's version as a
loop, several times slower, and normals are most of the cost of a step on a cheap potential.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxino.utils.pytrees import pytree_dataclass, static_field

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_SLOT_SIZE = 2**16
_PARITY = np.uint32(0x1BD11BDA)

# Giles, "Approximating the erfinv function" (2010), single precision: centre, then tails.
_CENTRE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04,
           -1.25372503e-03, -4.17768164e-03, 0.246640727, 1.50140941)  # fmt: skip
_TAILS = (-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03,
          -7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682)  # fmt: skip


@jax.jit
def encrypt_threefry(key0: Array, key1: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Encrypt the counter (left, right) with 20 rounds; all arguments broadcast."""
    key0, key1, left, right = jnp.broadcast_arrays(key0, key1, left, right)
    schedule = key0, key1, key0 ^ key1 ^ _PARITY
    left, right = lax.add(left, key0), lax.add(right, key1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            high = lax.shift_left(right, np.uint32(bits))
            low = lax.shift_right_logical(right, np.uint32(32 - bits))
            right = lax.bitwise_xor(lax.bitwise_or(high, low), left)
        left = lax.add(left, schedule[group % 3])
        right = lax.add(right, lax.add(schedule[(group + 1) % 3], np.uint32(group)))
    return left, right


def compute_normal_quantile(uniform: Array) -> Array:
    """The standard normal's quantile function, in a form that XLA:CPU vectorises."""
    signed = 2 * uniform - 1
    if uniform.dtype != jnp.float32:
        return math.sqrt(2) * lax.erf_inv(signed)
    log_tail = -jnp.log((1 - signed) * (1 + signed))
    centre = tails = jnp.zeros_like(log_tail)
    near, far = log_tail - 2.5, jnp.sqrt(log_tail) - 3
    for inner, outer in zip(_CENTRE, _TAILS, strict=True):
        centre, tails = centre * near + inner, tails * far + outer
    return math.sqrt(2) * signed * jnp.where(log_tail < 5, centre, tails)


@pytree_dataclass
class RandomStream:
    """The random numbers of one trial of one step, for a batch of chains.

    The cipher's key is `chain_keys` and `trial_key`; its counter is `step` and `substream_index`.
    Calls with the same `slot` read the same bits, so each use needs a slot of its own.
    """

    chain_keys: Array
    trial_key: Array
    step: Array
    dtype: Any = static_field()
    substream_index: int = static_field(default=0)

    @classmethod
    def from_key(cls, key_data: Array, chain_ids: Array, dtype: Any) -> "RandomStream":
        """`key_data` is four uint32. Hashing it separates the streams of nearby seeds."""
        first, second = encrypt_threefry(*key_data)
        return cls(first ^ chain_ids, second, jnp.uint32(0), np.dtype(dtype))

    def seek_step(self, step: Array, trial: Array | int = 0) -> "RandomStream":
        """Seek to a step and trial, each shared by the chains or given per chain."""
        trial_key = self.trial_key + jnp.asarray(trial).astype(jnp.uint32)
        return dataclasses.replace(self, trial_key=trial_key, step=step.astype(jnp.uint32))

    def fork_stream(self, branch: int) -> "RandomStream":
        """An independent stream, for `branch` in 0..3; forks nest five deep."""
        return dataclasses.replace(self, substream_index=4 * self.substream_index + branch + 1)

    def draw_uniform(self, slot: int, size: int | None = None) -> Array:
        """Uniforms strictly inside (0, 1) and symmetric about 1/2; shape ([size,] chains)."""
        address: Any = np.uint32(self.substream_index << 20 | slot << 16)
        keys, trial_key = self.chain_keys, self.trial_key
        if size is not None:
            index, keys = lax.iota(jnp.uint32, size)[:, None], keys[None]
            if size > _SLOT_SIZE:  # each further part of the vector has a key of its own
                zero = np.uint32(0)
                offsets = encrypt_threefry(zero, zero, index // _SLOT_SIZE, zero)[0]
                trial_key = jnp.atleast_2d(trial_key) + jnp.where(index < _SLOT_SIZE, zero, offsets)
                index %= _SLOT_SIZE
            address += index
        left, right = encrypt_threefry(keys, trial_key, self.step, address)
        coarse = (left >> 9).astype(jnp.int32).astype(self.dtype)
        if self.dtype == jnp.float32:
            return (coarse + 0.5) * 2.0**-23
        fine = (right >> 3).astype(jnp.int32).astype(self.dtype)
        return (coarse + (fine + 0.5) * 2.0**-29) * 2.0**-23

    def draw_normal(self, slot: int, size: int | None = None) -> Array:
        return compute_normal_quantile(self.draw_uniform(slot, size))

    def draw_exponential(self, slot: int) -> Array:
        return -jnp.log(self.draw_uniform(slot))
