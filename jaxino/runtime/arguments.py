"""Validation of the entry points' keywords, and the limits on their size."""

import math
import numbers
from typing import Any

import jax
import numpy as np

from jaxino.backends.sizing import count_default_chains
from jaxino.errors import InputError
from jaxino.runtime.components import JOINT_KERNELS, StaticConfig
from jaxino.utils.arrays import convert_to_arrays, get_namespace, is_traced, unwrap_key
from jaxino.utils.caches import release_programs

MAX_BYTES = 8 * 2**30
MIN_CHAINS, MAX_CHAINS = 16, 2**20


def _unwrap_scalar(value: Any) -> Any:
    is_scalar_array = isinstance(value, jax.Array | np.ndarray) and value.ndim == 0
    return value.item() if is_scalar_array and not is_traced(value) else value


def read_count(value: Any, name: str, minimum: int = 1, maximum: int = 2**30) -> int:
    """Read a whole number in range, which may be written as a float, as in 1e5."""
    value = _unwrap_scalar(value)
    is_whole = isinstance(value, numbers.Real) and math.isfinite(value) and value % 1 == 0
    if not is_whole or isinstance(value, bool) or not minimum <= value <= maximum:
        raise InputError(
            f"{name} must be a whole number from {minimum} to {maximum:,}, not {value!r}."
        )
    return int(value)


def read_positive(value: Any, name: str) -> float:
    value = _unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def check_memory(size: float, remedy: str) -> None:
    if size > MAX_BYTES:
        sizes = f"{size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB"
        raise InputError(f"This would need {sizes}. {remedy}")


def read_config(method: str, max_trials: Any, check_convexity: bool) -> StaticConfig:
    if method not in list(JOINT_KERNELS):
        raise InputError(f"method must be one of {list(JOINT_KERNELS)}, not {method!r}.")
    max_trials = 1 if max_trials is None else read_count(max_trials, "max_trials")
    return StaticConfig(method, max_trials, bool(check_convexity))


def _is_seed(key: Any) -> bool:
    if isinstance(key, jax.Array | np.ndarray):
        return key.ndim == 0 and jax.dtypes.issubdtype(key.dtype, np.integer)
    return isinstance(key, numbers.Integral) and not isinstance(key, bool)


def read_key(key: Any) -> Any:
    """Return the data of one JAX key of any kind, or of an integer seed, padded to four uint32."""
    release_programs()  # every entry point reads a key before it compiles anything
    key = unwrap_key(_unwrap_scalar(key) if _is_seed(key) else key)
    if _is_seed(key):
        if not is_traced(key) and not 0 <= key < 2**64:
            raise InputError(f"A seed must be an integer from 0 to 2**64 - 1, not {key}.")
        key = (
            unwrap_key(jax.random.key(key, impl="threefry2x32"))
            if is_traced(key)
            else np.uint32(divmod(int(key), 2**32))
        )
    is_array = isinstance(key, jax.Array | np.ndarray)
    if not is_array or key.dtype != np.uint32 or key.shape not in ((1,), (2,), (4,)):
        raise InputError(
            "The first argument must be an integer seed or a single JAX key, such as "
            "jax.random.key(0)."
        )
    return get_namespace(key).pad(key, (0, 4 - len(key)))


def read_args(args: Any) -> tuple:
    """One array or mapping stands for a tuple of one."""
    items = () if args is None else args if type(args) in (tuple, list) else (args,)
    return tuple(convert_to_arrays(item, "args", allow_static=True) for item in items)


def read_chain_count(chains: Any, problem: Any, minimum: int = 1) -> int:
    target = problem.target
    chains = (
        count_default_chains(target, problem.config.has_few_chains) if chains is None else chains
    )
    chain_count = read_count(chains, "chains", minimum, MAX_CHAINS)
    check_memory(160 * chain_count * target.domain.get_shape().dimension, "Use fewer chains.")
    return chain_count
