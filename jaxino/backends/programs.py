"""The programs that backends compile: the pure functions, adapted to a list of shards."""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.adaptation.loop import WarmupCarry, select_stages
from jaxino.backends.threads import (
    FAST_COMPILE_OPTIONS,
    PILOT_OPTIONS,
    UNOPTIMISED_OPTIONS,
    start_compiling,
)
from jaxino.diagnostics import inspection, modes, moments
from jaxino.kernels import composition
from jaxino.kernels.composition import EnsembleState, SamplingInfo, StepCounters
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.platforms import get_platform
from jaxino.utils.pytrees import join_shards

_CHEAP_POTENTIAL = 1000  # a cost up to which compiling the inspection takes longer than running it
LOW_BITS = 11  # with 2**20 chains, the sum of so many bits of each chain's count fits 32 bits


class CallOutput(NamedTuple):
    """What one call leaves on the device. Each list has an entry per shard.

    `buffers` hold draws of shape (chain, capacity, d). `totals` are for `Backend.fetch_totals`.
    """

    counters: StepCounters
    buffers: list[Array]
    results: list[SamplingInfo]
    totals: list[Array]


class Totals(NamedTuple):
    """Sums over the chains for one call, of `KernelInfo` and of `MidpointTest`."""

    trials: int
    capped: int
    nans: int
    convexity_violations: int
    infeasible_midpoints: int


def split_chains(chains: EnsembleState, shard_count: int, xp: Any = jnp) -> list[EnsembleState]:
    parts = (xp.split(field, shard_count, -1) for field in chains)
    return [EnsembleState(*fields) for fields in zip(*parts, strict=True)]


def init_state(target: Any, start: Array, ids: list[Array], composition: Any) -> WarmupCarry:
    stages = select_stages(composition)
    state, chains, counters = stages.init_state(target, start, join_shards(ids), composition)
    first, *_ = split_chains(chains, len(ids))  # the shards differ only in their ids
    return WarmupCarry(state, [first._replace(ids=shard_ids) for shard_ids in ids], counters)


def update_state(
    target: Any,
    state: Any,
    shards: list,
    results: list,
    key_data: Any,
    composition: Any,
    axis_name: str | None = None,
) -> tuple:
    joined = map(join_shards, (shards, results))
    update = select_stages(composition).update_state
    state, chains = update(target, state, *joined, key_data, composition, axis_name)
    pairs = zip(split_chains(chains, len(shards)), shards, strict=True)
    return state, [new._replace(ids=old.ids) for new, old in pairs]


def run_cycles(*arguments: Any, **keywords: Any) -> tuple:
    """Also return the shard's `Totals`, split into high and low bits."""
    counters, draws, result = composition.run_cycles(*arguments, **keywords)
    parts = *result.kernel_info[:3], *result.midpoint_test[:2]
    counts = jnp.stack([part.astype(jnp.uint32) for part in parts])
    halves = jnp.stack([counts >> LOW_BITS, counts % 2**LOW_BITS])
    return counters, draws, result, halves.sum(-1, dtype=jnp.uint32)[None]


@partial(jax.jit, static_argnums=2, compiler_options=FAST_COMPILE_OPTIONS)
def copy_chains(shards: list, first: Array, count: int) -> EnsembleState:
    ids, chains = first + jnp.arange(count, dtype=jnp.uint32), join_shards(shards)
    return jax.tree.map(lambda a: a[..., ids % len(chains.ids)], chains)._replace(ids=ids)


@partial(jax.jit, compiler_options=UNOPTIMISED_OPTIONS)
def sum_totals(totals: list[Array]) -> Array:
    return jnp.concatenate(totals).sum(0, dtype=jnp.uint32)


add_arrays = jax.jit(operator.add, compiler_options=FAST_COMPILE_OPTIONS)
reduce_moments = jax.jit(moments.reduce_moments, compiler_options=UNOPTIMISED_OPTIONS)


_evaluate_unoptimised, _evaluate_optimised = (
    jax.jit(inspection.evaluate_rows, static_argnums=3, compiler_options=options)
    for options in (PILOT_OPTIONS, FAST_COMPILE_OPTIONS)
)


rank_axes = jax.jit(modes.rank_axes, compiler_options=PILOT_OPTIONS)


def select_evaluator(target: Any) -> Any:
    """Return `inspection.evaluate_rows`, jitted."""
    return (
        _evaluate_optimised if target.estimate_cost() > _CHEAP_POTENTIAL else _evaluate_unoptimised
    )


@enable_full_precision()  # as `inspect_target` is, for the context is part of the cache key
def start_compiling_inspection(target: Any, start: Array) -> None:
    if not inspection.needs_inspection(target) or get_platform() == "tpu":
        return
    rows = np.zeros((inspection.count_batch_rows(target), len(start)), start.dtype)
    for is_precise in (False, True):
        start_compiling(select_evaluator(target).lower(target, rows, rows[0, 0], is_precise))


def start_compiling_reductions(backend: Any, function_count: int, dtype: Any) -> None:
    """Use a core that would be idle while Python traces the programs of warm-up."""
    shape = 3, function_count, backend.chain_count // backend.shard_count
    sums = [jax.ShapeDtypeStruct(shape, dtype)] * backend.shard_count
    start_compiling(reduce_moments.lower(sums, sums, np.zeros(2, np.int32)))
    start_compiling(add_arrays.lower(sums[0], sums[0]))
    start_compiling(sum_totals.lower([np.zeros((1, 2, 5), np.uint32)] * backend.shard_count))
