"""The counter-based random number generator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import special, stats

from jaxino.utils.streams import RandomStream, compute_normal_quantile, encrypt_threefry


def test_the_cipher_matches_threefry_in_jax():
    random_bits = np.random.default_rng(0).integers(2**32, size=(2, 65), dtype=np.uint32)
    key, counters = random_bits[:, 0], random_bits[:, 1:]
    expected = threefry_2x32(key, counters.ravel()).reshape(2, -1)
    np.testing.assert_array_equal(encrypt_threefry(*key, *counters), expected)


def test_the_normal_quantile_is_accurate_for_every_float32_uniform():
    uniform = (np.geomspace(1, 2**23, 2000).astype(int) - 0.5) * 2.0**-23
    found = jax.jit(compute_normal_quantile)(uniform.astype(np.float32))
    np.testing.assert_allclose(found, special.ndtri(uniform), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_neighbouring_addresses_are_independent(dtype):
    @jax.jit
    def draw_normals():
        ids, step = jnp.arange(50_000, dtype=jnp.uint32), jnp.uint32(5)
        stream, other = (
            RandomStream.from_key(jnp.array([0, seed, 0, 0], jnp.uint32), ids, dtype)
            for seed in (0, 1)
        )
        current = stream.seek_step(step)
        neighbours = (
            other.seek_step(step),
            stream.seek_step(step + 1),
            stream.seek_step(step, 1),
            current.fork_stream(0),
        )
        rows = [neighbour.draw_normal(0) for neighbour in neighbours]
        return jnp.vstack([*rows, current.draw_normal(1), current.draw_normal(0, 2)])

    with jax.enable_x64(dtype == np.float64):
        values = np.asarray(draw_normals())
    assert values.dtype == dtype
    assert stats.kstest(values.ravel(), "norm").pvalue > 1e-4
    correlation = np.corrcoef(np.vstack([values, np.roll(values[-1], 1)])) - np.eye(8)
    assert np.abs(correlation).max() < 4.5 / 50_000**0.5


@pytest.mark.parametrize("size", [70_000, 200_000])
def test_a_long_vector_shares_no_number_with_itself_or_another_slot(size):
    stream = RandomStream.from_key(
        jnp.arange(4, dtype="uint32"), jnp.arange(4, dtype="uint32"), "float32"
    )
    rows = np.vstack([stream.draw_uniform(0, size), stream.draw_uniform(1), stream.draw_uniform(2)])
    assert len(np.unique(rows, axis=0)) == size + 2
    np.testing.assert_array_equal(rows[:10], stream.draw_uniform(0, 10))
