"""One `Polytope` from several, and from SciPy's `Bounds` and `LinearConstraint`."""

from typing import Any

import numpy as np

from jaxino.errors import InputError
from jaxino.geometry import inputs
from jaxino.geometry.labels import find_subset_indices
from jaxino.geometry.polytope import Polytope
from jaxino.utils.arrays import get_namespace


def intersect_polytopes(parts: dict[str, Any], default_size: int | None) -> Polytope:
    """Return the intersection of `parts`, whose keys name them in errors.

    A part with names may have any subset of the variables of the part with the most names. Any
    other is matched by position. `default_size` applies if all parts are scalar bounds.
    """
    first = next(iter(parts.values()))
    if len(parts) == 1 and isinstance(first, Polytope):
        return first
    polytopes = {
        label: _convert_part(label, part, None)
        for label, part in parts.items()
        if not _is_scalar_bounds(part)
    }
    target = max(polytopes, key=lambda label: len(polytopes[label].names or ()), default="")
    names = polytopes[target].names if polytopes else None
    size = polytopes[target].num_variables if polytopes else default_size or 1
    aligned, blocks = {}, []
    for label, part in parts.items():
        polytope = aligned[label] = polytopes.get(label) or _convert_part(label, part, size)
        indices = None
        if names and polytope.names and polytope.names != names:
            indices = find_subset_indices(polytope.names, label, names, target)
        elif polytope.num_variables != size:
            raise InputError(
                f"The numbers of variables must agree, but {target} has {size} and {label} has "
                f"{polytope.num_variables}. To constrain only some, name them with "
                "Polytope(names=...)."
            )
        blocks.append(_select_variables(polytope, indices))
    A_ub, b_ub, A_eq, b_eq, lowers, uppers = zip(*blocks, strict=True)
    xp = get_namespace(lowers, uppers)
    bounds = xp.stack([xp.stack(lowers).max(0), xp.stack(uppers).min(0)], -1)
    intersection = Polytope(*_stack_rows(A_ub, b_ub), *_stack_rows(A_eq, b_eq), bounds, names)
    intersection.inherit_metadata(aligned, target)
    return intersection


def _is_scalar_bounds(part: Any) -> bool:
    return not isinstance(part, Polytope) and not hasattr(part, "A") and np.size(part.lb) == 1


def _convert_part(label: str, part: Any, size: int | None) -> Polytope:
    """`size` is the number of variables if `part` is a scalar `Bounds`, and otherwise None."""
    if isinstance(part, Polytope):
        return part
    try:
        sides = (
            inputs.read_side(part.lb, "lower", -np.inf),
            inputs.read_side(part.ub, "upper", np.inf),
        )
        if not hasattr(part, "A"):
            bounds = np.column_stack([part.lb, part.ub])
            return Polytope(bounds=bounds if size is None else bounds.repeat(size, 0))
        matrix = part.A.tocsr() if inputs.is_sparse(part.A) else np.asarray(part.A)
        lower, upper = (np.broadcast_to(side, matrix.shape[:1]) for side in sides)
        is_equality = lower == upper
        has_upper, has_lower = ~is_equality & (upper < np.inf), ~is_equality & (lower > -np.inf)
        rows = (matrix[has_upper], -matrix[has_lower]), (upper[has_upper], -lower[has_lower])
        return Polytope(*_stack_rows(*rows), matrix[is_equality], upper[is_equality])
    except InputError as error:
        raise InputError(f"In {label}, a {type(part).__name__}: {error}") from None


def _select_variables(polytope: Polytope, indices: np.ndarray | None) -> tuple:
    """Return the arrays, with the variables at `indices`. An index past the end is free."""
    A_ub, b_ub, A_eq, b_eq, *_ = polytope.get_arrays()
    lower, upper = polytope.get_bounds()

    def select_columns(array: Any, fill_value: float) -> Any:
        if array is None or indices is None:
            return array
        if inputs.is_sparse(array):
            from scipy import sparse

            return sparse.hstack([array, sparse.csr_array((array.shape[0], 1))], "csr")[:, indices]
        widths = [(0, 0)] * (array.ndim - 1) + [(0, 1)]
        return get_namespace(array).pad(array, widths, constant_values=fill_value)[..., indices]

    bounds = select_columns(lower, -np.inf), select_columns(upper, np.inf)
    return select_columns(A_ub, 0), b_ub, select_columns(A_eq, 0), b_eq, *bounds


def _stack_rows(matrices: Any, vectors: Any) -> tuple[Any, Any]:
    """Concatenate the blocks that are not None. The matrix is sparse if any block is."""
    matrices, vectors = ([a for a in each if a is not None] for each in (matrices, vectors))
    if not matrices:
        return None, None
    xp, rhs = get_namespace(matrices), get_namespace(vectors).concatenate(vectors)
    if xp is np and any(map(inputs.is_sparse, matrices)):
        from scipy import sparse

        return sparse.vstack(list(map(sparse.csr_array, matrices)), "csr"), rhs
    return xp.concatenate(list(map(inputs.convert_to_dense, matrices))), rhs
