"""Warm-up and sampling trace under JAX's strict modes, and lower for accelerators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino

MATRIX = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
LARGE_BOX = jaxino.Polytope(bounds=[(0, 1), (None, None)] * 60)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("domain", "dimension"),
    [(None, 6), (jaxino.Polytope(bounds=[(0, 1)] * 6), 6), (LARGE_BOX, 120)],
)
def test_the_loop_lowers_for_accelerators(platform, domain, dimension):
    def compute_potential(x):
        return jnp.sum(jnp.dot(MATRIX, x.reshape(6, -1)) ** 2)

    def warm_up_and_run(key, x0):
        sampler = jaxino.warm_up(key, compute_potential, x0, domain=domain, chains=64, num_steps=50)
        return sampler.run(key, 4)[1]

    traced = jax.jit(warm_up_and_run).trace(jax.random.key(0), jnp.full(dimension, 0.5))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 5
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert not any(operation in text for operation in ("callback", "outfeed", "stablehlo.send"))


@pytest.mark.parametrize(
    ("potential", "keywords"),
    [
        (jnp.sum, {}),
        (jnp.sum, {"method": "lifted", "max_trials": 4}),
        (jnp.sum, {"domain": jaxino.Polytope(bounds=[(0, 1)] * 6)}),
        (jnp.sum, {"domain": LARGE_BOX}),
        (None, {"domain": jaxino.Polytope(bounds=[(0, 1)] * 6)}),
    ],
)
def test_strict_promotion_is_respected(potential, keywords):
    x0 = np.full(getattr(keywords.get("domain"), "num_variables", 6), 0.5)

    def warm_up_and_run(key):
        sampler = jaxino.warm_up(key, potential, x0, chains=8, num_steps=9, **keywords)
        return sampler.run(key, 4)[1]

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        draws = jax.eval_shape(warm_up_and_run, jax.random.key(0))
    assert (draws.shape, draws.dtype) == ((8, 4, len(x0)), np.float32)
