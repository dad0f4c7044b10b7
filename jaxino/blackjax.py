"""BlackJAX algorithms: untuned In-and-Out, which SMC can use too, and jaxino's tuned kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax import GenerateSamplingAPI
from blackjax.base import SamplingAlgorithm
from jax import Array

from jaxino import paper
from jaxino.densities.tracing import flatten_potential
from jaxino.errors import InputError, Status
from jaxino.inference.warmup import warm_up
from jaxino.kernels.composition import EnsembleState, RunInputs, StepCounters, run_cycles
from jaxino.kernels.lifted import LiftedDiffusion
from jaxino.runtime.arguments import read_count, read_key, read_positive
from jaxino.runtime.components import select_components
from jaxino.utils.arrays import convert_to_arrays, enable_full_precision, is_traced
from jaxino.utils.batching import get_batch_maximum
from jaxino.utils.derivatives import forbid_derivative
from jaxino.utils.pytrees import PositionSpec, get_working_dtype

__all__ = ["InAndOutState", "TunedState", "in_and_out", "run_adaptation"]

type LogDensity = Callable[..., Any]


class InAndOutState(NamedTuple):
    """A chain's position, and the log density there."""

    position: Any
    logdensity: Array


def _build_potential(logdensity_fn: LogDensity, spec: PositionSpec) -> Callable[[Array], Array]:
    flat_logdensity = flatten_potential(logdensity_fn, None, spec)
    return lambda flat: -flat_logdensity(flat, ())


def _compute_factor(covariance: Any, dimension: int, dtype: Any) -> Array | None:
    """A square root of the covariance, which may be given by its diagonal."""
    if covariance is None:
        return None
    covariance = jnp.asarray(covariance, dtype)
    if covariance.shape not in ((dimension,), (dimension, dimension)):
        raise InputError(
            f"covariance must have shape ({dimension},) or ({dimension}, {dimension}), like the "
            f"flattened position, not {covariance.shape}."
        )
    is_diagonal = covariance.ndim == 1
    factor = jnp.diag(jnp.sqrt(covariance)) if is_diagonal else jnp.linalg.cholesky(covariance)
    if not is_traced(factor) and not (np.diag(factor) > 0).all():
        raise InputError("covariance must be positive definite. Add a little to its diagonal.")
    return factor


@enable_full_precision()
def init(position: Any, logdensity_fn: LogDensity) -> InAndOutState:
    """The state at `position`. Under tracing, one at which the log density is -inf becomes NaN.

    One at which it is NaN is kept as it is. Tempering makes those, as 0 * -inf, out of particles
    that the likelihood rules out, and they must reach the next reweighting unchanged.
    """
    position = convert_to_arrays(position, "The position")
    spec = PositionSpec.from_position(position)
    flat = jnp.asarray(spec.ravel(position, get_working_dtype(position)))
    potential = _build_potential(logdensity_fn, spec)(flat)
    if not is_traced(potential) and not np.isfinite(np.asarray(potential)):
        raise InputError(f"The log density is {-potential} at the start. Start in its domain.")
    return InAndOutState(spec.unravel(jnp.where(jnp.isinf(potential), jnp.nan, flat)), -potential)


def build_kernel(max_trials: int = 1) -> Callable[..., tuple[InAndOutState, paper.LiftedInfo]]:
    """Make `kernel(rng_key, state, logdensity_fn, step_size, covariance=None)`."""
    max_trials = read_count(max_trials, "max_trials")

    @enable_full_precision()
    def kernel(
        rng_key: Array,
        state: InAndOutState,
        logdensity_fn: LogDensity,
        step_size: Any,
        covariance: Any = None,
    ) -> tuple[InAndOutState, paper.LiftedInfo]:
        spec, dtype = PositionSpec.from_position(state.position), state.logdensity.dtype
        step_size = step_size if is_traced(step_size) else read_positive(step_size, "step_size")
        key_data, step_size = read_key(rng_key), jnp.asarray(step_size, dtype)
        factor = _compute_factor(covariance, spec.size, dtype)
        diffusion = LiftedDiffusion(step_size, spec.size, is_lifted=False, factor=factor)
        # The level is redrawn for each step and fixed through it. So `init` needs no key, and the
        # step size depends on the scale of the position alone.
        level_slack = paper.open_stream(key_data, 1, dtype).fork_stream(1).draw_exponential(0)
        flat = jnp.asarray(spec.ravel(state.position, dtype))
        start = paper.LiftedState(flat[None], -state.logdensity[None], level_slack)
        potential = _build_potential(logdensity_fn, spec)
        batch = paper.run_untuned_chains(diffusion, potential, key_data, start, 1, max_trials)
        end, info = jax.tree.map(lambda a: a[0], batch)
        # A chain with an invalid proposal must not be mistaken for one that is sampling.
        is_valid = (step_size > 0) & (factor is None or jnp.all(jnp.diag(factor) > 0))
        position = spec.unravel(jnp.where(is_valid, end.position, jnp.nan))
        return forbid_derivative(InAndOutState(position, -end.potential), end), info

    return kernel


def as_top_level_api(
    logdensity_fn: LogDensity, step_size: Any, covariance: Any = None, *, max_trials: int = 1
) -> SamplingAlgorithm:
    """In-and-Out on the slice {x : logdensity_fn(x) >= level}, with a new level for each step.

    Args:
        logdensity_fn: A pure-JAX log density, which is -inf or NaN outside its domain.
        step_size: Each half-step is Gaussian, with covariance `step_size * covariance`.
        covariance: A matrix or its diagonal, for the flattened position. The default is identity.
        max_trials: The maximum trials of the backward step, after which it rejects.
    """
    if not callable(logdensity_fn):
        raise InputError(f"logdensity_fn must be a function, not {type(logdensity_fn).__name__}.")
    if not is_traced(step_size):
        step_size = read_positive(step_size, "step_size")
    kernel = build_kernel(max_trials)

    def init_fn(position: Any, rng_key: Array | None = None) -> InAndOutState:
        position, logdensity = init(position, logdensity_fn)
        dimension = PositionSpec.from_position(position).size
        _compute_factor(covariance, dimension, logdensity.dtype)
        position = jax.tree.map(lambda a: jnp.where(jnp.isnan(logdensity), jnp.nan, a), position)
        return InAndOutState(position, logdensity)

    def step_fn(rng_key: Array, state: InAndOutState) -> tuple[InAndOutState, paper.LiftedInfo]:
        return kernel(rng_key, state, logdensity_fn, step_size, covariance)

    return SamplingAlgorithm(init_fn, step_fn)


in_and_out = GenerateSamplingAPI(as_top_level_api, init, build_kernel)
in_and_out.__doc__ = as_top_level_api.__doc__


class TunedState(NamedTuple):
    """A chain's position, the log density there, and its cycles and kernel steps so far."""

    position: Any
    logdensity: Array
    counters: StepCounters


def run_adaptation(
    rng_key: Array, logdensity_fn: LogDensity, position: Any, **options: Any
) -> tuple[TunedState, SamplingAlgorithm]:
    """Warm up as `jaxino.sample` does. Return a batch of stationary states, and the algorithm.

    Map the algorithm's `step` over the states with `jax.vmap`. It also returns a `KernelInfo`.

    Args:
        rng_key: A JAX key.
        logdensity_fn: A pure-JAX log density, which is -inf or NaN outside its domain.
        position: One point at which it is finite.
        options: `chains`, `method`, `num_steps`, `max_time`, `progress` or `check_convexity`, as
            for `warm_up`. With `num_steps` this is a pure function, and a failure gives NaN.
    """
    if not callable(logdensity_fn):
        raise InputError(f"logdensity_fn must be a function, not {type(logdensity_fn).__name__}.")
    if options.get("domain") is not None or options.get("method") == "lifted":
        raise InputError(
            'run_adaptation takes no domain and no method="lifted". Return -inf outside the '
            "domain, or use jaxino.warm_up and Sampler.run."
        )
    sampler = warm_up(rng_key, lambda *a: -logdensity_fn(*a), position, **options)
    target, spec, dtype = sampler.target, sampler.position_spec, sampler.chains.potential.dtype
    composition = select_components(target, sampler.config).composition

    def build_state(flat: Array, potential: Array, counters: StepCounters) -> TunedState:
        is_valid = (sampler.status == Status.OK) & jnp.isfinite(potential)
        return TunedState(spec.unravel(jnp.where(is_valid, flat, jnp.nan)), -potential, counters)

    @enable_full_precision()
    def init_fn(position: Any, rng_key: Array | None = None) -> TunedState:
        flat = jnp.asarray(spec.ravel(convert_to_arrays(position, "The position"), dtype))
        return build_state(flat, target.compute_potential(flat), sampler.counters)

    def step_fn(rng_key: Array, state: TunedState) -> tuple[TunedState, Any]:
        flat, potential = jnp.asarray(spec.ravel(state.position, dtype)), -state.logdensity[None]
        chain = EnsembleState(flat[:, None], potential, 0 * potential, jnp.zeros(1, jnp.uint32))
        # Chains that share their counters share the lengths of their loops.
        counters = jax.tree.map(get_batch_maximum, state.counters)
        inputs = jax.tree.map(
            jnp.asarray, RunInputs(target, sampler.parameters, counters, read_key(rng_key))
        )
        counters, _, result = run_cycles(inputs, 1, 1, chain, composition, 1)
        end, info = jax.tree.map(lambda a: a[..., 0], result[:2])
        return forbid_derivative(build_state(end.position, end.potential, counters), end), info

    build_states = jax.jit(jax.vmap(build_state, (1, 0, None)))
    return build_states(*sampler.chains[:2], sampler.counters), SamplingAlgorithm(init_fn, step_fn)
