"""A density's own copy of its data, and the structure of the user's `args`."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxino.errors import InputError
from jaxino.utils.arrays import describe_arrays, is_static


def copy_array(value: Any, dtype: Any) -> Any:
    """Return `value` as an array of `dtype` that the user cannot change."""
    if isinstance(value, jax.Array):
        is_same = value.dtype == dtype and not jax.typeof(value).weak_type
        return value if is_same else jax.lax.convert_element_type(value, dtype)
    with np.errstate(over="ignore"):
        copy = (source := np.asarray(value)).astype(dtype)
    if copy.dtype.kind in "iu" and (is_lost := copy != source).any():
        raise InputError(
            f"V's data hold {source[is_lost].flat[0]}, which JAX would truncate to {copy.dtype}. "
            'Convert them to floats, or call jax.config.update("jax_enable_x64", True) at start-up.'
        )
    return copy


def compute_residual(value: Any, copy: Any) -> Any:
    """Return what rounding to float32 removed: NaN if that is unknown, and None for other types."""
    if copy.dtype != np.float32:
        return None
    if isinstance(value, jax.Array) or np.asarray(value).dtype == np.float32:
        return np.full(copy.shape, np.nan, np.float32)
    with np.errstate(invalid="ignore"):
        residual = np.asarray(value, np.float64) - copy
    return np.where(np.isfinite(residual), residual, 0).astype(np.float32)


class ArgumentSpec(str):
    """The tree of `args`, and its leaves that are not arrays. Like `TracedPotential`, a string."""

    structure: Any
    static_leaves: dict[int, Any]

    @classmethod
    def flatten_args(cls, args: tuple) -> tuple[Self, list]:
        leaves, structure = jax.tree.flatten(args)
        static_leaves = {index: leaf for index, leaf in enumerate(leaves) if is_static(leaf)}
        spec = cls(f"{structure} {static_leaves}")
        spec.structure, spec.static_leaves = structure, static_leaves
        return spec, [leaf for leaf in leaves if not is_static(leaf)]

    def unflatten_args(self, arrays: list) -> tuple:
        leaves = list(arrays)
        for index, leaf in self.static_leaves.items():
            leaves.insert(index, leaf)
        return self.structure.unflatten(leaves)

    def match_args(self, args: tuple, previous: list) -> list:
        """Return the arrays of `args`, which must be able to replace the arrays `previous`."""
        spec, arrays = self.flatten_args(args)
        is_same = (spec.structure, spec.static_leaves) == (self.structure, self.static_leaves)
        if not (is_same and all(map(_can_replace, arrays, previous))):
            found, expected = (describe_arrays(a) for a in (args, self.unflatten_args(previous)))
            raise InputError(
                f"The sampler was warmed up with args like {expected}, not {found}. "
                "Call warm_up again for another shape, or with floats in place of integers."
            )
        return arrays

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def _can_replace(new: Any, old: Any) -> bool:
    dtypes = jnp.result_type(new), old.dtype
    is_numeric = not any(jnp.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes)
    is_castable = np.can_cast(*dtypes, "same_kind") if is_numeric else dtypes[0] == dtypes[1]
    return jnp.shape(new) == old.shape and bool(is_castable)
