"""Give a Gaussian in a box the sequential conditional kernel, where that saves time."""

from typing import Any

import jax
import numpy as np

from jaxino.gaussians.box import MAX_DIMENSION, standardize_covariance
from jaxino.gaussians.estimator import estimate_box
from jaxino.kernels.sequential_conditional import (
    BoxGaussianDensity,
    ChainProposal,
    estimate_proposal_cost,
)
from jaxino.runtime.boxes import convert_to_box
from jaxino.runtime.problem import Problem
from jaxino.utils.platforms import is_accelerator

COMPILATION_COST = 1e10  # of fitting the proposal and compiling it, beyond that of reflective HMC
_PILOT_SIZE = 2**12
_MIN_EFFICIENCY = 0.5
_MAX_ROUNDING_ERROR = 1e-3  # in the log of a weight, and in a position in standard deviations


def fit_chain_proposal(problem: Problem) -> ChainProposal | None:
    """Return None unless the problem is a Gaussian in a box, and the proposal is close to it."""
    converted = convert_to_box(problem.form, problem.rounded, problem.polytope, is_square=True)
    if converted is None:
        return None
    (matrix, box, rows), dtype = converted, problem.start.dtype
    covariance = standardize_covariance(matrix)
    with jax.enable_x64():  # The key is fixed, since the pilot only decides whether to go on.
        pilot = estimate_box(np.zeros(4, np.uint32), covariance, box, _PILOT_SIZE)
        estimate = jax.device_get(pilot)
    (order, factor, *_), proposal = estimate.ordering, estimate.proposal
    if not estimate.efficiency > _MIN_EFFICIENCY or proposal.is_folded.any():
        return None
    shift, basis = problem.rounded[:2]  # type: ignore[index]
    offsets = np.column_stack([rows @ shift - box.mean, rows @ basis]) / covariance.scale[:, None]
    origin, inverse = np.split(np.linalg.solve(factor, offsets[order]), [1], 1)
    origin, forward = origin[:, 0], np.linalg.inv(inverse)
    magnitudes = (abs(forward) @ (abs(origin) + 1)).max(), np.linalg.norm(origin**2)
    if max(magnitudes) * np.finfo(dtype).eps > _MAX_ROUNDING_ERROR:
        return None
    arrays: Any = proposal.rows, np.stack(proposal.bounds), *proposal.tilt, origin, forward, inverse
    return ChainProposal(*(array.astype(dtype) for array in arrays))


def attach_box_proposal(problem: Problem, ess: float) -> Problem:
    """Return the problem with the proposal in its density, or else unchanged."""
    if problem.config.method == "lifted" or not _saves_time(problem, ess):
        return problem
    if (proposal := fit_chain_proposal(problem)) is None:
        return problem
    density = BoxGaussianDensity(problem.target.density.get_quadratic_form(), proposal)
    return problem._replace(target=problem.target._replace(density=density))


def _saves_time(problem: Problem, ess: float) -> bool:
    """Compare the proposal's cost with that of a trajectory's reflections, on a CPU."""
    form = (
        None
        if problem.form is None or problem.rounded is None
        else problem.target.density.get_quadratic_form()
    )
    dimension, _, _, facet_count = problem.target.domain.get_shape()
    if form is None or dimension > MAX_DIMENSION or is_accelerator():
        return False
    # In rounded coordinates the Hessians of V and of the barrier sum to about the identity. The
    # norm of the barrier's part, times sqrt(d), is about the number of reflections in a trajectory.
    barrier = np.eye(dimension) - form.precision_factor.T @ form.precision_factor
    reflection_cost = np.sqrt(dimension * np.sum(barrier**2)) * 0.8 * facet_count
    step_count = 140 * dimension + 1.2 * ess  # of warm-up, and of sampling
    saving = reflection_cost - 2 * estimate_proposal_cost(dimension)
    return bool(saving * step_count > COMPILATION_COST)
