"""`estimate_log_evidence`: `log_normalizer` for a NumPyro model."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from numpyro import handlers

from jaxino.errors import InfeasibleError, JaxinoError
from jaxino.integration import Estimate, log_normalizer
from jaxino.numpyro import supports
from jaxino.numpyro.problem import ModelProblem, SiteConstraints
from jaxino.numpyro.sites import ModelCall, check_proper_priors
from jaxino.runtime import arguments
from jaxino.runtime.host import check_untraced

_PRIOR_KEY_MASK = np.uint32([0, 0, 0, 1])  # keys are hashed, so one bit separates the streams
_MIN_SECONDS = 1e-3


def estimate_log_evidence(
    key: Array | int,
    model: Callable[..., Any],
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    inequalities: Callable[[dict], Any] | None = None,
    equalities: Callable[[dict], Any] | None = None,
    init_params: dict | None = None,
    tolerance: float = 0.05,
    chains: int | None = None,
    max_time: float | None = None,
    progress: bool = True,
    check_convexity: bool = True,
) -> Estimate:
    """Estimate the log marginal likelihood of a NumPyro model, with every normalising constant.

    The latent sites are the prior. Observed sites and factors are the likelihood.

    Args:
        key, model, model_args, model_kwargs, init_params: As for `sample_posterior`.
        inequalities, equalities: As for `sample_posterior`. They restrict the prior, which is
            normalised again by a second integral, over the sites that they involve.
        tolerance, chains, max_time, progress, check_convexity: As for `log_normalizer`.
            `tolerance` and `max_time` are for both integrals together.

    Raises:
        InputError: A prior is improper, masked or scaled, or the model is unsupported.
        InfeasibleError: No point of the supports satisfies the constraints.
        JaxinoError: The other errors of `log_normalizer`, with any estimate so far in `.result`.
    """
    remedy = "Call it with concrete arguments. For a gradient, use jaxino.log_normalizer with args."
    check_untraced("estimate_log_evidence", remedy, key, model_args, model_kwargs, init_params)
    key_data = arguments.read_key(key)
    tolerance = arguments.read_positive(tolerance, "tolerance")
    max_time = math.inf if max_time is None else arguments.read_positive(max_time, "max_time")
    deadline = time.monotonic() + max_time
    call = ModelCall.from_arguments(model, model_args, model_kwargs)
    constraints = SiteConstraints.from_keywords(inequalities, equalities)
    trace = call.trace_prototype()
    joint = ModelProblem.from_trace(call, trace, constraints, init_params)
    check_proper_priors(trace)

    def integrate_problem(key_data: Any, problem: ModelProblem, tolerance: float) -> Estimate:
        options: Any = {"domain": problem.domain, "tolerance": tolerance, "chains": chains}
        options |= {"progress": progress, "check_convexity": check_convexity}
        options["max_time"] = max(deadline - time.monotonic(), _MIN_SECONDS)
        with problem.translate_errors():
            estimate = log_normalizer(key_data, problem.potential, problem.start, **options)
        if estimate.dimension < 0:
            raise InfeasibleError(
                "No point of the sites' supports satisfies inequalities and equalities, so there "
                "is no prior. Relax them; sample_posterior names the rows that conflict."
            )
        return estimate

    log_divisor, divisor_stderr = supports.compute_log_measure_ratio(trace, joint.sites.spec), 0.0
    if names := constraints.list_constrained_sites(joint.sites):
        prior = _build_prior_problem(call, constraints, joint.start, names)
        try:
            mass = integrate_problem(key_data ^ _PRIOR_KEY_MASK, prior, tolerance / math.sqrt(2))
        except (JaxinoError, KeyboardInterrupt) as error:
            error.result = None  # type: ignore[union-attr]
            error.add_note(f"This arose in normalising the constrained prior of {names}.")
            raise
        log_divisor += mass.value - supports.compute_log_measure_ratio(trace, prior.sites.spec)
        divisor_stderr = mass.stderr

    def normalize_estimate(estimate: Estimate) -> Estimate:
        value, stderr = estimate.value - log_divisor, math.hypot(estimate.stderr, divisor_stderr)
        return dataclasses.replace(estimate, value=float(value), stderr=stderr)

    try:
        remaining_tolerance = math.sqrt(tolerance**2 - divisor_stderr**2)
        return normalize_estimate(integrate_problem(key_data, joint, remaining_tolerance))
    except (JaxinoError, KeyboardInterrupt) as error:
        if isinstance(partial_estimate := getattr(error, "result", None), Estimate):
            error.result = normalize_estimate(partial_estimate)  # type: ignore[union-attr]
        raise


def _build_prior_problem(
    call: ModelCall, constraints: SiteConstraints, start: dict[str, Any], names: list[str]
) -> ModelProblem:
    """Return the constrained prior of the sites `names`.

    A constrained site has no latent parent, so the other sites integrate to 1 and are left out.
    """
    others = {name: value for name, value in start.items() if name not in names}

    def is_hidden(site: dict[str, Any]) -> bool:
        return site["type"] == "sample" and site["name"] not in names

    def restrict_constraint(function: Callable[[dict], Any] | None) -> Callable | None:
        return None if function is None else lambda sites: function(others | sites)

    call = call._replace(model=handlers.block(handlers.substitute(call.model, others), is_hidden))
    constraints = SiteConstraints(*map(restrict_constraint, constraints))
    return ModelProblem.from_trace(call, call.trace_prototype(), constraints, None)
