"""`sample`: warm up, then draw until the diagnostics pass."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxino.backends import sizing
from jaxino.backends.programs import start_compiling_reductions
from jaxino.diagnostics.convexity import is_nonconvex
from jaxino.diagnostics.moments import Diagnostics
from jaxino.errors import ConvergenceError, InputError, NotLogconcaveError, Status, WriteError
from jaxino.inference.box_proposal import attach_box_proposal
from jaxino.inference.warmup import repeat_warmup, warm_up_ensemble
from jaxino.runtime import arguments, failures
from jaxino.runtime.components import select_components
from jaxino.runtime.draws import FEW_CHAINS, DrawBlock, DrawBuffer, StoppingCriteria
from jaxino.runtime.ensemble import DeviceEnsemble
from jaxino.runtime.host import check_untraced
from jaxino.runtime.problem import read_problem
from jaxino.runtime.progress import ProgressMonitor
from jaxino.runtime.result import Result, assemble_draws
from jaxino.runtime.sampler import Sampler
from jaxino.storage import Checkpoint
from jaxino.utils.platforms import is_accelerator

_check_untraced = partial(
    check_untraced, "sample", "Use warm_up(..., num_steps=500) and Sampler.run there."
)


def sample(
    key: Array,
    V: Any = None,
    x0: Any = None,
    *,
    domain: Any = None,
    args: Any = (),
    ess: float = 4000,
    draws: int = 1,
    chains: int | None = None,
    max_time: float | None = None,
    max_trials: int | None = None,
    method: str = "auto",
    progress: bool = True,
    checkpoint: str | os.PathLike | None = None,
    check_convexity: bool | None = None,
) -> Result:
    """Sample the density exp(-V), for a convex V, with nothing to tune.

    Args:
        key: A JAX key, or an integer seed.
        V: A pure-JAX function `V(x, *args)` that returns a scalar, and inf or NaN outside its
            domain; a `Gaussian` or `Linear`; or None for the uniform distribution. A `Sampler`
            given here continues from where it stopped. It warms up again only after new `args`.
        x0: Any pytree at which V is finite. It is optional with linear constraints, and may
            violate them or a `NonlinearConstraint`.
        domain: A `Polytope`; a pure-JAX function `contains(x, *args)` that returns a bool; SciPy's
            `Bounds`, `LinearConstraint`, or `NonlinearConstraint` with a convex pure-JAX function
            of x alone; or a list of these, for their intersection.
        args: Further arguments of V and of `contains`.
        ess: The effective sample size to reach, for every coordinate and its square.
        draws: The least number of draws per chain.
        chains: At least 16. The default is 32 or 16 for a large or costly V, and otherwise 512 or
            256. On an accelerator the default follows `ess` and the cost of V.
        max_time: Seconds after which to give up, compilation included.
        max_trials: The maximum trials of the backward step. The default, 1, is the fastest.
        method: "auto" uses V's gradient where that is faster, and "gradient_free" never
            differentiates V. "lifted" draws with the paper's chain.
        progress: Show a bar if the run lasts more than a few seconds.
        checkpoint: A file in which to keep the run once it has warmed up. If the file exists, the
            call resumes from it and gives the draws of a run that had never stopped.
        check_convexity: Refuse a V that is seen to be far from convex. The default is True, or the
            setting of the `Sampler`.

    Raises:
        ConvergenceError: Time or budget ran out. Its `.result` is the partial result, as is that
            of every exception that ends a run with draws, `KeyboardInterrupt` included.
        WriteError: The checkpoint could not be written. It is also an `OSError`.
        InputError, InfeasibleError, ImproperError, NotLogconcaveError, PrecisionError: The target
            cannot be sampled as given.

    >>> import jax, jax.numpy as jnp
    >>> result = sample(jax.random.key(0), lambda x: jnp.abs(x - 3).sum(), jnp.zeros(2))
    >>> bool(np.all(np.abs(result.mean - 3) < 5 * result.mcse))
    True
    """
    _check_untraced(key, V, x0, args, ess, draws, chains, max_time, max_trials)
    key_data = arguments.read_key(key)
    config = arguments.read_config(method, max_trials, check_convexity is None or check_convexity)
    ess, draws = arguments.read_positive(ess, "ess"), arguments.read_count(draws, "draws")
    sampler = None
    if isinstance(V, Sampler):
        sampler = _read_continuation(
            V, (x0, domain, chains, max_trials), args, method, check_convexity
        )
    file = None if checkpoint is None else Checkpoint(checkpoint, key_data, sampler)

    def read_initial_result(error: BaseException) -> Result | None:
        if isinstance(error, InputError):  # the stored draws may be of another problem
            return None
        if file is not None and file.path.exists():
            return file.read_result(x0, domain)
        return None if sampler is None else Result.from_positions(jax.device_get(sampler))

    with (
        _attach_result(read_initial_result),
        ProgressMonitor(max_time, progress) as monitor,
        file or nullcontext(),
    ):
        if file is not None:
            sampler = file.read_sampler(V, x0, domain, args, chains, config) or sampler
        if sampler is not None:
            _build_criteria(ess, draws, sampler.num_chains, sampler)
            if sampler.has_new_args:
                ensemble = repeat_warmup(key_data, sampler, monitor, ess)
            else:
                ensemble = DeviceEnsemble.upload_sampler(sampler, key_data)
        else:
            problem = read_problem(V, x0, domain, args, config)
            _check_untraced(problem.target, problem.start)
            problem = attach_box_proposal(problem, ess)
            if chains is None and is_accelerator() and not problem.config.has_few_chains:
                chains = sizing.count_accelerator_chains(problem.target, problem.start, ess, draws)
            elif chains is None and problem.config.has_few_chains and ess >= 100 * FEW_CHAINS:
                chains = FEW_CHAINS  # warm-up is then a small part, and diagnostics are cheaper
            chain_count = arguments.read_chain_count(chains, problem, arguments.MIN_CHAINS)
            criteria = _build_criteria(ess, draws, chain_count, problem)
            backend = select_components(problem.target, problem.config, chain_count).backend
            function_count = criteria.variable_count + len(problem.start) + 1
            start_compiling_reductions(backend, function_count, problem.start.dtype)
            ensemble = warm_up_ensemble(key_data, problem, chains, monitor, ess)
        # Warm-up may have fallen back to an ensemble of another size.
        criteria = _build_criteria(ess, draws, ensemble.backend.chain_count, ensemble.template)
        return _SamplingLoop(ensemble, criteria, monitor, file).run_stages()


@contextmanager
def _attach_result(build_result: Callable[[BaseException], Result | None]) -> Iterator[None]:
    """Give any exception a `result`, unless it has one. A failure to build it hides nothing."""
    try:
        yield
    except BaseException as error:
        if getattr(error, "result", None) is None:
            with suppress(Exception):
                error.result = None  # type: ignore[attr-defined]
                error.result = build_result(error)  # type: ignore[attr-defined]
        raise


def _read_continuation(
    sampler: Sampler, extras: tuple, args: Any, method: str, check_convexity: bool | None
) -> Sampler:
    if any(extra is not None for extra in extras) or arguments.read_args(args) or method != "auto":
        raise InputError(
            "A Sampler already fixes x0, domain, args, chains, method and max_trials. "
            "Leave them out, or pass V itself to start afresh."
        )
    if np.ndim(sampler.status):
        raise InputError("sample takes one sampler. For a batch of samplers, use Sampler.run.")
    if check_convexity is not None:
        config = sampler.config._replace(check_convexity=bool(check_convexity))
        sampler = dataclasses.replace(sampler, config=config)
    if sampler.status == Status.NOT_LOGCONCAVE and not sampler.config.check_convexity:
        raise NotLogconcaveError(
            "This sampler failed the convexity test, which may have ended its warm-up early. "
            "Call warm_up again with check_convexity=False."
        )
    needs_warmup = sampler.status == Status.UNSETTLED and sampler.has_new_args
    if sampler.status != Status.OK and not needs_warmup:
        raise failures.build_error(jax.device_get(sampler))
    if sampler.num_chains < arguments.MIN_CHAINS:
        raise InputError(
            f"sample estimates standard errors from at least {arguments.MIN_CHAINS} chains, and "
            f"this Sampler has {sampler.num_chains}. Call warm_up with chains="
            f"{arguments.MIN_CHAINS} or more, or draw without diagnostics with Sampler.run."
        )
    return sampler


def _build_criteria(ess: float, draws: int, chain_count: int, problem: Any) -> StoppingCriteria:
    # A draw is held twice while the result is assembled, the second time in float64 on a polytope.
    size, value_bytes = problem.position_spec.size, 8 + 4 * problem.target.domain.has_transform
    draw_bytes = chain_count * size * value_bytes
    sizes = chain_count, size, draw_bytes
    criteria = StoppingCriteria(min(ess, 1e18), draws, *sizes, problem.config.has_few_chains)
    remedy = "Lower ess or draws, or take the draws in parts with Sampler.run."
    arguments.check_memory(1.25 * criteria.planned_draws * criteria.draw_bytes, remedy)
    return criteria


class _SamplingLoop:
    """The host decides when to stop, from a few numbers per call."""

    def __init__(self, ensemble: DeviceEnsemble, criteria: Any, monitor: Any, file: Any) -> None:
        self.ensemble, self.backend = ensemble, ensemble.backend
        self.criteria, self.monitor, self.file = criteria, monitor, file
        stored = None if file is None else file.take_buffer(self.backend.shard_count)
        thin = criteria.choose_thinning(ensemble.estimate_cycle_cost())
        self.buffer = stored or DrawBuffer(thin=thin)
        self.buffer.resume_run(criteria)
        self.written_cycles = stored and stored.cycles
        self.passed: Diagnostics | None = None
        self.draw_bytes_on_device, self.memory_budget = 0, sizing.get_memory_budget()

    def run_stages(self) -> Result:
        with _attach_result(lambda _: self._build_result()):
            failure = self._draw_until_done()
            self._write_checkpoint()
            result = self._build_result()
        if failure is None:
            return result
        cause, remedy = failure
        reached = np.min(result.sampler.position_spec.ravel(result.ess, float))
        raise ConvergenceError(
            f"{cause}: the diagnostics had not passed, with ESS {reached:,.0f} of "
            f"{self.criteria.ess:,.0f}. {remedy}. The draws so far are in this error's .result.",
            result,
        )

    def _draw_until_done(self) -> tuple[str, str] | None:
        """Return the cause and the remedy if a limit is reached before the diagnostics pass."""
        buffer, backend, criteria = self.buffer, self.backend, self.criteria
        assemble = partial(assemble_draws, self.ensemble.template, is_exact=False)
        while True:
            if buffer.stages[-1].draw_count >= buffer.stages[-1].required_draws:
                if (diagnostics := buffer.end_stage(criteria, assemble)) is not None:
                    failures.check_resolution(self.ensemble.template, diagnostics.ess)
                    self.passed = diagnostics
                    return None
            elif buffer.cycles >= criteria.max_cycles:
                remedy = "Give linear constraints as a Polytope, or rescale x"
                return "The chains mix too slowly", remedy
            elif buffer.draw_count >= criteria.max_draws:
                remedy = "Lower ess, or take the draws in parts with Sampler.run"
                return "The draws have reached the memory limit", remedy
            elif backend.synchronize_flag(self.monitor.is_expired):
                cause = f"max_time of {self.monitor.max_time:g} s ran out"
                return cause, "Allow more time or lower ess"
            else:
                if self.file is not None and backend.synchronize_flag(self.file.is_due()):
                    self._write_checkpoint()
                self._take_draws()

    def _write_checkpoint(self) -> None:
        if self.file is None or self.written_cycles == self.buffer.cycles:
            return
        sampler = self.ensemble.fetch_sampler()
        try:
            self.file.write_run(sampler, self.buffer)
        except Exception as error:
            self.backend.synchronize_flag(True)
            error.add_note("The draws so far are in this error's .result.")
            raise
        if self.backend.synchronize_flag(False):  # no process continues until the file exists
            raise WriteError(f"Process 0 could not write {self.file.path}; see its error.")
        self.written_cycles = self.buffer.cycles

    def _build_result(self) -> Result:
        return Result.from_buffer(self.ensemble.fetch_sampler(), self.buffer, self.passed)

    def _take_draws(self) -> None:
        """Advance the open stage by about a second's work."""
        buffer, backend, (required, done, *_) = self.buffer, self.backend, self.buffer.stages[-1]
        affordable = self.ensemble.count_affordable_draws(buffer.thin)
        per_call = min(affordable, backend.capacity)
        call_count = min(affordable // per_call, backend.queue_length)
        starts = range(done, required, per_call)[:call_count]
        counts = [min(required - start, per_call) for start in starts]
        planned = max(buffer.draw_count - done + required, self.criteria.planned_draws)

        self.ensemble, outputs = self.ensemble.run_calls(counts, buffer.thin)
        calls = zip(counts, outputs, backend.fetch_totals(outputs), strict=True)
        violations, template = 0.0, self.ensemble.template
        for count, output, totals in calls:
            arrays, sums = output.buffers, tuple(result.moment_sums for result in output.results)
            if 2 * per_call < backend.capacity:  # most of every array would stay unused
                arrays = [array[:, :per_call] for array in arrays]
            buffer.add_block(DrawBlock(arrays, count), sums, totals)
            self.draw_bytes_on_device += sum(array.nbytes for array in arrays)
            violations += totals.convexity_violations
        violations *= buffer.midpoint_count / (len(counts) * backend.chain_count)
        evidence = violations, buffer.infeasible_midpoints, buffer.midpoint_count
        preconditioner = template.parameters.preconditioner
        if template.config.check_convexity and is_nonconvex(*evidence, preconditioner):
            raise failures.build_convexity_error(self.ensemble.fetch_sampler())
        if self.draw_bytes_on_device > self.memory_budget:
            buffer.move_draws_to_host()
            self.draw_bytes_on_device = 0
        self.monitor.show_progress("draws per chain", buffer.draw_count, planned)
