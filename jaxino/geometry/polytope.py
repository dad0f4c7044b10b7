"""Linear constraints in the original variables."""

from typing import Any

import jax
import numpy as np

from jaxino.errors import InfeasibleError, InputError
from jaxino.geometry import inputs
from jaxino.geometry.affine_hull import AffineHull
from jaxino.geometry.constraints import EPSILON, CooMatrix, LinearConstraints, check_size
from jaxino.geometry.flux_model import get_solver_tolerance, read_flux_model
from jaxino.geometry.precision import (
    FLOAT32_EPSILON,
    get_epsilon,
    is_narrow_interval,
)
from jaxino.geometry.reconciliation import find_reconciled_hull
from jaxino.geometry.sparse_linalg import SparseNullSpace
from jaxino.utils.arrays import get_namespace, is_traced

_MIN_SPARSE_VARIABLES, _MAX_MEAN_ENTRIES = 1000, 8
MAX_SPARSE_ROWS = 20_000  # the search for dependent rows holds a matrix of this size squared


@jax.tree_util.register_pytree_node_class
class Polytope:
    """The set {x : A_ub @ x <= b_ub, A_eq @ x == b_eq, lower <= x <= upper}.

    The arguments are those of `scipy.optimize.linprog`, except that variables are free unless
    bounded. The set may be unbounded, or of lower dimension than x. Nothing is solved until it
    is needed, so a polytope may be built from traced arrays and passed through `jit` and `vmap`.

    Args:
        A_ub, A_eq: Matrices with a column for each variable: lists, or NumPy, JAX, SciPy sparse
            or pandas arrays. A vector is one row. pandas input is aligned by its labels.
        b_ub, b_eq: One right-hand side for each row. Magnitudes of 1e20 and more are infinite,
            unless the row's coefficients are large too.
        bounds: One (lower, upper) pair for all variables, a pair for each, or a
            `scipy.optimize.Bounds`. None in a pair means no bound.
        names: One name for each variable. The default is the column labels of pandas input.

    >>> Polytope(A_eq=[1, 1, 1], b_eq=1, bounds=(0, None)).dimension
    2
    """

    # These defaults also apply to pickles that lack the attributes.
    has_large_values = False  # Whether a finite value was read as infinite.
    _epsilons: tuple[float, ...] = (EPSILON,) * 6  # Of the types in which the arrays were given.
    _solver_tolerance = 0.0
    _boundary_indices: tuple[int, ...] | None = None  # Of exchanges, demands and sinks.
    _cycle_names: tuple[str, ...] | None = None

    def __init__(
        self,
        A_ub: Any = None,
        b_ub: Any = None,
        A_eq: Any = None,
        b_eq: Any = None,
        bounds: Any = None,
        names: Any = None,
    ) -> None:
        arguments = inputs.read_arguments(A_ub, b_ub, A_eq, b_eq, bounds, names)
        arrays, self.names, self.num_variables, self.has_large_values = arguments
        self._A_ub, self._b_ub, self._A_eq, self._b_eq, self._lower, self._upper = arrays
        sides = (bounds.lb, bounds.ub) if hasattr(bounds, "keep_feasible") else bounds
        self._epsilons = tuple(map(get_epsilon, (A_ub, b_ub, A_eq, b_eq, sides, sides)))
        self._row_labels: tuple[str, ...] | None = None
        self._hull: AffineHull | None = None

    @classmethod
    def from_cobra(cls, model: Any, *, fraction_of_optimum: float | None = None) -> "Polytope":
        """Return the polytope of the net fluxes of a COBRApy model, named by reaction id.

        Constraints added to the model's solver are included, and its other variables are
        eliminated. Computed bounds may be wrong by up to `model.tolerance`.

        Args:
            model: A `cobra.Model`. It is not modified.
            fraction_of_optimum: As in cobra's `flux_variability_analysis`: the objective must be at
                least this times its maximum, or at most this times its minimum. None ignores it.
        """
        try:
            arguments, row_labels = read_flux_model(model, fraction_of_optimum)
        except InfeasibleError:
            if fraction_of_optimum is not None:  # this raises an error that lists the bounds
                _ = cls.from_cobra(model).dimension
            raise
        polytope = cls(**arguments)
        polytope._row_labels = row_labels
        polytope._solver_tolerance = get_solver_tolerance(model)
        reactions = enumerate(model.reactions)
        if all(hasattr(each, "boundary") for each in model.reactions):
            polytope._boundary_indices = tuple(index for index, each in reactions if each.boundary)
        return polytope

    @property
    def cycle_names(self) -> tuple[str, ...]:
        """For a flux model, the reactions that can carry flux with every boundary closed.

        Such a cycle is limited only by its bounds, which then determine those fluxes' range.
        """
        if self._boundary_indices is None or is_traced(self.get_arrays()):
            return ()
        if self._cycle_names is None:
            labels = (self._row_labels or ())[len(self._b_ub) :]
            is_balance = np.array([label.startswith("balance of") for label in labels], bool)
            lower, upper = self.get_bounds()
            bounds = np.column_stack([np.where(lower < 0, -1.0, 0), np.where(upper > 0, 1.0, 0)])
            bounds[list(self._boundary_indices)] = 0
            cycles = Polytope(
                None, None, self._A_eq[is_balance], np.zeros(is_balance.sum()), bounds
            )
            hull = cycles.find_hull(cycles.is_sparse)
            is_cyclic = hull.unscale_variables(hull.null_space.free_mask) > 0
            self._cycle_names = tuple(map(self.get_label, np.flatnonzero(is_cyclic).tolist()))
        return self._cycle_names

    @property
    def dimension(self) -> int:
        """The dimension of the set itself. Raises `InfeasibleError` if it is empty."""
        return self.find_hull(self.is_sparse).null_space.dimension

    @property
    def has_equalities(self) -> bool:
        """Whether A_eq has rows, or concrete bounds fix a variable. Implicit ones do not count."""
        if self._A_eq is not None and self._A_eq.shape[0] > 0:
            return True
        if self._lower is None or self._upper is None or is_traced(self._lower, self._upper):
            return False
        return bool(np.any(np.asarray(self._lower) == np.asarray(self._upper)))

    def build_inequalities(self) -> tuple[Any, Any]:
        """Return dense (A, b) with A @ x <= b: the rows of A_ub, then upper, then lower bounds.

        Works on traced arrays. The shapes do not depend on tracing, so b may hold infinities.
        """
        count = self.num_variables
        matrices, rhs = [np.zeros((0, count))], [np.zeros(0)]
        if self._A_ub is not None:
            matrices.append(inputs.convert_to_dense(self._A_ub))
            rhs.append(self._b_ub)
        for sign, side in ((1.0, self._upper), (-1.0, self._lower)):
            if side is not None:
                matrices.append(sign * np.eye(count))
                rhs.append(sign * side)
        xp = get_namespace(matrices, rhs)
        return xp.concatenate(matrices), xp.concatenate(rhs)

    @property
    def is_sparse(self) -> bool:
        """Whether the polytope is large and sparse enough to be prepared without a basis."""
        matrices = [A for A in (self._A_ub, self._A_eq) if A is not None and A.shape[0]]
        minimum = _MIN_SPARSE_VARIABLES * (
            1 if self._A_eq is not None and self._A_eq.shape[0] else 4
        )
        if is_traced(self.get_arrays()) or not matrices or self.num_variables < minimum:
            return False
        row_count, entry_count = (
            sum(A.shape[0] for A in matrices),
            sum((A != 0).sum() for A in matrices),
        )
        return (
            entry_count <= _MAX_MEAN_ENTRIES * (row_count + self.num_variables)
            and row_count <= MAX_SPARSE_ROWS
        )

    def find_hull(self, is_sparse: bool = False) -> AffineHull:
        """Return the affine hull and a relative interior point. The result is cached."""
        if self._hull is None or isinstance(self._hull.null_space, SparseNullSpace) != is_sparse:
            constraints, epsilons = self.build_constraints()
            self._hull = find_reconciled_hull(
                constraints, epsilons, self._solver_tolerance, is_sparse
            )
        return self._hull

    def count_inequalities(self) -> int:
        """Return the number of rows of `build_inequalities`."""
        return sum(len(side) for side in (self._b_ub, self._lower, self._upper) if side is not None)

    def inherit_metadata(self, parts: dict[str, "Polytope"], reference: str) -> None:
        """Describe the intersection of `parts`, which has the variables of `parts[reference]`."""
        inequalities: list[str] = []
        equalities: list[str] = []
        for name, part in parts.items():
            labels, count = part._list_row_labels(), 0 if part._b_ub is None else len(part._b_ub)
            labels = [f"{label} in {name}" for label in labels]
            inequalities, equalities = inequalities + labels[:count], equalities + labels[count:]
            self._epsilons = tuple(map(max, self._epsilons, part._epsilons))
            self._solver_tolerance = max(self._solver_tolerance, part._solver_tolerance)
            self.has_large_values |= part.has_large_values
        self._row_labels = (*inequalities, *equalities)
        self._boundary_indices = parts.get(reference, self)._boundary_indices

    def _list_row_labels(self) -> list[str]:
        """Return a label for each row of A_ub, and then of A_eq."""
        sides = [(kind, b) for kind, b in (("ub", self._b_ub), ("eq", self._b_eq)) if b is not None]
        return list(
            self._row_labels or (f"A_{kind}[{i}]" for kind, b in sides for i in range(np.size(b)))
        )

    def count_box_dimensions(self) -> int | None:
        """Return the dimension if concrete bounds are the only constraints, without the hull."""
        A_ub, _, A_eq, _, lower, upper = arrays = self.get_arrays()
        if is_traced(arrays) or any(A is not None and A.shape[0] for A in (A_ub, A_eq)):
            return None
        return self.num_variables if lower is None or upper is None else int(np.sum(lower < upper))

    def get_arrays(self) -> tuple[Any, ...]:
        """Return A_ub, b_ub, A_eq, b_eq and the lower and upper bounds, each None if absent."""
        return self._A_ub, self._b_ub, self._A_eq, self._b_eq, self._lower, self._upper

    def get_bounds(self) -> tuple[Any, Any]:
        """Return the lower and upper bounds as vectors, which are infinite where absent."""
        return _fill_bounds(self._lower, self._upper, self.num_variables)

    def get_label(self, index: int) -> str:
        return self.names[index] if self.names else f"x[{index}]"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        leaves = tuple(map(_restore_dtype, self.get_arrays(), self._epsilons))
        return leaves, (
            self.num_variables,
            self.names,
            self._row_labels,
            self._solver_tolerance,
            self._boundary_indices,
        )

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> "Polytope":
        # JAX passes batched arrays and placeholders here, which the constructor would reject.
        new = object.__new__(cls)
        new._A_ub, new._b_ub, new._A_eq, new._b_eq, new._lower, new._upper = leaves
        new.num_variables, new.names, new._row_labels, new._solver_tolerance = static[:4]
        new._boundary_indices = static[4]
        new._hull = None
        return new

    def __getstate__(self) -> dict[str, Any]:
        # The cached hull consists of internal classes, which are not part of the pickle format.
        return self.__dict__ | {"_hull": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _hull=None)

    def __repr__(self) -> str:
        num_ub, num_eq = (np.shape(b)[-1] if np.ndim(b) else 0 for b in (self._b_ub, self._b_eq))
        bounds = "no bounds" if self._lower is None and self._upper is None else "bounds"
        return (
            f"Polytope({self.num_variables} variables, {num_ub} inequalities, "
            f"{num_eq} equalities, {bounds})"
        )

    def build_constraints(self) -> tuple[LinearConstraints, np.ndarray]:
        """Return every finite constraint as a labelled row, and the epsilons of its two sides."""
        if is_traced(self.get_arrays()):
            raise InputError(
                "The polytope's arrays are traced, but preparing it needs their values. "
                "Build and prepare it outside jit and vmap."
            )
        count, blocks, labels = self.num_variables, [], self._list_row_labels()
        check_size(count)
        # Arrays from `tree_unflatten` have not been validated, and may be float32.
        epsilons = np.maximum(self._epsilons, [get_epsilon(each) for each in self.get_arrays()])
        bounds = np.stack(self.get_bounds(), axis=-1)
        rows = self._A_ub, self._b_ub, self._A_eq, self._b_eq
        arrays = inputs.read_arguments(*rows, bounds, None).arrays
        for kind, start in (("ub", 0), ("eq", 2)):
            matrix, rhs = arrays[start : start + 2]
            if matrix is not None:
                row_epsilons = np.tile(epsilons[start : start + 2], (len(rhs), 1))
                is_equality = np.full(len(rhs), kind == "eq")
                blocks.append((CooMatrix.from_array(matrix), rhs, is_equality, row_epsilons))
        lower, upper = _fill_bounds(arrays[4], arrays[5], count)
        is_fixed, indices = (lower == upper) & np.isfinite(lower), np.arange(count)
        is_literal = is_narrow_interval(lower, upper, epsilons[4:].max())
        row_epsilons = np.column_stack([np.zeros(count), epsilons[4:].max() * ~is_literal])
        for kind, mask, sign, side in (
            ("upper bound", ~is_fixed, 1.0, upper),
            ("lower bound", ~is_fixed, -1.0, lower),
            ("bounds", is_fixed, 1.0, upper),
        ):
            diagonal = CooMatrix(indices, indices, np.full(count, sign), (count, count))
            parts = sign * side[mask], is_fixed[mask], row_epsilons[mask]
            blocks.append((diagonal.select_rows(mask), *parts))
            labels += [f"{kind} of {self.get_label(index)}" for index in indices[mask].tolist()]
        matrices, *vectors = zip(*blocks, strict=True)
        rhs, is_equality, row_epsilons = map(np.concatenate, vectors)
        is_finite, matrix = rhs < np.inf, CooMatrix.stack_rows(*matrices)
        check_size(count, int(is_finite.sum()))
        constraints = LinearConstraints(matrix, rhs, is_equality, np.array(labels, dtype=object))
        return constraints.select_rows(is_finite), row_epsilons[is_finite]


def _fill_bounds(lower: Any, upper: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    infinite = np.full(count, np.inf)
    return -infinite if lower is None else lower, infinite if upper is None else upper


def _restore_dtype(array: Any, epsilon: float) -> Any:
    """Return a dense leaf in the type in which it was given, if that loses no digits."""
    array = inputs.convert_to_dense(array)
    if epsilon == EPSILON or not isinstance(array, np.ndarray):
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(np.float32 if epsilon == FLOAT32_EPSILON else np.float16)
    return narrowed if np.array_equal(narrowed, array) else array
