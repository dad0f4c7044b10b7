"""Validation and alignment of the arguments of `Polytope`. Traced values are not checked."""

import re
import sys
from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxino.errors import InputError
from jaxino.geometry.labels import (
    Labels,
    align_axis,
    convert_to_pandas,
    get_labels,
    is_positional,
    select_labels,
)
from jaxino.utils.arrays import get_namespace, is_traced

# By the convention of LP solvers, values such as 1e20 and 1e30 mean infinity.
_INFINITY = 1e20
# Such a value is finite if it limits the variables to less than this magnitude.
_MAX_FINITE_SCALE = 1e15
LARGE_VALUE_CAUSE = "1e20 or more in magnitude, which is read as infinite"
LARGE_VALUE_REMEDY = "Rescale the variables to magnitudes below 1e15."
_SIDE_LABELS = (
    ("lower", "upper"),
    ("lb", "ub"),
    ("min", "max"),
    ("low", "high"),
    ("lo", "hi"),
    ("l", "u"),
    ("left", "right"),
)
_LINEAR_CONSTRAINT_REMEDY = "Pass it as domain=, alone or in a list with a Polytope."
_AMBIGUOUS_TABLE = (
    "bounds is ambiguous: either axis could be the variables. Give a DataFrame with a row for "
    'each variable, and the columns "lower" and "upper".'
)
_BOUNDS_FORMS = (
    "Give one (lower, upper) pair for all variables, a list with a pair for each, "
    "or scipy.optimize.Bounds(lower, upper)."
)


class Arguments(NamedTuple):
    """The arguments of `Polytope` in float64, with their variables and rows in one order."""

    arrays: tuple[Any, ...]  # A_ub, b_ub, A_eq, b_eq, lower and upper.
    names: Labels
    num_variables: int
    has_large_values: bool  # Whether a finite value was read as infinite.


def read_arguments(
    A_ub: Any, b_ub: Any, A_eq: Any, b_eq: Any, bounds: Any, names: Any
) -> Arguments:
    A_ub, b_ub, A_eq, b_eq, bounds = map(convert_to_pandas, (A_ub, b_ub, A_eq, b_eq, bounds))
    sources = {"A_ub": _get_column_labels(A_ub), "A_eq": _get_column_labels(A_eq)}
    names = _read_names(names, None)
    lower, upper, lower_labels, upper_labels = _read_bounds(
        bounds, select_labels(sources)[1] or names
    )
    target, labels = select_labels(sources | {"bounds": lower_labels or upper_labels})
    names = _read_names(names, labels)
    # Names that are not a reordering of the labels rename the variables by position.
    if (
        labels
        and names
        and any(a != b and a in labels for a, b in zip(names, labels, strict=False))
    ):
        target, labels = "names", names
    A_ub, b_ub = _read_rows(A_ub, b_ub, "ub", labels, target)
    A_eq, b_eq = _read_rows(A_eq, b_eq, "eq", labels, target)
    lower = align_axis(lower, 0, lower_labels, "bounds", labels, target)
    upper = align_axis(upper, 0, upper_labels, "the upper bounds", labels, target)
    count = _count_variables(A_ub, A_eq, lower, names)
    given = b_ub, b_eq, lower, upper
    b_ub = _round_to_infinity(b_ub, "b_ub", 1, A_ub)
    b_eq = _round_to_infinity(b_eq, "b_eq", 0, A_eq)
    lower = _round_to_infinity(lower, "lower bounds", -1)
    upper = _round_to_infinity(upper, "upper bounds", 1)
    pairs = zip(given, (b_ub, b_eq, lower, upper), strict=True)
    has_large_values = any(not is_traced(new) and np.any(old != new) for old, new in pairs)
    sides = _broadcast_bounds(lower, -np.inf, count), _broadcast_bounds(upper, np.inf, count)
    return Arguments((A_ub, b_ub, A_eq, b_eq, *sides), names, count, has_large_values)


def is_sparse(matrix: Any) -> bool:
    # A sparse matrix can exist only after scipy.sparse has been imported.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(matrix)


def convert_to_dense(matrix: Any) -> Any:
    return matrix.toarray() if is_sparse(matrix) else matrix


def _read_rows(matrix: Any, rhs: Any, kind: str, labels: Labels, target: str) -> tuple[Any, Any]:
    """Return the validated A_`kind` and b_`kind`, or (None, None). `kind` is "ub" or "eq"."""
    matrix_name, rhs_name = f"A_{kind}", f"b_{kind}"
    if matrix is None and rhs is None:
        return None, None
    if matrix is None or rhs is None:
        missing = matrix_name if matrix is None else rhs_name
        raise InputError(f"{missing} is missing. Give {matrix_name} and {rhs_name} together.")
    if type(matrix).__name__ == "LinearConstraint":
        raise InputError(f"{matrix_name} is a LinearConstraint. {_LINEAR_CONSTRAINT_REMEDY}")
    row_labels = get_labels(matrix) if hasattr(matrix, "columns") else None
    rhs_labels = get_labels(rhs, "columns" if len(getattr(rhs, "columns", ())) > 1 else "index")
    if isinstance(matrix, list | tuple) and any(map(get_labels, matrix)):
        matrix = [_read_columns(row, f"a row of {matrix_name}", labels, target) for row in matrix]
    matrix, rhs = _read_columns(matrix, matrix_name, labels, target), _read_array(rhs, rhs_name)
    if rhs.ndim > 2 or (rhs.ndim == 2 and 1 not in rhs.shape):
        raise InputError(f"{rhs_name} has shape {rhs.shape}. Give one number for each row.")
    rhs = rhs.reshape(-1)
    if matrix.ndim < 2:
        if matrix.size == 0 and len(rhs) == 0:
            return None, None
        if len(rhs) != 1:
            raise InputError(
                f"{matrix_name} is a vector, which is read as one row, but {rhs_name} has "
                f"{len(rhs)} entries. Give {matrix_name} the shape (rows, variables)."
            )
        matrix = matrix.reshape(1, -1)
    if matrix.shape[0] != len(rhs):
        suggestion = " It may be transposed." if matrix.shape[1] == len(rhs) else ""
        raise InputError(
            f"{rhs_name} has {len(rhs)} entries but {matrix_name} has shape {matrix.shape}."
            f"{suggestion} Give one entry for each row."
        )
    return matrix, align_axis(rhs, 0, rhs_labels, rhs_name, row_labels, f"{matrix_name}'s rows")


def _get_column_labels(matrix: Any) -> Labels:
    """Return the labels of the variables in a DataFrame, a Series, or a list of Series."""
    if isinstance(matrix, list | tuple):
        return next(filter(None, map(get_labels, matrix)), None)
    return get_labels(matrix, "columns" if hasattr(matrix, "columns") else "index") or None


def _read_columns(value: Any, name: str, labels: Labels, target: str) -> Any:
    matrix = _read_matrix(value, name)
    return align_axis(matrix, matrix.ndim - 1, _get_column_labels(value), name, labels, target)


def _read_bounds(bounds: Any, variables: Labels) -> tuple[Any, Any, Labels, Labels]:
    """Return the lower and upper bounds (scalars for one pair, else vectors), and their labels."""
    if bounds is None:
        return np.array(-np.inf), np.array(np.inf), None, None
    sides = _split_bounds(bounds, variables)
    labels = get_labels(sides[0]), get_labels(sides[1])
    lower, upper = read_side(sides[0], "lower", -np.inf), read_side(sides[1], "upper", np.inf)
    if any(labels) and lower.ndim != upper.ndim and not is_traced(lower, upper):
        lower, upper = np.broadcast_arrays(lower, upper)
    if lower.ndim > 1 or lower.shape != upper.shape:
        raise InputError(f"bounds is not made of pairs of numbers. {_BOUNDS_FORMS}")
    if not any(labels) and _is_ambiguous(bounds, lower, upper):
        raise InputError(
            "bounds is ambiguous: it could be two (lower, upper) pairs, or a vector of lower and "
            f"a vector of upper bounds. {_BOUNDS_FORMS}"
        )
    return lower, upper, *labels


def _read_names(names: Any, labels: Labels) -> Labels:
    """Return `names` as strings, or by default the `labels` of pandas input."""
    if names is None and is_positional(labels):
        return None
    names = labels if names is None else names
    if isinstance(names, str | set | frozenset) or not np.iterable(names):
        raise InputError("names must be a list with one string for each variable, in order.")
    names = tuple(str(name) for name in names)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"names has duplicates: {repeated[:5]}. Give each variable its own name.")
    return names


def _count_variables(A_ub: Any, A_eq: Any, lower: Any, names: Labels) -> int:
    """Return the number of variables, on which all the arguments must agree."""
    counts = {name: A.shape[1] for name, A in (("A_ub", A_ub), ("A_eq", A_eq)) if A is not None}
    if names is not None:
        counts["names"] = len(names)
    # As in linprog, a list of one pair applies to every variable.
    if lower.ndim == 1 and (len(lower) != 1 or not counts):
        counts["bounds"] = len(lower)
    if not counts:
        raise InputError(
            "The number of variables is unknown. Give A_ub, A_eq or names, or one pair of bounds "
            "for each variable, as in bounds=[(0, 1)] * 3."
        )
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{source} has {count}" for source, count in counts.items())
        raise InputError(
            f"The arguments disagree on the number of variables: {listing}. "
            "Give each of them one column, pair or name for each variable."
        )
    if (count := next(iter(counts.values()))) == 0:
        raise InputError("The polytope has no variables. Give it at least one.")
    return int(count)


def _read_array(value: Any, name: str, remedy: str = "Replace it with a number.") -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    try:
        array = np.asarray(convert_to_dense(value))
        if array.dtype.kind not in "biufO" and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"its entries have type {array.dtype}")
        array = array.astype(np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"Cannot read {name} ({error}). Give real numbers, in rows of equal length."
        ) from error
    _reject_entries(np.isnan(array) | np.ma.getmask(value), name, "NaN or missing", remedy)
    return array


def _read_matrix(value: Any, name: str) -> Any:
    if is_sparse(value) and value.ndim == 2 and value.dtype.kind != "c":
        matrix = sys.modules["scipy.sparse"].csr_array(value, dtype=np.float64, copy=True)
        matrix.sum_duplicates()
        if not np.isfinite(matrix.data).all():
            entries = matrix.tocoo()
            first = np.argmin(np.isfinite(entries.data))
            raise InputError(
                f"{name}[{entries.row[first]}, {entries.col[first]}] is NaN or infinite. "
                "Replace it with a finite number."
            )
        return matrix
    matrix = _read_array(value, name)
    if matrix.ndim > 2:
        raise InputError(f"{name} has shape {matrix.shape}. Give it the shape (rows, variables).")
    if not is_traced(matrix):
        _reject_entries(np.isinf(matrix), name, "infinite", "Replace it with a finite number.")
    return matrix


def _reject_entries(is_invalid: np.ndarray, name: str, cause: str, remedy: str) -> None:
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        raise InputError(f"{name}{index or ''} is {cause}. {remedy}")


def _round_to_infinity(values: Any, name: str, sign: int, matrix: Any = None) -> Any:
    """Replace large values by infinity. Only those with this `sign` mean "no constraint"."""
    if values is None or (not is_traced(values) and (abs(values) < _INFINITY).all()):
        return values
    xp = get_namespace(values, matrix)
    is_large = abs(values) >= _INFINITY
    if matrix is not None and matrix.shape[1]:
        row_maxima = convert_to_dense(abs(matrix).max(axis=1)).reshape(-1)
        is_large &= abs(values) / _MAX_FINITE_SCALE >= row_maxima
    if not is_traced(is_large):
        if sign == 0:
            _reject_entries(np.isinf(values), name, "infinite", "Remove that equality.")
        is_invalid = is_large & np.isfinite(values) & (np.sign(values) != sign)
        _reject_entries(is_invalid, name, LARGE_VALUE_CAUSE, LARGE_VALUE_REMEDY)
    return xp.where(is_large, xp.where(values > 0, np.inf, -np.inf), values)


def _broadcast_bounds(bounds: Any, infinity: float, count: int) -> Any:
    """Return one side of the bounds as a vector, or None if every entry is `infinity`."""
    if not is_traced(bounds) and np.all(bounds == infinity):
        return None
    return get_namespace(bounds).broadcast_to(bounds, (count,)).copy()


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _split_bounds(bounds: Any, variables: Labels = None) -> tuple[Any, Any]:
    """Return the two sides. `variables` are the labels that the other arguments give, if any."""
    if hasattr(bounds, "to_numpy"):
        return _split_table(bounds, variables)
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        if hasattr(bounds, "A") or hasattr(bounds, "fun") or hasattr(bounds, "expression"):
            remedy = _LINEAR_CONSTRAINT_REMEDY if hasattr(bounds, "A") else _BOUNDS_FORMS
            raise InputError(
                f"bounds is a {type(bounds).__name__}, whose limits are not on the variables. "
                f"{remedy}"
            )
        return bounds.lb, bounds.ub
    if isinstance(bounds, zip):
        bounds = list(bounds)
    if isinstance(bounds, list | tuple):
        if any(_find_sides(get_labels(pair)) for pair in bounds):
            bounds = [_order_pair(pair) for pair in bounds]
        if len(bounds) == 2 and not all(is_positional(get_labels(side)) for side in bounds):
            names = tuple(str(getattr(side, "name", "")) for side in bounds)
            labels, order = get_labels(bounds[0]), _find_sides(names)
            if len(labels or ()) == 2 and not (order or _is_same_set(labels, variables)):
                raise InputError(_AMBIGUOUS_TABLE)
            lower, upper = order or (0, 1)
            return bounds[lower], bounds[upper]
    if getattr(bounds, "ndim", 0) == 2 and bounds.shape[1] == 2:
        table = bounds if is_traced(bounds) else np.asarray(bounds)
        return table[:, 0], table[:, 1]
    if _is_sequence(bounds):
        if len(bounds) == 2 and not any(_is_sequence(bound) for bound in bounds):
            return bounds[0], bounds[1]
        if all(_is_sequence(pair) and len(pair) == 2 for pair in bounds):
            return [pair[0] for pair in bounds], [pair[1] for pair in bounds]
    raise InputError(f"bounds is not made of (lower, upper) pairs. {_BOUNDS_FORMS}")


def _find_sides(labels: Labels) -> list[int] | None:
    """Return the indices of the labels of the lower and the upper bound, if those are all."""
    if labels is None or len(labels) != 2:
        return None
    words = [set(re.split(r"[^a-z]+|(?<=er)bound|imum", label.lower())) for label in labels]
    for order in ([0, 1], [1, 0]):
        if any(low in words[order[0]] and high in words[order[1]] for low, high in _SIDE_LABELS):
            return order
    return None


def _is_same_set(labels: Labels, variables: Labels) -> bool:
    return not is_positional(labels) and set(labels or ()) == set(variables or ())


def _order_pair(pair: Any) -> Any:
    """Convert a Series labelled with the two sides to (lower, upper)."""
    order = _find_sides(get_labels(pair))
    return pair if order is None else tuple(pair.iloc[order])


def _split_table(table: Any, variables: Labels) -> tuple[Any, Any]:
    """Split pandas bounds. The sides are Series if their entries are labelled by variable."""
    if not hasattr(table, "columns"):
        if hasattr(table, "iloc") and all(_is_sequence(pair) and len(pair) == 2 for pair in table):
            return table.map(lambda pair: pair[0]), table.map(lambda pair: pair[1])
        return _split_bounds(
            _order_pair(table) if _find_sides(get_labels(table)) else table.to_numpy()
        )
    if not hasattr(table, "iloc"):
        return _split_bounds(table.to_numpy())
    index, columns = get_labels(table), get_labels(table, "columns")
    if not (_find_sides(columns) or _is_same_set(index, variables)):
        if _find_sides(index) or _is_same_set(columns, variables):
            table = table.T
        elif table.shape == (2, 2) and not is_positional(columns):
            values = table.to_numpy(float, na_value=np.nan)
            if values[0, 1] != values[1, 0] and not (values[0] > values[1]).any():
                raise InputError(_AMBIGUOUS_TABLE)
    if table.shape[1] != 2:
        raise InputError(f"bounds is not made of (lower, upper) pairs. {_BOUNDS_FORMS}")
    lower, upper = _find_sides(get_labels(table, "columns")) or (0, 1)
    return table.iloc[:, lower], table.iloc[:, upper]


def read_side(values: Any, side: str, infinity: float) -> Any:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if isinstance(values, list):
        values = [infinity if value is None else value for value in values]
    values = infinity if values is None else values
    return _read_array(values, f"{side} bounds", "Write None for no bound.")


def _is_ambiguous(bounds: Any, lower: Any, upper: Any) -> bool:
    """Return whether `bounds` is also valid as (lower vector, upper vector) of two variables."""
    if not isinstance(bounds, tuple) or lower.shape != (2,) or isinstance(bounds[0], tuple):
        return False
    if is_traced(lower, upper):
        return True
    return bool(lower[0] < lower[1] and upper[0] < upper[1] and upper[0] != lower[1])
