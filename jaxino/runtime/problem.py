"""From the user's arguments to a target and a start."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxino.densities import quadratic
from jaxino.densities.quadratic import Gaussian, QuadraticDensity, QuadraticPotential
from jaxino.densities.tracing import trace_density
from jaxino.domains.box import BoxDomain
from jaxino.domains.dense_polytope import INACTIVE_OFFSET, DensePolytope
from jaxino.domains.sparse_polytope import SparsePolytope
from jaxino.domains.traced_constraints import TracedConstraints
from jaxino.domains.traced_rounding import round_traced_polytope
from jaxino.domains.unconstrained import Unconstrained
from jaxino.errors import ImproperError, InputError
from jaxino.geometry import Polytope, RoundedPolytope, round_polytope
from jaxino.geometry.inputs import is_sparse
from jaxino.geometry.labels import align_axis, get_labels
from jaxino.geometry.sparse_rounding import round_sparse_polytope
from jaxino.protocols import Density, Target
from jaxino.runtime.alignment import (
    align_potential,
    check_key_order,
    get_variable_names,
    read_ordered_args,
)
from jaxino.runtime.components import StaticConfig, can_ensemble_use_gradient, prefers_few_chains
from jaxino.runtime.domain_argument import hide_closed_form, read_domain
from jaxino.runtime.feasibility import find_feasible_point
from jaxino.runtime.recentring import recentre_polytope
from jaxino.utils.algebra import AffineTransform, QuadraticForm
from jaxino.utils.arrays import convert_to_arrays, enable_full_precision, is_traced
from jaxino.utils.deadlines import run_until_deadline
from jaxino.utils.hashing import compute_named_digest
from jaxino.utils.pytrees import PositionSpec, get_working_dtype

MAX_DIMENSION, MAX_DENSE_DIMENSION = 1_000_000, 10_000
_MAX_ROUNDED_BOX_DIMENSION = 100  # a rounded box is a dense polytope, which allows correlations
_MIN_SPARSE_DIMENSION = 200  # below it, a basis is small and a learnt covariance is cheap
_DEFAULT_CONFIG = StaticConfig()


class Problem(NamedTuple):
    """A target and its start, in the chains' coordinates.

    Attributes:
        rounded: A concrete polytope in float64.
        form: V in the user's coordinates, if the target holds it in the chains' instead.
        rounding_margin: How far each inequality of a traced polytope was tightened.
        build_dense_problem: With few chains, it returns the problem for a gradient-free ensemble.
    """

    target: Target
    start: Any
    position_spec: PositionSpec
    names: tuple[str, ...] | None = None
    polytope_digest: Any = None
    rounded: RoundedPolytope | None = None
    form: QuadraticForm | None = None
    rounding_margin: Any = 0.0
    config: StaticConfig = _DEFAULT_CONFIG
    cycle_names: tuple[str, ...] = ()
    build_dense_problem: Callable[[], "Problem"] | None = None
    polytope: Polytope | None = None

    def drop_gradient(self) -> "Problem":
        """Return the problem without split HMC, unless it is too large for the other kernels."""
        if not self.config.has_few_chains:
            return self._replace(config=self.config._replace(uses_gradient=False))
        return self.build_dense_problem() if self.build_dense_problem else self

    def change_coordinates(self, rounded: RoundedPolytope) -> "Problem":
        """Return the same problem in the coordinates of `rounded`, started at their origin."""
        dtype, density = self.start.dtype, self.target.density
        if density.is_reparameterized:
            density = build_quadratic_density(self.form, AffineTransform(*rounded[:2]), dtype)
        row_count = self.polytope.count_inequalities()  # type: ignore[union-attr]
        domain = DensePolytope.from_rounded(rounded, row_count, density.is_uniform, dtype)
        start = np.zeros(len(rounded.axes), dtype)
        return self._replace(target=Target(density, domain), start=start, rounded=rounded)


def build_quadratic_density(form: Any, transform: AffineTransform, dtype: Any) -> Density:
    return QuadraticDensity(form and quadratic.reparameterize_form(form, transform, dtype))


def build_target(
    V: Any, contains: Any, spec: PositionSpec, dtype: Any, args: tuple, domain: Any = None
) -> Target:
    """Trace V and a predicate, on a prepared `Domain` if there is one."""
    return Target(trace_density(V, contains, spec, dtype, args), domain or Unconstrained(spec.size))


def compute_polytope_digest(polytope: Polytope) -> np.ndarray:
    """Return eight uint32, which are the same for dense and sparse input."""
    named: dict[str, Any] = {"variables": polytope.num_variables}
    names = "A_ub", "b_ub", "A_eq", "b_eq", "lower", "upper"
    for name, array in zip(names, polytope.get_arrays(), strict=True):
        if array is not None and name.startswith("A"):
            array = array if is_sparse(array) else np.asarray(array)
            rows, columns = array.nonzero()
            array = rows, columns, array[rows, columns] if len(rows) else rows
        if array is not None:
            named[name] = array
    return np.frombuffer(compute_named_digest(named), "<u4")


def read_problem(
    V: Any,
    x0: Any,
    domain: Any,
    args: Any,
    config: StaticConfig = _DEFAULT_CONFIG,
    needs_basis: bool = False,
) -> Problem:
    """Check the arguments common to every entry point, prepare the domain, and choose kernels.

    With `needs_basis`, a polytope is never sampled in its sparse form.
    """
    polytope, contains, compute_violation = parts = read_domain(V, x0, domain)
    size = polytope.num_variables if polytope else None
    if size is None and compute_violation is not None and isinstance(V, QuadraticPotential):
        size = V.size
    if x0 is None and size is None:
        point = "any point, for its shape" if compute_violation else "one point of the domain"
        raise InputError(f"x0 is missing. Pass {point}, at which V is finite.")
    position = convert_to_arrays(np.zeros(size or 0) if x0 is None else x0, "x0")
    spec, dtype = PositionSpec.from_position(position), get_working_dtype(position)
    if spec.size == 0:
        raise InputError("x0 holds no numbers. Pass a point where V is finite.")
    _check_dimension(spec.size, MAX_DIMENSION, "Sample it in blocks.")
    flat = spec.ravel(position, dtype if is_traced(position) else np.float64)
    if not is_traced(flat) and not np.isfinite(flat).all():
        raise InputError("x0 holds NaN or infinity. Pass a point where V is finite.")
    sizes = {} if x0 is None else {"x0": spec.size}
    sizes |= {} if polytope is None else {"the polytope": polytope.num_variables}
    _check_sizes(sizes)
    if x0 is not None:
        check_key_order(V, polytope, x0, spec)
    names = get_variable_names(polytope, x0)
    V, args = align_potential(V, polytope, x0, spec), read_ordered_args(args, names)
    if isinstance(V, QuadraticPotential):
        _check_sizes(sizes | {f"the {type(V).__name__}": V.size})
    if polytope is not None and getattr(x0, "ndim", 0) == 1:
        flat = align_axis(flat, 0, get_labels(x0), "x0", polytope.names, "the polytope")
    V, density, find_start = hide_closed_form(V, parts), None, None
    is_closed_form = polytope is not None and (V is None or isinstance(V, QuadraticPotential))
    if not is_closed_form or is_traced(V, polytope and polytope.get_arrays()):
        density = trace_density(V, contains, spec, dtype, args)
    if compute_violation is not None:
        violation = trace_density(compute_violation, None, spec, dtype, ())
        if not is_traced(violation, flat):
            find_start = partial(find_feasible_point, violation, dtype=dtype)
    if find_start is not None and polytope is None:
        flat = find_start(None, flat)
    # This is the whole problem unless there is a polytope.
    target = Target(density, Unconstrained(spec.size))  # type: ignore[arg-type]
    with np.errstate(over="ignore"):
        free = Problem(target, flat.astype(dtype), spec, names, config=config, polytope=polytope)
    if polytope is not None and not needs_basis:
        free = free._replace(cycle_names=run_until_deadline(lambda: polytope.cycle_names))

    def build_dense_problem() -> Problem:
        _check_dense_dimension(polytope.count_box_dimensions() or 0 if polytope else spec.size)
        if polytope is None:
            return free
        return _prepare_polytope(free, V, polytope, None if x0 is None else flat, find_start)

    if contains is not None and spec.size <= MAX_DENSE_DIMENSION:  # its boundary has no gradient
        return build_dense_problem()
    may_be_sparse = polytope is not None and not needs_basis and config.method != "lifted"
    if may_be_sparse and (problem := _prepare_sparse_polytope(free, V, build_dense_problem)):
        return problem
    if config.method != "auto" or is_closed_form:  # a quadratic V has exact trajectories
        return build_dense_problem()
    return _prepare_for_gradient(free, polytope, build_dense_problem)


def _check_sizes(sizes: dict[str, int]) -> None:
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in sizes.items())
        raise InputError(f"The numbers of variables must agree, but {found}.")


def _prepare_for_gradient(free: Problem, polytope: Any, build_dense_problem: Callable) -> Problem:
    """Return the problem for few chains if those are faster, or else for an ensemble."""
    size, config, box = len(free.start), free.config, None
    is_box = polytope is None or polytope.count_box_dimensions() == size
    if not prefers_few_chains(free.target.density, size, is_box):
        problem = build_dense_problem()
        uses_gradient = can_ensemble_use_gradient(problem.target)
        return problem._replace(config=config._replace(uses_gradient=uses_gradient))
    if polytope is not None and is_box and size > _MAX_ROUNDED_BOX_DIMENSION:
        lower, upper = polytope.get_bounds()
        box = BoxDomain.from_bounds(lower, upper, free.start.dtype)
    if box is not None and (box.is_resolved() or size > MAX_DENSE_DIMENSION):
        problem = free._replace(
            target=free.target._replace(domain=box),
            start=box.move_inside(free.start),
            polytope_digest=compute_polytope_digest(polytope),
        )
    else:
        problem = free if polytope is None else build_dense_problem()
    return problem._replace(
        config=config._replace(uses_gradient=True, has_few_chains=True),
        build_dense_problem=build_dense_problem if size <= MAX_DENSE_DIMENSION else None,
    )


def _prepare_sparse_polytope(
    free: Problem, V: Any, build_dense_problem: Callable
) -> Problem | None:
    """Return None unless the polytope is large and sparse, and V is quadratic or has a gradient."""
    density, dtype = free.target.density, free.start.dtype
    if (polytope := free.polytope) is None or not polytope.is_sparse or is_traced(density):
        return None
    form, gradient = V.quadratic if isinstance(V, QuadraticPotential) else None, None
    if density is not None:
        if free.config.method != "auto" or density.estimate_gradient_cost()[0] == math.inf:
            return None
        gradient = partial(_compute_gradients, free.target, dtype)
    if (dimension := run_until_deadline(lambda: polytope.dimension)) < _MIN_SPARSE_DIMENSION:
        return None
    try:
        rounded = run_until_deadline(lambda: round_sparse_polytope(polytope, form, gradient))
    except ImproperError:
        if gradient is None:
            raise
        return None  # V may bound the set, which only the dense form can find out
    domain = SparsePolytope.from_rounded(rounded, polytope.num_variables, dtype)
    return free._replace(
        target=Target(
            density or build_quadratic_density(form, domain.build_transform(), dtype), domain
        ),
        start=np.zeros(domain.dimension, dtype),
        polytope_digest=compute_polytope_digest(polytope),
        config=free.config._replace(uses_gradient=True, has_few_chains=True),
        build_dense_problem=build_dense_problem if dimension <= MAX_DENSE_DIMENSION else None,
    )


_map_gradient = jax.jit(jax.vmap(Target.compute_gradient, (None, 0)))


def _compute_gradients(target: Target, dtype: Any, points: np.ndarray) -> np.ndarray:
    # This may run in another thread, or while the caller is being traced.
    with (
        jax.core.eval_context(),
        jax.enable_x64(dtype == np.float64 or jax.config.jax_enable_x64),
        enable_full_precision(),
    ):  # type: ignore[attr-defined]
        return np.asarray(_map_gradient(target, points.astype(dtype)), np.float64)


def _check_dimension(dimension: int, limit: int, remedy: str) -> None:
    if dimension > limit:
        raise InputError(
            f"The target has {dimension:,} dimensions, and the limit is {limit:,}. {remedy}"
        )


_check_dense_dimension = partial(
    _check_dimension,
    limit=MAX_DENSE_DIMENSION,
    remedy="That is because the preconditioner is a dense matrix. For more, write V as a function "
    'that JAX can differentiate, use method="auto", and have no constraints but bounds with '
    "lower < upper.",
)


def _prepare_polytope(
    free: Problem, V: Any, polytope: Polytope, x0: Any, find_start: Callable | None
) -> Problem:
    """Restrict `free`, whose density is None if V is None or quadratic and nothing is traced."""
    density, spec, dtype = free.target.density, free.position_spec, free.start.dtype
    has_x0, x0 = x0 is not None, np.zeros(spec.size) if x0 is None else x0
    if is_traced(polytope.get_arrays()):
        return _round_by_tracing(free, V, polytope, [x0], not has_x0 or polytope.has_equalities)

    _check_dense_dimension(run_until_deadline(lambda: polytope.dimension))
    form = V.quadratic if isinstance(V, QuadraticPotential) and not is_traced(V) else None
    is_opaque, near = V is not None and form is None, np.zeros(spec.size) if is_traced(x0) else x0
    near = near if is_opaque else None
    rounded = _complete_polytope(
        run_until_deadline(lambda: round_polytope(polytope, form, near=near))
    )
    dimension = rounded.basis.shape[1]
    density = density if is_opaque else QuadraticDensity(None)
    problem = free._replace(
        target=free.target._replace(density=density),
        start=np.zeros(dimension, dtype),
        polytope_digest=compute_polytope_digest(polytope),
        form=form,
    )
    if not is_opaque or polytope.dimension == 0:
        return run_until_deadline(lambda: problem.change_coordinates(rounded))
    if find_start is not None:
        x0, has_x0 = find_start(rounded, x0 if has_x0 else rounded.shift), True
    if not is_traced(density, x0):
        return problem.change_coordinates(recentre_polytope(rounded, density, x0, dtype))
    if dimension == spec.size and not polytope.has_equalities:
        return _round_by_tracing(problem, V, polytope, [rounded.shift, x0], False)
    problem = problem.change_coordinates(rounded)
    if not has_x0:
        return problem
    with enable_full_precision():
        point = jnp.dot(x0 - rounded.shift, np.linalg.pinv(rounded.basis).T).astype(dtype)
    is_inside = problem.target.domain.contains_position(point)
    return problem._replace(start=jnp.where(is_inside, point, 0))


def _round_by_tracing(
    problem: Problem, V: Any, polytope: Polytope, starts: list, needs_search: bool
) -> Problem:
    dtype, density = problem.start.dtype, problem.target.density
    _check_dense_dimension(problem.position_spec.size)
    constraints = TracedConstraints.from_polytope(polytope)
    form = V.quadratic if isinstance(V, Gaussian) else None
    points = jnp.stack([jnp.asarray(start, dtype) for start in starts])
    domain, margin = round_traced_polytope(density, form, constraints, points, needs_search)
    if form is not None:
        approximation = quadratic.reparameterize_form(form, domain.transform, dtype)
        density = dataclasses.replace(density, quadratic_approximation=approximation)  # type: ignore[type-var]
    start = np.zeros(domain.get_shape().dimension, dtype)
    return problem._replace(target=Target(density, domain), start=start, rounding_margin=margin)


def _complete_polytope(rounded: RoundedPolytope) -> RoundedPolytope:
    """Kernels need a dimension even for a point, and a facet even for all of space."""
    if rounded.basis.shape[1] == 0:
        interval = np.array([[1.0], [-1.0]]), np.ones(2), np.arange(2)
        basis = np.zeros((len(rounded.shift), 1))
        return RoundedPolytope(rounded.shift, basis, *interval, np.eye(1))
    if len(rounded.offsets) == 0:
        normals = np.eye(1, rounded.basis.shape[1])
        rounded = rounded._replace(normals=normals, offsets=np.array([INACTIVE_OFFSET]))
    return rounded if len(rounded.facets) else rounded._replace(facets=np.arange(1))
