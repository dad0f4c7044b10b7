"""An accelerator's loops, its fused kernel and its chain counts, on any machine."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino.backends import sizing
from jaxino.ops import trajectories
from jaxino.ops.fused_reflections import integrate_fused
from jaxino.ops.trajectories import (
    build_test_trajectories,
    integrate_batch_with_xla,
    integrate_trajectory,
    measure_agreement,
)
from jaxino.runtime.problem import read_problem
from jaxino.utils.loops import repeat_exactly
from jaxino.utils.platforms import platform_override
from tests.checks import assert_moments, sample

PRECISIONS = {"straight": None, "parabolic": 0.0, "harmonic": 1.0}
requires_fused_kernel = pytest.mark.skipif(
    not trajectories.can_fuse(16, jnp.float32), reason="requires an NVIDIA GPU from Hopper on"
)


def assert_matches_xla(integrate, row_count, chain_count, precision, has_widths=False):
    inputs = build_test_trajectories(row_count, chain_count, precision, has_widths)
    expected = jax.device_get(jax.jit(integrate_batch_with_xla)(*inputs))
    found = jax.device_get(jax.jit(integrate)(*inputs))
    # About one trajectory in 1,000 meets two facets at times that the forms order differently.
    assert measure_agreement(found, expected) > 0.97
    _, remaining_time, reflection_count = found
    exceeds_limit = reflection_count > inputs[0].max_reflections
    np.testing.assert_array_equal(remaining_time > 0, exceeds_limit)
    assert (remaining_time > 0).any() and (reflection_count == 0).any()
    assert ((remaining_time == 0) & (reflection_count > 1)).any()


@pytest.mark.parametrize("kind", PRECISIONS)
@pytest.mark.parametrize(("row_count", "chain_count"), [(16, 64), (13, 70), (300, 41)])
def test_the_interpreted_kernel_matches_xla(kind, row_count, chain_count):
    """The first shape fills whole tiles; the others need padded rows and padded chains."""
    with jax.default_device(jax.devices("cpu")[0]):
        integrate = partial(integrate_fused, interpret=True)
        assert_matches_xla(integrate, row_count, chain_count, PRECISIONS[kind])


def test_the_interpreted_kernel_matches_xla_with_two_bounds_in_a_row():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_xla(partial(integrate_fused, interpret=True), 13, 70, None, has_widths=True)


@requires_fused_kernel
@pytest.mark.parametrize("kind", PRECISIONS)
@pytest.mark.parametrize("row_count", [7, 50, 200, 1500, 8192])
def test_the_compiled_kernel_matches_xla(kind, row_count):
    assert_matches_xla(integrate_fused, row_count, 1001, PRECISIONS[kind])


@pytest.mark.parametrize("failure_mode", ["wrong result", "exception"])
def test_an_incorrect_kernel_falls_back_to_xla(failure_mode, monkeypatch):
    def integrate_wrongly(dynamics, *starts):
        if failure_mode == "exception":
            raise NotImplementedError
        gram = 1.05 * dynamics.scaled_gram_matrix
        return integrate_batch_with_xla(dynamics._replace(scaled_gram_matrix=gram), *starts)

    verify_kernel = trajectories.verify_fused_kernel.__wrapped__
    assert verify_kernel(jax.devices()[0], 16, False)
    monkeypatch.setattr(trajectories, "_integrate_batch", integrate_wrongly)
    with pytest.warns(RuntimeWarning, match="slower XLA form"):
        assert not verify_kernel(jax.devices()[0], 16, False)


def lower_for_cuda(function, *arguments):
    with platform_override("gpu"):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_only_chains_of_one_float32_polytope_are_fused():
    dynamics, *starts = build_test_trajectories(16, 8, 1.0)
    over_chains = jax.vmap(integrate_trajectory, (None, 0, 0, 0))
    assert "mosaic_gpu" in lower_for_cuda(over_chains, dynamics, *starts)

    batch = jax.tree.map(lambda a: np.stack([a, a]), (dynamics, *starts))
    over_problems = jax.vmap(jax.jit(over_chains))
    assert "mosaic_gpu" not in lower_for_cuda(over_problems, *batch)
    with platform_override("gpu"):
        found = jax.tree.map(lambda a: a[1], over_problems(*batch))
    assert measure_agreement(found, integrate_batch_with_xla(dynamics, *starts)) == 1

    with jax.enable_x64():
        float64_inputs = jax.tree.map(
            lambda a: a.astype(float) if a.dtype == "f" else a, (dynamics, *starts)
        )
        assert "mosaic_gpu" not in lower_for_cuda(over_chains, *float64_inputs)


@pytest.mark.parametrize("block_size", [1, 2, 8])
def test_blocks_run_each_iteration_once_and_in_order(block_size):
    def record_index(index, carry):
        return carry[0] + 1, carry[1].at[carry[0]].set(index)

    start = jnp.int32(0), jnp.full(20, -1)
    run_loop = jax.jit(lambda count: repeat_exactly(record_index, count, start, block_size)[1])
    counts = np.arange(20, dtype=np.int32)
    expected = np.where(counts < counts[:, None], counts, -1)
    np.testing.assert_array_equal([run_loop(count) for count in counts], expected)
    np.testing.assert_array_equal(jax.vmap(run_loop)(counts), expected)


def test_the_default_chain_count_depends_on_ess_cost_and_memory(monkeypatch):
    def count_chains(row_count, ess, draws=1):
        design, scale = jnp.ones((row_count, 10)), 2.0  # all chains share their product
        problem = read_problem(
            lambda x: jnp.abs(x @ (design * scale).T).sum(), np.zeros(10), None, ()
        )
        return sizing.count_accelerator_chains(problem.target, problem.start, ess, draws)

    monkeypatch.setattr(sizing, "get_memory_budget", lambda: 2**34)
    assert [count_chains(10, ess) for ess in (1, 4e3, 2e5, 1e9)] == [2048, 2048, 8192, 131_072]
    assert count_chains(10, 2e5, draws=1000) == 2048
    assert count_chains(100_000, 1e9) == 2048
    monkeypatch.setattr(sizing, "get_memory_budget", lambda: 2**25)
    assert count_chains(10, 1e9) == 8192


@pytest.mark.parametrize("on_polytope", [False, True])
@pytest.mark.slow
def test_copies_of_the_warm_up_chains_sample_independently(on_polytope):
    """V is exponential in x >= 0, and each of 2,048 warm-up chains has four copies."""
    domain = jaxino.Polytope(bounds=[(0, None)] * 3) if on_polytope else lambda x: jnp.all(x >= 0)
    with platform_override("gpu"):
        result = sample(jnp.sum, np.ones(3), domain=domain, ess=2e5)
    assert len(np.unique(result.draws[:, -1], axis=0)) == len(result.draws) == 8192
    assert result.ess.min() >= 2e5
    assert_moments(result.draws, 1, 1)
    first_draws = result.draws[:, 0].reshape(4, -1)
    assert np.abs(np.corrcoef(first_draws) - np.eye(4)).max() < 4 / first_draws.shape[1] ** 0.5
