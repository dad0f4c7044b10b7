"""`TracedPotential` as a key of `jit`'s cache, and the data that a traced density owns."""

import dataclasses
import gc
import sys
import types
import weakref

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxino import InputError, in_and_out
from jaxino.paper import LiftedState
from jaxino.runtime.arguments import read_args
from jaxino.runtime.problem import read_problem
from jaxino.utils import caches


def test_comparing_targets_runs_no_python():
    """Threads share `jit`'s cache, and one that is suspended within a lookup crashes jaxlib."""
    targets = [read_problem(V, np.zeros(2), None, ()).target for V in (jnp.sum, jnp.max, jnp.max)]
    first, second, third = map(jax.tree.structure, targets)
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    comparisons = first == second, second == third
    sys.setprofile(None)
    assert comparisons == (False, True)
    assert "call" not in events


def test_a_traced_potential_does_not_reference_its_constants():
    """As a key of `jit`'s cache, it would keep the user's data in memory."""

    def trace_potential():
        data = jnp.arange(6.0)
        density = read_problem(lambda x: data @ x, np.zeros(6), None, ()).target.density
        return dataclasses.replace(
            density, constants=[np.zeros(0, np.float32), jnp.full(6, 2.0)]
        ), weakref.ref(data)

    density, data_reference = trace_potential()
    gc.collect()
    assert data_reference() is None
    assert density.compute_potential(jnp.ones(6)) == 12


def trace_density(V, args=()):
    return read_problem(V, np.zeros(2), None, args).target.density


@pytest.mark.parametrize(
    "build_potential",
    [
        lambda c: lambda x: jnp.abs(x - c).sum(),
        lambda c: jax.jit(lambda x: jnp.abs(x - c + np.zeros((5000, 2))).mean(0).sum()),
        lambda c: lambda x: jax.lax.scan(lambda total, a: (total + abs(a - c), None), 0.0, x)[0],
        lambda c: lambda x: jax.lax.cond(x[0] < 1, lambda: jnp.abs(x - c).sum(), lambda: 0.0),
    ],
)
def test_new_constants_give_the_same_program_and_new_values(build_potential):
    centres = 0.0, 1.0, 2.0, 3.7, 5
    densities = [trace_density(build_potential(centre)) for centre in centres]
    assert len({jax.tree.structure(density) for density in densities}) == 1
    values = [density.compute_potential(jnp.zeros(2)) for density in densities]
    np.testing.assert_allclose(values, 2 * np.array(centres), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("form", ["closure", "attribute", "args"])
def test_data_are_read_afresh_and_then_owned(dtype, form):
    data = np.zeros(2, dtype)
    holder = types.SimpleNamespace(tables={"data": data})
    V, args = {
        "closure": (lambda x: jnp.sum(x - data), ()),
        "attribute": (lambda x: jnp.sum(x - holder.tables["data"]), ()),
        "args": (lambda x, data: jnp.sum(x - data), (data,)),
    }[form]
    earlier_trace = jax.make_jaxpr(lambda x: x - data)(jnp.zeros(2))  # holds JAX's narrow copy
    densities = []
    for value in (0, 5, 10):
        data[:] = value
        densities.append(jax.device_put(trace_density(V, args)))
    assert [density.compute_potential(jnp.zeros(2)) for density in densities] == [0, -10, -20]
    assert len(earlier_trace.consts) == 1


@pytest.mark.parametrize("value", [np.array([3e9, 5e9], np.int64), np.uint64([1, 2**32]), 2**40])
def test_integers_that_jax_would_truncate_are_refused(value):
    with pytest.raises(InputError, match="float"):
        trace_density(lambda x, count: jnp.sum(x * count), (value,))
    with pytest.raises(InputError, match="float"):
        trace_density(lambda x: jnp.sum(x * value))


def test_new_args_may_differ_in_dtype_but_not_in_shape_or_functions():
    density = trace_density(lambda x, f, c: jnp.sum(f(x - c)), (jnp.abs, np.zeros(2)))
    replaced = density.replace_args(read_args((jnp.abs, [1, 2])))
    assert replaced.compute_potential(jnp.zeros(2)) == 3
    assert jax.tree.structure(replaced) == jax.tree.structure(density)
    for args in [(jnp.abs, np.zeros(3)), (jnp.square, np.zeros(2)), (jnp.abs,)]:
        with pytest.raises(InputError, match="warmed up with args like"):
            density.replace_args(args)


def test_compiled_programs_are_released(monkeypatch):
    monkeypatch.setattr(caches, "MAX_TRACED_LOOPS", 2)
    states = LiftedState(np.zeros((4, 1), np.float32), *np.ones((2, 4), np.float32))
    backend = jax.extend.backend.get_backend()
    counts = []
    for exponent in range(2, 11):
        chain = in_and_out(lambda x, n=exponent: jnp.sum(x**n), 0.1, max_trials=1)
        jax.block_until_ready(chain.run(jax.random.key(0), states, 1))
        gc.collect()
        counts.append(len(backend.live_executables()))
    assert max(counts[6:]) <= max(counts[:6])
