"""`warm_up`: from the host with errors, or under tracing with a status."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxino.adaptation.few_chains import MAX_TRUNCATED_ITERATIONS
from jaxino.adaptation.loop import compute_final_status, count_burn_in_cycles, run_traced_warmup
from jaxino.backends import sizing
from jaxino.diagnostics.inspection import DEFAULT_ESS, Inspection
from jaxino.diagnostics.precision import needs_rounding
from jaxino.domains.box import BoxDomain
from jaxino.domains.sparse_polytope import SparsePolytope
from jaxino.errors import ConvergenceError, InputError, Status
from jaxino.kernels.composition import RunInputs
from jaxino.protocols import Backend, Target
from jaxino.runtime import arguments, failures
from jaxino.runtime.components import select_components
from jaxino.runtime.ensemble import DeviceEnsemble
from jaxino.runtime.host import check_untraced
from jaxino.runtime.problem import Problem, read_problem
from jaxino.runtime.progress import ProgressMonitor
from jaxino.runtime.result import Result
from jaxino.runtime.sampler import Sampler
from jaxino.utils.arrays import get_scale_limits
from jaxino.utils.derivatives import call_without_derivative

_MAX_ROUNDINGS = 6
_TRACING_REMEDY = (
    "Use warm_up(..., num_steps=500) and Sampler.run there. For the gradient of a log normalizer, "
    "pass V's parameters in args, or use estimate_log_probability for a Gaussian in a box."
)
RESULT_HINT = " The chains' last positions are in this error's .result."


def warm_up(
    key: Array,
    V: Any = None,
    x0: Any = None,
    *,
    domain: Any = None,
    args: Any = (),
    chains: int | None = None,
    num_steps: int | None = None,
    max_time: float | None = None,
    max_trials: int | None = None,
    method: str = "auto",
    progress: bool = True,
    check_convexity: bool = True,
) -> Sampler:
    """Tune a set of chains and bring them to stationarity. The arguments are those of `sample`.

    With `num_steps`, warm-up is a pure function that `jit` and `vmap` can trace. It then takes at
    most that many steps, each a few steps of one kernel and a refit, and stops early if it can;
    500 is ample for most targets. Instead of raising, it leaves a `Status` in `sampler.status`.

    >>> import jax, jax.numpy as jnp
    >>> sampler = warm_up(jax.random.key(0), lambda x: jnp.abs(x).sum(), jnp.zeros(3))
    >>> sampler, draws, info = sampler.run(jax.random.key(1), 10)
    >>> draws.shape[1:], Status(int(info.status))
    ((10, 3), <Status.OK: 0>)
    """
    key_data = arguments.read_key(key)
    config = arguments.read_config(method, max_trials, check_convexity)
    if num_steps is None:
        with ProgressMonitor(max_time, progress) as monitor:
            problem = read_problem(V, x0, domain, args, config)
            return warm_up_ensemble(key_data, problem, chains, monitor).fetch_sampler()
    if max_time is not None:
        raise InputError(
            "With num_steps, warm-up is pure and has no timer. Drop max_time or num_steps."
        )
    num_steps = arguments.read_count(num_steps, "num_steps")
    problem = read_problem(V, x0, domain, args, config)
    target, chains = problem.target, arguments.read_chain_count(chains, problem)
    composition = select_components(target, problem.config).composition
    warmup_count = sizing.count_covariance_chains(target, chains, composition.has_few_chains)
    static = warmup_count, chains, composition

    def run_warmup(target: Target, start: Array, margin: Any) -> tuple:
        return run_traced_warmup(target, start, key_data, num_steps, margin, *static)

    state = call_without_derivative(run_warmup, *problem[:2], problem.rounding_margin)
    return Sampler.from_problem(problem, *state)


def warm_up_ensemble(
    key_data: Array,
    problem: Problem,
    chains: int | None,
    monitor: ProgressMonitor,
    ess: float | None = None,
    min_chains: int = 1,
) -> DeviceEnsemble:
    """Return `chains` stationary chains, or at least `min_chains`, on the devices, or raise.

    A caller that passes the `ess` to check the precision for gets no burn-in: `sample` tests its
    draws for drift, and an integral only fits its proposal to the chains.
    """
    check_untraced("Warm-up without num_steps", _TRACING_REMEDY, key_data, *problem[:2])
    while True:  # each restart gives up the optimiser or the gradient, so there are at most two
        try:
            return _warm_up_problem(key_data, problem, chains, monitor, ess, min_chains)
        except _RestartError as restart:
            (problem,) = restart.args


class _RestartError(Exception):
    """Few chains have failed. The argument is a form of the problem that may succeed."""


def _restart_after_failure(problem: Problem, status: Any) -> None:
    """Raise `_RestartError` if few chains ended with a `status` that another form may avoid."""
    config = problem.config
    # The mode of a hierarchy is in the neck of a funnel, even if that has no mass.
    is_mode_at_fault = config.uses_optimizer and status in (Status.NOT_LOGCONCAVE, Status.IMPRECISE)
    if config.has_few_chains and is_mode_at_fault and not problem.target.domain.has_transform:
        raise _RestartError(problem._replace(config=config._replace(uses_optimizer=False)))
    # The dense form of a domain searches for a start, and has better coordinates.
    is_domain_at_fault = isinstance(
        problem.target.domain, BoxDomain | SparsePolytope
    ) and status in (
        Status.BAD_START,
        Status.IMPRECISE,
    )
    if problem.build_dense_problem and (status == Status.UNSETTLED or is_domain_at_fault):
        raise _RestartError(problem.drop_gradient())


def _warm_up_problem(
    key_data: Array,
    problem: Problem,
    chains: Any,
    monitor: ProgressMonitor,
    ess: float | None,
    min_chains: int,
) -> DeviceEnsemble:
    chains, config = max(arguments.read_chain_count(chains, problem), min_chains), problem.config
    counts = sizing.count_warm_up_chains(problem.target, chains, config.has_few_chains), chains
    for _ in range(_MAX_ROUNDINGS):
        backends = [select_components(problem.target, config, count).backend for count in counts]
        ensemble, inspection = _run_warmup(key_data, problem, monitor, ess or DEFAULT_ESS, backends)
        status = ensemble.template.status
        preconditioner = ensemble.template.parameters.preconditioner
        can_round = problem.rounded is not None and status in (Status.OK, Status.IMPRECISE)
        if not (can_round and needs_rounding(preconditioner)):
            break
        # Only the host holds the polytope in float64, so only here can it be rounded again.
        sampler = ensemble.fetch_sampler()
        if abs(sampler.compute_user_moments()[1]).max() > get_scale_limits(problem.start.dtype)[1]:
            raise failures.build_error(dataclasses.replace(sampler, status=Status.IMPROPER))  # type: ignore[arg-type]
        moments = sampler.chains.position.mean(1, np.float64), preconditioner.build_matrices()[0]
        problem = problem.change_coordinates(problem.rounded.change_coordinates(*moments))  # type: ignore[union-attr]
    if status != Status.OK:
        raise failures.build_error(ensemble.fetch_sampler(), problem.start, inspection)
    with _attach_positions(lambda: ensemble):
        ensemble = ensemble.resize_chains(backends[1])
        # Copies of a stationary chain are stationary, and these cycles decorrelate them.
        cycle_count = sizing.count_decorrelation_cycles(chains // counts[0])
        if ess is None:
            composition = select_components(problem.target, config).composition
            cycle_count = max(cycle_count, count_burn_in_cycles(problem.target, composition))
        per_call = ensemble.count_affordable_draws(1)
        for done in range(0, cycle_count, per_call):
            _check_deadline(ensemble.backend, monitor)
            monitor.show_progress("warm-up cycles of all chains", done, cycle_count)
            ensemble, _ = ensemble.run_calls([1], min(per_call, cycle_count - done))
    return ensemble


@contextmanager
def _attach_positions(get_ensemble: Callable[[], DeviceEnsemble]) -> Iterator[None]:
    """Give a `KeyboardInterrupt` or a `ConvergenceError` the chains' positions as its result."""
    try:
        yield
    except (KeyboardInterrupt, ConvergenceError) as error:
        error.result = Result.from_positions(get_ensemble().fetch_sampler())  # type: ignore[union-attr]
        raise


def _check_deadline(backend: Backend, monitor: ProgressMonitor) -> None:
    if backend.synchronize_flag(monitor.is_expired):
        cause = f"max_time of {monitor.max_time:g} s ran out during warm-up"
        raise ConvergenceError(f"{cause}. Allow more time.{RESULT_HINT}")


def _run_warmup(
    key_data: Array,
    problem: Problem,
    monitor: ProgressMonitor,
    ess: float,
    backends: list[Backend],
) -> tuple[DeviceEnsemble, Inspection | None]:
    """Warm up on the first of `backends`. The second will draw.

    Also return the inspection, if it determined the status.
    """
    (backend, successor), calls = backends, itertools.count()
    target, latest = backend.put_on_device(problem.target), None
    has_fallback = problem.build_dense_problem is not None

    def report_iteration(carry: Any) -> None:
        nonlocal latest
        latest = carry
        _check_deadline(backend, monitor)
        monitor.show_progress("warm-up steps", next(calls))
        if (
            has_fallback
            and backend.fetch_tree(carry.state.truncated_iterations) > MAX_TRUNCATED_ITERATIONS
        ):
            raise _RestartError(problem.drop_gradient())

    def build_ensemble(status: Any = Status.UNSETTLED) -> DeviceEnsemble:
        state, shards, counters = latest or backend.init_warmup(target, problem.start)
        fields = state.parameters, None, None, np.int32(status)
        template = Sampler.from_problem(problem, *fields)
        inputs = RunInputs(target, state.parameters, counters, key_data)
        return DeviceEnsemble(backend, backend.fetch_tree(template), inputs, shards)

    with _attach_positions(build_ensemble):
        _check_deadline(backend, monitor)
        latest = backend.run_warmup(target, problem.start, key_data, successor, report_iteration)
        state = backend.fetch_tree(latest.state.drop_chain_fields())
        is_stationary = state.status in (Status.OK, Status.NOT_LOGCONCAVE)
        found = (
            build_ensemble().inspect_target(state.get_recent_chains())
            if is_stationary
            else Inspection()
        )
        if found.is_truncated:  # rounding explains any violation of convexity too
            return build_ensemble(Status.IMPRECISE), found
        evidence = found.compute_status(ess), 0, problem.config.check_convexity
        status = compute_final_status(problem.target, state, *evidence)
        _restart_after_failure(problem, status)
        if status == Status.UNSETTLED:
            raise ConvergenceError(
                f"Warm-up did not converge in {state.iteration} iterations with chains="
                f"{backend.chain_count}. Pass an x0 closer to the mode, increase chains, or pass "
                f"linear constraints as domain=Polytope(...).{RESULT_HINT}"
            )
        return build_ensemble(status), found if found.compute_status(ess) == status else None


def repeat_warmup(
    key_data: Array, sampler: Sampler, monitor: ProgressMonitor, ess: float
) -> DeviceEnsemble:
    """Warm up from the best chain of a sampler, whose `args` have changed since it was tuned."""
    sampler = jax.device_get(sampler)
    start = sampler.chains.position[:, np.argmin(sampler.chains.potential)]
    problem = Problem(
        sampler.target, start, sampler.position_spec, sampler.names, sampler.polytope_digest
    )
    problem = problem._replace(config=sampler.config, cycle_names=sampler.cycle_names)
    ensemble = warm_up_ensemble(key_data, problem, sampler.num_chains, monitor, ess)
    return ensemble._replace(
        template=dataclasses.replace(ensemble.template, transform_bits=sampler.transform_bits)
    )
