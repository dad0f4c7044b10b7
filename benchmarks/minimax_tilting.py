"""Botev's minimax tilting, as a peer for Gaussian box probabilities.

The ordering and the saddle point are computed in NumPy. The points are drawn by jaxino's compiled
loop, from one scrambled Sobol net, so that the comparison is between proposals and not between
NumPy and XLA.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from scipy import special

from jaxino.gaussians import sobol
from jaxino.gaussians.box import Bounds
from jaxino.gaussians.proposal import Proposal, Tilt, draw_points

UNBOUNDED = 1e15
BLOCK_SIZE = 256
MAX_NEWTON_STEPS = 100


def compute_moments(lower, upper):
    """Return the log mass, the mean and the variance of a standard normal on each interval."""
    near, far = np.maximum(lower, -upper), np.maximum(upper, -lower)
    log_tail = special.log_ndtr(-near)
    log_mass = log_tail + np.log1p(-np.exp(special.log_ndtr(-far) - log_tail))
    lower, upper = np.maximum(lower, -UNBOUNDED), np.minimum(upper, UNBOUNDED)
    first, second = (np.exp(-(x**2) / 2 - log_mass) / np.sqrt(2 * np.pi) for x in (lower, upper))
    mean = first - second
    return log_mass, mean, 1 + lower * first - upper * second - mean**2


def order_variables(covariance, lower, upper):
    """Return the Cholesky factor and the order, with the least probable interval first."""
    size = len(lower)
    factor, order = np.zeros((size, size)), np.arange(size)
    variances, means = np.diag(covariance).copy(), np.zeros(size)
    for step in range(size):
        rest = order[step:]
        sd = np.sqrt(variances[rest])
        log_mass, mean, _ = compute_moments(
            *((side[rest] - means[rest]) / sd for side in (lower, upper))
        )
        best = log_mass.argmin()
        pivot = rest[best]
        column = (covariance[pivot] - factor[:, :step] @ factor[pivot, :step]) / sd[best]
        factor[:, step], variances, means = (
            column,
            variances - column**2,
            means + column * mean[best],
        )
        order[[step, step + best]] = order[[step + best, step]]
    return np.tril(factor[order]), order


def solve_saddle_point(strict, lower, upper):
    """Return the tilting parameters, by Newton's method with step halving."""
    size, identity = len(lower), np.eye(len(lower))

    def compute_residual(unknowns):
        point, shift = unknowns[:size], unknowns[size:]
        centre = strict @ point + shift
        _, mean, variance = compute_moments(lower - centre, upper - centre)
        return np.concatenate([mean @ strict - shift, shift - point + mean]), variance

    unknowns = np.zeros(2 * size)
    residual, variance = compute_residual(unknowns)
    for _ in range(MAX_NEWTON_STEPS):
        if abs(residual).max() < 1e-3:
            break
        # The Jacobian's lower right block is diagonal, so it is eliminated.
        coupling = (variance - 1)[:, None] * strict - identity
        schur = strict.T @ (coupling + identity) - coupling.T @ (coupling / variance[:, None])
        first = np.linalg.solve(schur, residual[:size] - coupling.T @ (residual[size:] / variance))
        step = np.concatenate([first, (residual[size:] - coupling @ first) / variance])
        for fraction in 0.5 ** np.arange(20):
            trial, trial_variance = compute_residual(unknowns - fraction * step)
            if trial @ trial < residual @ residual:
                break
        unknowns, residual, variance = unknowns - fraction * step, trial, trial_variance
    return unknowns[size:]


@partial(jax.jit, static_argnames="point_count")
def average_weights(key_data, proposal, point_count):
    dimension, dtype = len(proposal.rows), proposal.rows.dtype
    block, starts = sobol.build_blocks(dimension, BLOCK_SIZE, point_count // BLOCK_SIZE)
    seeds = sobol.draw_seeds(key_data, dimension, 1)

    def sum_block(start):
        uniforms = sobol.scramble_points(block ^ start[:, None], seeds, dtype)
        return logsumexp(draw_points(proposal, uniforms[:, 0])[1])

    return logsumexp(jax.lax.map(sum_block, starts)) - jnp.log(point_count)


def estimate_log_probability(seed, covariance, lower, upper, point_count):
    lower, upper = (np.clip(side, -UNBOUNDED, UNBOUNDED) for side in (lower, upper))
    factor, order = order_variables(covariance, lower, upper)
    sd, size = np.diag(factor), len(order)
    rows, lower, upper = factor / sd[:, None], lower[order] / sd, upper[order] / sd
    shift = solve_saddle_point(np.tril(rows, -1), lower, upper)
    tilt = Tilt(shift, np.zeros((size, size)), np.ones(size))
    proposal = Proposal(rows, Bounds(lower, upper, upper - lower), np.zeros(size, bool), tilt)
    return float(average_weights(np.uint32([0, seed, 0, 0]), proposal, point_count))
