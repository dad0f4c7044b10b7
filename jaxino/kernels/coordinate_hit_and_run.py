"""Coordinate hit-and-run: a uniform point of the chord along one direction at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxino.kernels.coordinate_metropolis import CoordinateDiffusion, CoordinateMetropolis
from jaxino.protocols import Domain, LiftedPoint, ProposalInfo, Target
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.streams import RandomStream


@pytree_dataclass
class ChordDiffusion(CoordinateDiffusion):
    """The chord is clipped to an interval one direction long, at a uniform offset from the point.

    Two points are equally likely to share an interval whichever is the start, so the proposal is
    symmetric. The cache holds the slacks, and `normal_velocities` their rates of decrease.
    """

    domain: Domain
    normal_velocities: Array

    def init_point(self, position: Array, level_slack: Array) -> LiftedPoint:
        return LiftedPoint(position, level_slack, self.domain.compute_slack(position))

    def draw_proposal_noise(self, stream: RandomStream) -> Any:
        return stream.draw_uniform(0), stream.draw_uniform(1)

    def propose_point(self, point: LiftedPoint, step: Array, noise: Any, half_steps: int) -> Any:
        (offset, fraction), index = noise, step % len(self.directions)
        velocities = self.normal_velocities[index]
        forward, backward = self.domain.compute_chord(point.cache, velocities)
        forward = jnp.maximum(forward, 1 / offset)
        backward = jnp.maximum(backward, 1 / (1 - offset))
        length = fraction / forward - (1 - fraction) / backward
        position, slack = point.position + length * self.directions[index], point.cache
        return LiftedPoint(position, point.level_slack, slack - length * velocities), ProposalInfo()


class CoordinateHitAndRun(CoordinateMetropolis):
    stays_in_domain = True

    def build_step(self, target: Target, preconditioner: Any, parameters: Any) -> Any:
        directions = 4 * super().build_step(target, preconditioner, parameters).directions
        domain = target.domain
        return ChordDiffusion(directions, domain, domain.compute_normal_velocities(directions))

    def estimate_cost(self, target: Target, parameters: Any) -> float:
        dimension, _, row_count, _ = target.domain.get_shape()
        # The second term is a step's share of the slacks at both ends of a sequence.
        return super().estimate_cost(target, parameters) + row_count * (0.6 + dimension / 100)
