"""Select the form of the reflection loop: the fused kernel where it applies, and XLA elsewhere."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxino.ops.reflections import Dynamics, integrate_with_xla
from jaxino.utils.platforms import get_device, get_platform

MAX_FUSED_ROWS = 8192
_MIN_COMPUTE_CAPABILITY = 9.0  # Hopper
_CHECKED_TRAJECTORIES, _CHECKED_REFLECTIONS = 256, 3
_MIN_AGREEMENT = 0.97  # two facets at almost the same distance may be taken in either order

integrate_batch_with_xla = jax.vmap(integrate_with_xla, (None, 0, 0, 0))


def integrate_trajectory(
    dynamics: Dynamics, slack: Array, normal_velocity: Array, duration: Array
) -> tuple[Array, Array, Array]:
    """`integrate_with_xla`, but as one kernel under `vmap` over chains on an NVIDIA GPU."""
    is_fused, device = can_fuse(len(slack), slack.dtype), get_device()
    if is_fused and device.platform == "gpu":  # otherwise the program is compiled ahead of time
        form = dynamics.precision is not None, dynamics.widths is not None
        is_fused = verify_fused_kernel(device, len(slack), *form)
    integrate = _integrate_one if is_fused else integrate_with_xla
    return integrate(dynamics, slack, normal_velocity, duration)


def can_fuse(row_count: int, dtype: Any) -> bool:
    """Whether the fused kernel supports the current platform and such a polytope."""
    if get_platform() != "gpu" or dtype != jnp.float32 or row_count > MAX_FUSED_ROWS:
        return False
    device = get_device()
    return device.platform != "gpu" or (
        "cuda" in device.client.platform_version
        and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY
    )


def count_padding_rows(row_count: int, dtype: Any) -> int:
    """Return the rows that a caller should add, to spare a padded copy of every chain's slacks."""
    if not can_fuse(row_count, dtype):
        return 0
    from jaxino.ops import fused_reflections

    return fused_reflections.count_padding_rows(row_count)


def build_test_trajectories(
    row_count: int, chain_count: int, precision: float | None, has_widths: bool = False
) -> tuple:
    """Return the arguments of `integrate_batch_with_xla` for a random polytope.

    Some of the trajectories have no reflection, and some exceed `max_reflections`.
    """
    generator = np.random.default_rng(0)
    normals = generator.standard_normal((row_count, 8), np.float32)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    dynamics: Any = Dynamics(2 * normals @ normals.T, np.int32(_CHECKED_REFLECTIONS))  # type: ignore[arg-type]
    if precision is not None:
        dynamics = dynamics._replace(precision=np.float32(precision), force=normals[:, 0])
    # Exponential slacks give the same rate of contacts, and of near ties, for any `row_count`.
    slack = generator.exponential(row_count / 24, (chain_count, row_count)).astype(np.float32)
    if has_widths:
        dynamics = dynamics._replace(widths=1.01 * slack.max(0))
    velocity = generator.standard_normal((chain_count, 8), np.float32) @ normals.T
    return dynamics, slack, velocity, np.geomspace(0.01, 0.7, chain_count, dtype=np.float32)


def measure_agreement(found: tuple, expected: tuple) -> float:
    """Return the share of trajectories on which the results of two forms agree to rounding."""
    close = np.isclose(np.column_stack(found), np.column_stack(expected), rtol=1e-2, atol=1e-3)
    return float(close.all(1).mean())


@cache
def verify_fused_kernel(
    device: Any, row_count: int, has_reference: bool, has_widths: bool = False
) -> bool:
    """Run both forms on `device`, and warn unless they agree.

    Pallas's GPU interface is unstable, and a wrong reflection could bias the draws without
    leaving the polytope.
    """

    def run_both_forms() -> float:
        precision = 1.0 if has_reference else None
        inputs = build_test_trajectories(row_count, _CHECKED_TRAJECTORIES, precision, has_widths)
        both = jax.jit(lambda *a: (_integrate_batch(*a), integrate_batch_with_xla(*a)))
        return measure_agreement(*jax.device_get(both(*jax.device_put(inputs, device))))

    with ThreadPoolExecutor(1) as pool:  # a new thread is outside every trace and mesh
        check = pool.submit(run_both_forms)
    if check.exception() is None and check.result() >= _MIN_AGREEMENT:
        return True
    cause = check.exception() or f"it matched XLA on {check.result():.0%} of the test trajectories"
    warnings.warn(
        f"The fused reflection kernel does not work on {device.device_kind} with jax "
        f"{jax.__version__} ({cause}). Trajectories use the slower XLA form instead.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _map_with_xla(function: Any, size: int, is_batched: list, *operands: Any) -> Any:
    axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
    return jax.vmap(function, tuple(axes))(*operands), (True, True, True)


_integrate_one = custom_vmap(integrate_with_xla)


@_integrate_one.def_vmap
def _map_over_chains(size: int, is_batched: list, dynamics: Dynamics, *starts: Array) -> Any:
    if any(jax.tree.leaves(is_batched[0])):
        return _map_with_xla(integrate_with_xla, size, is_batched, dynamics, *starts)
    batches = (
        start if flag else jnp.broadcast_to(start, (size, *start.shape))
        for start, flag in zip(starts, is_batched[1:], strict=True)
    )
    return _integrate_batch(dynamics, *batches), (True, True, True)


@custom_vmap
@jax.jit
def _integrate_batch(*operands: Any) -> tuple[Array, Array, Array]:
    from jaxino.ops.fused_reflections import integrate_fused  # importing Pallas is slow

    # Arrays that are committed to another device take the program there.
    return lax.platform_dependent(*operands, cuda=integrate_fused, default=integrate_batch_with_xla)


# The kernel takes one Gram matrix, so a batch of problems uses XLA.
_integrate_batch.def_vmap(partial(_map_with_xla, integrate_batch_with_xla))
