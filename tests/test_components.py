"""A kernel that is defined here, outside the package, samples through `select_components`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino.kernels.tuning import adapt_step_size, estimate_joint_cost
from jaxino.protocols import Diffusion, Kernel, ProposalInfo
from jaxino.runtime.components import JOINT_KERNELS, StaticConfig, select_components
from jaxino.utils.pytrees import pytree_dataclass

INITIAL_STEP_SIZE = 0.01


class WalkParameters(NamedTuple):
    step_size: jax.Array


@pytree_dataclass
class WalkDiffusion(Diffusion):
    """A symmetric Gaussian step, which is reversible for a flat reference."""

    preconditioner: object
    step_size: jax.Array

    def draw_proposal_noise(self, stream):
        return stream.draw_normal(0, len(self.preconditioner.mean))

    def propose_point(self, point, auxiliary, noise, half_steps):
        change = self.step_size * (half_steps / 2) ** 0.5 * self.preconditioner.apply_factor(noise)
        return point._replace(position=point.position + change), ProposalInfo()


class RandomWalk(Kernel):
    is_exclusive = True  # so that it alone makes the draws

    def init_parameters(self, target, position):
        return WalkParameters(jnp.array(INITIAL_STEP_SIZE, position.dtype))

    def build_step(self, target, preconditioner, parameters):
        return WalkDiffusion(preconditioner, parameters.step_size)

    def adapt_parameters(self, target, parameters, observation):
        return WalkParameters(adapt_step_size(parameters.step_size, observation, 0.3, maximum=8))

    def estimate_cost(self, target, parameters):
        return estimate_joint_cost(target, launch_count=2)


@pytest.mark.parametrize(
    ("problem", "mean", "sd"),
    [
        ({"V": lambda x: jnp.abs(x - 3).sum(), "x0": np.zeros(2)}, 3, 2**0.5),
        ({"domain": jaxino.Polytope([1, 1], 1, bounds=(0, None))}, 1 / 3, 18**-0.5),
    ],
    ids=["unconstrained", "polytope"],
)
def test_a_new_kernel_needs_only_a_row_in_the_table(monkeypatch, problem, mean, sd):
    kernel = RandomWalk()
    monkeypatch.setitem(JOINT_KERNELS, "random_walk", [(lambda target: True, [kernel])])
    result = jaxino.sample(jax.random.key(0), **problem, method="random_walk", progress=False)

    sampler = result.sampler
    composition, _ = select_components(sampler.target, StaticConfig("random_walk"))
    assert composition.kernels[1] is kernel
    assert sampler.parameters.block_counts[0] == 0 < sampler.parameters.block_counts[1]
    assert sampler.parameters.kernels[1].step_size > 20 * INITIAL_STEP_SIZE
    assert np.all(np.abs(result.mean - mean) < 4 * result.mcse)
    variances = ((result.draws - mean) ** 2).mean(1)  # one for each independent chain
    assert np.all(np.abs(variances.mean(0) - sd**2) < 4 * variances.std(0) / len(variances) ** 0.5)
