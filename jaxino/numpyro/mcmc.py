"""The kernel that NumPyro calls."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import identity, is_prng_key

from jaxino.adaptation.kernel_weights import count_coordinate_blocks
from jaxino.adaptation.loop import run_traced_warmup
from jaxino.backends.sizing import count_covariance_chains
from jaxino.domains.unconstrained import Unconstrained
from jaxino.errors import InputError, Status
from jaxino.kernels import composition as kernels
from jaxino.kernels.composition import Composition, EnsembleState, KernelParameters
from jaxino.numpyro.problem import SiteConstraints
from jaxino.numpyro.signature import Signature, compute_signature, compute_traced_bounds
from jaxino.numpyro.sites import ModelCall, Sites, check_model, select_deterministic_values
from jaxino.numpyro.state import InAndOutState, build_error, check_status, invalidate_traces
from jaxino.numpyro.warmup import KernelOptions, run_untraced, warm_up_model
from jaxino.protocols import Domain, Target
from jaxino.runtime import arguments
from jaxino.runtime.components import select_components
from jaxino.runtime.problem import build_target
from jaxino.runtime.sampler import Sampler, set_failure
from jaxino.utils.arrays import enable_full_precision, get_namespace, is_traced
from jaxino.utils.batching import get_batch_maximum, vmap_last
from jaxino.utils.pytrees import PositionSpec, select_tree

_BLOCK_CYCLES = 3  # for each visit to a Gibbs block, which costs little beside a step of NUTS
_RETUNING_CHAINS, _RETUNING_ITERATIONS = 128, 1000

# NumPyro traces its loop afresh for every run, but finds these two in jit's cache.
_run_cycles = jax.jit(kernels.run_cycles, static_argnums=(1, 2, 4, 5))
_build_steps = jax.jit(Composition.build_steps, static_argnums=0)


class WarmEnsemble(NamedTuple):
    """The whole ensemble of the last warm-up on the host. Its fields are as in `InAndOutState`."""

    fingerprint: int
    parameters: KernelParameters
    chains: EnsembleState
    polytope: Domain | None
    bounds: np.ndarray | None = None
    row_digest: np.uint32 | None = None
    traced_bounds: np.ndarray | None = None

    def is_for(self, signature: Signature) -> bool:
        has_same_bounds = self.bounds is not None and np.array_equal(self.bounds, signature.bounds)
        return has_same_bounds and int(signature.fingerprint) == self.fingerprint

    def has_shapes_of(self, state: InAndOutState) -> bool:
        pairs = ((each.polytope, each.parameters) for each in (self, state))
        own, other = (
            [(path, np.shape(a)) for path, a in jax.tree.leaves_with_path(p)] for p in pairs
        )
        return own == other

    def get_start(self, spec: PositionSpec) -> dict[str, Any]:
        """Return the sites' values at the first chain."""
        flat = self.chains.position[:, 0]
        return spec.unravel(self.polytope.transform_to_user(flat) if self.polytope else flat)

    def replace_chains(self, state: InAndOutState, key_data: Any, is_due: Array) -> InAndOutState:
        """If `is_due`, give the state chains of this ensemble, and its parameters and domain."""
        chains = _choose_chains(self.chains, key_data, len(state.chains.ids))
        fields = self._asdict() | {"chains": chains._replace(ids=state.chains.ids)}
        names = [name for name in self._fields[1:] if getattr(state, name) is not None]
        return state._replace(
            **{n: select_tree(is_due, fields[n], getattr(state, n)) for n in names}
        )


class InAndOut(MCMCKernel):
    """A kernel for a model that is logconcave in its constrained space.

    Interval, positive, ordered, simplex and zero-sum supports form a polytope. The kernel warms up
    an ensemble of its own before NumPyro's first step, and hands NumPyro as many of those chains
    as it asked for. As a block of `numpyro.infer.Gibbs`, only the block need be logconcave.

    Args:
        model: A NumPyro model.
        inequalities: A linear function of the dict of latent sites. It returns an array, or
            several, all of whose entries must be >= 0.
        equalities: The same, for entries that must be 0.
        warmup_chains: The size of the ensemble, at least 16. The default is that of `warm_up`.
        max_time: Seconds after which to give up the ensemble's warm-up.
        max_trials: The maximum trials of the backward step. The default, 1, is the fastest.
        method: "auto" uses the model's gradient where that is faster, and "gradient_free" never.
        check_convexity: Refuse a model that is seen not to be logconcave.
    """

    sample_field = "z"
    _sites: Sites
    _ensemble: WarmEnsemble
    _last_call: tuple[ModelCall, Signature] | None = None  # the last with concrete data

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        inequalities: Callable[[dict], Any] | None = None,
        equalities: Callable[[dict], Any] | None = None,
        warmup_chains: int | None = None,
        max_time: float | None = None,
        max_trials: int | None = None,
        method: str = "auto",
        check_convexity: bool = True,
    ) -> None:
        check_model(model)
        constraints = SiteConstraints.from_keywords(inequalities, equalities)
        if warmup_chains is not None:
            limits = arguments.MIN_CHAINS, arguments.MAX_CHAINS
            warmup_chains = arguments.read_count(warmup_chains, "warmup_chains", *limits)
        max_time = None if max_time is None else arguments.read_positive(max_time, "max_time")
        if method not in ("auto", "gradient_free"):
            raise InputError(f'method must be "auto" or "gradient_free", not {method!r}.')
        config = arguments.read_config(method, max_trials, check_convexity)
        self.model = model
        self._options = KernelOptions(*constraints, warmup_chains, max_time, config)

    @property
    def _sample_fn(self) -> Callable | None:
        """`MCMC` reads this before each run from a warm state, and calls `init` if it is None."""
        self._detect_mutation()
        return None if self._last_call is None else self.sample

    def _record_call(self, call: ModelCall, dtype: Any) -> tuple[ModelCall, Signature]:
        """Compute the signature of a call with concrete data, and keep both."""

        def describe_call() -> tuple[ModelCall, Signature]:
            concrete = call.reset_other_blocks()
            signature = compute_signature(concrete, self._sites, self._options, dtype)
            return concrete, jax.device_get(signature)

        self._last_call = run_untraced(describe_call)
        return self._last_call

    def _detect_mutation(self) -> None:
        """`MCMC` reuses a trace for equal arguments, even if the model's closures have changed."""
        if self._last_call is None:
            return
        (call, before), self._last_call = self._last_call, None
        with suppress(Exception):  # whatever is still an error for the next call raises in `init`
            if self._record_call(call, before.bounds.dtype)[1].equals(before):
                return
        invalidate_traces()

    def _warm_up(self, key_data: Any, call: ModelCall, start: Any, count: int) -> Sampler:
        """Warm up at least `count` chains on the host, and keep them."""
        self._sites, sampler = warm_up_model(key_data, call, self._options, start, count)
        dtype = sampler.chains.potential.dtype
        call, (fingerprint, bounds, row_digest, _) = self._record_call(call, dtype)
        polytope = None if type(sampler.target.domain) is Unconstrained else sampler.target.domain
        traced_bounds = run_untraced(compute_traced_bounds, call, self._sites.spec, bounds)
        fields = sampler.parameters, sampler.chains, polytope, bounds, row_digest, traced_bounds
        self._ensemble = WarmEnsemble(int(fingerprint), *fields)
        return sampler

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> InAndOutState:
        """Warm up from `init_params`, which are constrained; of a batch, from the first."""
        count = 1 if is_prng_key(rng_key) else len(rng_key)
        if not is_prng_key(rng_key):
            init_params = jax.tree.map(lambda a: a[0], init_params)
        call = ModelCall(self.model, model_args, model_kwargs or {})
        key_data = _read_batch_key(rng_key)
        self._detect_mutation()
        sampler = self._warm_up(key_data, call, init_params, count)
        target, parameters, ensemble = sampler.target, sampler.parameters, self._ensemble
        composition = select_components(target, sampler.config).composition
        shapes = _build_steps.eval_shape(composition, target, parameters)

        host: Any = np  # eager JAX would compile every operation
        state = InAndOutState(
            *({}, host.zeros(()), sampler.status, host.int32(0), host.int32(num_warmup), rng_key),
            chains=_choose_chains(ensemble.chains, key_data, count),
            counters=sampler.counters,
            parameters=parameters,
            fingerprint=host.uint32(ensemble.fingerprint),
            bounds=host.asarray(ensemble.bounds),
            polytope=ensemble.polytope,
            row_digest=host.uint32(ensemble.row_digest),
            traced_bounds=host.asarray(ensemble.traced_bounds),
            diffusions=jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes),  # until step 1
        )
        return _fill_outputs(state, target.domain, sampler.status, self._sites.spec)

    @enable_full_precision()
    def sample(
        self, state: InAndOutState, model_args: tuple, model_kwargs: dict | None
    ) -> InAndOutState:
        """Make one draw with every chain."""
        call, spec = ModelCall(self.model, model_args, model_kwargs or {}), self._sites.spec
        dtype, key_data = state.chains.potential.dtype, _read_batch_key(state.rng_key)
        if set(state.z) != set(self._sites.parents) or spec.size != state.bounds.shape[-1]:
            raise build_error(Status.BAD_START, list(state.z))
        state, status = state._replace(i=state.i + 1), jnp.max(state.status)

        # NumPyro may bring other data than the last call's, and Gibbs other values of its blocks.
        if has_traced_data := is_traced(call.get_data()):
            signature = compute_signature(call, self._sites, self._options, dtype)
        else:
            _, signature = self._record_call(call, dtype)
        has_same_domain = signature.has_domain_of(state)
        is_stale = is_retuned = (signature.fingerprint != state.fingerprint) | ~has_same_domain
        state = state._replace(fingerprint=jnp.asarray(signature.fingerprint))

        is_on_host = not (call.others or has_traced_data)
        if is_on_host and not self._ensemble.is_for(signature):
            # The state's own key and positions are traced, so the last ensemble supplies the start.
            start = run_untraced(self._ensemble.get_start, spec)
            self._warm_up(key_data, call, start, len(state.chains.ids))

        V = self._sites.build_potential(call)
        target = build_target(V, None, spec, dtype, (), state.polytope)
        composition = select_components(
            target, self._options.config.match_parameters(state.parameters)
        ).composition
        if is_on_host and self._ensemble.has_shapes_of(state):
            state = self._ensemble.replace_chains(state, key_data, is_stale)
            target = target._replace(domain=state.polytope or target.domain)
        else:
            status = set_failure(status, ~has_same_domain, Status.BAD_START)
            evaluate = partial(vmap_last(target.compute_potential), state.chains.position)
            is_changed = bool(call.others) or is_stale
            potential = lax.cond(is_changed, evaluate, lambda: state.chains.potential)
            state = state._replace(chains=state.chains._replace(potential=potential))
            may_fail: Any = True
            if call.others:
                # The parameters are frozen before any draw is kept. Only the last of these warm-ups
                # may report a failure, since the other blocks take unlikely values at first.
                is_retuned |= (state.i & (state.i - 1) == 0) & (state.i <= state.num_warmup)
                may_fail = 2 * state.i > state.num_warmup
            is_due = is_retuned & (status == Status.OK)
            state, new_status = _repeat_warmup(state, target, composition, is_due)
            status = jnp.where(is_due & may_fail, new_status, status)
        parameters, thin = state.parameters, _BLOCK_CYCLES if call.others else 1
        if call.others and not composition.has_few_chains:
            # A block's distribution leaves the joint kernel's frozen reference, so step every axis.
            minimum = count_coordinate_blocks(composition, len(state.chains.position))
            block_counts = jnp.asarray(parameters.block_counts).at[0].max(minimum)
            parameters = parameters._replace(block_counts=block_counts)
        if state.diffusions is not None:
            build = partial(_build_steps, composition, target, parameters)
            diffusions = lax.cond(is_retuned | (state.i == 1), build, lambda: state.diffusions)
            state = state._replace(diffusions=diffusions)
        inputs = kernels.RunInputs(target, parameters, state.counters, key_data, state.diffusions)
        counters, _, (chains, *_) = _run_cycles(inputs, 1, thin, state.chains, composition, 1)
        is_invalid = ~jnp.isfinite(chains.potential).all()
        if call.others:  # the first values of the other blocks may exclude the chain
            is_invalid &= state.i > state.num_warmup
        status = set_failure(status, is_invalid, Status.BAD_START)
        state = state._replace(chains=chains, counters=counters)
        return _fill_outputs(state, target.domain, status, spec)

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        """Add the deterministic sites."""
        call = ModelCall(self.model, model_args, model_kwargs or {})

        @jax.jit  # NumPyro first calls this eagerly, which would compile every operation
        def add_deterministic(values: dict[str, Array]) -> dict[str, Array]:
            return values | select_deterministic_values(call.trace_values(values))

        return add_deterministic

    def get_diagnostics_str(self, state: InAndOutState) -> str:
        """Raise on failure, so that the progress bar of a single chain stops early."""
        check_status(state)
        return ""

    def get_constrain_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        """`Gibbs` calls this under `jit` for each step, and outside it before each run."""
        if not is_traced(jnp.zeros(())):
            self._detect_mutation()
        return identity

    def refresh(
        self, state: InAndOutState, model_args: tuple, model_kwargs: dict | None
    ) -> InAndOutState:
        """Nothing to do, since `sample` sees for itself when the model has changed."""
        return state

    def wrap_model(self, wrapper: Callable) -> "InAndOut":
        kernel = copy.copy(self)
        kernel.model = wrapper(self.model)
        return kernel

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_call": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_recipe": "_options", "_warm": "_ensemble"}  # as in format version 1
        self.__dict__.update({renamed.get(key, key): value for key, value in state.items()})


def _repeat_warmup(
    state: InAndOutState, target: Target, composition: Composition, is_due: Array
) -> tuple[InAndOutState, Array]:
    """If `is_due`, warm up again from the first chain. Return the state, and the new status."""
    (dimension, count), current = state.chains.position.shape, (state.parameters, state.chains)
    key = state.rng_key if is_prng_key(state.rng_key) else state.rng_key[0]

    def warm_up() -> tuple:
        start = state.chains.position[:, 0], arguments.read_key(jax.random.fold_in(key, state.i))
        iterations = jnp.where(is_due, _RETUNING_ITERATIONS, 0)
        least = count if composition.has_few_chains else max(_RETUNING_CHAINS, 4 * dimension, count)
        warmup_count = count_covariance_chains(target, least, composition.has_few_chains)
        static = warmup_count, count, composition
        parameters, chains, _, status = run_traced_warmup(target, *start, iterations, 0.0, *static)
        updated = select_tree(status == Status.OK, (parameters, chains), current)
        return *updated, jnp.where(is_due, status, jnp.int32(Status.OK))

    is_any = get_batch_maximum(is_due)  # or `vmap` would run both branches at every step
    parameters, chains, status = lax.cond(is_any, warm_up, lambda: (*current, jnp.int32(Status.OK)))
    return state._replace(parameters=parameters, chains=chains), status


@partial(jax.jit, static_argnums=3)
@enable_full_precision()
def _fill_outputs(
    state: InAndOutState, domain: Domain, status: Array, spec: PositionSpec
) -> InAndOutState:
    """Fill in the fields that NumPyro collects."""
    # Rounding in the transform could carry a point across a bound.
    flat = jnp.clip(domain.transform_to_user(state.chains.position.T), *state.bounds[:, None])
    flat, potential = jnp.where(status == Status.OK, flat, jnp.nan), state.chains.potential
    if is_prng_key(state.rng_key):
        flat, potential = flat[0], potential[0]
    status = jnp.full(potential.shape, status, jnp.int32)
    return state._replace(z=spec.unravel(flat), potential_energy=potential, status=status)


def _choose_chains(ensemble: EnsembleState, key_data: Any, count: int) -> EnsembleState:
    """The key chooses the chains, because traced calls share one ensemble."""
    indices = (key_data[1] % len(ensemble.ids) + np.arange(count)) % len(ensemble.ids)
    return jax.tree.map(lambda a: get_namespace(indices).asarray(a)[..., indices], ensemble)


def _read_batch_key(rng_key: Array) -> Any:
    """One key drives a whole batch, in which each chain has a stream of its own."""
    return arguments.read_key(rng_key if is_prng_key(rng_key) else rng_key[0])
