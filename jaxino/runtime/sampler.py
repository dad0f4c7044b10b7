"""Tuned chains, as a pytree that can be run inside JAX programs."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.diagnostics.convexity import is_nonconvex
from jaxino.diagnostics.inspection import inspect_target
from jaxino.diagnostics.precision import compute_user_scales, is_output_coarse
from jaxino.errors import Status
from jaxino.kernels import composition
from jaxino.kernels.composition import EnsembleState, KernelParameters, RunInputs, StepCounters
from jaxino.protocols import Domain, Target
from jaxino.runtime import arguments
from jaxino.runtime.alignment import read_ordered_args
from jaxino.runtime.components import StaticConfig, select_components
from jaxino.runtime.problem import Problem
from jaxino.utils.algebra import AffineTransform
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.batching import vmap_last
from jaxino.utils.derivatives import call_without_derivative
from jaxino.utils.pytrees import PositionSpec, pytree_dataclass, static_field

_MIN_ACCEPTANCE_RATE = 0.35  # about half of what warm-up aims at
_INSPECTED_CHAINS = 32  # after new args, which a Gibbs sampler brings at every step


class RunInfo(NamedTuple):
    """A `Status`, and for each chain its trials, its capped steps and its NaN values of V."""

    status: Array
    trials: Array
    capped: Array
    nans: Array


@pytree_dataclass
class Sampler:
    """Chains that have been warmed up, with their frozen parameters. Made by `warm_up`.

    Attributes:
        transform_bits: [shift | basis] in float64, viewed as uint32 so that JAX keeps every bit.
        polytope_digest: How a file recognises the polytope, unless that was traced.
        has_new_args: Whether `run` has changed `args` since warm-up.
        cycle_names: Those of its `Polytope`.
    """

    target: Target
    parameters: KernelParameters
    chains: EnsembleState
    counters: StepCounters
    status: Array
    transform_bits: Any
    polytope_digest: Any
    position_spec: PositionSpec = static_field()
    names: tuple[str, ...] | None = static_field()
    config: StaticConfig = static_field()
    has_new_args: Any = np.False_
    cycle_names: tuple[str, ...] = static_field(default=())

    @classmethod
    def from_problem(cls, problem: Problem, *state: Any) -> Self:
        """`state` is the parameters, the chains, the counters and the status."""
        bits = problem.rounded and np.column_stack(problem.rounded[:2]).copy("C").view(np.uint32)
        fields: Any = *state, bits, problem.polytope_digest, problem.position_spec, problem.names
        return cls(problem.target, *fields, config=problem.config, cycle_names=problem.cycle_names)  # type: ignore[misc]

    @property
    def num_chains(self) -> int:
        return self.chains.potential.shape[-1]

    @property
    def position(self) -> Any:
        """Where the chains are now: like x0, with a leading axis of chains."""
        with enable_full_precision():
            flat = self.target.domain.transform_to_user(self.chains.position.T)
        return self.position_spec.unravel(flat)

    def build_float64_domain(self) -> Domain:
        """Return the domain with its transform in float64, for use on the host."""
        domain: Any = self.target.domain
        if not domain.is_constrained:
            return domain.convert_to_float64() if domain.has_transform else domain
        if self.transform_bits is None:
            matrix = np.column_stack(domain.transform[:2]).astype(np.float64)
        else:
            matrix = np.ascontiguousarray(self.transform_bits).view(np.float64)
        return dataclasses.replace(domain, transform=AffineTransform(matrix[:, 0], matrix[:, 1:]))

    def compute_user_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the preconditioner's mean and standard deviations, in the user's coordinates."""
        domain, preconditioner = self.build_float64_domain(), self.build_float64_preconditioner()
        return domain.transform_to_user(preconditioner.mean), compute_user_scales(
            domain, preconditioner
        )

    def build_float64_preconditioner(self) -> Any:
        def convert_array(array: Any) -> np.ndarray:
            return np.nan_to_num(np.asarray(array, np.float64))

        return jax.tree.map(convert_array, self.parameters.preconditioner)

    def run(
        self, key: Array, num_draws: int, *, args: Any = None, thin: int = 1
    ) -> tuple["Sampler", Any, RunInfo]:
        """Draw from every chain. Pure, so it works under `jit`, `vmap` and `scan`.

        Each draw depends on the key and on how far the chains have run, so two calls with one key
        give the draws of a single longer call. Nothing here checks convergence; `sample` does.

        Args:
            key: A JAX key.
            num_draws: Draws per chain.
            args: New arguments for V and the domain, shaped like the old ones. The parameters are
                kept, and the chains need some draws to converge to the new target. If the few
                chains of a large target then reject most steps, the status is UNSETTLED.
            thin: Keep one draw in this many.

        Returns:
            The advanced sampler; draws like x0 with leading axes (chain, draw), in the working
            dtype; and a `RunInfo`. Unless its status is `Status.OK`, the draws are NaN.
        """
        num_draws, thin = map(arguments.read_count, (num_draws, thin), ("num_draws", "thin"))
        size = self.num_chains * self.position_spec.size * self.chains.potential.dtype.itemsize
        arguments.check_memory(num_draws * size, "Ask for fewer draws; thin= runs for longer.")
        density = (
            None
            if args is None
            else self.target.density.replace_args(read_ordered_args(args, self.names))
        )
        run = partial(_run_sampler, num_draws=num_draws)
        return call_without_derivative(run, self, arguments.read_key(key), density, thin)


def set_failure(status: Array, has_failed: Any, code: Status) -> Array:
    """Return `code` if `has_failed`, unless `status` already holds a failure."""
    return jnp.where((status == Status.OK) & has_failed, jnp.int32(code), status)


@partial(jax.jit, static_argnames="num_draws")
@enable_full_precision()
def _run_sampler(sampler: Sampler, key_data: Array, density: Any, thin: Any, num_draws: int) -> Any:
    target, chains, status = sampler.target, sampler.chains, sampler.status
    if has_args := density is not None and bool(density.args):
        pairs = zip(density.arguments, target.density.arguments, strict=True)  # type: ignore[attr-defined]
        has_changed = jnp.array([sampler.has_new_args, *(jnp.any(a != b) for a, b in pairs)]).any()
        sampler = dataclasses.replace(sampler, has_new_args=has_changed)
        target = target._replace(density=density)
        chains = chains._replace(potential=vmap_last(target.compute_potential)(chains.position))
        status = set_failure(status, ~jnp.isfinite(chains.potential).all(), Status.BAD_START)
    # Reducing a failed sampler's number of draws would make `vmap` copy the buffer at every draw.
    parameters = sampler.parameters.disable_unless(status == Status.OK)
    inputs = RunInputs(target, parameters, sampler.counters, key_data)
    static = select_components(target, sampler.config).composition, num_draws
    counters, draws, result = composition.run_cycles(inputs, num_draws, thin, chains, *static)
    (violations, infeasible, _), preconditioner = result.midpoint_test, parameters.preconditioner
    evidence = violations.sum(dtype=draws.dtype), infeasible.sum(dtype=draws.dtype), len(infeasible)
    has_failed = sampler.config.check_convexity & is_nonconvex(*evidence, preconditioner)
    status = set_failure(status, has_failed, Status.NOT_LOGCONCAVE)
    is_imprecise = target.domain.has_transform and is_output_coarse(target.domain, preconditioner)
    if has_args:
        inspected = jax.tree.map(lambda a: a[..., :_INSPECTED_CHAINS], result.chains)
        has_ensemble = len(infeasible) >= arguments.MIN_CHAINS
        centre = inspected.position.mean(1) if has_ensemble else preconditioner.mean
        is_imprecise |= (
            inspect_target(target, centre, inspected, False).compute_status() != Status.OK
        )
    if has_args and sampler.config.has_few_chains:  # no other kernel would move the chains
        trials, capped = (count.sum(dtype=draws.dtype) for count in result.kernel_info[:2])
        is_stuck = trials - capped < _MIN_ACCEPTANCE_RATE * trials - 2.5 * trials**0.5
        status = set_failure(status, sampler.has_new_args & is_stuck, Status.UNSETTLED)
    status = set_failure(status, is_imprecise, Status.IMPRECISE)
    draws = jnp.where(status == Status.OK, target.domain.transform_to_user(draws), jnp.nan)
    changes = {"target": target, "chains": result.chains, "counters": counters, "status": status}
    sampler = dataclasses.replace(sampler, **changes)
    return sampler, sampler.position_spec.unravel(draws), RunInfo(status, *result.kernel_info[:3])
