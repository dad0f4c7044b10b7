"""Sobol points with Owen's nested scrambling, by Burley's method and Vegdahl's hash."""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.utils.platforms import add_cpu_barrier
from jaxino.utils.streams import encrypt_threefry

_MASKS = 0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF


def _reverse_bits(words: Any) -> Any:
    for level, mask in enumerate(map(np.uint32, _MASKS)):
        shift = np.uint32(1 << level)
        words = (words >> shift) & mask | (words & mask) << shift
    return words


@lru_cache(16)
def build_blocks(dimension: int, block_size: int, block_count: int) -> tuple[np.ndarray, ...]:
    """Return the first block of the sequence, and the first point of each block, bit-reversed.

    The sequence is linear over GF(2), so each block is the first one XOR its own first point. Both
    sizes are powers of two.
    """
    from scipy.stats import qmc  # its import takes longer than all of jaxino's

    engine = qmc.Sobol(dimension, scramble=False, bits=32)
    block, starts = engine.random(block_size), [np.zeros(dimension)]
    for _ in range(1, block_count):
        starts.append(engine.random(block_size)[0])
    arrays = block.T, np.array(starts)
    return tuple(_reverse_bits((each * 2.0**32).astype(np.uint32)) for each in arrays)


def draw_seeds(key_data: Array, dimension: int, replicate_count: int) -> tuple[Array, Array]:
    """Return two random words for each coordinate of each replicate."""
    counters = np.indices((dimension, replicate_count, 1), np.uint32)[:2]
    return add_cpu_barrier(
        encrypt_threefry(*add_cpu_barrier(encrypt_threefry(*key_data)), *counters)
    )


def scramble_points(points: Any, seeds: tuple[Array, Array], dtype: Any) -> Array:
    """Return uniforms of shape (d, replicates, block size) for a block of bit-reversed `points`.

    Each operation is a bijection in which a bit depends only on lower bits. Adding a uniform seed
    therefore makes every point exactly uniform, and the net keeps its strata.
    """
    words = points[:, None]
    words = ((words ^ words * np.uint32(0x3D20ADEA)) + seeds[0]) * (seeds[1] | np.uint32(1))
    for multiplier in (0x05526C56, 0x53A22864):
        words ^= words * np.uint32(multiplier)
    bit_count = 23 if dtype == jnp.float32 else 31
    leading = (_reverse_bits(words) >> np.uint32(32 - bit_count)).astype(jnp.int32)
    return add_cpu_barrier((leading.astype(dtype) + 0.5) * 2.0**-bit_count)
