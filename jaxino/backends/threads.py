"""XLA's options, and the threads in which programs compile and run."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import jax

from jaxino.utils.platforms import is_accelerator, platform_override

CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
_PARTS = "xla_cpu_parallel_codegen_split_count"  # each part adds to the work of compiling

FAST_RUN_OPTIONS = {
    _PARTS: CORE_COUNT,
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # the shards fill the cores already
}
FAST_COMPILE_OPTIONS = {"xla_backend_optimization_level": 1}
UNOPTIMISED_OPTIONS = {"xla_backend_optimization_level": 0, _PARTS: 1}
# XLA:CPU's tree reduction doubles the number of kernels, for accuracy that a pilot does not need.
PILOT_OPTIONS = UNOPTIMISED_OPTIONS | {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


def get_call_budget() -> float:
    """Return the cost that takes about a second, so that Ctrl-C and `max_time` act promptly."""
    return 1e11 if is_accelerator() else 1e9


@cache
def _get_pool(purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORE_COUNT, f"jaxino-{purpose}")


def map_in_threads(function: Any, items: Any) -> list:
    """Map over `items` on all cores. Threads do not inherit JAX's contexts, so pass them on."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]
    platform = platform_override.value

    def call(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device), platform_override(platform):
            return function(item)

    return list(_get_pool("run").map(call, items))


def start_compiling(lowered: Any) -> Future:
    """Compile a lowered program into JAX's cache, in a thread, which needs no Python lock."""
    return _get_pool("compile").submit(lowered.compile)
