"""The jaxpr interpreters: batching on the last axis, and evaluation in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxino.densities.float64 import compute_float64_potentials
from jaxino.densities.tracing import compute_potentials
from jaxino.runtime.problem import read_problem
from jaxino.utils.batching import vmap_last

MATRIX = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)


def accumulate_in_ref(x):
    total = jax.new_ref(jnp.zeros(6))
    total[...] += x
    total[0] -= 1.5
    return total[...] ** 2


FUNCTIONS = [
    lambda x: jnp.logaddexp(0, MATRIX @ x).sum() + jax.nn.relu(x) @ x,
    lambda x: (jnp.all(MATRIX @ x < 4), jnp.any(jnp.outer(MATRIX[:, 0], x) > 2, axis=0)),
    lambda x: x[jnp.array([5, 0, 0])] * x[jnp.argmax(x)],
    lambda x: x.reshape(2, 3)[:, jnp.array([2, 0])].T + x[:2],
    lambda x: x.at[jnp.array([1, 1, 4])].add(x[:3]).at[jnp.array([0])].add(2.0),
    lambda x: jax.ops.segment_sum(x, jnp.array([0, 1, 0, 2, 2, 1]), 3),
    lambda x: jnp.take(x, jnp.array([1, 9]), mode="fill", fill_value=7),
    lambda x: jnp.linalg.slogdet(jnp.eye(6) + jnp.outer(x, x))[1] + jnp.sort(x).cumsum(),
    lambda x: jax.lax.cond(x[0] > 0, jnp.sum, jnp.max, x) ** 2,
    lambda x: jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, x),
    lambda x: jax.lax.while_loop(
        lambda c: c[0] < 3,
        lambda c: (c[0] + 1, c[2] / 2, c[1] * x + 1),
        (0, jnp.ones(6), jnp.ones(6)),
    ),
    lambda x: jax.lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]]), (0, 0.0)
    ),
    lambda x: jax.lax.scan(lambda c, a: (c * a + 1, c), 0.0, x)[1],
    lambda x: jnp.bitwise_or.reduce(jnp.where(x[0] > -1e3, jnp.arange(40) % 8, 0)),
    lambda x: jnp.bitwise_and.reduce(jnp.where(x[0] > -1e3, jnp.arange(40) % 8 + 8, 0)),
    lambda x: jax.lax.scan(lambda c, a: (c + a * x[0], c * 2.5), x, MATRIX, reverse=True),
    lambda x: jax.checkpoint(jax.jit(lambda y: MATRIX @ y + 1.5))(x),
    accumulate_in_ref,
    lambda x: {"constant": 3.0, "same": x, "clipped": jnp.clip(x, -1, x[0] ** 2)},
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_vmap_last_agrees_with_vmap(function):
    batch = np.random.default_rng(1).normal(size=(6, 6)).astype(np.float32)
    found, expected = jax.jit(lambda x: (vmap_last(function)(x), jax.vmap(function, -1, -1)(x)))(
        batch
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


@pytest.mark.parametrize("function", FUNCTIONS[:-1])
def test_a_traced_potential_can_be_evaluated_in_float64(function):
    def compute_potential(x, count):
        return sum(jnp.sum(count * part, dtype=x.dtype) for part in jax.tree.leaves(function(x)))

    density = jax.device_put(
        read_problem(compute_potential, np.zeros(6), None, (2,)).target.density
    )
    points = np.random.default_rng(1).normal(size=(3, 6))
    expected = compute_potentials(density, points.astype(np.float32))
    with jax.enable_x64():
        found = np.asarray(compute_float64_potentials(density, points))
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    direct = jax.jit(jax.vmap(compute_potential, (0, None)))(points, 2)
    np.testing.assert_allclose(expected, direct, rtol=1e-5)


def test_the_fast_log1p_is_accurate_everywhere():
    magnitudes = np.geomspace(1e-30, 1e38, 4000)
    special_values = [-2, -1, 0, np.inf, -np.inf, np.nan]
    x = np.r_[
        magnitudes, -magnitudes[magnitudes < 1], np.geomspace(1e-7, 1, 99) - 1, special_values
    ].astype(np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        expected = np.log1p(x.astype(float))
    np.testing.assert_allclose(jax.jit(vmap_last(jnp.log1p))(x), expected, rtol=3e-7)
