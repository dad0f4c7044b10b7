"""The keys of the file format. They are frozen, whatever the fields are called in the code.

Version 2 added those of split HMC, of the low-rank preconditioner, of a box, of a sparse polytope,
and of the sequential conditional proposal.
"""

from typing import Any

import numpy as np

from jaxino.domains.box import BoxDomain
from jaxino.domains.dense_polytope import DensePolytope, Inequalities
from jaxino.domains.sparse_polytope import SparsePolytope
from jaxino.errors import InputError
from jaxino.kernels.composition import EnsembleState, KernelParameters, StepCounters
from jaxino.kernels.coordinate_metropolis import CoordinateParameters
from jaxino.kernels.lifted import LiftedParameters
from jaxino.kernels.reflective_hmc import ReflectiveParameters
from jaxino.kernels.sequential_conditional import ChainProposal
from jaxino.kernels.split_hmc import SplitParameters
from jaxino.kernels.student_t import StudentTParameters
from jaxino.preconditioners.dense import DensePreconditioner
from jaxino.preconditioners.low_rank import LowRankPreconditioner
from jaxino.utils.algebra import AffineTransform
from jaxino.utils.pytrees import PositionSpec

type Arrays = dict[str, Any]

METHODS = "auto", "gradient_free", "lifted"

# For each class, the key of each field. A field that is None is not stored.
_KEYS: dict[type, dict[str, str]] = {
    EnsembleState: {
        "position": "chains.position",
        "potential": "chains.value",
        "level_slack": "chains.headroom",
        "ids": "chains.ids",
    },
    StepCounters: {"cycles": "clock.cycles", "steps": "clock.steps"},
    DensePreconditioner: {
        "mean": "tuning.frame.mean",
        "_factor": "tuning.frame.factor",
        "_inverse": "tuning.frame.inverse",
    },
    KernelParameters: {
        "block_counts": "tuning.counts",
        "potential_mean": "tuning.value_centre",
        "potential_scale": "tuning.value_spread",
    },
    ReflectiveParameters: {
        "degrees_of_freedom": "tuning.freedom",
        "max_reflections": "tuning.max_bounces",
        "hessian": "tuning.quadric.curvature",
        "gradient": "tuning.quadric.slope",
    },
    StudentTParameters: {"degrees_of_freedom": "tuning.freedom"},
    LiftedParameters: {},
    SplitParameters: {
        "step_size": "split_hmc.step_size",
        "duration": "split_hmc.duration",
        "max_kicks": "split_hmc.max_kicks",
        "max_reflections": "split_hmc.max_reflections",
    },
    LowRankPreconditioner: {
        "mean": "low_rank.mean",
        "_scales": "low_rank.scales",
        "_directions": "low_rank.directions",
        "_stretches": "low_rank.stretches",
        "block_count": "low_rank.block_count",
    },
    ChainProposal: {
        "rows": "proposal.rows",
        "bounds": "proposal.bounds",
        "shift": "proposal.shift",
        "slopes": "proposal.slopes",
        "scale": "proposal.scale",
        "origin": "proposal.origin",
        "matrix": "proposal.matrix",
        "inverse": "proposal.inverse",
    },
    SparsePolytope: {
        "gram": "sparse.gram",
        "leverages": "sparse.leverages",
        "offsets": "sparse.offsets",
        "widths": "sparse.widths",
        "shift": "sparse.shift",
        "coefficients": "sparse.coefficients",
        "groups": "sparse.groups",
        "table_bits": "sparse.table_bits",
        "equation_bits": "sparse.equation_bits",
        "equation_indices": "sparse.equation_indices",
    },
    BoxDomain: {"lower": "box.lower", "upper": "box.upper"},
    Inequalities: {"normals": "walls.normals", "offsets": "walls.offsets"},
    AffineTransform: {"shift": "chart.shift", "basis": "chart.basis", "residual": "chart.residue"},
    DensePolytope: {"facets": "walls.facets", "axis_rows": "walls.touched", "axes": "chart.axes"},
}


class UnknownContainerError(Exception):
    """A position holds a class of the user's, whose name is the argument."""


def encode_fields(*parts: Any) -> Arrays:
    fields = {key: getattr(p, name) for p in parts for name, key in _KEYS[type(p)].items()}
    return {key: np.asarray(value) for key, value in fields.items() if value is not None}


def decode_fields(cls: Any, arrays: Arrays, **others: Any) -> Any:
    return cls(**{name: arrays.get(key) for name, key in _KEYS[cls].items()} | others)


def encode_domain(domain: Any) -> Arrays:
    parts = (domain, domain.inequalities, domain.transform) if domain.is_constrained else ()
    return encode_fields(*[domain] if isinstance(domain, BoxDomain | SparsePolytope) else parts)


def decode_polytope(arrays: Arrays) -> Any:
    """Return the `DensePolytope`, the `SparsePolytope`, the `BoxDomain` or None."""
    if "sparse.gram" in arrays:
        return decode_fields(SparsePolytope, arrays, dimension=len(arrays["sparse.offsets"]))
    if "box.lower" in arrays:
        return BoxDomain.from_bounds(
            arrays["box.lower"], arrays["box.upper"], arrays["box.lower"].dtype
        )
    if "walls.normals" not in arrays:
        return None
    rows, transform = decode_fields(Inequalities, arrays), decode_fields(AffineTransform, arrays)
    return decode_fields(DensePolytope, arrays, inequalities=rows, transform=transform)


def decode_state(arrays: Arrays) -> tuple[EnsembleState, StepCounters]:
    return decode_fields(EnsembleState, arrays), decode_fields(StepCounters, arrays)


def encode_parameters(parameters: KernelParameters, method: str) -> Arrays:
    if method not in METHODS:
        raise InputError(f"Only the methods {METHODS} can be saved, not {method!r}.")
    if isinstance(parameters.preconditioner, LowRankPreconditioner):
        return encode_fields(parameters, parameters.preconditioner, *parameters.kernels)
    (coordinate, joint, *others), mean = parameters.kernels, parameters.preconditioner.mean
    arrays = {
        "tuning.step_sizes": np.append(coordinate.step_sizes, joint.step_size),
        "tuning.use_axes": np.asarray(coordinate.use_axes),
        # The format always has these two. They are the values that leave a kernel unaffected.
        "tuning.freedom": np.array(12 + 2 * len(mean), mean.dtype),
        "tuning.max_bounces": np.array(0, np.int32),
    }
    return arrays | encode_fields(parameters, parameters.preconditioner, joint, *others)


def decode_parameters(arrays: Arrays, method: str) -> KernelParameters:
    split: tuple = ()
    if (duration := arrays.get("split_hmc.duration")) is not None:
        split = (decode_fields(SplitParameters, arrays, energy_tolerance=np.zeros_like(duration)),)
    if "low_rank.mean" in arrays:
        preconditioner = decode_fields(LowRankPreconditioner, arrays)
        return decode_fields(KernelParameters, arrays, preconditioner=preconditioner, kernels=split)
    sizes = arrays["tuning.step_sizes"]
    auto_type = ReflectiveParameters if "walls.normals" in arrays else StudentTParameters
    joint_type = LiftedParameters if method == "lifted" else auto_type
    joint = decode_fields(joint_type, arrays, step_size=sizes[..., 2])
    kernels = CoordinateParameters(sizes[..., :2], arrays["tuning.use_axes"]), joint, *split
    preconditioner = decode_fields(DensePreconditioner, arrays)
    return decode_fields(KernelParameters, arrays, preconditioner=preconditioner, kernels=kernels)


def describe_position(spec: PositionSpec) -> dict[str, Any]:
    """Return the arrays' names, shapes and containers as JSON, which no JAX version affects."""

    def describe_node(node: Any) -> Any:
        if node is None or isinstance(node, np.ndarray):
            return node if node is None else {"array": list(node.shape)}
        if type(node) in (list, tuple):
            return {type(node).__name__: list(map(describe_node, node))}
        if type(node) is dict and all(type(key) in (str, int) for key in node):
            return {"dict": [[key, describe_node(value)] for key, value in node.items()]}
        return {"other": type(node).__name__}

    arrays = zip(spec.list_leaf_names(), spec.shapes, strict=True)
    containers = describe_node(spec.unravel(np.zeros(spec.size)))
    return {"arrays": [[name, list(shape)] for name, shape in arrays], "containers": containers}


def build_example(description: Any) -> Any:
    """Return a position with these containers. Its arrays take no memory."""
    if description is None:
        return None
    ((kind, content),) = description.items()
    if kind == "array":
        return np.broadcast_to(0.0, content)
    if kind == "dict":
        return {key: build_example(value) for key, value in content}
    if kind == "other":
        raise UnknownContainerError(content)
    return {"list": list, "tuple": tuple}[kind](map(build_example, content))
