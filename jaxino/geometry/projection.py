"""Projection of a flux model's constraints onto its net fluxes, by eliminating other variables."""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from jaxino.errors import InputError
from jaxino.geometry.constraints import EPSILON

MAX_PROJECTED_ROWS = 2**14


class Row(NamedTuple):
    """The sum of coefficient * variable over `terms` is at most `rhs`, or equals it."""

    terms: dict[Any, float]
    rhs: float
    is_equality: bool
    label: str


def build_size_error(cause: str) -> InputError:
    return InputError(
        f"{cause} needs more than {MAX_PROJECTED_ROWS:,} inequalities in the net fluxes. Restrict "
        "more of its reactions to one direction. Or remove it from the model, and sample with a V "
        "such as lambda v: jnp.where(jnp.abs(v).sum() <= limit, 0, jnp.inf) and a feasible x0."
    )


def eliminate_variable(rows: list[Row], name: str) -> list[Row]:
    """Substitute `name` from an equality if there is one, or else use Fourier-Motzkin."""
    kept, used = [r for r in rows if name not in r.terms], [r for r in rows if name in r.terms]
    if equalities := [row for row in used if row.is_equality]:
        pivot = min(equalities, key=lambda row: len(row.terms))
        return kept + [_cancel_term(row, pivot, name) for row in used if row is not pivot]
    upper, lower = ([row for row in used if sign * row.terms[name] > 0] for sign in (1, -1))
    if len(upper) * len(lower) > MAX_PROJECTED_ROWS:
        raise build_size_error(f"Eliminating the variable {name}")
    return kept + [_cancel_term(*pair, name) for pair in itertools.product(upper, lower)]


def expand_absolute_values(row: Row, weights: dict[int, float], basis: np.ndarray) -> list[Row]:
    """Add sum(weights[j] * |v[j]|) to the inequality `row`, as one row for each choice of signs.

    The fluxes v lie in the span of `basis`, so those with parallel rows in it share one sign.
    """
    groups: list[tuple[np.ndarray, dict[int, float]]] = []
    for column, weight in weights.items():
        if not basis[column].any():
            continue
        direction = basis[column] / np.linalg.norm(basis[column])
        for reference, terms in groups:
            sign = float(np.sign(direction @ reference))
            if np.linalg.norm(direction - sign * reference) < 1e-11:
                terms[column] = sign * weight
                break
        else:
            groups.append((direction, {column: weight}))
        if 2 ** len(groups) > MAX_PROJECTED_ROWS:
            raise build_size_error(f"The {row.label} is on absolute fluxes, and")
    rows = [row]
    for _, terms in groups:
        rows = [
            each._replace(terms=_add_terms(each.terms, terms, sign))
            for each in rows
            for sign in (1, -1)
        ]
    return rows


def _cancel_term(row: Row, other: Row, name: str) -> Row:
    factor = -row.terms[name] / other.terms[name]
    rhs = _add_terms({0: row.rhs}, {0: other.rhs}, factor).get(0, 0.0)
    label = row.label if other.label in row.label else f"{row.label} with {other.label}"
    return Row(_add_terms(row.terms, other.terms, factor), rhs, row.is_equality, label)


def _add_terms(
    first: dict[Any, float], second: dict[Any, float], factor: float
) -> dict[Any, float]:
    """Return first + factor * second, without the terms that cancel up to rounding error."""
    total = defaultdict(float, first)
    for key, value in second.items():
        total[key] += factor * value
    return {k: v for k, v in total.items() if abs(v) > 16 * EPSILON * abs(first.get(k, 0.0))}
