"""`vmap` that keeps the chains on the last axis.

With the chains last, a sum or a test over one chain's coordinates is elementwise across chains,
which fills SIMD vectors and coalesces GPU loads. `jax.vmap(f, -1, -1)` does not achieve this: it
transposes the batch to the front at the first operand that has none. `width` is the chain count.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn

from jaxino.utils.jaxprs import bind_equation, interpret_jaxpr
from jaxino.utils.platforms import is_accelerator

_ELEMENTWISE = frozenset(
    ("add", "sub", "mul", "div", "rem", "pow", "max", "min", "and", "or", "xor", "select_n",
     "eq", "ne", "lt", "le", "gt", "ge")
)  # fmt: skip
_INDEXING = frozenset(("gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice"))

_Value = tuple[Any, bool]  # an array, and whether it has the chain axis


def vmap_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map over the last axis of every argument; close over whatever the chains share.

    The result is for evaluation: custom derivative rules inside `function` are dropped.
    """

    def map_chains(*args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        width = leaves[0].shape[-1]
        single = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), args)
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*single)
        try:
            outputs = _run_batched(jaxpr, [(leaf, True) for leaf in leaves], width)
        except Exception:  # refs, and primitives that require to know which values are shared
            return jax.vmap(function, -1, -1)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return map_chains


@custom_vmap
def get_batch_maximum(count: jax.Array) -> jax.Array:
    """`count`; or under `jax.vmap`, the largest in the batch, as one number that all share.

    A loop whose length differs across a batch copies its whole state on every iteration.
    """
    return count


@get_batch_maximum.def_vmap
def _(size: int, batched: Sequence[bool], count: jax.Array) -> tuple[jax.Array, bool]:
    return get_batch_maximum(jnp.max(count, 0, initial=0) if batched[0] else count), False


def _broadcast_value(value: _Value, shape: tuple[int, ...], width: int) -> jax.Array:
    """Broadcast a scalar, or an array of full rank, to `shape` plus the chain axis."""
    array, batched = value
    axes = (*range(jnp.ndim(array) - batched), *[len(shape)] * batched)
    return lax.broadcast_in_dim(array, (*shape, width), axes)


def _mark_shared(array: Any) -> _Value:
    return array, False


def _broadcast_outputs(jaxpr: Any, values: Sequence[_Value], width: int, is_full: Any) -> list:
    parts = zip(values, jaxpr.out_avals, is_full or [True] * len(values), strict=True)
    return [_broadcast_value(a, aval.shape, width) if full else a[0] for a, aval, full in parts]


def _run_batched(jaxpr: Any, arguments: list[_Value], width: int, is_full: Any = None) -> list:
    """Return the outputs, with the chain axis on those that `is_full` marks; by default on all."""
    outputs = interpret_jaxpr(jaxpr, arguments, _mark_shared, partial(_batch_equation, width))
    return _broadcast_outputs(jaxpr, outputs, width, is_full)


def _index_rows(equation: JaxprEqn, operands: Sequence[_Value], width: int) -> list:
    """Read or add to the same entries of every chain, as whole rows."""
    (array, _), (indices, _), *updates = operands
    numbers = equation.params["dimension_numbers"]
    if not updates:
        rank = equation.outvars[0].aval.ndim  # type: ignore[attr-defined]
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, rank))
        sizes = *equation.params["slice_sizes"], width
        return bind_equation(equation, array, indices, dimension_numbers=numbers, slice_sizes=sizes)
    shape = equation.invars[2].aval.shape  # type: ignore[attr-defined]
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, len(shape)))
    rows = _broadcast_value(updates[0], shape, width)
    return bind_equation(equation, array, indices, rows, dimension_numbers=numbers)


def _find_batched_outputs(jaxpr: Any, batched: Sequence[bool]) -> tuple[list[bool], bool]:
    """Which outputs differ between chains, and whether the jaxpr indexes such an array."""
    indexes = False

    def apply(equation: JaxprEqn, operands: Sequence[bool]) -> list[bool]:
        nonlocal indexes
        indexes |= equation.primitive.name in _INDEXING and any(operands)
        return [any(operands)] * len(equation.outvars)

    return interpret_jaxpr(jaxpr, batched, lambda _: False, apply), indexes


def _batch_loop(equation: JaxprEqn, operands: Sequence[_Value], width: int) -> list[_Value]:
    """A `while_loop`. The chains stay on the last axis if they exit together and index nothing."""
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]
    flags = [batched for _, batched in operands]
    for _ in range(len(flags) + 1):  # each pass but the last sets a flag
        outputs, indexes = _find_batched_outputs(body, flags[first:])
        carried = [before or after for before, after in zip(flags[second:], outputs, strict=True)]
        if carried == flags[second:]:
            break
        flags[second:] = carried
    if indexes or _find_batched_outputs(test, flags[:first] + carried)[0][0]:
        return _batch_with_vmap(equation, operands, 0)  # JAX's own axis, to transpose only once

    def step_loop(jaxpr: Any, constants: Sequence[_Value], is_full: list, carry: list) -> list:
        return _run_batched(jaxpr, [*constants, *zip(carry, carried, strict=True)], width, is_full)

    end = lax.while_loop(
        lambda carry: step_loop(test, operands[:first], [False], carry)[0],
        partial(step_loop, body, operands[first:second], carried),
        _broadcast_outputs(body, operands[second:], width, carried),
    )
    return list(zip(end, carried, strict=True))


def _batch_with_vmap(equation: JaxprEqn, operands: Sequence[_Value], axis: int) -> list[_Value]:
    """JAX's own rule, with the chains on `axis` meanwhile."""
    arrays = [jnp.moveaxis(a, -1, axis) if batched else a for a, batched in operands]
    axes = [axis if batched else None for _, batched in operands]
    return [(a, True) for a in jax.vmap(partial(bind_equation, equation), axes, -1)(*arrays)]


def _compute_log1p(x: jax.Array) -> jax.Array:
    """As accurate as XLA's own, which on a CPU is most of the cost of a logistic likelihood."""
    rounded = lax.optimization_barrier(1 + x)
    correction = (x - (rounded - 1)) / rounded
    return jnp.log(rounded) + jnp.where(jnp.abs(correction) < 1, correction, 0)


def _is_long_mask(array: jax.Array, width: int) -> bool:
    return array.dtype == bool and array.size > 32 * width


def _batch_equation(width: int, equation: JaxprEqn, operands: Sequence[_Value]) -> list[_Value]:
    name, on_cpu = equation.primitive.name, not is_accelerator()
    if not any(batched for _, batched in operands):
        return list(map(_mark_shared, bind_equation(equation, *(array for array, _ in operands))))
    if name in _ELEMENTWISE:
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        outputs = bind_equation(equation, *(_broadcast_value(a, shape, width) for a in operands))
    elif name == "concatenate":
        pairs = zip(operands, equation.invars, strict=True)
        parts = (_broadcast_value(a, var.aval.shape, width) for a, var in pairs)  # type: ignore[attr-defined]
        outputs = bind_equation(equation, *parts)
    elif name == "reshape" and equation.params["dimensions"] is None:
        outputs = [operands[0][0].reshape(*equation.params["new_sizes"], width)]
    elif on_cpu and name == "log1p" and operands[0][0].dtype == jnp.float32:
        outputs = [_compute_log1p(operands[0][0])]
    elif on_cpu and name in ("reduce_and", "reduce_or") and _is_long_mask(operands[0][0], width):
        # XLA:CPU has a fast path for long reductions of floats, and none for those of bools.
        extreme = jnp.min if name == "reduce_and" else jnp.max
        outputs = [extreme(operands[0][0].astype(jnp.float32), equation.params["axes"]) > 0]
    elif name in ("gather", "scatter-add") and [b for _, b in operands[:2]] == [True, False]:
        outputs = _index_rows(equation, operands, width)
    elif name == "while":
        return _batch_loop(equation, operands, width)
    else:
        return _batch_with_vmap(equation, operands, -1)
    return [(output, True) for output in outputs]
