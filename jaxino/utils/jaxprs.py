"""The parts that all our interpreters of jaxprs share."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

CONTROL_FLOW = "scan", "while", "cond"
_BODY_PARAMETERS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def get_called_jaxpr(equation: JaxprEqn) -> Any:
    """Return the body of a plain call, or None for any other equation."""
    return equation.params.get(_BODY_PARAMETERS.get(equation.primitive.name, ""))


def list_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Yield every equation, those of inner programs included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from list_equations(inner)


def interpret_jaxpr(
    jaxpr: Any, inputs: Sequence[Any], literal: Any, apply: Any, get_body: Any = get_called_jaxpr
) -> list[Any]:
    """Run `apply(equation, operands)` through a jaxpr, and through the calls that have a body.

    `literal` converts the jaxpr's literals and constants to the interpreter's values.
    """
    values = *map(literal, jaxpr.consts), *inputs
    environment = dict(zip((*jaxpr.constvars, *jaxpr.invars), values, strict=True))

    def read_variable(var: Any) -> Any:
        return literal(var.val) if isinstance(var, Literal) else environment[var]

    for equation in jaxpr.eqns:
        operands = [read_variable(var) for var in equation.invars]
        if (body := get_body(equation)) is None:
            outputs = apply(equation, operands)
        else:
            outputs = interpret_jaxpr(body, operands, literal, apply, get_body)
        environment.update(zip(equation.outvars, outputs, strict=True))
    return [read_variable(var) for var in jaxpr.outvars]


def bind_equation(equation: JaxprEqn, *operands: Any, **changes: Any) -> list[Any]:
    """Apply an equation's primitive, with some of its parameters changed."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return result if primitive.multiple_results else [result]


def rebuild_control_flow(
    equation: Any, operands: list, run: Callable, unwrap: Callable = list, wrap: Callable = list
) -> list:
    """Trace a loop or a branch again, with `run(jaxpr, values)` interpreting its programs.

    `unwrap` and `wrap` convert between lists of values and lists of arrays, which a loop carries.
    """
    name, params = equation.primitive.name, equation.params

    def run_program(jaxpr: Any, first: list, carry: list, last: Sequence = ()) -> list:
        return unwrap(run(jaxpr, [*first, *wrap(carry), *last]))

    if name == "cond":
        branches = [partial(run_program, each, operands[1:], []) for each in params["branches"]]
        return wrap(lax.switch(*unwrap(operands[:1]), branches))
    if name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test = partial(run_program, params["cond_jaxpr"], operands[:first])
        body = partial(run_program, params["body_jaxpr"], operands[first:second])
        return wrap(lax.while_loop(lambda carry: test(carry)[0], body, unwrap(operands[second:])))

    def count_unstacked(outer: list, inner: list) -> int:
        return sum(a.aval.shape == b.shape for a, b in zip(outer, inner, strict=True))

    carry_count = count_unstacked(equation.outvars, params["jaxpr"].out_avals)
    second = count_unstacked(equation.invars, params["jaxpr"].in_avals)

    def step(carry: list, slices: list) -> tuple[list, list]:
        outputs = run_program(params["jaxpr"], operands[: second - carry_count], carry, slices)
        return outputs[:carry_count], outputs[carry_count:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    start = unwrap(operands[second - carry_count : second])
    carry, stacked = lax.scan(step, start, operands[second:], **options)
    return wrap([*carry, *stacked])
