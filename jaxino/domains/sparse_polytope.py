"""A large sparse polytope, sampled in its own distinct variables.

A position has a coordinate for each group of proportional variables, and lies in the subspace of
the equalities. One matrix is the covariance of a velocity, the projection onto that subspace, and
the Gram matrix of the reflections. It comes from rounding, so warm-up learns no covariance.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxino.domains.dense_polytope import INACTIVE_OFFSET
from jaxino.domains.unconstrained import Unconstrained
from jaxino.geometry.constraints import CooMatrix
from jaxino.geometry.sparse_rounding import RoundedSparsePolytope, SparseVariables
from jaxino.ops.reflections import Dynamics, run_reflections
from jaxino.ops.trajectories import integrate_trajectory
from jaxino.protocols import DomainShape, Drift, Preconditioner, ProposalInfo
from jaxino.utils.algebra import AffineTransform
from jaxino.utils.platforms import add_cpu_barrier
from jaxino.utils.pytrees import pytree_dataclass

_ROW_MULTIPLE = 32  # whole SIMD vectors


def _pad_rows(array: Array, count: int, value: float = 0) -> Array:
    return jnp.pad(
        array, [(0, count - len(array)), *[(0, 0)] * (array.ndim - 1)], constant_values=value
    )


@pytree_dataclass
class ProjectedMetric:
    """The methods of a `Preconditioner` that trajectories use, for velocities in the subspace.

    Attributes:
        gram: Twice the correlation matrix of a velocity, padded with zeros.
        roots: The square roots of the `leverages` of a `RoundedSparsePolytope`.
    """

    gram: Array
    roots: Array

    def multiply_covariance(self, vectors: Array) -> Array:
        return (self.gram @ _pad_rows(vectors / 2, len(self.gram)))[: len(vectors)]

    def build_covariance_product(self) -> Callable[[Array], Array]:
        return Partial(type(self).multiply_covariance, self)

    def apply_inverse(self, vectors: Array) -> Array:
        return self.roots.reshape(-1, *[1] * (vectors.ndim - 1)) * vectors

    def apply_factor(self, vectors: Array) -> Array:
        return self.multiply_covariance(self.apply_inverse(vectors))


@pytree_dataclass
class ProjectedBilliard(Drift):
    """Straight motion with reflections. Each end is projected, so errors do not accumulate."""

    preconditioner: Preconditioner
    domain: "SparsePolytope"
    max_reflections: Array

    def _begin_motion(self, position: Array, velocity: Array) -> tuple[Dynamics, Array, Array]:
        domain, count, margin = self.domain, len(self.domain.gram), 2 * self.domain.compute_margin()
        widths = _pad_rows(domain.widths - 2 * margin, count, 2)
        start = _pad_rows(domain.offsets - margin - position, count, 1), _pad_rows(velocity, count)
        return Dynamics(domain.gram, self.max_reflections, widths=widths), *add_cpu_barrier(start)

    def _project_end(self, free_end: Array, impulses: Array) -> Array:
        metric = self.domain.build_metric(self.preconditioner)
        return metric.multiply_covariance(
            self.domain.leverages * free_end - 2 * impulses[: len(free_end)]
        )

    def integrate_trajectory(self, position: Array, noise: Array, duration: Array) -> Any:
        """As `Flow.integrate_trajectory`."""
        velocity = self.domain.build_metric(self.preconditioner).apply_factor(noise)
        start = self._begin_motion(position, velocity)
        impulses, remaining, count = add_cpu_barrier(integrate_trajectory(*start, duration))
        end = self._project_end(position + 2 * duration * velocity, impulses)
        info = ProposalInfo.from_trajectory(duration, remaining, count)
        return jnp.where(info.is_aborted, position, end), 0, info

    def advance_state(self, position: Array, velocity: Array, time: Array) -> tuple:
        dynamics, slack, padded = self._begin_motion(position, velocity)
        end = add_cpu_barrier(run_reflections(dynamics, slack, padded, time / 2, 0 * slack))
        moved = self._project_end(position + time * velocity, end.impulses)
        velocity = self._project_end(velocity, end.total_impacts)
        is_complete = (end.remaining_time <= 0) & jnp.isfinite(moved)
        state = jnp.where(is_complete, moved, position), jnp.where(is_complete, velocity, jnp.nan)
        return *state, end.reflection_count


@pytree_dataclass
class SparsePolytope(Unconstrained):
    """The arrays of a `RoundedSparsePolytope` in the working dtype. It has no coordinate kernel.

    Attributes:
        gram: As in `ProjectedMetric`.
        shift, coefficients: For the user's variables only. `groups` covers the slacks too.
        table_bits, equation_bits: Float64 viewed as uint32, for the host: the first five fields of
            `SparseVariables` as columns, and the values of its `equations`.
        equation_indices: The rows and the columns of those values.
    """

    gram: Any
    leverages: Any
    offsets: Any
    widths: Any
    shift: Any
    coefficients: Any
    groups: Any
    table_bits: Any
    equation_bits: Any
    equation_indices: Any
    has_transform, has_own_metric = True, True

    @classmethod
    def from_rounded(cls, rounded: RoundedSparsePolytope, variable_count: int, dtype: Any) -> Self:
        (*columns, groups, equations), correlations, leverages, *limits = rounded
        size, entries = len(leverages), CooMatrix.from_array(equations)
        gram = np.zeros((size + -size % _ROW_MULTIPLE,) * 2, dtype)
        np.multiply(correlations, 2, out=gram[:size, :size], casting="same_kind")
        offsets, widths = (
            np.minimum(limits[0], INACTIVE_OFFSET),
            np.minimum(limits[1], 2 * INACTIVE_OFFSET),
        )
        floats = leverages, offsets, widths, *(each[:variable_count] for each in columns[:2])
        bits = (
            np.ascontiguousarray(a).view(np.uint32)
            for a in (np.column_stack(columns), entries.values)
        )
        indices = np.int32([entries.rows, entries.columns])
        return cls(size, gram, *(a.astype(dtype) for a in floats), groups, *bits, indices)  # type: ignore[call-arg]

    def read_variables(self) -> SparseVariables:
        """Return the variables in float64, on the host."""
        table, values = (
            np.ascontiguousarray(a).view(np.float64) for a in (self.table_bits, self.equation_bits)
        )
        rows, columns = np.asarray(self.equation_indices)
        equations = CooMatrix(
            rows, columns, values, (rows.max(initial=-1) + 1, len(table))
        ).to_csr()
        return SparseVariables(*table.T, np.asarray(self.groups), equations)  # type: ignore[call-arg]

    def convert_to_float64(self) -> Self:
        shift, coefficients = (each[: len(self.shift)] for each in self.read_variables()[:2])
        return dataclasses.replace(
            self, shift=shift, coefficients=coefficients, groups=np.asarray(self.groups)
        )

    def build_transform(self) -> AffineTransform:
        """Return `transform_to_user` in float64, with a sparse basis."""
        exact, rows = self.convert_to_float64(), np.arange(len(self.shift))
        basis = CooMatrix(rows, exact.groups[rows], exact.coefficients, (len(rows), self.dimension))
        return AffineTransform(exact.shift, basis.to_csr())

    def build_exact_transform(self) -> Callable[[np.ndarray], np.ndarray]:
        project_rows = self.read_variables().build_projection()
        return lambda points: project_rows(points)[:, : len(self.shift)]

    def get_shape(self) -> DomainShape:
        return DomainShape(self.dimension, facet_count=self.dimension)

    def compute_margin(self) -> Array:
        """Return a float or two. The host repairs a draw that its projection moves further."""
        return jnp.finfo(self.offsets.dtype).eps * (1 + self.offsets)

    def contains_position(self, position: Array) -> Any:
        slack, margin = self.offsets - position, self.compute_margin()
        return jnp.all((slack > margin) & (slack < self.widths - margin))

    def build_metric(self, preconditioner: Preconditioner) -> Any:
        return ProjectedMetric(self.gram, jnp.sqrt(self.leverages))

    def build_flow(self, preconditioner: Preconditioner, reference: Any, limit: Array) -> Any:
        """`reference` must be None."""
        return ProjectedBilliard(preconditioner, self, limit)

    def build_drift(self, preconditioner: Preconditioner, limit: Array) -> Drift:
        return ProjectedBilliard(preconditioner, self, limit)

    def get_coupled_mask(self) -> None:
        return None

    def transform_to_user(self, points: Any) -> Any:
        shape, groups = (1,) * (points.ndim - 1) + (-1,), self.groups[: len(self.shift)]
        return self.shift.reshape(shape) + self.coefficients.reshape(shape) * points[..., groups]

    def transform_directions(self, columns: Any) -> Any:
        return self.coefficients[:, None] * columns[self.groups[: len(self.shift)]]

    def standardize_positions(self, preconditioner: Preconditioner, positions: Array) -> Array:
        # A fixed variable is in the first group, which keeps its diagnostics finite.
        return Unconstrained.standardize_positions(self, preconditioner, positions)[
            self.groups[: len(self.shift)]
        ]
