"""Evaluate a model's deterministic sites at posterior draws."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxino.densities.constants import extract_constants
from jaxino.densities.tracing import TracedPotential
from jaxino.numpyro.sites import ModelCall, select_deterministic_values
from jaxino.runtime.arguments import check_memory
from jaxino.utils.arrays import enable_full_precision
from jaxino.utils.pytrees import PositionSpec

_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 4096, 2**22


def check_deterministic_memory(prototypes: dict[str, np.ndarray], draw_count: float) -> None:
    """`prototypes` holds one value of each site, and `draw_count` is the total of all chains."""
    check_memory(
        2 * draw_count * sum(value.nbytes for value in prototypes.values()),
        f"That is for the deterministic sites {list(prototypes)}. Pass deterministic=False.",
    )


@partial(jax.jit, static_argnums=0)
def _evaluate_batch(program: TracedPotential, constants: list, points: Array) -> Array:
    evaluate = partial(jax.core.eval_jaxpr, program.jaxpr, program.jaxpr.consts, *constants)
    return jax.vmap(evaluate)(points)[0]


@enable_full_precision()
def compute_deterministic_draws(
    call: ModelCall, prototypes: dict[str, np.ndarray], spec: PositionSpec, draws: dict, dtype: Any
) -> dict[str, np.ndarray]:
    """Return the sites of `prototypes` at `draws`, with the same axes (chain, draw).

    The programs exclude the data and the batches have one size, so a later call compiles nothing.
    """
    if not prototypes:
        return {}
    points = spec.ravel(draws, dtype)
    leading_shape, points = points.shape[:2], points.reshape(-1, spec.size)
    check_deterministic_memory(prototypes, len(points))

    def evaluate_group(group: dict[str, np.ndarray], group_dtype: Any) -> dict[str, np.ndarray]:
        output_spec = PositionSpec.from_position(group)

        def evaluate_sites(point: Array) -> Array:
            values = select_deterministic_values(call.trace_values(spec.unravel(point)))
            return output_spec.ravel({name: values[name] for name in group}, group_dtype)

        traced = jax.make_jaxpr(evaluate_sites)(jax.ShapeDtypeStruct((spec.size,), dtype))
        jaxpr, constants = extract_constants(traced, dtype)
        program = TracedPotential.from_jaxpr(jaxpr, len(constants))
        constants = jax.device_put(constants)
        affordable = _MAX_BATCH_ELEMENTS // max(program.largest_array_size, output_spec.size)
        batch_size = min(max(affordable, 1), _MAX_BATCH_SIZE)
        outputs = np.empty((len(points), output_spec.size), group_dtype)
        for first in range(0, len(points), batch_size):
            batch = points.take(np.arange(first, first + batch_size), 0, mode="clip")
            rows = outputs[first : first + batch_size]
            rows[:] = jax.device_get(_evaluate_batch(program, constants, batch))[: len(rows)]
        return output_spec.unravel(outputs.reshape(*leading_shape, -1))

    # A program has one output array, so sites of different dtypes need different programs.
    groups: dict[Any, dict[str, np.ndarray]] = {}
    for name, value in prototypes.items():
        groups.setdefault(value.dtype, {})[name] = value
    evaluated = (evaluate_group(group, group_dtype) for group_dtype, group in groups.items())
    return {name: values for group in evaluated for name, values in group.items()}


def read_deterministic_prototypes(trace: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the deterministic sites of a prototype trace whose values are nonempty real arrays."""
    values = select_deterministic_values(trace).items()
    arrays = {
        name: np.asarray(jax.device_get(value))
        for name, value in values
        if isinstance(value, Array | np.ndarray | np.generic | int | float)
    }
    return {
        name: array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        for name, array in arrays.items()
        if array.size and array.dtype.kind in "biuf"
    }
