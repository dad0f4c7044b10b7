"""The derivative of a log normalizer in `args`: minus the mean of V's derivative over draws.

That identity omits a boundary term, so it is refused if the domain depends on `args`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from jaxino.densities.quadratic import QuadraticPotential
from jaxino.densities.tracing import flatten_potential
from jaxino.diagnostics.inspection import DEFAULT_ESS
from jaxino.errors import InputError
from jaxino.inference.sampling import sample
from jaxino.integration.estimate import Estimate
from jaxino.runtime.arguments import read_args
from jaxino.runtime.domain_argument import split_domain
from jaxino.runtime.host import check_untraced
from jaxino.runtime.result import Result
from jaxino.storage.identity import encode_test_points
from jaxino.utils.arrays import enable_full_precision, is_traced

# A flat position and the differentiated leaves of `args`, to V: inf outside a predicate.
type Potential = Callable[[Array, list], Array]

_REMEDY = "Of these, only a first derivative in args is supported, outside jit and vmap."
_BATCH_SIZE, _MAX_TESTED_DRAWS, _MAX_ESS = 64, 2048, 100_000
_RELATIVE_CHANGES = 0.5 * 4.0 ** np.arange(-7, 1)
_MAX_POTENTIAL_RISE = 15  # where V has risen by more before it becomes infinite, it has overflowed


def _build_domain_error(cause: str) -> InputError:
    return InputError(
        f"log_normalizer cannot be differentiated in these args, because {cause}. Change variables "
        "so that the domain is fixed, or apply jax.lax.stop_gradient to those args. For a Gaussian "
        "in a box, estimate_log_probability is differentiable in the bounds."
    )


def _check_predicate(is_inside: Potential, position: Array, leaves: list) -> None:
    jaxpr = jax.make_jaxpr(is_inside)(position, leaves).jaxpr
    if any(partial_eval.dce_jaxpr(jaxpr, [True])[1][1:]):
        raise _build_domain_error("the domain depends on them")


def _check_support(evaluate: Callable, draws: Array, result: Result, leaves: list) -> None:
    """Change the leaves by growing amounts, and raise if that moves typical points outside."""
    sampler, rng = result.sampler, np.random.default_rng(0)
    near_boundary = encode_test_points(sampler)["landmarks.points"]
    draws = draws[:: -(-len(draws) // _MAX_TESTED_DRAWS)]
    points = np.concatenate([draws, sampler.target.domain.transform_to_user(near_boundary)])
    start = np.asarray(evaluate(points, leaves))
    is_typical = start <= start[: len(draws)].max() + _MAX_POTENTIAL_RISE
    scales = [
        np.where(a == 0, draws.std(0).min(), a) * rng.uniform(0.5, 1, np.shape(a)) for a in leaves
    ]
    scales = [a * rng.choice([-1, 1], a.shape) for a in scales]
    for sign in (-1, 1):
        rise = np.zeros(is_typical.sum())
        for change in sign * _RELATIVE_CHANGES:
            changed = [
                (a + change * b).astype(a.dtype) for a, b in zip(leaves, scales, strict=True)
            ]
            values = np.asarray(evaluate(points, changed))[is_typical]
            is_outside = ~np.isfinite(values)
            if is_outside.all():  # the args themselves have become invalid
                break
            if np.any(is_outside & (rise - np.median(rise) < _MAX_POTENTIAL_RISE)):
                raise _build_domain_error("the set on which V is finite depends on them")
            if is_outside.any():
                break
            rise = values - start[is_typical]


def _map_potential(potential: Potential, draws: Array, leaves: list) -> Array:
    evaluate = jax.checkpoint(lambda position: potential(position, leaves))
    return jax.lax.map(evaluate, draws, batch_size=_BATCH_SIZE)


def _estimate_gradient(
    key: Array, V: Any, x0: Any, leaves: list, build_args: Callable, options: dict
) -> list:
    contains = split_domain(options["domain"], x0).contains
    if contains is None and (V is None or isinstance(V, QuadraticPotential)):
        return [np.zeros_like(leaf) for leaf in leaves]
    result = sample(key, V, x0, args=build_args(leaves), **options)
    spec, dtype = result.sampler.position_spec, result.sampler.chains.potential.dtype
    draws = spec.ravel(result.draws, dtype).reshape(-1, spec.size)

    def evaluate(V: Any, contains: Any, position: Array, leaves: list) -> Array:
        return flatten_potential(V, contains, spec)(position, read_args(build_args(leaves)))

    potential = partial(evaluate, V, contains)
    with enable_full_precision():
        if contains is not None:
            _check_predicate(partial(evaluate, None, contains), draws[0], leaves)
        # Rounding to the working dtype may have put a draw on the boundary of V's support.
        evaluate_draws = jax.jit(partial(_map_potential, potential))
        draws = draws[np.isfinite(evaluate_draws(draws, leaves))]
        _check_support(evaluate_draws, draws, result, leaves)
        return jax.jit(jax.grad(lambda *a: evaluate_draws(*a).mean(), 1))(draws, leaves)


def attach_gradient(
    integrate: Callable[..., Estimate],
    key: Array,
    V: Any,
    x0: Any,
    args: Any,
    tolerance: float,
    options: dict,
) -> Estimate:
    """Return `integrate`'s estimate for traced `args`. `options` are those that `sample` shares."""
    all_leaves, structure = jax.tree.flatten(args)
    estimates, start_time = [], time.monotonic()

    def build_args(leaves: list) -> Any:
        given = iter(leaves)
        filled = [next(given) if is_traced(a) else a for a in all_leaves]
        return jax.tree.unflatten(structure, filled)

    @jax.custom_jvp
    def compute_value(leaves: list) -> Array:
        check_untraced("log_normalizer", _REMEDY, key, leaves)
        estimates.append(
            integrate(key, V, x0, args=build_args(leaves), tolerance=tolerance, **options)
        )
        return jnp.asarray(estimates[-1].value)

    @compute_value.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        if is_traced(key, primals):
            check_untraced("log_normalizer", _REMEDY, key, primals)
        with jax.core.eval_context():
            leaves = [np.asarray(a, jnp.result_type(a)) for a in jax.device_get(primals[0])]
            value = compute_value(leaves)
            limits = {"ess": min(max(DEFAULT_ESS, tolerance**-2), _MAX_ESS)}
            if options["max_time"] is not None:
                limits["max_time"] = max(
                    options["max_time"] - (time.monotonic() - start_time), 1e-3
                )
            gradients = _estimate_gradient(key, V, x0, leaves, build_args, options | limits)
        change = sum(jnp.vdot(a, b) for a, b in zip(gradients, tangents[0], strict=True))
        return value, -jnp.asarray(change, value.dtype)

    value = compute_value(list(filter(is_traced, all_leaves)))
    return Estimate(value, estimates[-1].stderr, estimates[-1].dimension)
