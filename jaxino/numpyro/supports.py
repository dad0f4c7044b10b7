"""The constraints of a model: its sites' supports and the user's linear constraints."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from scipy import sparse

from jaxino.errors import InputError
from jaxino.geometry import Polytope
from jaxino.utils.arrays import get_namespace
from jaxino.utils.pytrees import PositionSpec

Rows = tuple[Any, np.ndarray]  # a matrix and its right-hand side

_BOXES = type(constraints.real), constraints.greater_than, constraints.less_than
_SIMPLEX, _POSITIVE_ORDERED = type(constraints.simplex), type(constraints.positive_ordered_vector)


def _get_base(support: Any) -> Any:
    return support.base_constraint if isinstance(support, constraints.independent) else support


def has_equalities(support: Any) -> bool:
    return isinstance(_get_base(support), (_SIMPLEX, constraints.zero_sum))


def count_dimensions(distribution: Any) -> int:
    """Return the dimension of the support, over the whole batch."""
    return math.prod(biject_to(distribution.support).inverse_shape(distribution.shape()))


def compute_log_measure_ratio(trace: dict[str, Any], spec: PositionSpec) -> float:
    """Return the log of the Euclidean measure on the supports, per unit of NumPyro's measure.

    NumPyro's density on a simplex of k entries is with respect to the first k - 1 of them, and the
    Euclidean measure is sqrt(k) times that. `ZeroSumTransform` is an isometry, so its ratio is 1.
    """
    return sum(
        math.prod(shape[:-1]) * math.log(shape[-1]) / 2
        for name, shape in zip(spec.list_leaf_names(), spec.shapes, strict=True)
        if isinstance(_get_base(trace[name]["fn"].support), _SIMPLEX)
    )


def is_in_support(support: Any, value: jax.Array) -> jax.Array:
    """Like `support(value)`, but an equality allows for the rounding of the chains' transform."""
    if not has_equalities(support):
        return support(value)
    base, axes = _get_base(support), tuple(range(-support.event_dim, 0))
    total, holds = (1, value >= 0) if isinstance(base, _SIMPLEX) else (0, jnp.isfinite(value))
    tolerance = np.sqrt(jnp.finfo(jnp.result_type(value, float)).eps)
    for axis in range(-base.event_dim, 0):
        scale = jnp.maximum(jnp.abs(value).sum(axis, keepdims=True), 1)
        holds &= jnp.abs(value.sum(axis, keepdims=True) - total) <= tolerance * scale
    return holds.all(axes)


def find_violations(constraint: Any, value: Any) -> Any:
    """Return a mask of the parameters outside the closure of `constraint`, beyond rounding error.

    Matrices are not tested: the Cholesky factor or log determinant of an invalid one is NaN.
    """
    base, xp = _get_base(constraint), get_namespace(value, constraint)
    value, tolerance = xp.asarray(value), 16 * jnp.finfo(jnp.result_type(value, float)).eps
    lower, upper = getattr(base, "lower_bound", None), getattr(base, "upper_bound", None)
    if isinstance(base, _SIMPLEX):
        is_invalid = (value < -tolerance) | (abs(value.sum(-1, keepdims=True) - 1) > tolerance**0.5)
    elif isinstance(base, type(constraints.ordered_vector)):
        is_invalid = xp.diff(value) < -tolerance * abs(value[..., 1:])
    elif lower is not None and upper is not None:
        margin = tolerance * (upper - lower)
        is_invalid = (value < lower - margin) | (value > upper + margin)
    elif lower is not None or upper is not None:
        is_invalid = value < lower if upper is None else value > upper
    else:
        return np.False_
    return is_invalid.any(tuple(range(-min(constraint.event_dim, value.ndim), 0)))


def list_bounds(trace: dict[str, Any], spec: PositionSpec, dtype: Any) -> Any:
    """The lower and upper bound of each coordinate, as two rows."""
    sides: tuple[dict, dict] = {}, {}
    for name, shape in zip(spec.list_leaf_names(), spec.shapes, strict=True):
        support = _get_base(trace[name]["fn"].support)
        lowest = 0.0 if isinstance(support, (_SIMPLEX, _POSITIVE_ORDERED)) else -np.inf
        pair = getattr(support, "lower_bound", lowest), getattr(support, "upper_bound", np.inf)
        for side, bound in zip(sides, pair, strict=True):
            side[name] = get_namespace(bound).broadcast_to(bound, shape)
    return get_namespace(sides).stack([spec.ravel(side, dtype) for side in sides])


def _build_rows(columns: np.ndarray, weights: Any, rhs: float, size: int) -> Rows:
    """One row for each vector on the last axis of `columns`."""
    columns = columns.reshape(-1, columns.shape[-1])
    rows, weights = np.indices(columns.shape)[0], np.broadcast_to(weights, columns.shape)
    entries = weights.ravel(), (rows.ravel(), columns.ravel())
    return sparse.coo_array(entries, (len(columns), size)), np.full(len(columns), rhs)


def list_support_rows(trace: dict[str, Any], spec: PositionSpec) -> tuple[list[Rows], list[Rows]]:
    """The inequalities and the equalities that the supports hold besides their bounds."""
    inequalities, equalities, size = [], [], spec.size
    for name, columns in spec.unravel(np.arange(size)).items():
        support = _get_base(trace[name]["fn"].support)
        if isinstance(support, (type(constraints.ordered_vector), _POSITIVE_ORDERED)):
            pairs = np.stack([columns[..., :-1], columns[..., 1:]], -1)
            inequalities.append(_build_rows(pairs, [1.0, -1.0], 0.0, size))
        elif isinstance(support, _SIMPLEX):
            equalities.append(_build_rows(columns, 1.0, 1.0, size))
        elif isinstance(support, constraints.zero_sum):
            for axis in range(-support.event_dim, 0):
                equalities.append(_build_rows(np.moveaxis(columns, axis, -1), 1.0, 0.0, size))
        elif not isinstance(support, (*_BOXES, constraints.interval)):
            raise InputError(
                f"The support of {name!r} is {support}, which is not a set of linear constraints. "
                "Use numpyro.infer.Gibbs, and give that site to a NUTS block."
            )
    return inequalities, equalities


class _LatentSites(dict):
    def __missing__(self, name: str) -> None:
        raise InputError(
            f"A constraint reads {name!r}, but can read only the latent sites that jaxino "
            f"samples: {list(self)}. Write it in terms of those."
        )


def extract_linear_rows(
    function: Callable[[dict], Any], label: str, spec: PositionSpec, parents: dict[str, list[str]]
) -> Rows:
    """The matrix and `rhs` for which `function(sites)` is rhs - matrix @ x."""

    def evaluate_flat(flat: Any) -> Any:
        parts = [jnp.ravel(a) for a in jax.tree.leaves(function(_LatentSites(spec.unravel(flat))))]
        if not parts or any(part.dtype == bool for part in parts):
            raise InputError(
                f"{label} must return numbers, not comparisons or nothing. "
                "Write a <= b, or a == b, as b - a."
            )
        return jnp.concatenate(parts).astype(flat.dtype)

    # A jit of this closure would compile at every call, while JAX caches eager operations.
    def linearize_function(origin: Any, points: Any) -> Any:
        jacobian = jax.jacfwd(evaluate_flat)(origin)
        return evaluate_flat(origin), -jacobian, jax.vmap(evaluate_flat)(points)

    points = np.random.default_rng(0).normal(size=(32, spec.size))
    points *= np.geomspace(1e-3, 1e6, len(points))[:, None]
    points = np.vstack([points, -points])
    with jax.enable_x64(True):
        rhs, matrix, values = jax.device_get(linearize_function(jnp.zeros(spec.size), points))
    tolerance = 1e-6 * (np.abs(rhs) + np.abs(points) @ np.abs(matrix).T)
    if not np.all(np.abs(rhs - points @ matrix.T - values) <= tolerance):
        raise InputError(
            f"{label} must be finite and linear in the sites. State any other convex constraint in "
            "the model, as numpyro.factor(name, jnp.where(holds, 0, -jnp.inf))."
        )
    for name, is_involved in spec.unravel(matrix.any(0)).items():
        if is_involved.any() and parents[name]:
            raise InputError(
                f"{label} truncates {name!r}, whose distribution depends on {parents[name]}. The "
                "normalising constant of that truncation depends on them too, and is unknown. Use "
                "a truncated distribution, with those sites in a NUTS block of Gibbs; or, to "
                "truncate the joint density, make the site ImproperUniform and add its log "
                "density with numpyro.factor."
            )
    return sparse.coo_array(matrix), rhs


def build_polytope(
    box: np.ndarray, inequalities: list[Rows], equalities: list[Rows], spec: PositionSpec
) -> Polytope | None:
    """All the constraints, or None if there are none."""
    stacked: dict[str, Any] = {}
    for kind, parts in (("ub", inequalities), ("eq", equalities)):
        if parts := [part for part in parts if len(part[1])]:
            matrices, rhs = zip(*parts, strict=True)
            stacked |= {f"A_{kind}": sparse.vstack(matrices), f"b_{kind}": np.concatenate(rhs)}
    if not stacked and np.isinf(box).all():
        return None
    return Polytope(**stacked, bounds=box.T, names=spec.list_labels())
