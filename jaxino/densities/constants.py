"""Take the data out of a traced V, so that its program depends on its structure alone."""

import gc
import inspect
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxino.utils import jaxprs

_JAX_DIRECTORY = Path(jax.__file__).parent
_SIMPLE_EXPONENTS = -1, -0.5, 0.5, 1, 2, 3  # XLA replaces these powers by cheaper operations
_MAX_VISITED_OBJECTS, _MAX_REFERENTS = 3000, 300


def _get_user_body(equation: JaxprEqn) -> Any:
    """Return the body of a function that the user has jitted. JAX's own hold no user's data."""
    body = (
        None if equation.primitive.name == "custom_jvp_call" else jaxprs.get_called_jaxpr(equation)
    )
    is_own = body and Path(body.debug_info.func_filename or "").is_relative_to(_JAX_DIRECTORY)
    return None if body and is_own and not body.consts else body


def _list_data(jaxpr: Any, dtype: Any) -> Iterator[Any]:
    """Yield the constants, and the finite literals of type `dtype`, that can be taken out."""
    yield from jaxpr.consts
    variables = list(jaxpr.outvars)
    for equation in jaxpr.eqns:
        is_power = equation.primitive.name == "pow" and isinstance(equation.invars[1], Literal)
        is_simple = is_power and np.isin(equation.invars[1].val, _SIMPLE_EXPONENTS).all()
        variables += equation.invars[:1] if is_simple else equation.invars
        if equation.primitive.name in jaxprs.CONTROL_FLOW or _get_user_body(equation):
            for inner in jaxprs_in_params(equation.params):
                yield from _list_data(inner, dtype)
    for var in variables:
        is_scalar = isinstance(var, Literal) and (var.aval.shape, var.aval.dtype) == ((), dtype)  # type: ignore[attr-defined]
        if is_scalar and math.isfinite(var.val):
            yield var.val


def extract_constants(jaxpr: Any, dtype: Any) -> tuple[Any, list]:
    """Return a jaxpr without data, and its leading arguments: a vector of scalars, then arrays."""
    data = {id(value): value for value in _list_data(jaxpr, dtype)}
    scalars = {
        key: value
        for key, value in data.items()
        if not isinstance(value, jax.Array)
        and np.ndim(value) == 0
        and jax.typeof(value).dtype == dtype
    }
    arrays = {key: value for key, value in data.items() if key not in scalars}

    def evaluate(vector: Any, constants: list, inputs: list) -> list:
        values = {
            key: jax.lax.index_in_dim(vector, i, keepdims=False) for i, key in enumerate(scalars)
        }
        values |= zip(arrays, constants, strict=True)

        def apply(equation: JaxprEqn, operands: list) -> list:
            if equation.primitive.name in jaxprs.CONTROL_FLOW:
                return jaxprs.rebuild_control_flow(equation, operands, run)
            return jaxprs.bind_equation(equation, *operands)

        def run(inner: Any, operands: list) -> list:
            return jaxprs.interpret_jaxpr(
                inner, operands, lambda a: values.get(id(a), a), apply, _get_user_body
            )

        return run(jaxpr, inputs)

    constants = [np.array(list(scalars.values()), dtype), *arrays.values()]
    shapes = [jax.ShapeDtypeStruct(np.shape(a), a.dtype) for a in constants]
    return jax.make_jaxpr(evaluate)(shapes[0], shapes[1:], jaxpr.in_avals), constants


def _list_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _list_global_names(inner) if isinstance(inner, CodeType) else ()


def _list_referents(item: Any) -> list:
    if isinstance(item, FunctionType):
        names = list(_list_global_names(item.__code__))
        is_library = item.__globals__.get("__name__", "").startswith(("jax.", "numpy.", "jaxino."))
        found = [] if is_library else [item.__globals__.get(name) for name in names]
        # Attributes of a module of the user's, as in `config.data`.
        found += [vars(m).get(name) for m in found if isinstance(m, ModuleType) for name in names]
        found += [] if is_library else [item.__code__]
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__, *found]
    if isinstance(item, CodeType):
        return list(item.co_consts)
    if inspect.isclass(item):
        return [a for a in vars(item).values() if isinstance(a, np.ndarray | FunctionType)]
    return [] if isinstance(item, ModuleType | jax.Array) else gc.get_referents(item)


def _list_reachable_data(functions: tuple) -> Iterator[Any]:
    """Yield the NumPy arrays and numbers that `functions` can refer to, breadth first."""
    queue = deque(functions)
    visited: dict[int, Any] = {}  # the values keep the ids unique
    while queue and len(visited) < _MAX_VISITED_OBJECTS:
        if id(item := queue.popleft()) not in visited:
            visited[id(item)] = item
            if isinstance(item, np.ndarray | np.number | int | float):
                yield item
            else:
                queue.extend(
                    a for a in _list_referents(item)[:_MAX_REFERENTS] if not isinstance(a, str)
                )


def _is_wrapped(narrow: np.ndarray, source: np.ndarray) -> bool:
    """Whether `narrow` consists of entries of `source`, some of which int32 cannot hold."""
    if (narrow.dtype, source.dtype) != (np.int32, np.int64) or abs(source).max(initial=0) < 2**31:
        return False
    wrapped = source.astype(np.int32)
    is_subset = np.isin(narrow, wrapped).all()
    return bool(is_subset and np.isin(narrow, np.setdiff1d(wrapped, source)).any())


def find_sources(functions: tuple, constants: list) -> tuple[list, np.ndarray]:
    """Return the constants as they were before JAX narrowed them, and the residuals of the scalars.

    JAX keeps the narrow copy of a NumPy array for as long as any jaxpr refers to it, even if the
    array has changed since. A scalar whose source is not found has a residual of NaN.
    """
    scalars, sources = constants[0], list(constants)
    arrays = {
        id(a): index for index, a in enumerate(constants) if isinstance(a, np.ndarray) and index
    }
    shapes, residuals = {constants[i].shape for i in arrays.values()}, np.full_like(scalars, np.nan)
    for item in _list_reachable_data(functions):
        if not isinstance(item, np.ndarray):
            if 0 < abs(item) < 1e38:
                is_new = (scalars == scalars.dtype.type(item)) & ~(abs(residuals) > 0)
                residuals[is_new] = float(item) - scalars[is_new].astype(float)
            continue
        if item.shape in shapes and item.dtype.kind in "iuf" and type(item) is np.ndarray:
            for narrow in jax.make_jaxpr(lambda array=item: array)().consts:
                if id(narrow) in arrays:
                    sources[arrays[id(narrow)]] = item
        for index in arrays.values():  # V may read a view, such as a column; copying it will raise
            if _is_wrapped(constants[index], item):
                sources[index] = item
    return sources, residuals
