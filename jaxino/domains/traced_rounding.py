"""Centre and round a density on a polytope in pure JAX, for data that are traced.

The new coordinates whiten the Hessian of V plus the log barrier, near their minimum. That does not
depend on the scales of the variables or the rows, nor on the interior point where the search began.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxino.domains.dense_polytope import INACTIVE_OFFSET, DensePolytope, Inequalities
from jaxino.domains.traced_constraints import TracedConstraints, compute_whitening_basis
from jaxino.protocols import Density
from jaxino.utils.algebra import AffineTransform, QuadraticForm
from jaxino.utils.arrays import enable_full_precision

_MAX_NEWTON_STEPS = 200
_MIN_DECREASE = 0.02
_STEP_LENGTHS = np.array([0, *2.0 ** np.arange(-3, 8), *2.0 ** np.arange(8, 64, 6)])
_BISECTIONS = 11  # of the exponent of a distance
_TYPICAL_COORDINATE = 4  # after rounding


def _fit_quadratic(density: Density, point: Array, rows: Array, axes: Array) -> tuple:
    """Return a diagonal precision factor and a gradient, from V's sublevel set along `axes`.

    It needs no derivatives. `rows` are the inequalities along `axes`, each divided by its slack.
    """
    info = jnp.finfo(point.dtype)
    axes, potential = jnp.concatenate([axes, -axes]), density.compute_potential(point)
    level, span = potential + 1 + 4 * info.eps * jnp.abs(potential), 0.9 * info.maxexp

    def bisect_exponent(step: Array, exponent: Array) -> Array:
        trial = exponent + span * jnp.exp2(-step.astype(point.dtype))
        points = point[None] + jnp.exp2(trial)[:, None] * axes
        return jnp.where(jax.vmap(density.compute_potential)(points) <= level, trial, exponent)

    lowest = jnp.full_like(axes[:, 0], -span)
    to_level = jnp.exp2(lax.fori_loop(0, _BISECTIONS, bisect_exponent, lowest))
    to_boundary = 1 / jnp.abs(jnp.max(jnp.concatenate([rows, -rows], 1), 0, initial=0))
    forward, backward = jnp.minimum(to_level, to_boundary).reshape(2, -1)
    # Where inequalities end the chord on both sides, they alone should determine the scale.
    weight = jnp.where((to_level < to_boundary).reshape(2, -1).any(0), 1, info.eps**0.75)
    factor = 3 * weight / (forward + backward)
    return jnp.diag(factor), factor * (factor * (backward - forward) / 2)


def _compute_newton_step(
    density: Density, form: Any, constraints: TracedConstraints, point: Array
) -> tuple:
    """Return an `Elimination`, a basis of its directions that whitens the Hessian, and a step."""
    rows = constraints.matrix / constraints.compute_slack(point)[:, None]
    if form is None:
        elimination = constraints.eliminate_equalities(rows)
        rows, identity = elimination.reduce_rows(rows), jnp.eye(len(point), dtype=point.dtype)
        factor, gradient = _fit_quadratic(density, point, rows, elimination.reduce_rows(identity).T)
    else:
        form = QuadraticForm(*(jnp.asarray(part, point.dtype) for part in form))
        parts = rows, form.precision_factor, form.compute_gradient(point)
        elimination = constraints.eliminate_equalities(jnp.concatenate(parts[:2]))
        rows, factor, gradient = map(elimination.reduce_rows, parts)
    basis = compute_whitening_basis(jnp.concatenate([rows, factor]))
    step = -(rows.sum(0) + gradient) @ basis
    step = basis @ (step / (1 + jnp.linalg.norm(step)))
    return elimination, basis, elimination.expand_columns(step)


@jax.jit
@enable_full_precision()
def transform_inequalities(constraints: TracedConstraints, transform: AffineTransform) -> tuple:
    """Return `Inequalities` in u, and how far each was tightened so that rounded draws stay inside.

    Unless the shift is strictly inside and u spans the solutions of the equalities, the offsets are
    NaN and contain no point.
    """
    shift, basis, _ = transform
    constraints = constraints.convert_to_dtype(shift.dtype)
    slack = constraints.compute_slack(shift)
    relative = constraints.matrix / slack[:, None]
    rows = relative @ basis
    norms = jnp.maximum(jnp.linalg.norm(rows, axis=1), 1 / INACTIVE_OFFSET)
    size = jnp.abs(shift) + _TYPICAL_COORDINATE * jnp.abs(basis).sum(1)
    margin = 2 * jnp.finfo(shift.dtype).eps * (jnp.abs(relative) @ size) / norms
    is_valid = (slack > 0) & constraints.is_affine_hull(shift, basis)
    offsets = jnp.where(is_valid, jnp.maximum(1 / norms - margin, 0.5 / norms), jnp.nan)
    return Inequalities(rows / norms[:, None], offsets), margin


@partial(jax.jit, static_argnames="needs_search")
@enable_full_precision()
def round_traced_polytope(
    density: Density,
    form: QuadraticForm | None,
    constraints: TracedConstraints,
    starts: Array,
    needs_search: bool,
) -> tuple[DensePolytope, Array]:
    """Return the domain, and its rounding margins. `form` is V, if V is a Gaussian.

    Centring begins at the best row of `starts`, or with `needs_search` at an interior point that is
    found from the first row.
    """
    dtype, size = starts.dtype, starts.shape[1]
    constraints = constraints.convert_to_dtype(dtype)
    dimension = size - len(constraints.independent_rows)
    if needs_search:
        starts = constraints.find_interior_point(starts[0])[None]

    def compute_objective(point: Array) -> Array:
        slack = constraints.compute_slack(point)
        barrier = jnp.sum(jnp.where(slack == jnp.inf, 0, jnp.log(slack)))
        total = density.compute_potential(point) - barrier
        return jnp.where(jnp.isfinite(total), total, jnp.inf)

    def take_step(carry: Any) -> Any:
        count, _, candidates, previous, _ = carry
        objectives = jax.vmap(compute_objective)(candidates)
        point, best = candidates[jnp.argmin(objectives)], jnp.min(objectives)
        elimination, triangle, step = _compute_newton_step(density, form, constraints, point)
        lengths = jnp.asarray(_STEP_LENGTHS, dtype)[:, None]
        candidates = point[None] + jnp.where(lengths > 0, lengths * step[None], 0)
        candidates = constraints.project_points(elimination, candidates)
        found = candidates[0], elimination.expand_columns(triangle), triangle
        return count + 1, previous - best > _MIN_DECREASE, candidates, best, found

    candidates = starts[np.arange(len(_STEP_LENGTHS)) % len(starts)]
    identity = jnp.eye(dimension, dtype=dtype)
    unknown = starts[0], jnp.eye(size, dimension, dtype=dtype), identity
    *_, (shift, basis, triangle) = lax.while_loop(
        lambda carry: (carry[0] < _MAX_NEWTON_STEPS) & carry[1],
        take_step,
        (jnp.int32(0), jnp.array(True), candidates, jnp.array(jnp.inf, dtype), unknown),
    )
    transform = AffineTransform(shift, basis)
    inequalities, margin = transform_inequalities(constraints, transform)
    axes = solve_triangular(triangle / jnp.max(jnp.abs(triangle), 1, keepdims=True), identity)
    axes /= jnp.linalg.norm(axes, axis=0, keepdims=True)
    facets = jnp.arange(len(constraints.rhs), dtype=jnp.int32)
    return DensePolytope(inequalities, facets, None, transform, axes), margin
