"""Loops with a dynamic trip count, in forms that seldom synchronise with the host.

XLA:GPU copies the predicate of such a loop to the host on every iteration, and the device is idle
meanwhile. A loop with a static trip count does not. So on an accelerator, each iteration of a
dynamic loop runs a static block of iterations.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.utils.platforms import is_accelerator

type LoopBody[Carry] = Callable[[Array, Carry], Carry]

LAUNCHES_PER_BLOCK = 32


def get_block_size(launch_count: int) -> int:
    """Return the iterations per block, a power of two, if each has `launch_count` GPU launches."""
    return 1 << ((LAUNCHES_PER_BLOCK - 1) // launch_count).bit_length() if is_accelerator() else 1


def run_block[Carry](body: LoopBody[Carry], size: int, first: Array, carry: Carry) -> Carry:
    """Run the `size` iterations of `body` whose indices start at `first`."""
    if size == 1:
        return body(first, carry)

    def step(pair: tuple[Array, Carry], _: None) -> tuple[tuple[Array, Carry], None]:
        return (pair[0] + 1, body(*pair)), None

    return lax.scan(step, (first, carry), length=size)[0][1]


def repeat_padded[Carry](body: LoopBody[Carry], count: Array, carry: Carry, size: int) -> Carry:
    """Run `count` iterations, rounded up to blocks of `size`. The extra ones must be no-ops."""
    if size == 1:
        return lax.fori_loop(jnp.zeros_like(count), count, body, carry)
    block_count = (count + size - 1) // size
    return repeat_padded(lambda i, c: run_block(body, size, i * size, c), block_count, carry, 1)


def repeat_exactly[Carry](body: LoopBody[Carry], count: Array, carry: Carry, size: int) -> Carry:
    """Run `count` iterations: blocks of `size`, then one block for each bit of the remainder."""
    if size == 1:
        return repeat_padded(body, count, carry, 1)
    body = jax.jit(body)  # so that all the blocks share one trace
    carry = repeat_padded(body, count - count % size, carry, size)
    for part in (size >> shift for shift in range(1, size.bit_length())):
        run_part = partial(run_block, body, part, count - count % (2 * part))
        carry = lax.cond(count & part > 0, run_part, lambda same: same, carry)
    return carry
