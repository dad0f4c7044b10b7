"""The `domain` argument: a polytope, a predicate, one of SciPy's constraints, or a list of them."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.densities.quadratic import QuadraticPotential
from jaxino.densities.tracing import call_predicate
from jaxino.errors import InputError
from jaxino.geometry import Polytope
from jaxino.geometry.inputs import read_side
from jaxino.geometry.intersection import intersect_polytopes
from jaxino.utils.arrays import convert_to_arrays, get_namespace
from jaxino.utils.pytrees import PositionSpec

_ACCEPTED_FORMS = (
    "a Polytope or a function contains(x), SciPy's Bounds, LinearConstraint or "
    "NonlinearConstraint, or a list of these"
)


class DomainParts(NamedTuple):
    """The domain is the intersection of those of the first two that are not None.

    Attributes:
        contains: All predicates and nonlinear constraints, as a function of x and `args`.
        compute_violation: The most by which x exceeds a limit of a nonlinear constraint.
    """

    polytope: Polytope | None = None
    contains: Callable[..., Array] | None = None
    compute_violation: Callable[[Any], Array] | None = None


class _NonlinearLimits(NamedTuple):
    """lower <= function(x) <= upper. As arrays, the limits are data and not part of a program."""

    label: str
    function: Callable[[Any], Any]
    lower: Any
    upper: Any

    def compute_violation(self, position: Any) -> Array:
        values = jnp.ravel(jnp.asarray(self.function(position)))
        if values.dtype == bool:
            raise InputError(
                f"The function of {self.label} returns a bool. Pass it as a domain of its own, "
                "or return the number that the limits apply to."
            )
        if len(self.lower) not in (1, len(values)):
            raise InputError(
                f"The function of {self.label} returns {len(values)} values, but lb and ub have "
                f"{len(self.lower)}. Give one limit for all, or one for each."
            )
        return jnp.max(jnp.maximum(values - self.upper, self.lower - values))


def read_domain(V: Any, x0: Any, domain: Any) -> DomainParts:
    """Check the types of V and of the domain. A quadratic V with no domain gets a free polytope."""
    if not (V is None or callable(V)):
        raise InputError(
            f"V must be a function, not {type(V).__name__}. A Polytope or a constraint goes in "
            "domain=."
        )
    size = V.size if isinstance(V, QuadraticPotential) else None
    parts = split_domain(domain, x0, size)
    if parts.polytope is not None or parts.contains is not None:
        return parts
    if V is None:
        raise InputError("There is nothing to sample. Pass a potential V, a domain, or both.")
    return parts if size is None else DomainParts(Polytope(bounds=[(None, None)] * size))


def split_domain(domain: Any, x0: Any = None, default_size: int | None = None) -> DomainParts:
    """Group the domain by kind. Scalar bounds alone have the size of x0, or else `default_size`."""
    linear, predicates, limits = {}, [], []
    for label, part in _list_parts(domain, "domain"):
        if isinstance(part, Polytope) or _is_scipy_instance(part, "Bounds", "LinearConstraint"):
            linear[label] = part
        elif _is_scipy_instance(part, "NonlinearConstraint"):
            limits.append(_read_limits(label, part))
        elif callable(part):
            predicates.append(part)
        else:
            raise _build_type_error(label, part)
    if x0 is not None and any(_is_scipy_instance(part, "Bounds") for part in linear.values()):
        default_size = PositionSpec.from_position(convert_to_arrays(x0, "x0")).size
    polytope = intersect_polytopes(linear, default_size) if linear else None
    compute_violation = partial(_compute_max_violation, limits) if limits else None
    if compute_violation is not None:
        predicates.append(lambda position, *args: compute_violation(position) <= 0)
    return DomainParts(polytope, intersect_predicates(predicates), compute_violation)


def intersect_predicates(predicates: list[Callable[..., Any]]) -> Callable[..., Array] | None:
    def contains(position: Any, *args: Any) -> Array:
        return jnp.stack([call_predicate(each, position, *args) for each in predicates]).all()

    return contains if len(predicates) > 1 else next(iter(predicates), None)


def hide_closed_form(V: Any, parts: DomainParts) -> Any:
    """Return V as a plain function if a predicate cuts the polytope.

    The kernels for a uniform or a quadratic density on a polytope never evaluate a predicate.
    """
    if parts.polytope is None or parts.contains is None:
        return V
    return (lambda position, *args: 0.0) if V is None else partial(V)


def _compute_max_violation(limits: list[_NonlinearLimits], position: Any) -> Array:
    return jax.tree.reduce(jnp.maximum, [each.compute_violation(position) for each in limits])


def _is_scipy_instance(part: Any, *class_names: str) -> bool:
    # An instance can exist only after scipy.optimize, which is slow to import, has been imported.
    module = sys.modules.get("scipy.optimize")
    return bool(module) and isinstance(part, tuple(getattr(module, name) for name in class_names))


def _list_parts(domain: Any, label: str) -> list[tuple[str, Any]]:
    if domain is None:
        return []
    if callable(domain) or not isinstance(domain, list | tuple):
        return [(label, domain)]
    if any(isinstance(part, int | float | np.number) for part in domain):
        raise _build_type_error(label, domain)
    return [pair for i, part in enumerate(domain) for pair in _list_parts(part, f"{label}[{i}]")]


def _build_type_error(label: str, part: Any) -> InputError:
    remedy = ""
    if hasattr(part, "reactions"):
        remedy = " Convert a model with Polytope.from_cobra."
    elif isinstance(part, dict):
        remedy = ' Write {"type": "ineq", "fun": g} as NonlinearConstraint(g, 0, np.inf).'
    elif isinstance(part, list | tuple | np.ndarray | Array):
        remedy = " Write (lower, upper) pairs as Polytope(bounds=...)."
    return InputError(f"{label} must be {_ACCEPTED_FORMS}, not {type(part).__name__}.{remedy}")


def _read_limits(label: str, constraint: Any) -> _NonlinearLimits:
    sides = read_side(constraint.lb, "lower", -np.inf), read_side(constraint.ub, "upper", np.inf)
    if len({side.size for side in sides} - {1}) > 1:
        raise InputError(
            f"In {label}, lb has {sides[0].size} entries and ub has {sides[1].size}. Give both "
            "one entry, or one for each value of the function."
        )
    xp = get_namespace(sides)
    lower, upper = (xp.array(a) for a in xp.broadcast_arrays(*(side.ravel() for side in sides)))
    if xp is np and (lower >= upper).any():
        raise InputError(
            f"{label} has lb >= ub, which leaves no volume to sample. Make lb less than ub, or "
            "write a linear equality as a LinearConstraint."
        )
    return _NonlinearLimits(label, constraint.fun, lower, upper)
