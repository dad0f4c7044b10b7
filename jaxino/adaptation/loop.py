"""The loop of warm-up, which runs on the host or under tracing."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxino.adaptation import few_chains, stages
from jaxino.adaptation.kernel_weights import has_exact_reference
from jaxino.diagnostics.inspection import inspect_target
from jaxino.diagnostics.modes import rank_axes
from jaxino.diagnostics.precision import has_wide_margin
from jaxino.errors import Status
from jaxino.kernels.composition import Composition, RunInputs, StepCounters, run_cycles
from jaxino.protocols import Target
from jaxino.utils.arrays import enable_full_precision, get_namespace
from jaxino.utils.batching import get_batch_maximum
from jaxino.utils.pytrees import select_tree

_EXPLANATORY_SHARE = 0.15  # of recent midpoints: from so many violations on, they explain a failure


class WarmupCarry(NamedTuple):
    """`chains` is an `EnsembleState`, or in a backend a list of its shards."""

    state: Any
    chains: Any
    counters: StepCounters


def select_stages(composition: Composition) -> Any:
    """Return the module whose `init_state` and `update_state` tune this composition."""
    return few_chains if composition.has_few_chains else stages


def is_running(status: Any, iteration: Any, max_iterations: Any) -> Any:
    return (status == Status.UNSETTLED) & (iteration < max_iterations)


def run_warmup_loop(
    start: WarmupCarry, run: Callable, update: Callable, loop: Callable
) -> WarmupCarry:
    """`run` and `update` wrap `run_cycles` and `update_state`.

    `loop(step, start)` applies the step while `is_running`, on the host or under tracing.
    """

    def run_iteration(carry: WarmupCarry) -> WarmupCarry:
        counters, result = run(carry)
        return WarmupCarry._make((*update(carry.state, carry.chains, result), counters))

    return loop(run_iteration, start)


def count_burn_in_cycles(target: Target, composition: Composition) -> int:
    """Return the cycles with frozen parameters that precede the first draw of `Sampler.run`.

    Warm-up ends when its drift is below the noise, while a heavy tail may still lack a tenth of its
    variance. A cycle removes a quarter of that, or most of it if a kernel's reference is V.
    """
    return 3 if any(has_exact_reference(target, each) for each in composition.kernels) else 12


@enable_full_precision()
def compute_final_status(
    target: Target, state: Any, inspected: Any, margin: Any, check_convexity: bool
) -> Any:
    """Combine the status of the last iteration with the status of the `Inspection`.

    `margin` is the problem's rounding margin.
    """
    xp, preconditioner = get_namespace(state), state.parameters.preconditioner
    final = xp.where(has_wide_margin(target, preconditioner, margin), Status.IMPRECISE, inspected)
    is_nonconvex = check_convexity & (state.violation_share > _EXPLANATORY_SHARE)
    failure = xp.where(is_nonconvex, Status.NOT_LOGCONCAVE, state.status)
    return xp.where(state.status == Status.OK, final, failure).astype(xp.int32)


@partial(jax.jit, static_argnums=(5, 6, 7))
def run_traced_warmup(
    target: Target,
    start: Array,
    key_data: Array,
    max_iterations: Any,
    rounding_margin: Any,
    warmup_count: int,
    kept_count: int,
    composition: Composition,
) -> tuple:
    """Warm up `warmup_count` chains. Return parameters, `kept_count` chains, counters, status."""

    def get_flags(state: Any) -> tuple[Array, Array]:
        """Whether this problem adapts, and whether no problem of a `vmap` does any more."""
        is_adapting = is_running(state.status, state.iteration, max_iterations)
        return is_adapting, ~get_batch_maximum(is_adapting)

    # The burn-in is the loop's last iteration, so that the kernels are compiled only once.
    def run(carry: WarmupCarry) -> Any:
        (is_adapting, is_last), (state, chains, counters) = get_flags(carry.state), carry
        parameters = state.parameters.disable_unless(
            is_adapting | is_last & (state.status == Status.OK)
        )
        inputs = RunInputs(
            target,
            parameters,
            counters._replace(cycles=jnp.where(is_last, 0, counters.cycles)),
            key_data,
        )
        thin = jnp.where(is_last, count_burn_in_cycles(target, composition), 1)
        return run_cycles(inputs, 1, thin, chains, composition, capacity=1)[::2]

    def update(state: Any, chains: Any, result: Any) -> Any:
        updated = select_stages(composition).update_state(
            target, state, chains, result, key_data, composition
        )
        return select_tree(get_flags(state)[0], updated, (state, result.chains))

    def while_loop(step: Callable, start: WarmupCarry) -> WarmupCarry:
        def advance(pair: tuple) -> tuple:
            return get_flags(pair[1].state)[1], step(pair[1])

        return lax.while_loop(lambda pair: ~pair[0], advance, (False, start))[1]

    ids = jnp.arange(warmup_count, dtype=jnp.uint32)
    carry = WarmupCarry(*select_stages(composition).init_state(target, start, ids, composition))
    state, chains, counters = run_warmup_loop(carry, run, update, while_loop)
    centre, check_convexity = state.parameters.preconditioner.mean, composition.check_convexity
    recent = state.get_recent_chains() or chains
    rank = rank_axes if composition.has_few_chains else None
    inspected = inspect_target(target, centre, recent, check_convexity, rank=rank).compute_status()
    status = compute_final_status(target, state, inspected, rounding_margin, check_convexity)
    # Samplers whose cycles are in phase run their rare kernels together, which saves a batch time.
    counters = counters._replace(cycles=jnp.uint32(0))
    return state.parameters, jax.tree.map(lambda a: a[..., :kept_count], chains), counters, status
