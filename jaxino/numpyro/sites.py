"""Read a NumPyro model: its latent sites, and V in the constrained space."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import (
    Delta,
    ImproperUniform,
    MaskedDistribution,
    TransformedDistribution,
)

from jaxino.errors import InputError
from jaxino.numpyro import supports
from jaxino.numpyro.validation import enforce_supports
from jaxino.utils.jaxprs import interpret_jaxpr
from jaxino.utils.pytrees import PositionSpec

GIBBS_SITES_KWARG = "_gibbs_sites"  # the keyword in which NumPyro passes the other blocks' values


def check_model(model: Any) -> None:
    if not callable(model):
        raise InputError(f"model must be a NumPyro model, not {type(model).__name__}.")


def select_latent_values(trace: dict[str, Any]) -> dict[str, Any]:
    samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
    return {name: site["value"] for name, site in samples.items() if not site["is_observed"]}


def select_deterministic_values(trace: dict[str, Any]) -> dict[str, Any]:
    return {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"}


class ModelCall(NamedTuple):
    """A model with its arguments. In a Gibbs block these include the other blocks' values."""

    model: Callable[..., Any]
    args: tuple
    kwargs: dict

    @classmethod
    def from_arguments(cls, model: Any, model_args: Any, model_kwargs: Any) -> "ModelCall":
        check_model(model)
        if not isinstance(model_args, tuple | list):
            raise InputError(
                f"model_args must be a tuple, not {type(model_args).__name__}. Write one argument "
                "as (data,), and pass keyword arguments as model_kwargs."
            )
        if not (model_kwargs is None or isinstance(model_kwargs, Mapping)):
            raise InputError(f"model_kwargs must be a dict, not {type(model_kwargs).__name__}.")
        return cls(model, tuple(model_args), dict(model_kwargs or {}))

    @property
    def others(self) -> dict[str, Any]:
        return self.kwargs.get(GIBBS_SITES_KWARG, {})

    def condition_on(self, others: dict[str, Any]) -> "ModelCall":
        return self._replace(kwargs={**self.kwargs, GIBBS_SITES_KWARG: others}) if others else self

    def reset_other_blocks(self) -> "ModelCall":
        """Condition on feasible values of the other blocks, which do not depend on the chain."""
        if not self.others:
            return self
        trace = self.condition_on(dict.fromkeys(self.others)).trace_prototype()
        return self.condition_on({name: trace[name]["value"] for name in self.others})

    def get_data(self) -> tuple[tuple, dict]:
        """Return the arguments, without the other blocks' values."""
        return self.args, self.condition_on(dict.fromkeys(self.others)).kwargs

    def trace_values(self, values: dict[str, Any]) -> dict[str, Any]:
        return self._trace_model(handlers.substitute(self.model, values))

    def trace_samples(self, values: dict[str, Any]) -> dict[str, Any]:
        return {n: s for n, s in self.trace_values(values).items() if s["type"] == "sample"}

    def trace_prototype(self) -> dict[str, Any]:
        """A trace in which each latent site takes a feasible value in its support."""
        feasible = handlers.substitute(self.model, substitute_fn=_build_feasible_value)
        return self._trace_model(handlers.seed(feasible, 0))

    def _trace_model(self, model: Callable[..., Any]) -> dict[str, Any]:
        # A trial value may give a distribution a bad parameter. That makes V infinite or NaN.
        with enforce_supports(True):
            return handlers.trace(model).get_trace(*self.args, **self.kwargs)


def _build_feasible_value(site: dict[str, Any]) -> Any:
    if site["type"] != "sample" or site["value"] is not None:
        return None
    support = site["fn"].support
    zeros = np.zeros(site["fn"].shape(site["kwargs"].get("sample_shape") or ()), np.float32)
    value = support.feasible_like(zeros)
    if support.is_discrete:
        return value.astype(int)
    return jnp.nan_to_num(value.astype(float), posinf=0, neginf=0)


def _convert_integer_scalar(value: Any) -> Any:
    """Tracing treats a JAX array as data, but makes any other integer part of the program."""
    is_scalar = isinstance(value, int | np.generic | np.ndarray) and np.ndim(value) == 0
    if not is_scalar or np.asarray(value).dtype.kind not in "biu" or abs(int(value)) >= 2**31:
        return value
    with jax.core.eval_context():
        return jax.device_put(value)


def _convert_total_count(distribution: Any) -> Any:
    """Return `distribution` with any `total_count` as data. It need not be a pytree leaf."""
    conversions = ("total_count", _convert_integer_scalar), ("base_dist", _convert_total_count)
    for name, convert in conversions:
        value = vars(distribution).get(name)
        if value is not None and (converted := convert(value)) is not value:
            distribution = copy.copy(distribution)
            vars(distribution)[name] = converted
    return distribution


def _compute_log_prob(site: dict[str, Any], validate: bool | None) -> Array:
    """A site's term of the log density. Only validation makes it -inf outside the support."""
    distribution, value = _convert_total_count(site["fn"]), _convert_integer_scalar(site["value"])
    with enforce_supports(validate, overrides=validate is not None):
        terms = distribution.log_prob(value if validate is None else jnp.asarray(value))
    return jnp.sum(terms if site["scale"] is None else site["scale"] * terms)


def _trace_dependencies(function: Callable[[dict], Any], values: dict[str, Any]) -> Any:
    """Return `function(values)` with each array replaced by the set of keys that it depends on."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(values)

    def propagate(equation: Any, operands: list[frozenset]) -> list[frozenset]:
        return [frozenset().union(*operands)] * len(equation.outvars)

    inputs = [frozenset([path[0].key]) for path, _ in jax.tree.leaves_with_path(values)]
    found = interpret_jaxpr(jaxpr, inputs, lambda _: frozenset(), propagate)
    return jax.tree.unflatten(jax.tree.structure(outputs), found)


@dataclasses.dataclass(frozen=True)
class Sites:
    """What does not change with a model's data.

    `validate` overrides every setting of validation for some sites. `parents` are the other latent
    sites, of any block, on which each latent site's distribution depends.
    """

    spec: PositionSpec
    validate: dict[str, bool]
    parents: dict[str, list[str]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"spec" if key == "layout" else key: state[key] for key in state})

    @classmethod
    def from_trace(cls, call: ModelCall, trace: dict[str, Any]) -> "Sites":
        """Read a prototype trace, and refuse a model that cannot be sampled correctly."""
        values = select_latent_values(trace)
        _check_site_types(trace, list(values))

        def compute_terms_and_supports(latent: dict[str, Any]) -> Any:
            conditioned = call.condition_on({name: latent[name] for name in call.others})
            sites = conditioned.trace_samples({name: latent[name] for name in values})
            terms = {name: _compute_log_prob(sites[name], False) for name in values}
            return terms, {name: jax.tree.leaves(sites[name]["fn"].support) for name in sites}

        terms, bounds = _trace_dependencies(compute_terms_and_supports, values | call.others)
        dependencies = {name: sorted(frozenset().union(*found)) for name, found in bounds.items()}
        validate = {name: True for name in dependencies if dependencies[name]}
        for name in values:
            if dependencies[name]:
                raise InputError(
                    f"The support of {name!r} depends on {dependencies[name]}: it is a truncation "
                    "whose bounds and normalising constant vary with another site. Sample a "
                    "standardised site with a fixed support, and shift and scale it in the model."
                )
            # The polytope holds an equality by construction.
            validate[name] = not supports.has_equalities(trace[name]["fn"].support)
        parents = {name: sorted(terms[name] - {name}) for name in values}
        return cls(PositionSpec.from_position(values), validate, parents)

    def build_potential(self, call: ModelCall) -> Callable[[dict[str, Any]], Any]:
        """V as a function of the latent sites."""

        def compute_potential(values: dict[str, Any]) -> Any:
            sites = call.trace_samples(values)
            return -sum(_compute_log_prob(sites[name], self.validate.get(name)) for name in sites)

        return compute_potential


def _find_components(distribution: Any, kind: type) -> list:
    """Return the outermost distributions of type `kind` in `distribution`, itself included."""
    leaves = jax.tree.leaves(distribution, is_leaf=lambda part: isinstance(part, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _is_degenerate(distribution: Any) -> bool:
    """Whether its mass lies in a set of lower dimension than its declared support."""
    return bool(_find_components(distribution, Delta)) or any(
        supports.has_equalities(part.base_dist.support)
        and supports.count_dimensions(part.base_dist) < supports.count_dimensions(part)
        for part in _find_components(distribution, TransformedDistribution)
    )


def check_proper_priors(trace: dict[str, Any]) -> None:
    """Refuse a latent site whose term of the density does not integrate to 1."""
    for name in select_latent_values(trace):
        distribution, scale = trace[name]["fn"], trace[name]["scale"]
        if _find_components(distribution, ImproperUniform):
            cause = "is ImproperUniform"
            remedy = (
                "Give it a proper distribution, and state an ordering or another linear "
                "constraint with inequalities=."
            )
        elif _find_components(distribution, MaskedDistribution):
            cause, remedy = "is masked", "Apply the mask to observed sites only."
        elif scale is not None and np.any(jax.device_get(scale) != 1):
            cause, remedy = "is scaled", "Apply numpyro.handlers.scale to observed sites only."
        else:
            continue
        raise InputError(
            f"The prior of {name!r} {cause}, so it does not integrate to 1 and the evidence is "
            f"undefined. {remedy}"
        )


def _check_site_types(trace: dict[str, Any], latent: list[str]) -> None:
    if not latent:
        raise InputError("The model has no latent site to sample. Leave some site unobserved.")
    if discrete := [name for name in latent if trace[name]["fn"].support.is_discrete]:
        raise InputError(
            f"jaxino cannot sample or integrate the discrete sites {discrete}. Observe them, sum "
            "them out, or sample with InAndOut and a DiscreteGibbs block in numpyro.infer.Gibbs."
        )
    if degenerate := [name for name in latent if _is_degenerate(trace[name]["fn"])]:
        raise InputError(
            f"The sites {degenerate} have no density on their supports, being a Delta or a "
            "transform of a simplex or zero-sum distribution. Sample the base distribution, and "
            "record the value with numpyro.deterministic."
        )
    imputed = (name for name in latent if name.endswith("_unobserved"))
    if masked := [n for n in imputed if _find_components(trace[n]["fn"], MaskedDistribution)]:
        raise InputError(
            f"obs_mask leaves {masked} with entries that have no density, which is improper. Drop "
            "obs_mask, fill the gaps with any valid value, and observe the site under "
            "numpyro.handlers.mask(mask=...)."
        )
    sizes = {name: site["args"] for name, site in trace.items() if site["type"] == "plate"}
    if plates := [n for n, (size, subset) in sizes.items() if subset is not None and subset < size]:
        raise InputError(
            f"The plates {plates} subsample, which makes the density random. "
            "Remove their subsample_size."
        )
