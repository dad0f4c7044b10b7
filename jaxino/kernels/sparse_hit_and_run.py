"""Coordinate hit-and-run for a uniform target whose axes each meet few inequalities."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxino.kernels.coordinate_hit_and_run import ChordDiffusion, CoordinateHitAndRun
from jaxino.kernels.tuning import estimate_launch_cost
from jaxino.ops.indexing import UNCHECKED
from jaxino.protocols import LiftedPoint, ProposalInfo, Target
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.streams import RandomStream


@pytree_dataclass
class SparseChordDiffusion(ChordDiffusion):
    """A uniform point of the whole chord. A step reads only the inequalities of its axis.

    The cache holds the slacks, and then the displacement along each axis, which `get_position`
    applies. Row j of `rows` indexes the cache, and ends with the displacement along axis j.
    """

    rows: Array
    has_scatter = True

    def init_point(self, position: Array, level_slack: Array) -> LiftedPoint:
        cache = jnp.concatenate([self.domain.compute_slack(position), jnp.zeros_like(position)])
        return LiftedPoint(position, level_slack, cache)

    def get_position(self, point: LiftedPoint) -> Array:
        return point.position + self.directions.T @ point.cache[-len(self.directions) :]

    def draw_proposal_noise(self, stream: RandomStream) -> Array:
        return stream.draw_uniform(0)

    def propose_point(self, point: LiftedPoint, step: Array, noise: Any, half_steps: int) -> Any:
        index = step % len(self.directions)
        rows, velocities = self.rows[index], self.normal_velocities[index]
        slack = point.cache.at[rows[:-1]].get(**UNCHECKED)
        forward, backward = self.domain.compute_chord(slack, velocities[:-1])
        length = noise / forward - (1 - noise) / backward
        cache = point.cache.at[rows].add(-length * velocities, **UNCHECKED)
        return point._replace(cache=cache), ProposalInfo()


class SparseCoordinateHitAndRun(CoordinateHitAndRun):
    @staticmethod
    def is_applicable(target: Target) -> bool:
        return target.density.is_uniform and target.domain.axis_rows is not None

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Any:
        domain: Any = target.domain
        directions, rows = domain.build_axes(preconditioner).T, domain.axis_rows
        velocities = jnp.take_along_axis(domain.compute_normal_velocities(directions), rows, 1)
        velocities = jnp.pad(velocities, ((0, 0), (0, 1)), constant_values=-1)
        own = domain.get_shape().row_count + jnp.arange(len(directions), dtype=rows.dtype)
        return SparseChordDiffusion(directions, domain, velocities, jnp.column_stack([rows, own]))

    def estimate_cost(self, target: Target, parameters: Any) -> float:
        rows: Any = target.domain.axis_rows
        return 8 + rows.shape[1] + estimate_launch_cost(SparseChordDiffusion.launch_count)
