"""Migration of pickles that name the modules of format version 1, which no longer exist."""

import pkgutil
import sys
from collections import namedtuple
from collections.abc import Iterator
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

from jaxino.storage import file_keys

# For each former module and class: a class with the same fields, in the same order; the fields of
# a tuple that format 1 has keys for; or None for a cache that is discarded.
_CLASSES: dict[str, dict[str, str | None]] = {
    "core": {},
    "core.cycle": {
        "Chains": "kernels.composition:EnsembleState",
        "Clock": "kernels.composition:StepCounters",
    },
    "core.diffusions": {"Student": None},
    "core.frame": {"Frame": "mean factor inverse"},
    "core.health": {"Status": "errors:Status"},
    "core.layout": {"Layout": "utils.pytrees:PositionSpec"},
    "core.target": {"Chart": "shift basis axes residue"},
    "core.tuning": {
        "Settings": "runtime.components:StaticConfig",
        "Quadric": "curvature slope",
        "Tuning": "frame step_sizes use_axes counts freedom max_bounces quadric "
        "value_centre value_spread",
    },
    "core.walls": {"Walls": "normals offsets facets touched", "Mirror": None, "Reference": None},
    "geometry.centring": {"Quadratic": "utils.algebra:QuadraticForm"},
    "geometry.hull": {"Hull": "storage.pickles:_DiscardedObject"},
    "geometry.system": dict.fromkeys(("System", "Entries"), "storage.pickles:_DiscardedObject"),
    "numpyro.kernel": {
        "InAndOut": "numpyro.mcmc:InAndOut",
        "InAndOutState": "storage.pickles:_StateMigration",
        "_Warm": "storage.pickles:_EnsembleMigration",
    },
    "numpyro.model": {"Sites": "numpyro.sites:Sites"},
    "numpyro.start": {"Recipe": "numpyro.warmup:KernelOptions"},
    "potentials": {
        "Gaussian": "densities.quadratic:Gaussian",
        "Linear": "densities.quadratic:Linear",
    },
    "sampler": {"RunInfo": "runtime.sampler:RunInfo"},
}


def _flatten_fields(prefix: str, part: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(part, "_fields"):
        for name, value in part._asdict().items():
            yield from _flatten_fields(f"{prefix}.{name}", value)
    elif part is not None:
        yield prefix, part


def _decode_tuples(*parts: Any) -> tuple:
    """Return the parameters and the polytope, from the tuples that format 1 names."""
    arrays = dict(chain.from_iterable(map(_flatten_fields, ("tuning", "walls", "chart"), parts)))
    return file_keys.decode_parameters(arrays, "auto"), file_keys.decode_polytope(arrays)


class _DiscardedObject:
    """Accepts the fields of a tuple or the attributes of a dataclass, for a polytope's old hull."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)


class _StateMigration:
    def __new__(cls, *fields: Any) -> Any:
        parameters, polytope = _decode_tuples(fields[8], *fields[11:13])
        state_type = pkgutil.resolve_name("jaxino.numpyro.mcmc:InAndOutState")
        return state_type(*fields[:8], parameters, *fields[9:11], polytope)


class _EnsembleMigration:
    def __new__(
        cls, fingerprint: int, parameters: Any, chains: Any, transform: Any, rows: Any = None
    ) -> Any:
        parameters, polytope = _decode_tuples(parameters, rows, transform)
        ensemble_type = pkgutil.resolve_name("jaxino.numpyro.mcmc:WarmEnsemble")
        return ensemble_type(fingerprint, parameters, chains, polytope)


def _resolve_class(classes: dict[str, str | None], name: str) -> type:
    if name not in classes:
        raise AttributeError(name)
    if (entry := classes[name]) is None:
        return type(name, (), {"__init__": lambda *_: None})  # accepts any fields and any state
    return pkgutil.resolve_name(f"jaxino.{entry}") if ":" in entry else namedtuple(name, entry)  # type: ignore[misc]


def register_former_modules() -> None:
    for name, classes in _CLASSES.items():
        module = sys.modules[f"jaxino.{name}"] = ModuleType(f"jaxino.{name}")
        vars(module).update(__getattr__=partial(_resolve_class, classes), __path__=[])
