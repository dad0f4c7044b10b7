"""Adaptation rules and cost formulas that several kernels share."""

import jax.numpy as jnp
import optax
from jax import Array

from jaxino.protocols import Observation, Target
from jaxino.utils.platforms import is_accelerator
from jaxino.utils.reductions import average_chains

_OPTIMISER = optax.sgd(2.5)
_LAUNCH_COST = 15  # one chain's share of a GPU launch


def adapt_step_size(size: Array, seen: Observation, target_rate: float, maximum: float) -> Array:
    """Descend on the log step size, with the shortfall in acceptance rate as the gradient."""
    gradient = jnp.where(seen.did_run, target_rate - seen.acceptance_rate, 0)
    change, _ = _OPTIMISER.update(gradient, _OPTIMISER.init(size))
    return jnp.clip(jnp.exp(optax.apply_updates(jnp.log(size), change)), 1e-3, maximum)


def fit_degrees_of_freedom(old: Array, whitened: Array, rate: Array, axis: str | None) -> Array:
    """Fit a Student-t whose radius varies somewhat more than the chains'. It is <= 12 + 2 d."""
    dimension, radius = len(whitened), jnp.sum(whitened**2, 0)
    variance = average_chains((radius / (average_chains(radius, axis) + 1e-12) - 1) ** 2, axis)
    # For a Student-t this relative variance is 2 / d + (1 + 2 / d) 2 / (degrees - 4).
    excess = jnp.maximum(variance - 2 / dimension, 0) / (2 + 4 / dimension)
    excess, inverse = jnp.minimum(excess + 1 / (8 + 2 * dimension), 1), 1 / (old - 4)
    return 4 + 1 / (inverse + rate * (excess - inverse))


def adapt_degrees_of_freedom(previous: Array, seen: Observation) -> Array:
    whitened = jnp.clip(seen.previous_preconditioner.whiten_position(seen.positions), -1e6, 1e6)
    return fit_degrees_of_freedom(previous, whitened, seen.learning_rate, seen.axis_name)


def estimate_launch_cost(launch_count: int) -> float:
    return _LAUNCH_COST * launch_count if is_accelerator() else 0


def estimate_joint_cost(target: Target, launch_count: int) -> float:
    """Return the cost of d normal variates, a product with the factor, and V."""
    dimension = target.domain.get_shape().dimension
    cost = 20 + target.estimate_cost() + 3.5 * dimension + dimension**2 / 40
    return cost + estimate_launch_cost(launch_count)
