"""The In-and-Out step, for any diffusion.

The lift of exp(-V) is the set {(x, level) : V(x) <= level}. The forward step diffuses from the
current point, and may leave that set. The backward step diffuses from there until a trial is in the
set, and rejects after `max_trials` trials. The probability of rejection depends only on the forward
point, so the step is exact for every step size and every `max_trials`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.protocols import Diffusion, KernelInfo, LiftedPoint
from jaxino.utils.batching import vmap_last
from jaxino.utils.caches import count_traced_loop
from jaxino.utils.loops import get_block_size, repeat_exactly, run_block
from jaxino.utils.platforms import is_accelerator
from jaxino.utils.pytrees import select_tree
from jaxino.utils.streams import RandomStream

# None stands for a constant V and a diffusion that never leaves the domain.
Potential = Callable[[Array], Array] | None


def _run_trial(diffusion: Diffusion, V: Potential, max_trials: int, state: Any, noise: Any) -> Any:
    """Advance one chain's `_LoopState` by one trial."""
    chain, *stored, step, trial_index, info = state
    # Forward step: computed on every trial, and stored from the first.
    point, auxiliary = diffusion.begin_step(chain.point, step, noise[0])
    forward_point, _ = diffusion.propose_point(point, auxiliary, noise[1], 1)
    drawn = point, forward_point, auxiliary
    point, forward_point, auxiliary = select_tree(trial_index == 0, drawn, (chain.point, *stored))

    # Backward step: one trial from the forward point.
    trial, (is_aborted, count) = diffusion.propose_point(forward_point, auxiliary, noise[2], 1)
    chain, is_accepted, is_nan = _accept_proposal(V, chain._replace(point=point), trial)
    is_capped = ~is_accepted & (trial_index + 1 == max_trials)

    is_finished = is_accepted | is_capped
    counts = KernelInfo(jnp.int32(1), is_capped, is_nan, is_aborted, count, count**2)
    indices = step + is_finished.astype(jnp.uint32), jnp.where(is_finished, 0, trial_index + 1)
    return _LoopState(chain, forward_point, auxiliary, *indices, info.add_info(counts))


def _accept_proposal(V: Potential, chain: Any, trial: LiftedPoint) -> tuple:
    """Accept `trial` if it is in the lift. Also return whether it was, and whether V was NaN."""
    if V is None:
        return ChainState(trial, chain.potential), jnp.array(True), jnp.array(False)
    potential = V(trial.position)
    level_slack, is_nan = trial.level_slack - (potential - chain.potential), ~(potential > -jnp.inf)
    # The lift: level_slack >= 0. XLA would repeat a plain comparison, and all of V behind it, for
    # every coordinate that it selects. It computes a square root only once.
    is_in_lift = jnp.sqrt(jnp.where(is_nan, -1, level_slack)) >= 0
    accepted = ChainState(trial._replace(level_slack=level_slack), potential)
    return select_tree(is_in_lift, accepted, chain), is_in_lift, is_nan


class ChainState(NamedTuple):
    """A chain's point, and V at its position."""

    point: LiftedPoint
    potential: Array


class _LoopState(NamedTuple):
    """A chain within a run. The second and third fields belong to its unfinished `step`."""

    chain: ChainState
    forward_point: LiftedPoint
    auxiliary_variables: Any
    step: Array
    trial: Array
    info: KernelInfo


def _run_with_retries(
    diffusion: Diffusion,
    potential: Potential,
    stream: RandomStream,
    chains: ChainState,
    steps: tuple[Array, Array],
    max_trials: int,
) -> tuple[ChainState, KernelInfo]:
    """Loop over steps and trials together, so that no chain waits for another's retries."""
    first, last = steps

    def draw_noise(step: Array, trial: Array) -> Any:
        start, retry = stream.seek_step(step), stream.seek_step(step, trial)
        forward = diffusion.draw_proposal_noise(start.fork_stream(1))
        backward = diffusion.draw_proposal_noise(retry.fork_stream(2))
        return diffusion.draw_step_noise(start.fork_stream(0)), forward, backward

    def advance_chain(now: _LoopState, noise: Any) -> _LoopState:
        after = _run_trial(diffusion, potential, max_trials, now, noise)
        return select_tree(now.step != last, after, after._make((now.chain, *after[1:3], *now[3:])))

    def advance_chains(_: Array, now: _LoopState) -> _LoopState:
        return vmap_last(advance_chain)(now, draw_noise(now.step, now.trial))

    step = jnp.full_like(chains.potential, first, jnp.uint32)
    trial, info = jnp.zeros_like(step, jnp.int32), KernelInfo.build_zeros(chains.potential)
    _, auxiliary = vmap_last(diffusion.begin_step)(chains.point, step, draw_noise(step, trial)[0])
    end = lax.while_loop(
        lambda now: jnp.any(now.step != last),
        partial(run_block, advance_chains, get_block_size(diffusion.launch_count), first),
        _LoopState(chains, chains.point, auxiliary, step, trial, info),
    )
    return end.chain, end.info


def run_steps(
    diffusion: Diffusion,
    potential: Potential,
    stream: RandomStream,
    chains: ChainState,
    first: Any,
    block_count: Any,
    max_trials: int,
    block_size: int = 1,
) -> tuple[ChainState, KernelInfo]:
    """Take `block_count * block_size` steps with a batch of chains, numbered from `first`."""
    count_traced_loop()
    first, block_count = (jnp.asarray(n).astype(jnp.uint32) for n in (first, block_count))
    if max_trials > 1 and potential is not None:
        steps = first, first + block_count * block_size
        return _run_with_retries(diffusion, potential, stream, chains, steps, max_trials)

    # With one trial the forward point is not used again, so both half-steps are one proposal.
    def advance_chain(step: Array, chain: ChainState, noise: Any) -> tuple[ChainState, KernelInfo]:
        point, auxiliary = diffusion.begin_step(chain.point, step, noise[0])
        trial, (is_aborted, count) = diffusion.propose_point(point, auxiliary, noise[1], 2)
        chain, is_accepted, is_nan = _accept_proposal(potential, chain._replace(point=point), trial)
        return chain, KernelInfo(jnp.int32(0), ~is_accepted, is_nan, is_aborted, count, count**2)

    def draw_noise(step: Array) -> Any:
        first, second = (stream.seek_step(step).fork_stream(branch) for branch in (0, 1))
        return diffusion.draw_step_noise(first), diffusion.draw_proposal_noise(second)

    def advance_chains(carry: Any, drawn: Any) -> Any:
        chains, counts = vmap_last(partial(advance_chain, drawn[0]))(carry[0], drawn[1])
        return (chains, carry[1].add_info(counts)), None

    def advance_block(index: Array, carry: Any) -> Any:
        steps = first + index * block_size + lax.iota(jnp.uint32, block_size)
        drawn = steps, jax.vmap(draw_noise)(steps)
        # Unrolled, a GPU fuses the update of each step into the next one's evaluation of V.
        return lax.scan(advance_chains, carry, drawn, unroll=is_accelerator())[0]

    start = chains, KernelInfo.build_zeros(chains.potential)
    loop_block_size = get_block_size(block_size * diffusion.launch_count)
    chains, info = repeat_exactly(advance_block, block_count, start, loop_block_size)
    return chains, info._replace(trials=info.trials + (block_count * block_size).astype(jnp.int32))
