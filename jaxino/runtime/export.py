"""Draws in the containers of ArviZ and pandas, which are imported only on request."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxino.errors import InputError
from jaxino.runtime.host import import_package
from jaxino.utils.pytrees import PositionSpec


def _check_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The name {repeated[0]!r} would stand for two things. Rename it in x0.")


def to_arviz(draws: Any, spec: PositionSpec, names: Sequence[str] | None) -> Any:
    import_package("arviz", "to_arviz")
    variables, leaves = spec.list_leaf_names(), jax.tree.leaves(draws)
    _check_distinct([*variables, "chain", "draw"])
    dims = {
        name: [f"{name}_dim_{axis}" for axis in range(len(shape))]
        for name, shape in zip(variables, spec.shapes, strict=True)
    }
    coords = {}
    if names is not None and spec.shapes == ((len(names),),):
        coords = {dims[variables[0]][0]: list(names)}

    # Building the dataset here avoids ArviZ's warning that there are more chains than draws.
    import xarray

    sizes = dict(zip(("chain", "draw"), leaves[0].shape, strict=False))
    for name, shape in zip(variables, spec.shapes, strict=True):
        sizes |= zip(dims[name], shape, strict=True)
    posterior = xarray.Dataset(
        {n: (("chain", "draw", *dims[n]), a) for n, a in zip(variables, leaves, strict=True)},
        {dim: np.arange(size) for dim, size in sizes.items()} | coords,
        {"inference_library": "jaxino"},
    )
    return xarray.DataTree.from_dict({"posterior": posterior})


def to_pandas(draws: Any, spec: PositionSpec, labels: Sequence[str], indices: Any = None) -> Any:
    """`indices`, if given, are the chains and the draws to include."""
    pandas = import_package("pandas", "to_pandas")
    flat = spec.ravel(draws, None)
    flat, indices = (
        (flat, np.indices(flat.shape[:2])) if indices is None else (flat[indices], indices)
    )
    index = pandas.MultiIndex.from_arrays(
        [each.ravel() for each in indices], names=("chain", "draw")
    )
    return pandas.DataFrame(flat.reshape(-1, spec.size), index, list(labels), copy=False)
