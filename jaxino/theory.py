"""The parameters of Kook and Vempala's analysis, and their way of handling a failed step.

The analysis fixes how the parameters grow and not their constants, which are arguments here. They
are devices of a proof: `sample` needs none of this.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxino.errors import InputError
from jaxino.paper import InAndOutChain, LiftedState
from jaxino.runtime.arguments import read_count, read_key, read_positive


def _read_finite(value: Any, name: str, below: float = math.inf) -> float:
    value = read_positive(value, name)
    if not value < below:
        raise InputError(f"{name} must be below {below:g}, not {value!r}.")
    return value


def ground_radius(dimension: int, smoothness: float) -> float:
    """The radius r of a ball in the ground set {V - min V <= 10 d}, if Hess V <= smoothness I.

    >>> ground_radius(5, 1.0)
    10.0
    """
    dimension = read_count(dimension, "dimension")
    return math.sqrt(20 * dimension / _read_finite(smoothness, "smoothness"))


def rescale(V: Callable[..., Any], radius: float) -> Callable[..., Any]:
    """V, or a domain, as a function of x / radius.

    The analysis asks for a unit ball in the ground set, which dividing by its inner radius gives.
    """
    radius = _read_finite(radius, "radius")
    return lambda scaled, *args: V(jax.tree.map(lambda a: radius * a, scaled), *args)


def lifted_covariance_bound(dimension: int, covariance_norm: float) -> float:
    """L + (d + 1) / d^2, which bounds the norm of the covariance of (x, t) if L is that of x.

    The second term bounds Var t = (Var V + 1) / d^2, since Var V <= d for a logconcave density.
    """
    dimension = read_count(dimension, "dimension")
    return _read_finite(covariance_norm, "covariance_norm") + (dimension + 1) / dimension**2


def _compute_failure_scale(num_steps: float, warmness: float, failure_probability: float) -> float:
    """S = 16 k M / eta."""
    if _read_finite(warmness, "warmness") < 1:
        raise InputError(f"warmness bounds a ratio of densities, so is at least 1, not {warmness}.")
    probability = _read_finite(failure_probability, "failure_probability", 1)
    return 16 * _read_finite(num_steps, "num_steps") * float(warmness) / probability


def step_size(
    dimension: int,
    num_steps: int,
    *,
    warmness: float = 2.0,
    failure_probability: float = 0.01,
    constant: float = 0.1,
) -> float:
    """h = constant / (d^2 log S), where S = 16 num_steps warmness / failure_probability.

    The default constant is that for a truncated Gaussian. The lifted chain's is smaller.
    """
    scale = _compute_failure_scale(num_steps, warmness, failure_probability)
    dimension = read_count(dimension, "dimension")
    return _read_finite(constant, "constant") / (dimension**2 * math.log(scale))


def max_trials(
    num_steps: int,
    *,
    warmness: float = 2.0,
    failure_probability: float = 0.01,
    constant: float = 1.0,
    log_power: float = 1.0,
) -> int:
    """N = constant S^2 (log S)^log_power: the maximum at which a whole run is unlikely to fail."""
    scale = _compute_failure_scale(num_steps, warmness, failure_probability)
    logarithms = math.log(scale) ** _read_finite(log_power, "log_power")
    return math.ceil(_read_finite(constant, "constant") * scale**2 * logarithms)


def num_steps(
    dimension: int,
    covariance_norm: float,
    *,
    accuracy: float = 0.01,
    warmness: float = 2.0,
    failure_probability: float = 0.01,
    constant: float = 1.0,
    step_constant: float = 0.1,
) -> int:
    """The steps k from a warm start to a chi-squared divergence of `accuracy`.

    k = constant P log(warmness / accuracy) / h. P is `lifted_covariance_bound` times log(d + 1),
    which bounds the lift's Poincare constant up to a factor. h is `step_size` for those k steps.

    Args:
        covariance_norm: L, the largest eigenvalue of the covariance of the rescaled target.

    >>> steps = num_steps(10, 1 / 200)
    >>> steps, float(f"{step_size(10, steps):.1g}"), float(f"{max_trials(steps):.1g}")
    (26683, 5e-05, 1e+17)
    """
    poincare = lifted_covariance_bound(dimension, covariance_norm) * math.log(dimension + 1)
    size = partial(step_size, warmness=warmness, failure_probability=failure_probability)
    decay = math.log(_read_finite(warmness, "warmness") / _read_finite(accuracy, "accuracy", 1))
    time, steps = _read_finite(constant, "constant") * poincare * decay, 1
    for _ in range(50):  # h depends on k only through a logarithm, so this converges quickly
        steps = math.ceil(time / size(dimension, steps, constant=step_constant))
    return steps


class RestartInfo(NamedTuple):
    """For each chain: did a run finish, the runs that it began, and the trials in all of them."""

    finished: Array
    runs: Array
    trials: Array


def run_with_restarts(
    rng_key: Array,
    chain: InAndOutChain,
    draw_starts: Callable[[Array], LiftedState],
    num_steps: int,
    *,
    max_runs: int = 100,
) -> tuple[LiftedState, RestartInfo]:
    """Run as the papers do: discard a run in which any step reaches `max_trials`, and restart.

    The result is conditioned on never failing, so it is biased unless failures are rare, whereas
    `chain.run` rejects such a step and is exact. The function is pure, and can be traced.

    Args:
        rng_key: A JAX key.
        chain: From `jaxino.in_and_out`.
        draw_starts: A pure function from a key to a batch of warm starts, lifted by `chain.init`.
        num_steps: The length of a run. The batch runs in step, so a failed run takes them all too.
        max_runs: A chain that has failed this many runs ends as NaN.
    """
    max_runs = read_count(max_runs, "max_runs")
    rng_key = jax.random.wrap_key_data(read_key(rng_key)[:2], impl="threefry2x32")

    def attempt_run(carry: tuple[Array, LiftedState, RestartInfo]) -> Any:
        index, kept, (finished, runs, trials) = carry
        start_key, run_key = jax.random.split(jax.random.fold_in(rng_key, index))
        ends, info = chain.run(run_key, draw_starts(start_key), num_steps)
        passed = ~finished & (info.capped == 0) & jnp.isfinite(ends.potential)
        kept = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(passed, new, old), ends, kept)
        trials += jnp.where(finished, 0, info.trials)
        return index + 1, kept, RestartInfo(finished | passed, runs + ~finished, trials)

    shapes = jax.eval_shape(draw_starts, rng_key)
    if not isinstance(shapes, LiftedState) or shapes.potential.ndim != 1:
        raise InputError("draw_starts must return a batch of states, as jax.vmap(chain.init) does.")
    unknown = jax.tree.map(lambda a: jnp.full(a.shape, jnp.nan, a.dtype), shapes)
    zeros = jnp.zeros(shapes.potential.shape, jnp.int32)
    return jax.lax.while_loop(
        lambda carry: (carry[0] < max_runs) & ~carry[2].finished.all(),
        attempt_run,
        (jnp.int32(0), unknown, RestartInfo(zeros.astype(bool), zeros, zeros)),
    )[1:]
