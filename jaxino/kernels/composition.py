"""Run several kernels in turn on a batch of chains. One pass over them is a cycle."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.diagnostics.convexity import MidpointTest, run_midpoint_test
from jaxino.diagnostics.moments import compute_test_functions
from jaxino.kernels.in_and_out import ChainState, run_steps
from jaxino.protocols import Diffusion, Kernel, KernelInfo, Preconditioner, Target
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.batching import get_batch_maximum, vmap_last
from jaxino.utils.platforms import disable_cpu_loop_hoisting
from jaxino.utils.pytrees import select_tree
from jaxino.utils.streams import RandomStream

_PHASE_COUNT = 64  # fractional block counts are honoured to one part in this many


class EnsembleState(NamedTuple):
    """Each chain's position, V there, level - V, and the index of its random stream."""

    position: Array
    potential: Array
    level_slack: Array
    ids: Array


class StepCounters(NamedTuple):
    """The cycles so far, and each kernel's steps so far. They address the random numbers."""

    cycles: Array
    steps: Array


class KernelParameters(NamedTuple):
    """Everything that warm-up learns.

    Attributes:
        kernels: Each kernel's own parameters.
        block_counts: Each kernel's mean number of blocks of steps in a cycle.
        potential_mean, potential_scale: They standardise V as a test function.
    """

    preconditioner: Preconditioner
    kernels: tuple
    block_counts: Array
    potential_mean: Array
    potential_scale: Array

    def select_axes(self, use_axes: Any, block_counts: Any) -> "KernelParameters":
        """Set the coordinate kernel's directions if there is one, and the shares of a cycle."""
        first, *others = self.kernels
        kernels = first._replace(use_axes=use_axes) if others else first, *others
        return self._replace(kernels=kernels, block_counts=block_counts)

    def disable_unless(self, is_active: Array) -> "KernelParameters":
        """Zero every loop count unless `is_active`, so as not to delay the rest of a `vmap`."""
        mask = is_active.astype(jnp.int32)
        counts = jax.tree.map(lambda a: a * mask if a.dtype.kind == "i" else a, self.kernels)
        return self._replace(
            kernels=counts, block_counts=jnp.where(is_active, self.block_counts, 0)
        )


class SamplingInfo(NamedTuple):
    """Each chain after a run. `moment_sums` are of the test functions' powers 1, 2 and 4."""

    chains: EnsembleState
    kernel_info: KernelInfo
    moment_sums: Array
    midpoint_test: MidpointTest


class Composition(NamedTuple):
    """The static description of a sampler's programs.

    Attributes:
        kernels: A coordinate kernel with `CoordinateParameters`, then one to three joint kernels,
            which change all coordinates at once. The first has a flat reference, so it is the one
            that frees a chain from the tails. With `has_few_chains`, there is only split HMC.
        has_few_chains: Warm-up has the stages for few chains, and a low-rank preconditioner.
        uses_optimizer: Those stages start from the mode.
    """

    kernels: tuple[Kernel, ...]
    preconditioner_type: type[Preconditioner]
    max_trials: int
    check_convexity: bool
    has_few_chains: bool = False
    uses_optimizer: bool = True

    def build_steps(self, target: Target, parameters: KernelParameters) -> list[Diffusion]:
        pairs = zip(self.kernels, parameters.kernels, strict=True)
        return [kernel.build_step(target, parameters.preconditioner, own) for kernel, own in pairs]

    def estimate_block_costs(self, target: Target, parameters: KernelParameters) -> list:
        trials = (min(self.max_trials, kernel.max_trials) for kernel in self.kernels)
        parts = zip(self.kernels, parameters.kernels, trials, strict=True)
        return [k.block_size * k.estimate_cost(target, own) * n**0.5 for k, own, n in parts]

    def _run_kernel(
        self, index: int, diffusion: Any, target: Target, stream: RandomStream, *state: Any
    ) -> tuple[EnsembleState, KernelInfo]:
        kernel, (first, block_count, chains) = self.kernels[index], state
        diffusion = diffusion.bind_target(target)
        potential: Any = target.compute_constrained_potential
        if kernel.stays_in_domain:
            # Without a polytope, a uniform density is a predicate, which must be evaluated.
            is_constant = target.density.is_uniform and target.domain.is_constrained
            potential = None if is_constant else target.compute_potential
        point = vmap_last(diffusion.init_point)(chains.position, chains.level_slack)
        start = stream.fork_stream(index), ChainState(point, chains.potential), first, block_count
        max_trials = min(self.max_trials, kernel.max_trials)
        with disable_cpu_loop_hoisting() if diffusion.has_scatter else nullcontext():
            end, info = run_steps(diffusion, potential, *start, max_trials, kernel.block_size)
        position = vmap_last(diffusion.get_position)(end.point)
        # If every kernel redraws the level, leaving it out spares the loop some work.
        keeps_level = any(each.is_exclusive for each in self.kernels)
        level_slack = end.point.level_slack if keeps_level else chains.level_slack
        after = EnsembleState(position, end.potential, level_slack, chains.ids)
        if kernel.stays_in_domain:  # its running slacks accumulate rounding error
            after = select_tree(vmap_last(target.domain.contains_position)(position), after, chains)
        return after, info

    def run_cycle(
        self,
        target: Target,
        diffusions: Sequence[Any],
        block_counts: Array,
        stream: RandomStream,
        counters: StepCounters,
        chains: EnsembleState,
    ) -> tuple[StepCounters, EnsembleState, list[KernelInfo]]:
        """Run each kernel for its `block_counts`, rounded by a low-discrepancy sequence."""
        phase = (counters.cycles * 27 % _PHASE_COUNT).astype(block_counts.dtype) / _PHASE_COUNT
        blocks, infos = (block_counts + phase).astype(jnp.uint32), []
        for index, diffusion in enumerate(diffusions):
            chains, info = lax.cond(
                get_batch_maximum(blocks[index]) > 0,
                partial(self._run_kernel, index, diffusion, target, stream),
                lambda _, __, chains: (chains, KernelInfo.build_zeros(chains.potential)),
                *(counters.steps[index], blocks[index], chains),
            )
            infos.append(info)
        block_sizes = jnp.array([kernel.block_size for kernel in self.kernels], jnp.uint32)
        counters = StepCounters(counters.cycles + 1, counters.steps + blocks * block_sizes)
        return counters, chains, infos


class RunInputs(NamedTuple):
    """What all chains of a run share. `diffusions`, from `build_steps`, is an optional cache."""

    target: Target
    parameters: KernelParameters
    counters: StepCounters
    key_data: Any
    diffusions: Any = None


@enable_full_precision()
def run_cycles(
    inputs: RunInputs, count: Any, thin: Any, chains: Any, composition: Composition, capacity: int
) -> tuple[StepCounters, Array, SamplingInfo]:
    """Make `count` draws, `thin` cycles apart, in a buffer of shape (chains, capacity, d)."""
    target, parameters, counters, key_data, diffusions = inputs
    stream = RandomStream.from_key(key_data, chains.ids, chains.potential.dtype)
    shared = target, diffusions or composition.build_steps(target, parameters)

    def run_cycle(_: Array, carry: Any) -> Any:
        *state, total = carry
        *state, infos = composition.run_cycle(*shared, parameters.block_counts, stream, *state)
        for info in infos:
            total = total.add_info(info)
        return *state, total

    def make_draw(index: Array, carry: Any) -> Any:
        state, draws, sums = carry
        _, chains, _ = state = lax.fori_loop(0, thin, run_cycle, state)
        values = compute_test_functions(target, parameters, *chains[:2])
        sums = tuple(total + values**n for total, n in zip(sums, (1, 2, 4), strict=True))
        return state, lax.dynamic_update_index_in_dim(draws, chains.position.T, index, 1), sums

    dimension, chain_count = chains.position.shape
    draws = jnp.zeros((chain_count, capacity, dimension), chains.position.dtype)
    zeros = jnp.zeros_like(jax.eval_shape(compute_test_functions, target, parameters, *chains[:2]))
    start = (counters, chains, KernelInfo.build_zeros(chains.potential)), draws, (zeros,) * 3
    (counters, chains, info), draws, sums = lax.fori_loop(0, count, make_draw, start)
    midpoint_test = run_midpoint_test(target, *chains[:2])
    return counters, draws, SamplingInfo(chains, info, jnp.stack(sums), midpoint_test)
