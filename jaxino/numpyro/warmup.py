"""Warm up an ensemble for a model, on the host, where an error can be raised."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxino import errors
from jaxino.inference.warmup import warm_up_ensemble
from jaxino.numpyro.problem import ModelProblem, SiteConstraints
from jaxino.numpyro.sites import ModelCall, Sites
from jaxino.runtime.components import StaticConfig
from jaxino.runtime.problem import read_problem
from jaxino.runtime.progress import ProgressMonitor
from jaxino.runtime.sampler import Sampler
from jaxino.utils.arrays import is_traced

type WarmModel = tuple[Sites, Sampler]


class KernelOptions(NamedTuple):
    """The keywords of `InAndOut`."""

    inequalities: Callable[[dict], Any] | None
    equalities: Callable[[dict], Any] | None
    warmup_chains: int | None
    max_time: float | None
    config: StaticConfig

    @property
    def constraints(self) -> SiteConstraints:
        return SiteConstraints(self.inequalities, self.equalities)


def run_untraced[Output](function: Callable[..., Output], *args: Any) -> Output:
    """Call `function` in a new thread, which is outside every trace and mesh."""
    with ThreadPoolExecutor(1) as pool:
        keep_precision = jax.enable_x64(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        return pool.submit(keep_precision(function), *args).result()


def warm_up_model(
    key_data: Any, call: ModelCall, options: KernelOptions, init_params: dict | None, chains: int
) -> WarmModel:
    """Warm up at least `chains` chains, even if NumPyro is tracing one chain of several."""
    if is_traced(call.get_data()):
        raise errors.InputError(
            "InAndOut warms up on the host, so the model's arguments cannot be traced. Call "
            "MCMC.run outside jit and vmap, or use jaxino.warm_up(..., num_steps=500) there."
        )
    warm_up = partial(_warm_up_concrete, options=options, chains=chains)
    if is_traced(key_data, init_params, call.others):
        # Traced values cannot reach the host, so all traced chains share a warm-up without them.
        start = None if is_traced(init_params) else init_params
        key_data = np.zeros(4, np.uint32)
        return run_untraced(lambda: warm_up(key_data, call.reset_other_blocks(), start))
    try:
        return warm_up(key_data, call, init_params)
    except (errors.ConvergenceError, errors.ImproperError, errors.PrecisionError):
        if not call.others:
            raise
    # Gibbs starts the other blocks at draws from their priors, which may be extreme.
    return warm_up(key_data, call.reset_other_blocks(), init_params)


def _warm_up_concrete(
    key_data: Any, call: ModelCall, init_params: Any, options: KernelOptions, chains: int
) -> WarmModel:
    model = ModelProblem.from_trace(call, call.trace_prototype(), options.constraints, init_params)
    with model.translate_errors(), ProgressMonitor(options.max_time, False) as monitor:
        problem = read_problem(
            model.potential, model.start, model.domain, (), options.config, needs_basis=True
        )
        if call.others:  # a block's distribution changes, which the coordinate kernel follows
            problem = problem.drop_gradient()
        ensemble = warm_up_ensemble(key_data, problem, options.warmup_chains, monitor, None, chains)
    return model.sites, ensemble.fetch_sampler()
