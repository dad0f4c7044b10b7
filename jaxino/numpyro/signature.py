"""Identify a model with its data and constraints, to detect that a warm state is stale."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.errors import Status
from jaxino.numpyro import supports
from jaxino.numpyro.sites import ModelCall, Sites, select_latent_values
from jaxino.numpyro.state import InAndOutState, build_error
from jaxino.numpyro.warmup import KernelOptions, run_untraced
from jaxino.runtime.problem import build_target
from jaxino.utils.arrays import is_traced, unwrap_key
from jaxino.utils.hashing import compute_digest
from jaxino.utils.pytrees import PositionSpec
from jaxino.utils.streams import encrypt_threefry


class Signature(NamedTuple):
    """It is concrete, and so costs nothing at run time, unless the data are traced.

    Attributes:
        fingerprint: A hash of V's program and data, and of `row_digest`. A block's V holds the
            other blocks' values, so there the model's arguments replace V.
        bounds: Those of the supports, as two rows.
        row_digest: A hash of all other linear constraints.
        potential_digest: A hash of V's program and data, in a block too.
    """

    fingerprint: Any
    bounds: Any
    row_digest: np.uint32
    potential_digest: Any

    def equals(self, other: "Signature") -> bool:
        return all(map(np.array_equal, self, other))

    def has_domain_of(self, state: InAndOutState) -> Array:
        """Whether the supports and the constraints are exactly those of the state's polytope."""
        is_same = jnp.all(self.bounds == state.bounds)
        if state.row_digest is None:
            return is_same
        if is_traced(self.bounds):
            is_same |= jnp.all(self.bounds == state.traced_bounds)
        return is_same & (self.row_digest == state.row_digest)


def compute_signature(
    call: ModelCall, sites: Sites, options: KernelOptions, dtype: Any
) -> Signature:
    """Raise if the latent sites of `call` are no longer `sites`."""
    trace = call.trace_prototype()
    values = select_latent_values(trace)
    if PositionSpec.from_position(values) != sites.spec:
        raise build_error(Status.BAD_START, list(values))
    parts: list[Any] = []
    for rows in run_untraced(options.constraints.list_rows, trace, sites):
        parts += [part for a, rhs in rows for part in (*np.int64(a.coords), a.data, rhs)] + [b";"]
    row_digest = np.frombuffer(compute_digest(parts), "<u4")[0]
    density: Any = build_target(sites.build_potential(call), None, sites.spec, dtype, ()).density
    with jax.ensure_compile_time_eval():
        seed = np.uint32(int(density.program[:8], 16)) ^ row_digest
        fingerprint = potential_digest = _hash_arrays(seed, density.constants, dtype)
        if call.others:
            data = list(filter(_is_numeric, jax.tree.leaves(call.get_data())))
            fingerprint = _hash_arrays(row_digest, data, dtype)
    bounds = supports.list_bounds(trace, sites.spec, dtype)
    return Signature(fingerprint, bounds, row_digest, potential_digest)


def compute_traced_bounds(call: ModelCall, spec: PositionSpec, bounds: np.ndarray) -> np.ndarray:
    """Return `bounds` as `jit_model_args` would compute them, which may round differently."""

    def list_bounds(args: tuple, kwargs: dict) -> Array:
        traced = call._replace(args=args, kwargs=kwargs).condition_on(call.others)
        return supports.list_bounds(traced.trace_prototype(), spec, bounds.dtype)

    if np.isinf(bounds).all() or not jax.tree.leaves(data := call.get_data()):
        return bounds
    try:
        return jax.device_get(jax.jit(list_bounds)(*data))
    except Exception:  # the model cannot be traced over its arguments, so MCMC will not do so
        return bounds


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biuf"
    return isinstance(leaf, Array | float) or (isinstance(leaf, int) and abs(leaf) < 2**31)


@partial(jax.jit, static_argnums=2)
def _hash_arrays(seed: Array, arrays: list, dtype: Any) -> Array:
    arrays = [a.astype(dtype) if (data := unwrap_key(a)) is a else data for a in arrays]
    bits = jnp.concatenate([seed[None], *(a.ravel().view("uint32") for a in arrays)])
    indices = jnp.arange(len(bits), dtype=jnp.uint32)
    return jnp.sum(encrypt_threefry(seed, seed, bits, indices)[0], dtype=jnp.uint32)
