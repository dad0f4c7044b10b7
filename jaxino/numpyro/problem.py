"""From a model and its constraints to a potential, a start and a domain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from jaxino import errors
from jaxino.densities.tracing import PretracedPotential, compute_potentials
from jaxino.geometry import Polytope
from jaxino.numpyro import supports
from jaxino.numpyro.sites import ModelCall, Sites
from jaxino.numpyro.state import build_error
from jaxino.utils.arrays import convert_to_arrays
from jaxino.utils.pytrees import get_working_dtype

_MIN_CANDIDATES, _MAX_CANDIDATES = 16, 512
_MAX_BATCH_ELEMENTS = 2**22


class SiteConstraints(NamedTuple):
    """The keywords `inequalities` and `equalities`: linear functions of the latent sites."""

    inequalities: Callable[[dict], Any] | None
    equalities: Callable[[dict], Any] | None

    @classmethod
    def from_keywords(cls, inequalities: Any, equalities: Any) -> Self:
        if not all(each is None or callable(each) for each in (inequalities, equalities)):
            raise errors.InputError(
                "inequalities and equalities must be functions of the sites, such as "
                'lambda sites: 1 - sites["x"].sum().'
            )
        return cls(inequalities, equalities)

    def extract_rows(self, sites: Sites) -> list[list[supports.Rows]]:
        """Return a list for each keyword, which is empty if that is None."""
        return [
            []
            if each is None
            else [supports.extract_linear_rows(each, label, sites.spec, sites.parents)]
            for label, each in self._asdict().items()
        ]

    def list_rows(self, trace: dict[str, Any], sites: Sites) -> list[list[supports.Rows]]:
        """Return the inequalities and the equalities, of the supports and then of the keywords."""
        pairs = supports.list_support_rows(trace, sites.spec), self.extract_rows(sites)
        return [implied + stated for implied, stated in zip(*pairs, strict=True)]

    def list_constrained_sites(self, sites: Sites) -> list[str]:
        """Return the sites that have a nonzero coefficient in either keyword."""
        is_constrained = np.zeros(sites.spec.size, bool)
        for rows in self.extract_rows(sites):
            for matrix, _ in rows:
                is_constrained[matrix.col] = True
        return [name for name, mask in sites.spec.unravel(is_constrained).items() if mask.any()]


class ModelProblem(NamedTuple):
    """A model with concrete data, as the arguments `V`, `x0` and `domain` of `sample`."""

    sites: Sites
    potential: Callable[[dict[str, Any]], Any]
    start: dict[str, Any]
    domain: Polytope | None

    @classmethod
    def from_trace(
        cls, call: ModelCall, trace: dict[str, Any], constraints: SiteConstraints, init_params: Any
    ) -> Self:
        """`trace` is the prototype trace of `call`."""
        sites = Sites.from_trace(call, trace)
        spec = sites.spec
        bounds = supports.list_bounds(trace, spec, np.float64)
        inequalities, equalities = constraints.list_rows(trace, sites)
        domain = supports.build_polytope(bounds, inequalities, equalities, spec)
        given = _read_init_params(init_params, {n: trace[n]["value"] for n in sites.parents})
        dtype = get_working_dtype({name: trace[name]["value"] for name in given})
        potential = PretracedPotential.from_function(sites.build_potential(call), spec, dtype)
        start = _find_start(potential, given, trace, use_given=bool(init_params))
        return cls(sites, potential, start, domain)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Restate errors about V and the polytope in terms of the sites."""
        try:
            yield
        except errors.InfeasibleError as error:
            error.add_note(
                "A_ub stands for the steps of any ordered sites and then the entries of "
                "inequalities; A_eq for the sums of any simplex or zero-sum sites and then those "
                "of equalities."
            )
            raise
        except errors.NotLogconcaveError as error:
            translated = build_error(errors.Status.NOT_LOGCONCAVE, list(self.sites.parents))
            translated.result = error.result
            raise translated from error


def _read_init_params(init_params: Any, feasible: dict[str, Any]) -> dict[str, Any]:
    given = {} if init_params is None else convert_to_arrays(init_params, "init_params")
    shapes = {name: np.shape(value) for name, value in feasible.items()}
    if not isinstance(given, dict) or any(shapes.get(n) != np.shape(given[n]) for n in given):
        raise errors.InputError(
            f"init_params must be a dict of constrained values, for sites among {shapes}."
        )
    return feasible | given


@jax.jit
def _constrain_candidates(transforms: dict, unconstrained: dict, first: dict) -> dict[str, Any]:
    """Map a batch of points into the supports, and replace its first point by `first`."""
    return {
        name: jnp.asarray(jax.vmap(transform)(unconstrained[name])).at[0].set(first[name])
        for name, transform in transforms.items()
    }


def _find_start(
    potential: PretracedPotential, given: dict, trace: dict, use_given: bool
) -> dict[str, Any]:
    """Return `given` if `use_given` and V is finite there, or else the best of many points.

    A poor point may lie where NumPyro has clipped a probability, and V is no longer convex.
    """
    spec, dtype, density = potential.spec, potential.dtype, potential.density
    affordable = _MAX_BATCH_ELEMENTS // max(density.estimate_cost()[1], spec.size)
    count = min(max(affordable, _MIN_CANDIDATES), _MAX_CANDIDATES)
    transforms = {name: biject_to(trace[name]["fn"].support) for name in given}
    generator, scales = np.random.default_rng(0), np.geomspace(0.1, 100, count)
    noise = {}
    for name, transform in transforms.items():
        shape = transform.inverse_shape(np.shape(given[name]))
        # Independent noise cannot find a scale or a location that a site's entries have in common.
        offsets = generator.uniform(-2, 2, count)
        noise[name] = np.moveaxis(generator.normal(size=(*shape, count)) * scales + offsets, -1, 0)

    points = spec.ravel(jax.device_get(_constrain_candidates(transforms, noise, given)), dtype)
    potentials = jax.device_get(compute_potentials(density, points))
    is_finite = np.isfinite(potentials)
    if not is_finite.any():
        raise errors.InputError(
            "No start was found at which the model's density is positive. State linear "
            "constraints with inequalities= rather than as a factor of -inf, or pass init_params. "
            "Check too that the data lie in their supports and hold no NaN."
        )
    best = np.argmin(np.where(is_finite, potentials, np.inf))
    return spec.unravel(points[0 if use_given and is_finite[0] else best])
