"""Every device of every process. Only warm-up's update communicates; the sampling loop does not."""

from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxino.adaptation.loop import WarmupCarry
from jaxino.adaptation.stages import WarmupState
from jaxino.backends import programs
from jaxino.backends.local import LocalBackend
from jaxino.backends.threads import FAST_COMPILE_OPTIONS, FAST_RUN_OPTIONS
from jaxino.errors import InputError
from jaxino.kernels.composition import Composition, EnsembleState, RunInputs, SamplingInfo
from jaxino.protocols import Backend, Target
from jaxino.utils.arrays import unwrap_key
from jaxino.utils.hashing import compute_digest

_AXIS = "chains"
_SHARED: Any = jax.P()
_VECTOR: Any = jax.P(_AXIS)
_MATRIX: Any = jax.P(None, _AXIS)
_CHAINS = EnsembleState(_MATRIX, _VECTOR, _VECTOR, _VECTOR)
_RESULT = SamplingInfo(_CHAINS, _VECTOR, jax.P(None, None, _AXIS), _VECTOR)  # type: ignore[arg-type]
_STATE = WarmupState(*[_SHARED] * len(WarmupState._fields))._replace(
    window_start=(_MATRIX, _VECTOR), accepted_steps=_VECTOR
)


def check_processes_agree(tree: Any, description: str) -> None:
    """Processes that were given different inputs would pool them silently, or wait for ever."""
    if jax.process_count() > 1:
        digest = np.frombuffer(compute_digest(jax.tree.leaves(tree)), np.uint32)
        if (multihost_utils.process_allgather(digest) != digest).any():
            raise InputError(f"The processes do not all have the same {description}.")


@lru_cache(maxsize=8)
def build_sharded_programs(composition: Any, capacity: int, chain_count: int) -> tuple:
    """Return the mesh, and `init_state`, `update_state` and `run_cycles` mapped over it."""
    mesh = jax.sharding.Mesh(jax.devices(), (_AXIS,))

    def init(target: Target, start: Array) -> Any:
        size = chain_count // mesh.size
        ids = jax.lax.axis_index(_AXIS) * size + jnp.arange(size)
        return programs.init_state(target, start, [ids.astype(jnp.uint32)], composition)

    def map_program(function: Any, inputs: tuple, outputs: Any, options: Any) -> Any:
        specs: Any = {"mesh": mesh, "in_specs": inputs, "out_specs": outputs, "check_vma": False}
        return jax.jit(jax.shard_map(function, **specs), compiler_options=options)

    state = _SHARED if composition.has_few_chains else _STATE
    update_specs = (_SHARED, state, [_CHAINS], [_RESULT], _SHARED), (state, [_CHAINS])
    run_specs = (_SHARED, _SHARED, _SHARED, _CHAINS), (_SHARED, _VECTOR, _RESULT, _VECTOR)
    init_specs = (_SHARED, _SHARED), WarmupCarry(state, [_CHAINS], _SHARED)
    update = partial(programs.update_state, composition=composition, axis_name=_AXIS)
    run = partial(programs.run_cycles, composition=composition, capacity=capacity)
    return (
        mesh,
        map_program(init, *init_specs, FAST_COMPILE_OPTIONS),
        map_program(update, *update_specs, FAST_COMPILE_OPTIONS),
        map_program(run, *run_specs, FAST_RUN_OPTIONS),
    )


class MeshBackend(LocalBackend):
    """Its one shard is a global array that is divided among the devices."""

    def __init__(self, composition: Composition, chain_count: int, dimension: int) -> None:
        super().__init__(composition, chain_count, dimension)
        self.shard_count = self.queue_length = 1
        built = build_sharded_programs(composition, self.capacity, chain_count)  # type: ignore[arg-type]
        self._mesh, self._init, self._update, self._run = built

    def _distribute_tree(self, tree: Any, spec: Any = _SHARED) -> Any:
        sharding = jax.NamedSharding(self._mesh, spec)

        def distribute_leaf(leaf: Any) -> Array:
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            data = np.asarray(unwrapped := unwrap_key(leaf))
            array = jax.make_array_from_callback(data.shape, sharding, data.__getitem__)
            if unwrapped is leaf:
                return array
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))

        return jax.tree.map(distribute_leaf, tree)

    def put_on_device(self, tree: Any) -> Any:
        check_processes_agree(tree, "problem. Give each of them the same V, x0, domain and args")
        return self._distribute_tree(tree)

    def put_chains(self, chains: EnsembleState) -> list:
        return [EnsembleState(*map(self._distribute_tree, chains, _CHAINS))]

    def resize_chains(self, source: Backend, shards: list) -> list:
        return self.put_chains(*super().resize_chains(source, shards))

    def fetch_tree(self, tree: Any) -> Any:
        def fetch_leaf(leaf: Any) -> np.ndarray:
            if getattr(leaf, "is_fully_addressable", True) or leaf.is_fully_replicated:
                return jax.device_get(leaf)
            return multihost_utils.process_allgather(leaf, tiled=True)

        return jax.tree.map(fetch_leaf, tree)

    def synchronize_flag(self, flag: bool) -> bool:
        is_alone = jax.process_count() == 1
        return flag if is_alone else bool(multihost_utils.process_allgather(np.array(flag)).any())

    def init_warmup(self, target: Target, start: Array) -> WarmupCarry:
        return self._init(target, self.put_on_device(start))

    def _begin_warmup(self, target: Target, start: Array, key_data: Array, successor: Any) -> tuple:
        first, key_data = self.init_warmup(target, start), self._distribute_tree(key_data)
        return first, lambda *arguments: self._update(target, *arguments, key_data)

    def _run_calls(self, inputs: RunInputs, counts: list[int], thin: int, shards: list) -> list:
        shared = self._distribute_tree((inputs, np.int32(*counts), np.int32(thin)))
        counters, *rest = self._run(*shared, *self.put_chains(*shards))
        return [programs.CallOutput(counters, *([part] for part in rest))]

    def run_sampling(self, inputs: RunInputs, counts: list[int], thin: int, shards: list) -> list:
        outputs = self._run_calls(inputs, counts, thin, shards)
        # After Ctrl-C the processes are at different calls, and could no longer communicate.
        return outputs if jax.process_count() == 1 else self.fetch_tree(outputs)
