"""Evaluate V again with more precision and range, on the host or inside a float32 program.

A float32 V is interpreted in float64, with its data as they were before JAX narrowed them. Tracing
it again would not do, because JAX keeps the float32 form of its arrays. A float64 V has no wider
type, so its arithmetic saturates instead: no intermediate value rounds to 0, to 1 or to infinity.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir

from jaxino.utils.jaxprs import (
    CONTROL_FLOW,
    bind_equation,
    get_called_jaxpr,
    interpret_jaxpr,
    rebuild_control_flow,
)

_DTYPE_DEPENDENT = "bitcast", "callback", "ffi", "random_"
_DISCONTINUOUS = "floor", "ceil", "round", "sign", "rem"
_MULTIPLICATIVE = {
    "mul",
    "div",
    "pow",
    "integer_pow",
    "square",
    "reduce_prod",
    "exp",
    "exp2",
    "expm1",
    "sinh",
    "cosh",
    "erfc",
    "logistic",
}
_MAX_MAGNITUDE, _EPSILON = 1e300, 2.0**-52
_MAX_EXACT_INTEGER = 2**16  # a larger one is often a rounded fraction
_INTEGER_ARITHMETIC = "add", "sub", "mul", "neg", "integer_pow", "square", "reduce_sum", "cumsum"

# A value is a pair: in float64; and as V has it, or None if it depends on the position.
type _Pair = tuple[Any, Any]


def _promote_value(value: Any) -> Any:
    aval = jax.typeof(value)
    is_narrow = isinstance(aval, jax.core.ShapedArray) and aval.dtype == np.float32
    return jnp.asarray(value, np.float64) if is_narrow else value


def _bind_in_float64(equation: JaxprEqn, operands: list) -> list:
    inputs = [var.aval.dtype for var in equation.invars]  # type: ignore[attr-defined]
    outputs = [var.aval.dtype for var in equation.outvars]  # type: ignore[attr-defined]
    if (
        any(jaxprs_in_params(equation.params))
        or any(part in equation.primitive.name for part in _DTYPE_DEPENDENT)
        or any(jnp.issubdtype(t, np.inexact) and t != np.float32 for t in inputs + outputs)
    ):  # these depend on their dtypes, so they keep them
        narrow = (
            jnp.asarray(a, t) if t == np.float32 else a
            for a, t in zip(operands, inputs, strict=True)
        )
        return list(map(_promote_value, bind_equation(equation, *narrow)))
    names = (k for k, v in equation.params.items() if isinstance(v, np.dtype) and v == np.float32)
    return bind_equation(equation, *operands, **dict.fromkeys(names, np.dtype(np.float64)))


def _saturate_result(equation: JaxprEqn, operands: list, result: Array) -> Array:
    name = equation.primitive.name
    if name in ("add", "sub"):  # a term that rounding absorbed changes the last digit
        first, second = operands[0], operands[1] if name == "add" else -operands[1]
        absorbed = jnp.where(result == first, second, jnp.where(result == second, first, 0))
        return result * (1 + _EPSILON * jnp.sign(absorbed) * jnp.sign(result))
    if name in ("logistic", "tanh", "erf"):
        result = jnp.clip(result, _EPSILON - 1, 1 - _EPSILON)
    if name not in _MULTIPLICATIVE:
        return result
    is_regular = reduce(jnp.logical_and, (jnp.isfinite(a) & (a != 0) for a in operands))
    is_regular = jnp.all(is_regular, equation.params.get("axes", ()))
    magnitude = jnp.clip(jnp.abs(result), 1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE)
    return jnp.where(is_regular, jnp.copysign(magnitude, result), result)


def _pair_value(value: Any) -> _Pair:
    return _promote_value(value), value if hasattr(value, "dtype") else np.asarray(value)


def _restore_data(value: Any, residual: Any) -> _Pair:
    """Undo the rounding of an input. Where its digits are unknown, perturb it by about as much."""
    if value.dtype != np.float32:
        return value, value
    is_small_integer = (value == jnp.round(value)) & (jnp.abs(value) < _MAX_EXACT_INTEGER)
    is_exact = is_small_integer | (value.view(np.int32) % 2**12 == 0)
    signs = jnp.sign(jnp.cos(jnp.arange(value.size, dtype=np.float32) ** 2)).reshape(value.shape)
    change = jnp.where(is_exact | ~jnp.isfinite(value), 0, signs * 2**-25 * value)
    change = change if residual is None else jnp.where(jnp.isnan(residual), change, residual)
    # Beyond 2^24 not even whole numbers are resolved, so decisions about them are perturbed too.
    original = value * jnp.where(jnp.abs(value) < 2**24, 1, 1 + signs * 2**-23)
    return _promote_value(value) + _promote_value(change), original if value.size > 1 else value


def _unwrap_pair(pair: _Pair) -> Any:
    is_integer = pair[1] is not None and pair[1].dtype == np.int32
    return pair[1] if is_integer else pair[0]


def _get_body(equation: JaxprEqn) -> Any:
    is_custom = equation.primitive.name in ("custom_vjp_call", "closed_call")
    return equation.params["call_jaxpr"] if is_custom else get_called_jaxpr(equation)


def _bind_pairs(equation: JaxprEqn, operands: list[_Pair]) -> list[_Pair]:
    """Decisions about the data keep their outcome, or `t / 10 <= 0.7` would change V."""
    if equation.primitive.name in CONTROL_FLOW:
        return rebuild_control_flow(
            equation,
            operands,
            _run_pairs,
            lambda pairs: list(map(_unwrap_pair, pairs)),
            lambda arrays: [(a, a if a.dtype in (np.int32, bool) else None) for a in arrays],
        )
    # Arithmetic on integer data is in int64, until it is converted to a float.
    name, original = equation.primitive.name, [pair[1] for pair in operands]
    if name in _INTEGER_ARITHMETIC and all(a is not None and a.dtype == np.int32 for a in original):
        wide = bind_equation(equation, *(jnp.asarray(pair[0], np.int64) for pair in operands))
        return list(zip(wide, bind_equation(equation, *original), strict=True))
    is_conversion = name == "convert_element_type"
    promoted = [pair[0] if is_conversion else _unwrap_pair(pair) for pair in operands]
    if equation.effects or any(value is None for value in original):
        results = _bind_in_float64(equation, promoted)
        if len(results) == 1 and equation.outvars[0].aval.dtype == np.float64:  # type: ignore[attr-defined]
            results = [_saturate_result(equation, promoted, *results)]
        return [(value, None) for value in results]
    original = bind_equation(equation, *original)
    if name in _DISCONTINUOUS or all(a.dtype != np.float32 for a in original):
        return list(map(_pair_value, original))
    return list(zip(_bind_in_float64(equation, promoted), original, strict=True))


_run_pairs = partial(interpret_jaxpr, literal=_pair_value, apply=_bind_pairs, get_body=_get_body)


@jax.jit
def compute_float64_potentials(density: Any, points: Array) -> Array:
    """Evaluate a `TracedDensity` at each row of `points`. It requires `jax.enable_x64`."""
    data = list(map(_restore_data, density.constants + density.arguments, density.residuals))
    data[0] = data[0][0], density.constants[0]  # the scalars, which may be thresholds
    constants, arguments = data[: len(density.constants)], data[len(density.constants) :]

    def compute_potential(point: Array) -> Array:
        inputs = [*constants, (_promote_value(point), None), *arguments]
        return _run_pairs(density.program.jaxpr, inputs)[0][0]

    return jax.vmap(compute_potential)(points)


# JAX batches and lowers a program under the caller's x64 setting, which would truncate float64
# values. This primitive hides a function until it is lowered, and enables x64 for that.
_call_with_x64 = Primitive("call_with_x64")
_call_with_x64.def_abstract_eval(lambda *_, function, output: output)


def call_with_x64(function: Callable[..., Array], *arguments: Any) -> Array:
    """Call `function` with x64 enabled, under `jit`. Its result has the arguments' precision."""
    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(arguments))
    return _bind_function(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)), leaves)


def _bind_function(function: Callable[..., Array], leaves: Any) -> Array:
    with jax.enable_x64():
        [output] = jax.make_jaxpr(function)(*map(jax.typeof, leaves)).out_avals
    return _call_with_x64.bind(*leaves, function=function, output=output)


@jax.enable_x64()
def _lower_call(context: Any, *operands: Any, function: Any, output: Any) -> Any:
    return mlir.lower_fun(function, multiple_results=False)(context, *operands)


mlir.register_lowering(_call_with_x64, _lower_call)
batching.primitive_batchers[_call_with_x64] = lambda leaves, axes, *, function, output: (
    _bind_function(jax.vmap(function, tuple(axes)), leaves),
    0,
)
