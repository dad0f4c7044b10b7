"""A polytope as dense inequalities, in rounded coordinates."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.domains.flow import Flow
from jaxino.ops.indexing import get_vector_width
from jaxino.ops.reflections import Dynamics, run_reflections
from jaxino.ops.trajectories import count_padding_rows, integrate_trajectory
from jaxino.protocols import MIN_SLACK, Domain, DomainShape, Drift, Preconditioner
from jaxino.utils.algebra import AffineTransform
from jaxino.utils.platforms import add_cpu_barrier
from jaxino.utils.pytrees import pytree_dataclass

INACTIVE_OFFSET = 1e18  # of an inequality that constrains nothing
_MAX_FACETS = 2**14  # trajectories hold a matrix of this size squared
_MAX_FIXED_SHAPE_ROWS = 64


def _round_up_count(count: int) -> int:
    """Round up to a multiple of 16, or of a sixteenth of the next power of two if that is more."""
    return count + -count % max(16, 1 << max((count - 1).bit_length() - 4, 0))


class Inequalities(NamedTuple):
    """normals @ x <= offsets, with unit rows."""

    normals: Array
    offsets: Array

    def compute_margin(self, radius: Any) -> Array:
        """Return a bound on the rounding error of each slack, for a position of norm `radius`."""
        return 2 * jnp.finfo(self.offsets.dtype).eps * (abs(self.offsets) + radius)

    def compute_slack(self, position: Array) -> Array:
        margin = 2 * self.compute_margin(len(position) ** 0.5)
        return self.offsets - margin - self.normals @ position


@pytree_dataclass
class ReflectedFlow(Flow):
    """A flow with specular reflection at `facets`.

    Attributes:
        normals: The facets' normals in whitened coordinates.
        reflection_vectors: Column j is the change in velocity per unit of normal velocity at j.
        scaled_gram_matrix, max_reflections: As in `Dynamics`.
    """

    facets: Inequalities
    normals: Array
    reflection_vectors: Array
    scaled_gram_matrix: Array
    max_reflections: Array

    def compute_reflections(self, position: Array, velocity: Array, duration: Array) -> tuple:
        # Append inequalities 0 <= 1, as many as this device's form of the loop prefers.
        added = 0, count_padding_rows(len(self.normals), self.normals.dtype)

        def pad_axes(array: Array, *widths: tuple[int, int], value: int = 0) -> Array:
            return jnp.pad(array, widths, constant_values=value) if added[1] else array

        normals, offsets = self.facets
        facets = Inequalities(pad_axes(normals, added, (0, 0)), pad_axes(offsets, added, value=1))
        normals = pad_axes(self.normals, added, (0, 0))
        dynamics = Dynamics(pad_axes(self.scaled_gram_matrix, added, added), self.max_reflections)
        if self.reference is not None:
            precision, linear_term = self.reference
            force = -precision * facets.compute_slack(self.preconditioner.mean)
            dynamics = dynamics._replace(precision=precision, force=force - normals @ linear_term)
        # The barriers keep transposes out of the products, which they would make much slower.
        start = add_cpu_barrier((facets.compute_slack(position), normals @ velocity))
        impulses, *rest = add_cpu_barrier(integrate_trajectory(dynamics, *start, duration))
        return pad_axes(self.reflection_vectors, (0, 0), added) @ impulses, *rest


@pytree_dataclass
class BilliardDrift(Drift):
    """The straight `flow`, with its final velocity. `impact_vectors` are in chains' coordinates."""

    flow: ReflectedFlow
    impact_vectors: Array

    def advance_state(self, position: Array, velocity: Array, time: Array) -> tuple:
        flow, facets = self.flow, self.flow.facets
        start = add_cpu_barrier((facets.compute_slack(position), facets.normals @ velocity))
        dynamics = Dynamics(flow.scaled_gram_matrix, flow.max_reflections)
        end = add_cpu_barrier(run_reflections(dynamics, *start, time / 2, 0 * start[0]))
        change = time * velocity - self.impact_vectors @ end.impulses
        velocity -= self.impact_vectors @ end.total_impacts
        is_complete = end.remaining_time <= 0
        velocity = jnp.where(is_complete, velocity, jnp.nan)
        position = jnp.where(is_complete & jnp.isfinite(change), position + change, position)
        return position, velocity, end.reflection_count


@pytree_dataclass
class DensePolytope(Domain):
    """The set {transform(u) : u satisfies inequalities}.

    Attributes:
        facets: The rows at which trajectories reflect. A proposal that crosses another is rejected.
        axes: Each column is a direction in u that changes one free variable of the user's.
    """

    inequalities: Inequalities
    facets: Array
    axis_rows: Array | None
    transform: AffineTransform
    axes: Array
    is_constrained, has_transform = True, True

    @classmethod
    def from_rounded(cls, rounded: Any, given_row_count: int, is_uniform: bool, dtype: Any) -> Self:
        """Pad a `RoundedPolytope`, so that similar polytopes share their compiled programs.

        If `given_row_count` is small it alone sets the numbers of rows and of facets.
        """
        shift, basis, normals, offsets, facets, axes = rounded
        offsets = np.minimum(offsets, INACTIVE_OFFSET)
        facets = np.sort(facets[np.argsort(offsets[facets])[:_MAX_FACETS]]).astype(np.int32)
        if given_row_count <= _MAX_FIXED_SHAPE_ROWS:
            row_count = facet_count = _round_up_count(max(given_row_count, len(offsets)))
        else:
            row_count = _round_up_count(len(offsets))
            facet_count = len(facets) + -len(facets) % 16
        normals = normals[np.arange(row_count) % len(normals)]
        padded: Any = np.pad(
            offsets, (0, row_count - len(offsets)), constant_values=INACTIVE_OFFSET
        )
        axis_rows = rounded.list_axis_rows() if is_uniform else None
        inequalities = Inequalities(normals.astype(dtype), padded.astype(dtype))
        parts = shift, basis, shift - shift.astype(dtype)
        transform = AffineTransform(*(part.astype(dtype) for part in parts))
        repeated: Any = np.resize(facets, facet_count)  # a repeated facet changes no trajectory
        return cls(inequalities, repeated, axis_rows, transform, axes.astype(dtype))

    def get_shape(self) -> DomainShape:
        variable_count, dimension = self.transform.basis.shape
        row_count = len(self.inequalities.offsets)
        return DomainShape(dimension, variable_count, row_count, len(self.facets))

    def contains_position(self, position: Array) -> Array:
        margin = self.inequalities.compute_margin(jnp.sqrt(jnp.sum(position**2)))
        return jnp.all(self.inequalities.normals @ position < self.inequalities.offsets - margin)

    def compute_slack(self, position: Array) -> Array:
        return self.inequalities.compute_slack(position)

    def compute_normal_velocities(self, directions: Array) -> Array:
        return directions @ self.inequalities.normals.T

    def build_flow(self, preconditioner: Preconditioner, reference: Any, limit: Array) -> Any:
        # Repeating a few facets to fill whole SIMD vectors changes no trajectory.
        count = len(self.facets)
        rows = self.facets[np.arange(count + -count % get_vector_width(count)) % count]
        facets = Inequalities(*(part[rows] for part in self.inequalities))
        normals = preconditioner.apply_transpose(facets.normals)
        vectors = 2 * normals / (jnp.sum(normals**2, 1, keepdims=True) + MIN_SLACK**1.5)
        matrices = normals, add_cpu_barrier(vectors.T), vectors @ normals.T
        return ReflectedFlow(preconditioner, reference, facets, *matrices, limit)

    def build_drift(self, preconditioner: Preconditioner, limit: Array) -> Drift:
        flow = self.build_flow(preconditioner, None, limit)
        return BilliardDrift(flow, preconditioner.apply_factor(flow.reflection_vectors))

    def build_axes(self, preconditioner: Preconditioner) -> Array:
        whitened = preconditioner.apply_inverse(self.axes)
        return self.axes / jnp.linalg.norm(whitened, axis=0, keepdims=True)

    def transform_to_user(self, points: Any) -> Any:
        return self.transform.apply(points)

    def transform_directions(self, columns: Any) -> Any:
        return self.transform.basis @ columns

    def standardize_positions(self, preconditioner: Preconditioner, positions: Array) -> Array:
        rows = preconditioner.apply_transpose(self.transform.basis)
        largest = jnp.max(jnp.abs(rows), 1, keepdims=True)
        # A fixed variable takes the first whitened coordinate, which keeps its diagnostics finite.
        rows = jnp.where(largest > 0, rows / largest, jnp.eye(1, rows.shape[1], dtype=rows.dtype))
        rows = rows / jnp.linalg.norm(rows, axis=1, keepdims=True)
        return rows @ preconditioner.whiten_position(positions)
