"""The user's potential and domain, traced once into a program and its data."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from jaxino.densities.constants import extract_constants, find_sources
from jaxino.densities.data import ArgumentSpec, compute_residual, copy_array
from jaxino.errors import InputError
from jaxino.protocols import Density
from jaxino.utils.algebra import QuadraticForm
from jaxino.utils.arrays import describe_arrays, enable_full_precision
from jaxino.utils.hashing import compute_digest
from jaxino.utils.jaxprs import interpret_jaxpr, list_equations
from jaxino.utils.pytrees import PositionSpec, pytree_dataclass, static_field

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_TRANSCENDENTAL = {"exp", "log", "log1p", "expm1", "pow", "tanh", "logistic", "erf", "erfc"}


def _call_for_scalar(function: Callable[..., Any], name: str, advice: str, *args: Any) -> Array:
    try:
        value = function(*args)
    except _UNTRACEABLE as error:
        raise InputError(
            f"JAX cannot trace {name}. Write it with jax.numpy instead of numpy or math, with "
            "jnp.where instead of `if`, and with & and | instead of `and` and `or`. "
            "Convert the data that it closes over with jnp.asarray. args are traced too, so let "
            "it close over sizes and flags."
        ) from error
    except (TypeError, IndexError, AttributeError) as error:
        given = describe_arrays(args)
        error.add_note(
            f"jaxino called {name}(x, *args) with the traced arrays {given}. Make x0 one array if "
            "x should be one, and close over sizes, flags and tables rather than pass them as args."
        )
        raise
    if not isinstance(value, Array | np.ndarray | np.generic | int | float) or jnp.size(value) != 1:
        found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise InputError(f"{name} must return one scalar, but returned {found}. {advice}")
    return jnp.asarray(value).reshape(())


def call_predicate(contains: Callable[..., Any], *args: Any) -> Array:
    is_inside = _call_for_scalar(contains, "domain", "Use jnp.all.", *args)
    if is_inside.dtype != bool:
        raise InputError(f"domain must return a bool, as g(x) <= 0 does, not {is_inside.dtype}.")
    return is_inside


def flatten_potential(V: Any, contains: Any, spec: PositionSpec) -> Callable[[Array, tuple], Array]:
    """V on flat positions, infinite outside the domain."""

    def compute_potential(flat: Array, args: tuple) -> Array:
        position, value = spec.unravel(flat), jnp.zeros((), flat.dtype)
        if V is not None:
            value = _call_for_scalar(V, "V", "Add up its terms with jnp.sum.", position, *args)
            if value.dtype == bool or jnp.iscomplexobj(value):
                raise InputError(
                    f"V must return a real number, not {value.dtype}. Pass a predicate as domain=."
                )
            value = value.astype(flat.dtype)
        if contains is not None:
            value = jnp.where(call_predicate(contains, position, *args), value, jnp.inf)
        return value

    return compute_potential


def _get_output_size(equation: Any) -> int:
    return max((math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars), default=0)


def _estimate_cost(jaxpr: Any) -> float:
    """Roughly the nanoseconds that one evaluation takes within a batch on a CPU core."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        size: float = _get_output_size(equation)
        total += params.get("length", 1) * sum(map(_estimate_cost, jaxprs_in_params(params)))
        if name == "dot_general":
            shape, axes = equation.invars[0].aval.shape, params["dimension_numbers"][0][0]
            size *= 1 + math.prod(shape[axis] for axis in axes) / 3
        total += size * (1.0 if name in _TRANSCENDENTAL else 0.06)
    return total


def _find_largest_array_size(jaxpr: Any, position_index: int) -> int:
    """Return the size of the largest array that depends on the position. Chains share the rest."""
    sizes = [1]

    def propagate(equation: Any, is_dependent: list[bool]) -> list[bool]:
        if any(is_dependent):
            inner = (e for each in jaxprs_in_params(equation.params) for e in list_equations(each))
            sizes.extend(_get_output_size(each) for each in (equation, *inner))
        return [any(is_dependent)] * len(equation.outvars)

    flags = [index == position_index for index in range(len(jaxpr.invars))]
    interpret_jaxpr(jaxpr, flags, lambda _: False, propagate)
    return max(sizes)


def _evaluate_jaxpr(jaxpr: Any, *inputs: Any) -> Array:
    return jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *inputs)[0]


class TracedPotential(str):
    """A jaxpr of V's constants, a flat position, and the arrays of `args`.

    Programs are equal when they have the same structure. So a fresh lambda, a new Python float or
    new data compile nothing.

    It is the string of its digest, so that comparing two runs no Python. An `__eq__` in Python
    would let another shard's thread change `jit`'s cache during a lookup, which crashes jaxlib.
    """

    jaxpr: Any
    cost: float
    largest_array_size: int
    position_index: int

    @classmethod
    def from_jaxpr(cls, jaxpr: Any, position_index: int) -> Self:
        function = jax.jit(partial(_evaluate_jaxpr, jaxpr), keep_unused=True)
        shapes = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals)
        text = function.lower(*shapes).as_text()
        if "callback" in text:  # the text does not say which Python function is called
            text += str(id(jaxpr))
        # JAX leaves large constants out of the text.
        inner = (each for e in list_equations(jaxpr) for each in jaxprs_in_params(e.params))
        arrays = [array for each in (jaxpr, *inner) for array in each.consts]
        program = cls(compute_digest([text.encode(), *arrays]).hex())
        program.jaxpr, program.cost = jaxpr, _estimate_cost(jaxpr)
        program.largest_array_size = _find_largest_array_size(jaxpr, position_index)
        program.position_index = position_index
        return program

    @cached_property
    def gradient_cost(self) -> tuple[float, int]:
        """The gradient's cost and its largest array, which holds what a loop stores."""
        gradient = jax.grad(partial(_evaluate_jaxpr, self.jaxpr), self.position_index)
        try:
            shapes = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.jaxpr.in_avals)
            traced = jax.make_jaxpr(gradient)(*shapes)
        except Exception:  # each primitive without a derivative raises an error of its own
            return math.inf, 1
        return _estimate_cost(traced), _find_largest_array_size(traced, self.position_index)

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A traced V cannot be pickled. Use jaxino.save, or pickle result.draws.")


@pytree_dataclass
class TracedDensity(Density):
    """The user's V and predicate, in the user's coordinates. It owns a copy of their data.

    Attributes:
        constants: A vector of the floats that are written in them, then the arrays they close over.
        arguments: The arrays of `args`.
        residuals: For each of the above, what rounding to float32 removed: NaN or None if that
            is unknown. Only the check in float64 reads them.
        quadratic_approximation: V in the chains' coordinates, if V is a Gaussian with traced data.
            It is rounded, so it only guides warm-up.
    """

    constants: list
    arguments: list
    residuals: list
    program: TracedPotential = static_field()
    argument_spec: ArgumentSpec = static_field()
    is_uniform: bool = static_field()
    quadratic_approximation: QuadraticForm | None = None

    @property
    def args(self) -> tuple:  # type: ignore[override]
        return self.argument_spec.unflatten_args(self.arguments)

    def replace_args(self, args: tuple) -> Self:
        given = self.argument_spec.match_args(args, self.arguments)
        copies = [copy_array(a, old.dtype) for a, old in zip(given, self.arguments, strict=True)]
        residuals = [*self.residuals[: len(self.constants)], *map(compute_residual, given, copies)]
        return dataclasses.replace(self, arguments=copies, residuals=residuals)

    def compute_potential(self, position: Array) -> Array:
        return _evaluate_jaxpr(self.program.jaxpr, *self.constants, position, *self.arguments)

    def get_quadratic_form(self) -> QuadraticForm | None:
        return self.quadratic_approximation

    def estimate_cost(self) -> tuple[float, int]:
        return self.program.cost, self.program.largest_array_size

    def estimate_gradient_cost(self) -> tuple[float, int]:
        return self.program.gradient_cost


@jax.jit
def compute_potentials(density: Density, points: Any) -> Array:
    """Return V at each row of `points`."""
    return jax.vmap(density.compute_potential)(points)


@dataclasses.dataclass(frozen=True, eq=False)
class PretracedPotential:
    """A V without `args`, and its trace, which `trace_density` reuses within one call."""

    function: Callable[[Any], Any]
    spec: PositionSpec
    dtype: Any
    density: Density

    @classmethod
    def from_function(cls, function: Callable[[Any], Any], spec: PositionSpec, dtype: Any) -> Self:
        return cls(function, spec, dtype, trace_density(function, None, spec, dtype, ()))

    def __call__(self, position: Any) -> Any:
        return self.function(position)


def trace_density(V: Any, contains: Any, spec: PositionSpec, dtype: Any, args: tuple) -> Density:
    if isinstance(V, PretracedPotential) and (contains, spec, dtype) == (None, V.spec, V.dtype):
        return V.density
    function = flatten_potential(V, contains, spec)
    argument_spec, given = ArgumentSpec.flatten_args(args)

    def evaluate(position: Array, arrays: list) -> Array:
        return function(position, argument_spec.unflatten_args(arrays))

    with enable_full_precision():
        try:
            traced = jax.make_jaxpr(evaluate)(jax.ShapeDtypeStruct((spec.size,), dtype), given)
        except OverflowError as error:
            raise InputError(
                f"An integer in V or args is too large for JAX: {error} Write it as a float."
            ) from error
        jaxpr, constants = extract_constants(traced, dtype)
    sources, scalar_residuals = find_sources((V, contains), constants)
    sources, count = [*sources, *given], len(constants)
    dtypes = [aval.dtype for index, aval in enumerate(jaxpr.in_avals) if index != count]
    copies = list(map(copy_array, sources, dtypes))
    # New `args` may have a residual where the old had none, so only a constant can omit it.
    residuals = [
        None if index < count and source.dtype == copy.dtype else compute_residual(source, copy)
        for index, (source, copy) in enumerate(zip(sources, copies, strict=True))
    ]
    residuals[0] = scalar_residuals
    static = TracedPotential.from_jaxpr(jaxpr, count), argument_spec, V is None
    return TracedDensity(copies[:count], copies[count:], residuals, *static)
