"""The statistics and draws of a result, selected by variable name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxino.errors import InputError
from jaxino.geometry.labels import list_close_matches
from jaxino.utils.pytrees import PositionSpec


def read_columns(result: Any, field: str, names: Sequence[str]) -> np.ndarray:
    """Return a field of `result` in float64, with its last axis in the order of `names`."""
    if not hasattr(result, "labels"):
        raise InputError(f"Expected a Result of sample, not {type(result).__name__}.")
    indices = {label: index for index, label in enumerate(result.labels)}
    if missing := [name for name in names if name not in indices]:
        similar = list_close_matches(str(missing[0]), result.labels) or result.labels[:3]
        raise InputError(f"There is no variable {missing[0]!r}. Use .labels, such as {similar}.")
    flat = PositionSpec.from_position(result.mean).ravel(getattr(result, field), None)
    return flat[..., [indices[name] for name in names]].astype(float)
