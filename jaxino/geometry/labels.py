"""The labels of pandas and xarray input, and the alignment of arrays by them."""

import difflib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxino.errors import InputError
from jaxino.utils.pytrees import PositionSpec

type Labels = tuple[str, ...] | None


def convert_to_pandas(value: Any) -> Any:
    """Convert a DataArray with coordinates, or each one in a list or tuple, to pandas."""
    if type(value) in (list, tuple):
        return type(value)(convert_to_pandas(v) if hasattr(v, "dims") else v for v in value)
    is_labelled = getattr(value, "indexes", None) and getattr(value, "ndim", 0) in (1, 2)
    return value.to_pandas() if is_labelled else value


def get_labels(table: Any, axis: str = "index") -> Labels:
    """Return the labels of a pandas or xarray object along `axis` as strings, or else None."""
    table = convert_to_pandas(table) if hasattr(table, "dims") else table
    labels = getattr(table, axis, None) if hasattr(table, "to_numpy") else None
    return None if labels is None else tuple(map(str, labels))


def get_position_labels(spec: PositionSpec, expected: Sequence[str]) -> Labels:
    """Return the labels of a pytree's coordinates, or None if it does not name its variables."""
    position = spec.structure.unflatten(range(len(spec.shapes)))
    labels, is_named = (
        tuple(spec.list_labels()),
        isinstance(position, dict) or hasattr(position, "_fields"),
    )
    # The key of a single array names the whole vector, not its entries.
    is_named &= len(spec.shapes) > 1 or spec.shapes == ((),)
    return labels if is_named or set(labels) == set(expected) else None


def is_positional(labels: Labels) -> bool:
    """Return whether `labels` are absent, or are pandas' default of 0, 1, 2, ..."""
    return labels is None or all(label == str(index) for index, label in enumerate(labels))


def select_labels(sources: dict[str, Labels]) -> tuple[str, Labels]:
    """Return the name and the labels of the source to which the others are aligned."""
    found = [(name, labels) for name, labels in sources.items() if labels is not None]
    named = [(name, labels) for name, labels in found if not is_positional(labels)]
    if named and found and sorted(named[0][1]) != sorted(found[0][1]):
        return named[0]
    return found[0] if found else ("", None)


def find_order(labels: Labels, source: str, reference: Labels, target: str) -> np.ndarray | None:
    """Return the indices that put `labels` in the order of `reference`. None keeps their order."""
    if labels is None or reference is None or labels == reference:
        return None
    indices = {label: index for index, label in enumerate(labels)}
    if len(indices) == len(labels) == len(reference) and set(indices) == set(reference):
        return np.array([indices[label] for label in reference])
    if is_positional(labels) or is_positional(reference):
        return None
    cause = _describe_mismatch(labels, source, reference, target)
    if cause is None:
        cause = f"only {target} has {_list_difference(reference, labels)}"
    raise InputError(
        f"The labels of {source} do not match those of {target}: {cause}. "
        "Give both the same distinct labels, or use .to_numpy() to match them by position."
    )


def find_subset_indices(
    labels: Sequence[str], source: str, reference: Sequence[str], target: str
) -> np.ndarray:
    """Return the index in `labels` of each of `reference`, or len(labels) if it is absent."""
    if (cause := _describe_mismatch(labels, source, reference, target)) is not None:
        raise InputError(
            f"The labels of {source} do not match those of {target}: {cause}. "
            f"Each label must name a different variable of {target}."
        )
    indices = {label: index for index, label in enumerate(labels)}
    return np.array([indices.get(label, len(labels)) for label in reference])


def list_close_matches(label: str, candidates: Sequence[str]) -> list[str]:
    """Return up to three of `candidates` that resemble `label`, ignoring case."""
    originals = {candidate.casefold(): candidate for candidate in candidates}
    return [originals[match] for match in difflib.get_close_matches(label.casefold(), originals)]


def align_axis(
    array: Any, axis: int, labels: Labels, source: str, reference: Labels, target: str
) -> Any:
    """Reorder `axis` of `array`, which has `labels`, to match `reference`."""
    order = find_order(labels, source, reference, target)
    return array if order is None else array[(slice(None),) * axis + (order,)]


def _describe_mismatch(
    labels: Sequence[str], source: str, reference: Sequence[str], target: str
) -> str | None:
    """Return None if both are distinct, and `labels` are among `reference`."""
    if unknown := _list_difference(labels, reference):
        if matches := list_close_matches(unknown[0], reference):
            hint = f"the closest to {unknown[0]!r} in {target} are {matches}"
        else:
            hint = f"{target} has {_list_difference(reference, labels) or list(reference[:5])}"
        return f"only {source} has {unknown}, and {hint}"
    for owner, names in ((source, labels), (target, reference)):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            return f"{repeated[:5]} are repeated in {owner}"
    return None


def _list_difference(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return sorted(set(first) - set(second))[:5]
