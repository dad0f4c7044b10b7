"""`log_normalizer` and `log_volume`: warm up, run a pilot, then average independent weights."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxino.backends.threads import FAST_COMPILE_OPTIONS
from jaxino.densities.quadratic import Gaussian
from jaxino.diagnostics.inspection import DEFAULT_ESS
from jaxino.errors import ConvergenceError, InfeasibleError, InputError
from jaxino.geometry.linalg import compute_log_volume
from jaxino.inference.warmup import RESULT_HINT, warm_up_ensemble
from jaxino.integration.annealer import Annealer, AnnealingSchedule
from jaxino.integration.boxes import integrate_box
from jaxino.integration.estimate import Estimate, estimate_rounding_error
from jaxino.integration.gradient import attach_gradient
from jaxino.integration.pilot import generate_schedules
from jaxino.integration.weights import Weights
from jaxino.protocols import Target
from jaxino.runtime import arguments
from jaxino.runtime.problem import Problem, read_problem
from jaxino.runtime.progress import ProgressMonitor
from jaxino.utils.arrays import enable_full_precision, is_traced

# Stopping when the error first dips would favour runs that have missed the large weights. So the
# number of chains is fixed beforehand, with this margin, and seldom needs to grow.
_STDERR_MARGIN = 0.85
_MIN_EFFICIENCY = 0.15
_MAX_CHAINS = 2**27
_MAX_EXTENSIONS = 20

_compute_potential = jax.jit(
    Target.compute_constrained_potential, compiler_options=FAST_COMPILE_OPTIONS
)


def log_normalizer(
    key: Array,
    V: Any = None,
    x0: Any = None,
    *,
    domain: Any = None,
    args: Any = (),
    tolerance: float = 0.05,
    chains: int | None = None,
    max_time: float | None = None,
    progress: bool = True,
    check_convexity: bool = True,
) -> Estimate:
    """Estimate the log of the integral of exp(-V) over the domain, for a convex V.

    With a `Gaussian` for V and a full-dimensional domain, that is the log of a probability. On a
    `Polytope` with equalities the measure is Euclidean within its affine hull.

    `jax.grad` of the value in `args` is minus the mean of V's gradient over draws. It raises
    `InputError` if the domain depends on them.

    Args:
        key, V, x0, domain, args, max_time, progress, check_convexity: As for `sample`.
        tolerance: The standard error to reach. Halving it takes four times the work.
        chains: The number of chains that warm up, at least 16.

    Raises:
        ConvergenceError: Time ran out, or the weights degenerated. Its `.result` is the unverified
            `Estimate` so far or None, as is that of the `KeyboardInterrupt` that Ctrl-C raises.
        PrecisionError: Rounding alone would use up the tolerance.
        InputError, ImproperError, NotLogconcaveError: As for `sample`.

    >>> import jax, jax.numpy as jnp
    >>> estimate = log_normalizer(jax.random.key(0), lambda x: jnp.abs(x - 3).sum(), jnp.zeros(2))
    >>> abs(estimate.value - math.log(4)) < 5 * estimate.stderr
    True
    """
    key_data = arguments.read_key(key)
    config = arguments.read_config("auto", None, check_convexity)
    tolerance = arguments.read_positive(tolerance, "tolerance")
    if chains is not None:
        chains = arguments.read_count(chains, "chains", arguments.MIN_CHAINS, arguments.MAX_CHAINS)
    if is_traced(args):
        options: Any = {"domain": domain, "chains": chains, "max_time": max_time}
        options |= {"progress": progress, "check_convexity": check_convexity}
        return attach_gradient(log_normalizer, key, V, x0, args, tolerance, options)
    with ProgressMonitor(max_time, progress) as monitor:
        try:
            problem = read_problem(V, x0, domain, args, config, needs_basis=True)
        except InfeasibleError:
            return Estimate(-math.inf, 0.0, -1)
        if not problem.config.has_few_chains:  # annealing is too short to repay a third kernel
            problem = problem.drop_gradient()
        if problem.rounded is not None and not problem.rounded.basis.any():
            return _integrate_point(V, problem, problem.rounded.shift)
        if (estimate := integrate_box(key_data, problem, tolerance, monitor)) is not None:
            return estimate
        try:
            ensemble = warm_up_ensemble(key_data, problem, chains, monitor, DEFAULT_ESS)
            sampler = ensemble.fetch_sampler()
        except ConvergenceError as error:
            raise ConvergenceError(str(error).removesuffix(RESULT_HINT)) from error
        except KeyboardInterrupt as interrupt:
            interrupt.result = None  # type: ignore[attr-defined]
            raise
        offset = 0.0
        if problem.rounded is not None:
            shift, basis, _ = sampler.build_float64_domain().transform  # type: ignore[attr-defined]
            offset = compute_log_volume(basis) - _compute_omitted_constant(V, problem, shift)
        annealer = Annealer(sampler, jax.device_get(key_data))
        estimate = _Integral(annealer, offset, tolerance, monitor).run_schedules()
    is_probability = isinstance(V, Gaussian) and estimate.dimension == V.size
    return (
        dataclasses.replace(estimate, value=min(estimate.value, 0.0))
        if is_probability
        else estimate
    )


def log_volume(
    key: Array,
    domain: Any,
    x0: Any = None,
    *,
    args: Any = (),
    tolerance: float = 0.05,
    chains: int | None = None,
    max_time: float | None = None,
    progress: bool = True,
    check_convexity: bool = True,
) -> Estimate:
    """Estimate the log volume of a convex domain, in any form that `sample` takes.

    A predicate needs a point `x0` inside it. An empty set gives -inf, and an unbounded set
    raises `ImproperError`. The rest is as for `log_normalizer`.
    """
    if domain is None:
        raise InputError("domain is None. Pass a Polytope, a function or a list of constraints.")
    options: Any = {"max_time": max_time, "progress": progress, "check_convexity": check_convexity}
    options |= {"domain": domain, "args": args, "tolerance": tolerance, "chains": chains}
    return log_normalizer(key, None, x0, **options)


def _compute_omitted_constant(V: Any, problem: Problem, origin: np.ndarray) -> float:
    """Return the constant that a reparameterized density omits from V: its value at `origin`."""
    return 0.0 if problem.form is None else float(problem.form.compute_value(origin) + V.constant)


def _integrate_point(V: Any, problem: Problem, point: np.ndarray) -> Estimate:
    with enable_full_precision():
        potential = jax.device_get(_compute_potential(*jax.device_put(problem[:2]))).item()
    potential += _compute_omitted_constant(V, problem, point)
    return Estimate(0.0 - potential if math.isfinite(potential) else -math.inf, 0.0, 0)


class _Integral:
    """The integration loop on the host. `offset` converts a log integral to the user's measure."""

    def __init__(
        self, annealer: Annealer, offset: float, tolerance: float, monitor: ProgressMonitor
    ) -> None:
        self.annealer, self.offset, self.monitor = annealer, offset, monitor
        self.tolerance, self.weights = tolerance, Weights()
        self.rounding_error = estimate_rounding_error(annealer.sampler, tolerance)
        allowed_variance = min(tolerance, 1) ** 2 - min(self.rounding_error, 0.7) ** 2
        self.target_stderr = _STDERR_MARGIN * math.sqrt(allowed_variance)

    def run_schedules(self) -> Estimate:
        try:
            report = partial(self._report_progress, "pilot segments")
            for schedule in generate_schedules(self.annealer, self.target_stderr, report):
                if (estimate := self._run_schedule(schedule)) is not None:
                    return estimate
            raise ConvergenceError(
                "The weights degenerated: a few chains carry most of the integral however slowly "
                "they anneal, so the standard error is unreliable. Check that V is convex, and "
                "give linear constraints as a Polytope. The unverified estimate is in this error's "
                ".result."
            )
        except (ConvergenceError, KeyboardInterrupt) as error:
            error.result = self._build_estimate()  # type: ignore[union-attr]
            raise

    def _run_schedule(self, schedule: AnnealingSchedule) -> Estimate | None:
        """Run the schedule to the tolerance, unless its weights are too uneven to trust."""
        self.weights, variance, policy = Weights(), schedule.variance, self.annealer.policy
        for _ in range(_MAX_EXTENSIONS):
            required = variance / self.target_stderr**2
            if required > _MAX_CHAINS:
                raise ConvergenceError(
                    f"A tolerance of {self.tolerance:g} would take {required:.1g} chains, and the "
                    f"limit is {_MAX_CHAINS:.1g}. Raise the tolerance."
                )
            batch_size, batch_count = policy.select_batches(required - self.weights.size)
            report = partial(self._report_chains, self.weights.size + batch_count * batch_size)
            for first in range(0, batch_count, policy.group_size):
                group_size = min(batch_count - first, policy.group_size)
                group_weights = self.annealer.run_group(schedule, batch_size, group_size, report)
                self.weights = self.weights.merge(group_weights)
                report(0)
                if self.weights.efficiency < _MIN_EFFICIENCY:
                    return None
            estimate = self._build_estimate()
            if estimate is not None and estimate.stderr <= self.tolerance:
                return estimate
            variance = self.weights.variance
        return None

    def _build_estimate(self) -> Estimate | None:
        if self.weights.size == 0:
            return None
        stderr = math.hypot(self.weights.stderr, self.rounding_error)
        return Estimate(self.weights.log_mean + self.offset, stderr, self.annealer.dimension)

    def _report_chains(self, total: int, group_progress: int) -> None:
        self._report_progress("chains", self.weights.size + group_progress, total)

    def _report_progress(self, activity: str, done: int, total: int | None = None) -> None:
        if self.monitor.is_expired and done != total:
            raise ConvergenceError(
                f"max_time of {self.monitor.max_time:g} s ran out before the stderr reached "
                f"{self.tolerance:g}. Allow more time or raise the tolerance. The estimate so far, "
                "if there is one, is in this error's .result."
            )
        self.monitor.show_progress(activity, done, total)
