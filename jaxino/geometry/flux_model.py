"""Reading a COBRApy model through its attributes, without importing cobra."""

import math
import numbers
from typing import Any

import numpy as np

from jaxino.errors import InfeasibleError, InputError, PrecisionError
from jaxino.geometry.constraints import CooMatrix
from jaxino.geometry.linalg import compute_null_space
from jaxino.geometry.projection import Row, eliminate_variable, expand_absolute_values

_LP_TOLERANCE = 1e-9
_LP_INFEASIBLE, _LP_UNBOUNDED = 2, 3  # statuses of `linprog`


def read_flux_model(
    model: Any, fraction_of_optimum: Any = None
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the arguments of `Polytope`, and labels for the rows of A_ub and then of A_eq.

    Everything is read from the model's solver, because custom constraints are stored only there.
    """
    if not all(hasattr(model, name) for name in ("reactions", "metabolites", "constraints")):
        raise InputError(
            f"Expected a cobra.Model, not {type(model).__name__}. "
            "Load one with cobra.io.load_model or cobra.io.read_sbml_model."
        )
    # The solver has two variables for each reaction: net flux = forward - reverse.
    pairs = [(each.forward_variable, each.reverse_variable) for each in model.reactions]
    names = [reaction.id for reaction in model.reactions]
    columns = {variable.name: column for column, pair in enumerate(pairs) for variable in pair}
    metabolites = {metabolite.id for metabolite in model.metabolites}
    rows = []
    for constraint in model.constraints:
        if _get_bounds(constraint) != (-np.inf, np.inf):
            kind = "balance of" if constraint.name in metabolites else "constraint"
            terms = _read_terms(constraint, f"constraint {constraint.name}")
            rows += _build_rows(constraint, *terms, f"{kind} {constraint.name}")
    if fraction_of_optimum is not None:
        rows.append(_build_objective_row(model, rows, _read_fraction(fraction_of_optimum)))
    auxiliary = [variable for variable in model.variables if variable.name not in columns]
    used = {name for row in rows for name in row.terms} if auxiliary else set()
    auxiliary = [variable for variable in auxiliary if variable.name in used]
    for variable in auxiliary:
        _check_continuous(variable, f"The variable {variable.name}")
        rows += _build_rows(variable, {variable.name: 1.0}, 0.0, f"variable {variable.name}")
    for variable in auxiliary:
        rows = eliminate_variable(rows, variable.name)
    converted = [_convert_to_net_fluxes(row, columns, pairs, names) for row in rows]
    rows = [row for row, weights in converted if not weights]
    if len(rows) < len(converted):
        balances = [row.terms for row in rows if row.is_equality and row.rhs == 0]
        basis = compute_null_space(CooMatrix.from_array(_build_matrix(balances, len(names)))).basis
        for row, weights in converted:
            rows += expand_absolute_values(row, weights, basis) if weights else []
    bounds = [_read_net_bounds(*pair, name) for pair, name in zip(pairs, names, strict=True)]
    arguments: dict[str, Any] = {"bounds": bounds, "names": names}
    rows.sort(key=lambda row: row.is_equality)
    for kind in ("ub", "eq"):
        selected = [row for row in rows if row.is_equality == (kind == "eq")]
        arguments[f"A_{kind}"] = _build_matrix([row.terms for row in selected], len(names))
        arguments[f"b_{kind}"] = [row.rhs for row in selected]
    return arguments, tuple(row.label for row in rows)


def get_solver_tolerance(model: Any) -> float:
    return float(getattr(model, "tolerance", None) or 1e-7)


def _read_fraction(value: Any) -> float:
    value = value.item() if getattr(value, "shape", None) == () else value
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < math.inf
    ):
        raise InputError(
            f"fraction_of_optimum must be a finite number of at least 0, such as 0.9, not "
            f"{value!r}. Pass None to ignore the objective."
        )
    return float(value)


def _build_objective_row(model: Any, rows: list[Row], fraction: float) -> Row:
    """Return the row that keeps the objective at least as good as `fraction` times its optimum."""
    terms, constant = _read_terms(model.objective, "objective")
    if not terms:
        raise InputError(
            "fraction_of_optimum needs an objective, but the model's is empty. Set "
            "model.objective to a reaction, or leave fraction_of_optimum out."
        )
    sign = -1.0 if model.objective.direction == "max" else 1.0
    costs = {name: sign * value for name, value in terms.items()}
    optimum = sign * _minimize_cost(model, rows, costs) + constant
    # The sign of an optimum that is zero up to rounding error means nothing.
    if sign * (fraction - 1) * optimum < 0 and abs(optimum) > _LP_TOLERANCE:
        extremum = "maximum" if sign < 0 else "minimum"
        remedy = "at most 1, such as 0.9" if fraction > 1 else "at least 1, such as 1.1"
        raise InputError(
            f"fraction_of_optimum={fraction:g} requires an objective of {fraction * optimum:.6g}, "
            f"which is beyond its {extremum} of {optimum:.6g}. For a {extremum} of this sign, "
            f"pass a fraction of {remedy}."
        )
    limit = max(sign * fraction * optimum, sign * optimum) - sign * constant
    return Row(costs, limit, False, f"objective at fraction_of_optimum={fraction:g}")


def _minimize_cost(model: Any, rows: list[Row], costs: dict[str, float]) -> float:
    """Return the minimum of `costs` over the solver's variables, subject to `rows`.

    The model's own solver would overwrite its stored solution. It also starts from its last basis,
    so the last digits of its optimum, and with them the polytope's digest, would vary.
    """
    from scipy.optimize import linprog

    columns = {variable.name: column for column, variable in enumerate(model.variables)}
    terms = [{columns[name]: value for name, value in row.terms.items()} for row in rows]
    matrix, rhs = _build_matrix(terms, len(columns)), np.array([row.rhs for row in rows])
    is_equality = np.array([row.is_equality for row in rows], bool)
    constraints = matrix[~is_equality], rhs[~is_equality], matrix[is_equality], rhs[is_equality]
    cost, bounds = [costs.get(name, 0.0) for name in columns], [*map(_get_bounds, model.variables)]
    # Computed bounds may be feasible only to the model's tolerance, which presolve can misjudge.
    for tolerance, presolve in ((_LP_TOLERANCE, True), (get_solver_tolerance(model), False)):
        options = {"primal_feasibility_tolerance": max(tolerance, _LP_TOLERANCE)}
        options |= {"dual_feasibility_tolerance": _LP_TOLERANCE, "presolve": presolve}
        result = linprog(cost, *constraints, bounds, "highs-ds", options=options)
        if result.success:
            return float(result.fun)
    if result.status == _LP_INFEASIBLE:
        raise InfeasibleError(
            "The model is infeasible, so its objective has no optimum. Relax its bounds."
        )
    if result.status == _LP_UNBOUNDED:
        raise InputError(
            "The model's objective is unbounded, so fraction_of_optimum is undefined. Give the "
            "uptake reactions finite bounds, or check model.objective_direction."
        )
    raise PrecisionError(
        f"The optimum of the model's objective was not found (HiGHS: {result.message}). Bound "
        "the objective in the model, and leave fraction_of_optimum out."
    )


def _get_bounds(item: Any) -> tuple[float, float]:
    lower, upper = item.lb, item.ub
    return -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)


def _check_continuous(variable: Any, description: str) -> None:
    if variable.type != "continuous":
        raise InputError(
            f"{description} is {variable.type}, so the set is not convex. Make it continuous."
        )


def _read_net_bounds(forward: Any, reverse: Any, name: str) -> tuple[float, float]:
    for variable in (forward, reverse):
        _check_continuous(variable, f"The flux of {name}")
    (lower, upper), (reverse_lower, reverse_upper) = _get_bounds(forward), _get_bounds(reverse)
    return lower - reverse_upper, upper - reverse_lower


def _build_error(label: str, cause: str) -> InputError:
    return InputError(
        f"The {label} cannot be written in net fluxes: {cause}. "
        "Rewrite it as a linear sum of reaction.flux_expression terms, or remove it."
    )


def _read_terms(constraint: Any, label: str) -> tuple[dict[str, float], float]:
    """Return the coefficients of a constraint or objective by variable name, and its constant."""
    terms, constant = {}, 0.0
    if getattr(constraint, "indicator_variable", None) is not None:
        raise _build_error(label, "it has an indicator variable")
    for term, coefficient in constraint.expression.as_coefficients_dict().items():
        if float(coefficient) == 0:
            continue
        if getattr(term, "is_Number", True):
            constant += float(term) * float(coefficient)
        elif term.is_Symbol:
            terms[term.name] = float(coefficient)
        else:
            raise _build_error(label, f"it has the term {term}")
    return terms, constant


def _build_rows(item: Any, terms: dict[str, float], constant: float, label: str) -> list[Row]:
    """Return the rows that keep `terms` plus `constant` within the bounds of `item`."""
    lower, upper = _get_bounds(item)
    if lower == upper:
        return [Row(terms, upper - constant, True, label)]
    negated = {name: -value for name, value in terms.items()}
    sides = (terms, upper - constant, "upper"), (negated, constant - lower, "lower")
    return [Row(a, b, False, f"{side} limit of {label}") for a, b, side in sides if b < np.inf]


def _convert_to_net_fluxes(
    row: Row, columns: dict[str, int], pairs: list[tuple[Any, Any]], names: list[str]
) -> tuple[Row, dict[int, float]]:
    """Return `row` with terms by column index, and its further coefficients on absolute fluxes."""
    terms, weights = {}, {}
    for column in sorted({columns[name] for name in row.terms}):
        forward, reverse = pairs[column]
        on_forward, on_reverse = (row.terms.get(each.name, 0.0) for each in pairs[column])
        if on_forward == -on_reverse or _get_bounds(reverse) == (0, 0):
            terms[column] = on_forward
        elif _get_bounds(forward) == (0, 0):
            terms[column] = -on_reverse
        elif (forward.lb, reverse.lb) != (0, 0):
            raise _build_error(row.label, f"a direction of {names[column]} has a lower bound")
        elif not row.is_equality and on_forward + on_reverse > 0:
            # forward = (|v| + v) / 2 and reverse = (|v| - v) / 2.
            terms[column] = (on_forward - on_reverse) / 2
            weights[column] = (on_forward + on_reverse) / 2
        elif not row.is_equality and max(row.terms.values()) <= 0 <= row.rhs:
            return row._replace(terms={}), {}  # The solver's variables are not negative.
        else:
            cause = f"a lower limit on the absolute flux of {names[column]} is not convex"
            raise _build_error(row.label, cause)
    return row._replace(terms=terms), weights


def _build_matrix(rows: list[dict[int, float]], num_columns: int) -> Any:
    from scipy.sparse import csr_array

    values = np.array([value for row in rows for value in row.values()], dtype=float)
    columns = np.array([column for row in rows for column in row], dtype=int)
    starts = np.cumsum([0] + [len(row) for row in rows])
    return csr_array((values, columns, starts), shape=(len(rows), num_columns))
