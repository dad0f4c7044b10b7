"""The chain of Kook and Vempala's papers, with no tuning and no preconditioner."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.errors import InputError
from jaxino.kernels.in_and_out import ChainState, run_steps
from jaxino.kernels.lifted import LiftedDiffusion
from jaxino.protocols import LiftedPoint, Target
from jaxino.runtime.arguments import read_args, read_count, read_key, read_positive
from jaxino.runtime.domain_argument import intersect_predicates, split_domain
from jaxino.runtime.problem import build_target
from jaxino.utils.arrays import convert_to_arrays, enable_full_precision, is_traced
from jaxino.utils.derivatives import call_without_derivative
from jaxino.utils.pytrees import PositionSpec, get_working_dtype
from jaxino.utils.streams import RandomStream


class LiftedState(NamedTuple):
    """The position x, V(x), and d t - V(x) >= 0, from which t = (potential + headroom) / d."""

    position: Any
    potential: Array
    headroom: Array


class LiftedInfo(NamedTuple):
    """Counts of trials, of steps that rejected at `max_trials`, and of NaN values of V."""

    trials: Array
    capped: Array
    nans: Array


@dataclasses.dataclass(frozen=True)
class InAndOutChain:
    """Pure functions for one chain (`init`, `step`) and for a batch (`run`)."""

    V: Callable[..., Any] | None
    step_size: Any
    max_trials: int
    contains: Callable[..., Any] | None
    args: tuple

    def _build_target(self, position: Any) -> tuple[Target, PositionSpec, Any]:
        spec, dtype = PositionSpec.from_position(position), get_working_dtype(position)
        return build_target(self.V, self.contains, spec, dtype, self.args), spec, dtype

    def init(self, position: Any, rng_key: Array | None = None) -> LiftedState:
        """Lift a start: t = (V(x) + Exp(1)) / d. A uniform target needs no key.

        `jax.vmap(chain.init)` makes a batch.
        """
        position = convert_to_arrays(position, "The position")
        target, spec, dtype = self._build_target(position)
        flat = jnp.asarray(spec.ravel(position, dtype))
        potential = target.compute_potential(flat)
        if not is_traced(potential) and not np.isfinite(np.asarray(potential)):
            raise InputError(f"V is {potential} at the start. Start inside the domain.")
        if self.V is None:
            return LiftedState(spec.unravel(flat), potential, jnp.ones_like(potential))
        if rng_key is None:
            raise InputError("Lifting the start takes randomness: call init(position, rng_key).")
        stream = open_stream(read_key(rng_key), 1, dtype)
        return LiftedState(spec.unravel(flat), potential, stream.draw_exponential(0)[0])

    def step(self, rng_key: Array, state: LiftedState) -> tuple[LiftedState, LiftedInfo]:
        """One forward and one backward step of one chain."""
        batch = self.run(rng_key, jax.tree.map(lambda a: a[None], state), 1)
        return jax.tree.map(lambda a: a[0], batch)

    def run(
        self, rng_key: Array, states: LiftedState, num_steps: Any
    ) -> tuple[LiftedState, LiftedInfo]:
        """Take `num_steps` steps with each chain of a batch, held on the leading axis.

        This is much faster than mapping `step`, under which every chain waits for the slowest at
        every step.
        """
        if np.ndim(states.potential) != 1:
            raise InputError("run takes a batch of states. Make one with jax.vmap(chain.init).")
        if not is_traced(num_steps):
            num_steps = read_count(num_steps, "num_steps", 0)
        one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), states.position)
        target, spec, _ = self._build_target(one)
        static = spec, self.max_trials
        inputs = target, self.step_size, read_key(rng_key), states, num_steps
        return call_without_derivative(lambda *a: _run_batch(*a, *static), *inputs)


def open_stream(key_data: Array, chain_count: int, dtype: Any) -> RandomStream:
    return RandomStream.from_key(key_data, jnp.arange(chain_count, dtype=jnp.uint32), dtype)


def run_untuned_chains(
    diffusion: LiftedDiffusion,
    potential: Any,
    key_data: Array,
    states: LiftedState,
    num_steps: Any,
    max_trials: int,
) -> tuple[LiftedState, LiftedInfo]:
    """Run a batch of states whose positions are flat, with the chains on the leading axis."""
    stream = open_stream(key_data, len(states.potential), states.potential.dtype).fork_stream(0)
    start = ChainState(LiftedPoint(states.position.T, states.headroom), states.potential)
    end, info = run_steps(diffusion, potential, stream, start, 0, num_steps, max_trials)
    position, level_slack, _ = end.point
    return LiftedState(position.T, end.potential, level_slack), LiftedInfo(*info[:3])


@partial(jax.jit, static_argnums=(5, 6))
@enable_full_precision()
def _run_batch(
    target: Target,
    step_size: Any,
    key_data: Array,
    states: LiftedState,
    num_steps: Any,
    spec: PositionSpec,
    max_trials: int,
) -> tuple[LiftedState, LiftedInfo]:
    dtype, is_lifted = states.potential.dtype, not target.density.is_uniform
    diffusion = LiftedDiffusion(jnp.asarray(step_size, dtype), spec.size, is_lifted)
    flat = states._replace(position=spec.ravel(states.position, dtype))
    potential = target.compute_potential
    end, info = run_untuned_chains(diffusion, potential, key_data, flat, num_steps, max_trials)
    # A chain that was started outside the domain must not be mistaken for one that is sampling.
    positions = jnp.where(jnp.isfinite(states.potential)[:, None], end.position, jnp.nan)
    return end._replace(position=spec.unravel(positions)), info


def _build_predicate(domain: Any) -> Callable[..., Array] | None:
    polytope, contains, _ = split_domain(domain)
    if polytope is None:
        return contains
    if polytope.has_equalities:
        raise InputError(
            "The paper's chain needs a full-dimensional domain. For a polytope with equalities, "
            'use sample(..., method="lifted").'
        )

    def is_in_polytope(position: Any, *args: Any) -> Array:
        sized: Any = split_domain(domain, position).polytope  # scalar bounds take their size from x
        matrix, rhs = sized.build_inequalities()
        flat = PositionSpec.from_position(position).ravel(position, None)
        return jnp.all(jnp.dot(matrix, flat) <= rhs)

    return intersect_predicates([is_in_polytope, contains] if contains else [is_in_polytope])


def in_and_out(
    V: Callable[..., Any] | None,
    step_size: Any,
    *,
    max_trials: int = 16,
    domain: Any = None,
    args: Any = (),
) -> InAndOutChain:
    """The proximal sampler on the exponential lift {(x, t) : V(x) <= d t}, with density exp(-d t).

    A step diffuses to (y, s) ~ N((x, t), h I), then draws x' ~ N(y, h I) and t' ~ N(s - d h, h)
    until they are in the lift. If `max_trials` draws all fail it rejects, which is exact.

    Args:
        V: A convex pure-JAX function `V(x, *args)`, or None for the uniform distribution (no lift).
        step_size: The paper's h, the variance of each half-step.
        max_trials: The paper's N.
        domain: As for `sample`, but without equalities.
        args: Further arguments of V and of the domain.

    >>> chain = in_and_out(lambda x: jnp.sum(x**2) / 2, step_size=0.05)
    >>> states = jax.vmap(chain.init)(jnp.zeros((64, 3)), jax.random.split(jax.random.key(0), 64))
    >>> states, info = chain.run(jax.random.key(1), states, 100)
    >>> states.position.shape, bool((info.trials >= 100).all())
    ((64, 3), True)
    """
    if V is None and domain is None:
        raise InputError("There is nothing to sample. Pass a potential V, a domain, or both.")
    if not is_traced(step_size):
        step_size = read_positive(step_size, "step_size")
    contains = _build_predicate(domain)
    max_trials = read_count(max_trials, "max_trials")
    return InAndOutChain(V, step_size, max_trials, contains, read_args(args))
