"""The platform that programs are traced for, which selects between equivalent forms of a loop."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

# JAX includes this context in the key of every cache of traces and compiled programs.
platform_override = jax.make_user_context(None)


def get_device() -> Any:
    """Return the device on which JAX creates arrays."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def get_platform() -> str:
    """Return "cpu", "gpu" or "tpu": the platform of JAX's default device.

    `with platform_override("gpu"):` selects a GPU's forms and defaults on any machine, to test
    them or to compile ahead of time. Every form is correct on every platform.
    """
    return platform_override.value or get_device().platform


def is_accelerator() -> bool:
    return get_platform() != "cpu"


def add_cpu_barrier[Tree](tree: Tree) -> Tree:
    """Prevent a fusion that is slow on a CPU. On an accelerator a barrier would add a launch."""
    return tree if is_accelerator() else jax.lax.optimization_barrier(tree)


def disable_cpu_loop_hoisting() -> AbstractContextManager:
    """Stop XLA:CPU from compiling a loop traced in this context as one kernel.

    XLA does that to loops that it deems small, and our loops with a scatter then take up to three
    times as long. Unlike a compiler option, this attribute also applies inside a caller's `jit`.
    """
    return nullcontext() if is_accelerator() else set_xla_metadata(xla_cpu_small_call="false")
