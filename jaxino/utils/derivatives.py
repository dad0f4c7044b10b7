"""Refuse to differentiate draws.

A derivative through a Markov chain omits the effect of acceptances and of the boundary, so it is
wrong. Under `grad` or `jit`, the error arises only if that derivative is used.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxino.errors import InputError


def raise_derivative_error(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "jaxino's draws and estimates cannot be differentiated. Apply jax.lax.stop_gradient to "
        "what you pass to it, and average over the draws: the derivative of E[f] in a parameter "
        "of V is -Cov(f, dV), and that of the log normalizer is -E[dV]."
    )


def _transpose_tangent(cotangent: Any, *operands: Any, aval: Any) -> list:
    return [None] * len(operands) if type(cotangent) is ad.Zero else raise_derivative_error()


def _batch_tangent(operands: Any, axes: Any, *, aval: Any) -> Any:
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    return _undefined_tangent.bind(*operands, aval=aval.update(shape=(size, *aval.shape))), 0


_undefined_tangent = Primitive("undefined_tangent")
_undefined_tangent.def_impl(raise_derivative_error)
_undefined_tangent.def_abstract_eval(lambda *_, aval: aval)
mlir.register_lowering(_undefined_tangent, raise_derivative_error)
ad.primitive_transposes[_undefined_tangent] = _transpose_tangent
batching.primitive_batchers[_undefined_tangent] = _batch_tangent


@jax.custom_jvp
def _attach_dependence(outputs: list, inputs: list) -> list:
    return outputs


@_attach_dependence.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    sources = [tangent for tangent in tangents[1] if tangent.dtype != jax.dtypes.float0]
    return primals[0], [_undefined_tangent.bind(*sources, aval=jax.typeof(a)) for a in primals[0]]


def call_without_derivative(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, whose derivative in the arguments raises an error."""
    leaves, structure = jax.tree.flatten(arguments)
    inputs = list(filter(_is_traced_float, leaves))
    stopped = [jax.lax.stop_gradient(a) if _is_traced_float(a) else a for a in leaves]
    return forbid_derivative(function(*jax.tree.unflatten(structure, stopped)), inputs)


def forbid_derivative(outputs: Any, inputs: Any) -> Any:
    """Return `outputs`, whose derivative raises an error if `inputs` are differentiated."""
    if not (inputs := list(filter(_is_traced_float, jax.tree.leaves(inputs)))):
        return outputs
    # Under `vmap` an input may wrap a NumPy array, which `custom_jvp` cannot stage. A copy can be.
    inputs = list(map(jnp.array, inputs))
    leaves, structure = jax.tree.flatten(outputs)
    floats = iter(_attach_dependence([jnp.asarray(a) for a in leaves if _is_float(a)], inputs))
    return jax.tree.unflatten(structure, [next(floats) if _is_float(a) else a for a in leaves])


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_traced_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and _is_float(leaf)
