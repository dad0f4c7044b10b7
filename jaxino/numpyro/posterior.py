"""`sample_posterior`: `sample` for a NumPyro model."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jax import Array

from jaxino.errors import InputError
from jaxino.inference.sampling import sample
from jaxino.numpyro.deterministic import (
    check_deterministic_memory,
    compute_deterministic_draws,
    read_deterministic_prototypes,
)
from jaxino.numpyro.problem import ModelProblem, SiteConstraints
from jaxino.numpyro.sites import ModelCall
from jaxino.runtime import arguments
from jaxino.runtime.host import check_untraced
from jaxino.runtime.result import Result
from jaxino.utils.pytrees import get_working_dtype


def sample_posterior(
    key: Array | int,
    model: Callable[..., Any],
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    inequalities: Callable[[dict], Any] | None = None,
    equalities: Callable[[dict], Any] | None = None,
    init_params: dict | None = None,
    deterministic: bool = True,
    ess: float = 4000,
    draws: int = 1,
    chains: int | None = None,
    max_time: float | None = None,
    max_trials: int | None = None,
    method: str = "auto",
    progress: bool = True,
    checkpoint: str | os.PathLike | None = None,
    check_convexity: bool = True,
) -> Result:
    """Sample the posterior of a NumPyro model that is logconcave in its constrained space.

    Args:
        key: A JAX key, or an integer seed.
        model, model_args, model_kwargs: It is called as `model(*model_args, **model_kwargs)`.
        inequalities: A linear function of the dict of latent sites. It returns an array, or
            several, all of whose entries must be >= 0.
        equalities: The same, for entries that must be 0.
        init_params: Constrained values of some latent sites, at which to start.
        deterministic: Include the deterministic sites in the result.
        ess, draws, chains, max_time, max_trials, method, progress, checkpoint, check_convexity:
            As for `sample`. The stopping rule applies to the latent sites.

    Returns:
        A `Result` whose draws and statistics are dicts by site name, of constrained values.

    Raises:
        InputError: The model is unsupported, as with a discrete site or a subsampled plate.
        JaxinoError: The other errors of `sample`, with the partial result in `.result`.
    """
    remedy = "Call it with concrete arguments, or use jaxino.warm_up(..., num_steps=500) there."
    check_untraced("sample_posterior", remedy, key, model_args, model_kwargs, init_params)
    key_data = arguments.read_key(key)
    call = ModelCall.from_arguments(model, model_args, model_kwargs)
    constraints = SiteConstraints.from_keywords(inequalities, equalities)
    trace = call.trace_prototype()
    prototypes = read_deterministic_prototypes(trace) if deterministic else {}
    check_deterministic_memory(prototypes, arguments.read_positive(ess, "ess"))
    problem = ModelProblem.from_trace(call, trace, constraints, init_params)

    def label_sites(result: Result) -> Result:
        dtype, spec = get_working_dtype(problem.start), problem.sites.spec
        return result._add_variables(
            compute_deterministic_draws(call, prototypes, spec, result.draws, dtype)
        )

    options: Any = {"ess": ess, "draws": draws, "chains": chains, "max_time": max_time}
    options |= {"max_trials": max_trials, "method": method, "progress": progress}
    options |= {"checkpoint": checkpoint, "check_convexity": check_convexity}
    try:
        with problem.translate_errors():
            result = sample(
                key_data, problem.potential, problem.start, domain=problem.domain, **options
            )
    except BaseException as error:
        if isinstance(partial_result := getattr(error, "result", None), Result):
            with suppress(Exception):  # a failure here must not hide `error`
                error.result = label_sites(partial_result)  # type: ignore[attr-defined]
        raise
    try:
        return label_sites(result)
    except InputError as error:
        error.result = result
        error.add_note("The draws of the latent sites are in this error's .result.")
        raise
