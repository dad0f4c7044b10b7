"""One device. An accelerator has one shard; a CPU has several, and a thread for each core."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxino.adaptation.loop import WarmupCarry, is_running, run_warmup_loop
from jaxino.backends import programs, threads
from jaxino.backends.programs import CallOutput, Totals, init_state, run_cycles
from jaxino.backends.threads import map_in_threads, start_compiling
from jaxino.errors import Status
from jaxino.kernels.composition import Composition, EnsembleState, RunInputs
from jaxino.protocols import Backend, KernelInfo, Target
from jaxino.utils.platforms import is_accelerator

CPU_QUEUE_LENGTH = 16
_SMALL_ENSEMBLE = 2**13  # numbers, which an unoptimised update processes in under 1 ms
_CHEAP_UPDATE = 2e5  # the cost for each of few chains, likewise

_init, _unoptimised_init = (
    jax.jit(init_state, static_argnums=3, compiler_options=options)
    for options in (threads.FAST_COMPILE_OPTIONS, threads.UNOPTIMISED_OPTIONS)
)
_run = jax.jit(run_cycles, static_argnums=(4, 5), compiler_options=threads.FAST_RUN_OPTIONS)
_update, _unoptimised_update = (
    jax.jit(programs.update_state, static_argnums=5, compiler_options=options)
    for options in (threads.FAST_COMPILE_OPTIONS, threads.UNOPTIMISED_OPTIONS)
)


class LocalBackend(Backend):
    def __init__(self, composition: Composition, chain_count: int, dimension: int) -> None:
        self.composition, self.chain_count, self.shard_count = composition, chain_count, 1
        if not is_accelerator():  # XLA:CPU leaves cores idle on small arrays
            size = 8 if composition.has_few_chains else 64
            least = max(min(threads.CORE_COUNT, chain_count // size), chain_count // 256, 1)
            self.shard_count = next((n for n in range(least, 2 * least) if chain_count % n == 0), 1)
        buffer_size = 2**26 if is_accelerator() else 2**19 * self.shard_count
        self.capacity = min(max(buffer_size // (chain_count * dimension), 2), 32)
        self.queue_length = 1 if is_accelerator() else CPU_QUEUE_LENGTH

    def put_on_device(self, tree: Any) -> Any:
        # Going by the host uncommits an array from its device, which would cost more compilations.
        return jax.device_put(jax.device_get(tree))

    def put_chains(self, chains: EnsembleState) -> list:
        return jax.device_put(programs.split_chains(chains, self.shard_count, np))

    def resize_chains(self, source: Backend, shards: list) -> list:
        shards = shards if type(source) is LocalBackend else source.fetch_tree(shards)
        size = self.chain_count // self.shard_count
        firsts = np.arange(0, self.chain_count, size, dtype=np.uint32)
        return [programs.copy_chains(shards, first, size) for first in firsts]

    def fetch_tree(self, tree: Any) -> Any:
        return jax.device_get(tree)

    def synchronize_flag(self, flag: bool) -> bool:
        return flag

    def _split_ids(self) -> list[np.ndarray]:
        return np.split(np.arange(self.chain_count, dtype=np.uint32), self.shard_count)

    def _select_programs(self, target: Target) -> tuple[Any, Any]:
        """Return the jitted `init_state` and `update_state`, optimised only if that pays."""
        dimension = target.domain.get_shape().dimension
        if self.composition.has_few_chains:
            cost = target.estimate_gradient_cost() + 10 * dimension
            is_init_small, is_small = cost < 10 * _CHEAP_UPDATE, cost < _CHEAP_UPDATE
        else:  # on a polytope a kernel may need V's gradient
            is_init_small, is_small = True, self.chain_count * dimension <= _SMALL_ENSEMBLE
            is_small &= target.density.is_uniform or not target.domain.is_constrained
        init = _unoptimised_init if is_init_small else _init
        return init, _unoptimised_update if is_small else _update

    def init_warmup(self, target: Target, start: Array) -> WarmupCarry:
        return self._select_programs(target)[0](target, start, self._split_ids(), self.composition)

    def _begin_warmup(self, target: Target, start: Array, key_data: Array, successor: Any) -> tuple:
        """Return the first `WarmupCarry`, and the update.

        Each program compiles in a thread while Python traces the next.
        """
        init, update = self._select_programs(target)
        init = init.lower(target, start, self._split_ids(), self.composition)
        compiling, (state, shards, counters) = [start_compiling(init)], init.out_info
        shared = RunInputs(target, state.parameters, counters, key_data), np.int32(1), np.int32(1)
        shard_type = shards[0]

        programs.start_compiling_inspection(target, start)

        def lower_run(backend: Any) -> Any:
            size = backend.chain_count // backend.shard_count
            shard = jax.tree.map(lambda a: a.update(shape=(*a.shape[:-1], size)), shard_type)
            return _run.lower(*shared, shard, self.composition, backend.capacity)

        # JAX caches a program under the contexts of its thread, so lower it where it will run.
        [run] = map_in_threads(lower_run, [self])
        compiling.pop().result()
        state, shards, _ = carry = self.init_warmup(target, start)
        if self.fetch_tree(state.status) != Status.BAD_START:
            compiling, results = [start_compiling(run)], [run.out_info[2]] * len(shards)
            if is_accelerator() and type(successor) is LocalBackend:
                compiling.append(start_compiling(*map_in_threads(lower_run, [successor])))
            update.lower(target, state, shards, results, key_data, self.composition).compile()
        for future in compiling:
            future.result()
        return carry, lambda *arguments: update(target, *arguments, key_data, self.composition)

    def run_warmup(
        self, target: Target, start: Array, key_data: Array, successor: Backend, report: Callable
    ) -> WarmupCarry:
        def run(carry: WarmupCarry) -> Any:
            counters, shards, infos = carry.counters, carry.chains, []
            for parameters in self._split_iteration(target, carry.state.parameters):
                report(carry)
                inputs = RunInputs(target, parameters, counters, key_data)
                counters, _, results, _ = self._run_calls(inputs, [1], 1, shards)[0]
                shards = [result.chains for result in results]
                infos.append([result.kernel_info for result in results])
            totals = (reduce(KernelInfo.add_info, parts) for parts in zip(*infos, strict=True))
            return counters, [
                r._replace(kernel_info=t) for r, t in zip(results, totals, strict=True)
            ]

        def while_loop(run_iteration: Callable, carry: Any) -> Any:
            limit = carry.state.get_max_iterations()
            while is_running(*self.fetch_tree((carry.state.status, carry.state.iteration)), limit):  # type: ignore[call-arg]
                carry = run_iteration(carry)
            return carry

        first, update = self._begin_warmup(target, start, key_data, successor)
        return run_warmup_loop(first, run, update, while_loop)

    def _split_iteration(self, target: Target, parameters: Any) -> list:
        """Return the parameters of calls that take about a second each, and add up to a cycle."""
        dimension, _, row_count, _ = target.domain.get_shape()
        budget = threads.get_call_budget() / self.chain_count
        if (dimension + 8) * (target.estimate_cost() + dimension + row_count) < budget:
            return [parameters]
        fetched = self.fetch_tree(parameters._replace(preconditioner=None))
        counts = fetched.block_counts
        cost = np.dot(counts, self.composition.estimate_block_costs(target, fetched))
        part_count = int(np.clip(cost / budget, 1, max(counts.max(), 1)))
        ends = np.vstack([np.outer(np.arange(part_count), counts) // part_count, counts])
        parts = np.diff(ends, axis=0).astype(counts.dtype)
        return [parameters._replace(block_counts=part) for part in parts]

    def _run_calls(self, inputs: RunInputs, counts: list[int], thin: int, shards: list) -> list:
        static = self.composition, self.capacity

        def run_shard(chains: EnsembleState) -> list[tuple]:
            outputs, now = [], inputs
            for count in counts:  # each call is queued while the one before runs
                outputs.append(_run(now, np.int32(count), np.int32(thin), chains, *static))
                now, chains = now._replace(counters=outputs[-1][0]), outputs[-1][2].chains
            now.counters.cycles.block_until_ready()
            return outputs

        calls = zip(*map_in_threads(run_shard, shards), strict=True)
        fields = (zip(*call, strict=True) for call in calls)
        return [CallOutput(counters[0], *map(list, rest)) for counters, *rest in fields]

    def run_sampling(self, inputs: RunInputs, counts: list[int], thin: int, shards: list) -> list:
        return self._run_calls(inputs, counts, thin, shards)

    def fetch_totals(self, outputs: list[CallOutput]) -> list[Totals]:
        halves = self.fetch_tree([programs.sum_totals(output.totals) for output in outputs])
        return [Totals(*(np.int64([2**programs.LOW_BITS, 1]) @ pair).tolist()) for pair in halves]
