"""Conversion and inspection of arrays that may be concrete or traced."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxino.errors import InputError


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def get_namespace(*trees: Any) -> Any:
    """Return NumPy for concrete data, where eager JAX would compile every operation."""
    return jnp if is_traced(*trees) else np


def unwrap_key(leaf: Any) -> Any:
    """Return the integer data of a typed PRNG key, and any other leaf unchanged."""
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def is_static(leaf: Any) -> bool:
    """Whether a leaf of `args` is a function, such as the activation of an Equinox module."""
    return callable(leaf)


def describe_arrays(tree: Any) -> Any:
    def describe_leaf(leaf: Any) -> Any:
        return leaf if is_static(leaf) else f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}"

    return jax.tree.map(describe_leaf, tree)


def enable_full_precision() -> Any:
    """Return a context in which float32 products are not rounded to TF32 or bfloat16."""
    return jax.default_matmul_precision("highest")


def _is_numeric(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(a, Real) or _is_numeric(a) for a in node)


def convert_to_arrays(tree: Any, label: str, allow_static: bool = False) -> Any:
    """Make every leaf a real array. A list of plain numbers is one array, not many leaves."""

    def convert_leaf(leaf: Any) -> Any:
        if allow_static and is_static(leaf):
            return leaf
        if np.ma.is_masked(leaf):
            raise InputError(f"{label} has masked entries, which JAX would use. Drop or fill them.")
        try:
            array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        except ValueError as error:
            raise InputError(f"{label} holds a ragged list; give its rows one length.") from error
        if not isinstance(array, jax.Array) and array.dtype.kind not in "biuf":
            raise InputError(
                f"{label} must hold only real numbers and arrays of them, not {leaf!r:.60}. "
                "Let V close over anything else."
            )
        return leaf if type(leaf) in (bool, int, float) else array

    return jax.tree.map(convert_leaf, tree, is_leaf=_is_numeric)


def get_scale_limits(dtype: Any) -> tuple[float, float]:
    """Return the smallest and largest scales whose squares and sums are safe to form."""
    return (1e-15, 1e15) if dtype == jnp.float32 else (1e-40, 1e40)
