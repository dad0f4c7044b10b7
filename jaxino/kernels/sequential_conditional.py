"""Independence Metropolis steps for a Gaussian in a box, from a sequential proposal."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxino.densities.quadratic import QuadraticDensity
from jaxino.gaussians.box import Bounds
from jaxino.gaussians.proposal import Proposal, Tilt, compute_log_density, draw_points
from jaxino.kernels.reflective_hmc import ReflectiveParameters
from jaxino.kernels.tuning import estimate_joint_cost
from jaxino.protocols import Diffusion, Kernel, LiftedPoint, Observation, ProposalInfo, Target
from jaxino.utils.platforms import add_cpu_barrier
from jaxino.utils.pytrees import pytree_dataclass
from jaxino.utils.streams import RandomStream


def estimate_proposal_cost(dimension: int) -> float:
    """Return the cost of a draw and of two densities: special functions and six products."""
    return dimension * (30 + 6 * dimension / 40)


class ChainProposal(NamedTuple):
    """A `Proposal` without folded rows, and the map z = `origin` + `inverse` @ position.

    Attributes:
        bounds: The three arrays of `Bounds`, stacked.
        matrix: The inverse of `inverse`.
    """

    rows: Array
    bounds: Array
    shift: Array
    slopes: Array
    scale: Array
    origin: Array
    matrix: Array
    inverse: Array

    def build_proposal(self) -> Proposal:
        tilt = Tilt(self.shift, self.slopes, self.scale)
        return Proposal(self.rows, Bounds(*self.bounds), jnp.zeros(len(self.rows), bool), tilt)


@pytree_dataclass
class BoxGaussianDensity(QuadraticDensity):
    """A Gaussian, with a proposal that was fitted to it and to the box that is its domain."""

    proposal: ChainProposal


@pytree_dataclass
class IndependenceDiffusion(Diffusion):
    """Each proposal is a new draw from the reference exp(-R). The cache holds R."""

    proposal: ChainProposal
    launch_count = 16

    def _compute_reference(self, whitened: Array) -> Array:
        return -compute_log_density(self.proposal.build_proposal(), whitened)

    def init_point(self, position: Array, level_slack: Array) -> LiftedPoint:
        whitened = self.proposal.origin + self.proposal.inverse @ position
        return LiftedPoint(position, level_slack, self._compute_reference(whitened))

    def draw_proposal_noise(self, stream: RandomStream) -> Array:
        uniforms = add_cpu_barrier(stream.draw_uniform(0, len(self.proposal.rows)))
        return draw_points(self.proposal.build_proposal(), uniforms)[0]

    def propose_point(self, point: LiftedPoint, auxiliary: Any, noise: Any, half_steps: int) -> Any:
        position = self.proposal.matrix @ (noise - self.proposal.origin)
        reference = self._compute_reference(noise)
        level_slack = point.level_slack + (reference - point.cache)
        return LiftedPoint(position, level_slack, reference), ProposalInfo()


class SequentialConditional(Kernel):
    """It has nothing to tune. Its parameters are those of the kernel that it replaces, unused."""

    max_trials = 1
    uses_quadratic_form = True

    @staticmethod
    def is_applicable(target: Target) -> bool:
        return isinstance(target.density, BoxGaussianDensity)

    def init_parameters(self, target: Target, position: Array) -> ReflectiveParameters:
        one = jnp.ones((), position.dtype)
        return ReflectiveParameters(one, jnp.int32(0), degrees_of_freedom=one)

    def build_step(self, target: Any, preconditioner: Any, parameters: Any) -> Diffusion:
        return IndependenceDiffusion(target.density.proposal)

    def adapt_parameters(self, target: Target, parameters: Any, observation: Observation) -> Any:
        return parameters

    def estimate_cost(self, target: Target, parameters: Any) -> float:
        dimension, _, row_count, _ = target.domain.get_shape()
        cost = estimate_proposal_cost(dimension) + row_count * dimension / 40
        return estimate_joint_cost(target, IndependenceDiffusion.launch_count) + cost
