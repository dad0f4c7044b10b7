"""A bound on the compiled programs that jaxino keeps.

Each holds tens of megabytes and hundreds of memory maps, and Linux allows a process 65,530 maps.
"""

import sys

import jax

MAX_TRACED_LOOPS = 64  # a sampler's program has two
_JITTED_TYPE = type(jax.jit(abs))
_traced_loop_count = 0


def count_traced_loop() -> None:
    global _traced_loop_count
    _traced_loop_count += 1


def release_programs() -> None:
    """Empty the caches of jaxino's own jitted functions, if they have grown too large."""
    global _traced_loop_count
    if _traced_loop_count <= MAX_TRACED_LOOPS:
        return
    _traced_loop_count = 0
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jaxino.")]
    for item in [item for module in modules for item in vars(module).values()]:
        if isinstance(item, _JITTED_TYPE):
            item.clear_cache()  # type: ignore[attr-defined]
