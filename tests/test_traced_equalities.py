"""Polytopes with equalities and without a start, under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino import Gaussian, InputError, Polytope, Status
from tests.checks import assert_mean, assert_moments
from tests.test_tracing import KEY, warm_up_and_run


@jax.jit
@jax.vmap
def sample_mixtures(A_eq, b_eq, upper):
    bounds = jnp.stack([jnp.zeros(4), upper], 1)
    return warm_up_and_run(KEY, None, None, domain=Polytope(A_eq=A_eq, b_eq=b_eq, bounds=bounds))


def test_a_batch_of_mixtures_has_exact_moments_and_flags_bad_members(tmp_path):
    pairs, free = np.kron(np.eye(2), [1, 1]), np.full(4, np.inf)
    scaled = np.array([[1e4, 1e-3, 0, 0], [1e4, 1e-3, 1, 1]])
    cases = [
        (pairs, [1, 3], np.full(4, 10)),
        (scaled, [1, 4], free),
        (pairs, [1, 1], [1e-3, 1, 1, 0.5]),
        (pairs, [1, -1], free),  # empty
        (pairs, [1, 2], np.ones(4)),  # no interior
        ([[1, 1, 1, 1], [0.3, 0.3, 0.3, 0.3]], [1, 0.3], free),  # dependent rows
    ]
    arrays = [np.array(column, np.float32) for column in zip(*cases, strict=True)]
    draws, status, samplers = sample_mixtures(*arrays)
    assert list(status) == [Status.OK] * 3 + [Status.BAD_START] * 3
    assert np.isnan(draws[3:]).all()
    draws = np.array(draws[:3], np.float64)
    for values, widths in zip(draws, ([1, 1, 3, 3], [1e-4, 1e3, 3, 3]), strict=False):
        assert_moments(values / widths, 1 / 2, 1 / 12)
    assert_moments(draws[2][..., [0, 3]] / [1e-3, 0.5], 1 / 2, 1 / 12)
    for values, (matrix, rhs, upper) in zip(draws, cases, strict=False):
        assert abs(values @ matrix.T / rhs - 1).max() < 1e-6
        assert (values >= 0).all() and (values <= upper).all()

    jaxino.save(tmp_path / "sampler", jax.tree.map(lambda leaf: leaf[0], samplers))
    bounds = [(0, 10)] * 4
    with pytest.raises(InputError, match="polytope's data have changed"):
        jaxino.load(tmp_path / "sampler", domain=Polytope(None, None, pairs, [1, 2], bounds))
    jaxino.load(tmp_path / "sampler", domain=Polytope(None, None, pairs, [1, 3], bounds))


@pytest.mark.slow
def test_dependent_margins_a_fixed_variable_and_a_free_variable():
    """A 2 x 2 table with given margins, a constant, and twice the table's first entry."""
    margins = np.vstack([np.kron(np.eye(2), [1, 1]), np.kron([1, 1], np.eye(2))])
    matrix = np.vstack([np.pad(margins, ((0, 0), (0, 2))), [2, 0, 0, 0, 0, -1]])
    bounds = [(0, None)] * 4 + [(7, 7), (None, None)]

    def sample_table(rhs):
        return warm_up_and_run(KEY, None, None, domain=Polytope(None, None, matrix, rhs, bounds))

    rhs = np.float32([[1, 5, 3, 3, 0], [1, 5, 3, 4, 0]])
    draws, status, _ = jax.jit(jax.vmap(sample_table))(rhs)
    assert list(status) == [Status.OK, Status.BAD_START]
    assert_moments(np.asarray(draws[0])[..., [0, 5]], [1 / 2, 1], [1 / 12, 1 / 3])
    np.testing.assert_allclose(draws[0, ..., 4], 7, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dirichlet", "gaussian"])
def test_densities_on_a_traced_hull(kind):
    weights = np.array([1.0, 2, 30])

    @jax.jit
    def draw_samples(total):
        if kind == "gaussian":
            V, bounds = Gaussian(np.zeros(3), weights), None
        else:
            V, bounds = lambda x: -(weights - 1) @ jnp.log(x), (0, None)
        return warm_up_and_run(KEY, V, None, domain=Polytope(None, None, [1, 1, 1], total, bounds))

    assert_mean(np.asarray(draw_samples(2.0)[0]), 2 * weights / weights.sum())
