"""Linear algebra on a batch of small problems that lies on the trailing axes.

`jax.vmap` puts a batch first, where XLA:CPU cannot vectorise over it, and calls LAPACK once for
each problem. These operations are elementwise across the batch instead.
"""

from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxino.utils.platforms import add_cpu_barrier

_MAX_UNROLLED_SIZE = 8


def batch_on_last_axis(function: Callable[..., Any], shared_count: int = 0) -> Callable[..., Any]:
    """Make `jax.vmap` call `function` with one more trailing axis on every array.

    In the first `shared_count` arguments, that axis has length 1 if the batch shares the array.
    """
    mapped = custom_vmap(function)

    @mapped.def_vmap
    def _(size: int, is_batched: Sequence[Any], *arguments: Any) -> tuple:
        def move_axis(array: Array, has_axis: bool) -> Array:
            return jnp.moveaxis(array, 0, -1) if has_axis else array[..., None]

        moved = jax.tree.map(move_axis, list(arguments), list(is_batched))
        own = jax.tree.map(
            lambda a: jnp.broadcast_to(a, (*a.shape[:-1], size)), moved[shared_count:]
        )
        outputs = jax.tree.map(
            lambda a: jnp.moveaxis(a, -1, 0), mapped(*moved[:shared_count], *own)
        )
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wraps(function)(lambda *arguments: mapped(*arguments))


def reduce_rows(operation: Any, rows: Array) -> Array:
    """Reduce the first axis with a binary `jnp.ufunc`, such as `jnp.add`."""
    if len(rows) > _MAX_UNROLLED_SIZE:
        return operation.reduce(rows, 0)
    # Without the barrier, XLA:CPU would repeat the reduction in each of its consumers.
    return add_cpu_barrier(reduce(operation, list(rows)))


def multiply_vector(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector` for each problem."""
    if matrix.ndim == 2 and len(vector) > _MAX_UNROLLED_SIZE:
        return matrix @ vector
    return reduce_rows(jnp.add, matrix.swapaxes(0, 1) * vector[:, None])


def compute_squared_norms(rows: Array) -> Array:
    return multiply_vector(rows**2, add_cpu_barrier(jnp.ones_like(rows[0])))


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right` for each problem."""
    if left.ndim == 2 and len(right) > _MAX_UNROLLED_SIZE:
        return left @ right
    return reduce_rows(jnp.add, left.swapaxes(0, 1)[:, :, None] * right[:, None])


def multiply_outer(left: Array, right: Array) -> Array:
    return left[:, None] * right[None]


def build_indices(array: Array) -> Array:
    """Return each entry's index along the first axis."""
    return lax.broadcasted_iota(jnp.int32, array.shape, 0)


def find_minimum(values: Array) -> Array:
    """Return the index of the smallest row of `values`, for each problem."""
    is_larger = values > reduce_rows(jnp.minimum, values)[None]
    return reduce_rows(jnp.minimum, jnp.where(is_larger, len(values) - 1, build_indices(values)))


def get_row(array: Array, index: Array) -> Array:
    """Return `array[index]`, where each problem has its own `index`."""
    if index.ndim == 0 and len(array) > _MAX_UNROLLED_SIZE:
        return lax.dynamic_index_in_dim(array, index, keepdims=False)
    index = jnp.broadcast_to(index, array.shape[1:])
    if len(array) <= _MAX_UNROLLED_SIZE:
        return add_cpu_barrier(lax.select_n(index, *array))
    return jnp.take_along_axis(array, index[None], 0, mode="clip")[0]


def permute_rows(array: Array, order: Array) -> Array:
    return jax.vmap(get_row, (None, 0))(array, order)


def select_problems(condition: Array, if_true: Sequence, if_false: Sequence) -> list[Array]:
    """Select from each pair of arrays, with one `condition` for each problem."""
    pairs = zip(if_true, if_false, strict=True)
    return [jnp.where(jnp.broadcast_to(condition, a.shape), a, b) for a, b in pairs]
