"""Digests of data. They are part of the file format, so their definitions are frozen."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxino.utils.arrays import unwrap_key


def compute_digest(parts: Iterable[Any]) -> bytes:
    """Return the SHA-256 of a sequence of byte strings and arrays."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part if isinstance(part, bytes) else np.asarray(unwrap_key(part)).tobytes())
    return state.digest()


def compute_named_digest(named: Mapping[str, Any]) -> bytes:
    """Return the digest of names, shapes and values, whatever the arrays' dtypes."""
    arrays = ((name, np.asarray(named[name], "<f8") + 0.0) for name in sorted(named))  # -0 is 0
    return compute_digest(part for name, a in arrays for part in (f"{name}{a.shape}".encode(), a))
