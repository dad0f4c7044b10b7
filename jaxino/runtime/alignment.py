"""One order of the variables for x0, a polytope, a quadratic V and args."""

from typing import Any

import jax
import numpy as np

from jaxino.densities.quadratic import QuadraticPotential
from jaxino.errors import InputError
from jaxino.geometry import Polytope
from jaxino.geometry.labels import Labels, get_labels, get_position_labels, is_positional
from jaxino.runtime.arguments import read_args
from jaxino.utils.arrays import is_traced
from jaxino.utils.pytrees import PositionSpec


def align_potential(V: Any, polytope: Polytope | None, x0: Any, spec: PositionSpec) -> Any:
    """Return V with its variables in the order of the polytope's names, or else of x0's labels.

    If V names only some of those, the result has them all and is constant in the others.
    """
    if not isinstance(V, QuadraticPotential) or V.labels is None:
        return V
    if polytope is not None and polytope.names is not None:
        return V.align_variables(polytope.names, "the polytope")
    labels = get_labels(x0) or get_position_labels(spec, V.labels)
    if labels is None and V.size < spec.size and not is_positional(V.labels):
        raise InputError(
            f"The {type(V).__name__} names {V.size} variables, such as {V.labels[0]!r}, but the "
            f"problem has {spec.size} variables without names. Name them with "
            "Polytope(names=...), or with the labels or keys of x0."
        )
    return V.align_variables(labels, "x0")


def get_variable_names(domain: Any, x0: Any) -> Labels:
    """Return the names of a polytope, or else the distinct labels of a vector x0."""
    if isinstance(domain, Polytope) and domain.names:
        return domain.names
    labels = get_labels(x0) if getattr(x0, "ndim", 0) == 1 else None
    return labels if labels and not is_positional(labels) and len({*labels}) == len(x0) else None


def read_ordered_args(args: Any, names: Labels) -> tuple:
    """Like `read_args`, but raise if an axis is labelled with `names` in another order."""
    if not names:
        return read_args(args)
    for leaf in jax.tree.leaves(args):
        axes = leaf.indexes.values() if hasattr(leaf, "coords") and hasattr(leaf, "dims") else ()
        axes = leaf.axes if hasattr(leaf, "iloc") else axes
        for labels in (tuple(map(str, axis)) for axis in axes if len(axis) == len(names)):
            if labels != names and set(labels) == set(names):
                raise InputError(
                    f"A {type(leaf).__name__} in args has the labels {list(labels)!s:.80}, but the "
                    f"variables are in the order {list(names)!s:.80}, and V receives both without "
                    "labels. Reorder it with .loc, or use .to_numpy() to match it by position."
                )
    return read_args(args)


def check_key_order(V: Any, polytope: Polytope | None, x0: Any, spec: PositionSpec) -> None:
    """Raise if the problem depends on whether x0's keys are taken as written or sorted."""
    names: Labels = None if polytope is None else polytope.names
    labels = tuple(spec.list_labels()) if names else ()
    if names == labels:
        return
    if names and set(names) == set(labels):
        raise InputError(
            f"The polytope's columns are named {list(names)}, but x0 flattens to {list(labels)}: "
            "a dict's keys are taken in sorted order. Put the columns in that order."
        )
    order = np.concatenate(_list_written_indices(spec.unravel(np.arange(spec.size)), x0))
    if np.array_equal(order, np.arange(spec.size)):
        return
    subject = None
    if polytope is not None and not _is_symmetric_polytope(polytope, order):
        subject = "polytope"
    elif isinstance(V, QuadraticPotential) and (names or is_positional(V.labels)):
        V = align_potential(V, polytope, x0, spec)
        # The caller reports a V of another size.
        subject = None if V.size != spec.size or V.is_symmetric(order) else type(V).__name__
    if subject is not None:
        raise InputError(
            f"The order of the {subject}'s variables is ambiguous: a dict's keys are taken in "
            f"sorted order, {spec.list_leaf_names()}, but those of x0 are written in another. "
            f"Write both x0 and the {subject} in sorted order, or make x0 a NamedTuple."
        )


def _list_written_indices(indices: Any, position: Any) -> list[np.ndarray]:
    """Return the arrays of `indices`, in the insertion order of the dicts in `position`."""

    def reorder_node(node: Any, written: Any) -> Any:
        if not isinstance(node, dict):
            return node.reshape(-1)
        return [_list_written_indices(node[key], written[key]) for key in written]

    nodes = jax.tree.map(reorder_node, indices, position, is_leaf=lambda n: isinstance(n, dict))
    return jax.tree.leaves(nodes)


def _is_symmetric_polytope(polytope: Polytope, order: np.ndarray) -> bool:
    A_ub, _, A_eq, _, lower, upper = polytope.get_arrays()
    arrays = [each.T for each in (A_ub, A_eq, lower, upper) if each is not None]
    return not is_traced(arrays) and not any((each[order] != each).sum() for each in arrays)
