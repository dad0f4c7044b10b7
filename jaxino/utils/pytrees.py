"""Pytree classes, selection between pytrees, and the flattening of the user's position."""

import dataclasses
import math
from functools import partial
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxino.utils.arrays import get_namespace


def static_field(**options: Any) -> Any:
    """Return a dataclass field that is part of the pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass[Instance](cls: type[Instance]) -> type[Instance]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def select_tree(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), if_true, if_false)


def join_shards[Tree](shards: list[Tree]) -> Tree:
    """Concatenate pytrees along their last axis, which is that of the chains."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *shards)


def get_working_dtype(position: Any) -> np.dtype:
    """Return float64 if JAX allows it, unless all of `position` is in narrower floats."""
    dtypes = [getattr(leaf, "dtype", np.dtype(float)) for leaf in jax.tree.leaves(position)]
    narrow = all(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8 for dtype in dtypes)
    return np.dtype(np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64))


@dataclasses.dataclass(frozen=True)
class PositionSpec:
    """The structure of a position. Coordinates are in the order of `ravel_pytree`."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def from_position(cls, position: Any) -> "PositionSpec":
        leaves, structure = jax.tree.flatten(position)
        return cls(structure, tuple(np.shape(leaf) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def ravel(self, position: Any, dtype: Any) -> Any:
        """Flatten a position, keeping any leading batch axes."""
        xp, leaves = get_namespace(position), self.structure.flatten_up_to(position)
        batch = np.shape(leaves[0])[: np.ndim(leaves[0]) - len(self.shapes[0])]
        return xp.concatenate([xp.asarray(a, dtype).reshape(*batch, -1) for a in leaves], -1)

    def unravel(self, flat: Any) -> Any:
        """The inverse of `ravel`."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(flat[..., start:stop].reshape((*flat.shape[:-1], *shape)))
            start = stop
        return self.structure.unflatten(leaves)

    def list_leaf_names(self) -> list[str]:
        """A name for each array: its path in the tree, or "x"."""
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        names = []
        for path, _ in paths:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            named = path and not isinstance(path[0], jax.tree_util.SequenceKey)
            names.append(name if named else f"x{name}")
        return names

    def list_labels(self) -> list[str]:
        """A name for each coordinate."""
        return [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for name, shape in zip(self.list_leaf_names(), self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]
