"""The state that NumPyro carries, and the error for one that reaches the host with a failure.

`MCMC` calls no method of a kernel after its loop, and an error in a callback loses its type. But
JAX unflattens the state on the host whenever compiled code returns it, so that is where it raises.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.util import fori_collect

from jaxino import errors
from jaxino.errors import Status
from jaxino.kernels.composition import EnsembleState, KernelParameters, StepCounters
from jaxino.protocols import Domain
from jaxino.utils.arrays import is_traced

_structure_version = 0


class InAndOutState(NamedTuple):
    """The state of NumPyro's chains. The first three fields have an axis of chains if vectorised.

    Attributes:
        z, potential_energy: The sites' constrained values, NaN unless `status` is OK; and V there.
        i, num_warmup: NumPyro's steps so far, and how many of its steps are warm-up.
        rng_key, chains, counters, parameters: The key of `init`, and the rest as in a `Sampler`.
        fingerprint, bounds, row_digest: The `Signature` that `parameters` were tuned for.
        polytope: The domain, or None if there are no constraints.
        diffusions: A cache of `Composition.build_steps`, which is slow.
        traced_bounds: `bounds` as they round when the model's arguments are traced.

    The last three are None in a state of format version 1.
    """

    z: dict[str, Array]
    potential_energy: Array
    status: Array
    i: Array
    num_warmup: Array
    rng_key: Array
    chains: EnsembleState
    counters: StepCounters
    parameters: KernelParameters
    fingerprint: Array
    bounds: Array
    polytope: Domain | None
    diffusions: Any = None
    row_digest: Array | None = None
    traced_bounds: Array | None = None


def invalidate_traces() -> None:
    """Make `jit` trace every function of a state again, by changing the structure of states."""
    global _structure_version
    _structure_version += 1


def check_status(state: InAndOutState) -> None:
    """Raise the error for a concrete state's failure, if any chain has one."""
    if (code := np.max(jax.device_get(state.status), initial=0)) != Status.OK:
        raise build_error(Status(int(code)), list(state.z))


def _is_between_steps() -> bool:
    """Whether the progress bar's loop has steps left, which waiting for this one would delay."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not fori_collect.__code__:
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    return 0 < variables.get("i", 0) < variables.get("upper", 0) - 1


def _unflatten_state(_: int, fields: Any) -> InAndOutState:
    state = InAndOutState(*fields)
    status = state.status
    is_local = isinstance(status, Array) and not is_traced(status) and status.is_fully_addressable
    if is_local and status.dtype == np.int32 and not _is_between_steps():
        check_status(state)
    return state


_KEYS = tuple(map(jax.tree_util.GetAttrKey, InAndOutState._fields))
jax.tree_util.register_pytree_with_keys(
    InAndOutState,
    lambda state: (tuple(zip(_KEYS, state, strict=True)), _structure_version),
    _unflatten_state,
    lambda state: (tuple(state), _structure_version),
)


def build_error(status: Status, names: list[str]) -> errors.JaxinoError:
    """The error for a failed status, in terms of the sites `names`."""
    if status == Status.NOT_LOGCONCAVE:
        return errors.NotLogconcaveError(
            f"The model is far from logconcave in {names}: its density is often too low halfway "
            "between two chains, or it has a second mode. The usual causes are a centred "
            "hierarchy, which numpyro.infer.reparam.LocScaleReparam(0) repairs; a Cauchy or "
            "LogNormal site; a concentration below 1; and a mixture. Give those to NUTS, as in "
            "numpyro.infer.Gibbs([(InAndOut(model), logconcave_sites), (NUTS(model), None)]), or "
            "pass check_convexity=False to sample at the risk of missing a mode."
        )
    if status == Status.BAD_START:
        return errors.InputError(
            f"The chains of {names} cannot continue: the supports or the constraints have changed "
            "since warm-up, or the density at a chain is zero, infinite or NaN. Check that the "
            "data lie in their supports and hold no NaN, and set mcmc.post_warmup_state = None to "
            "warm up again. In Gibbs, increase num_warmup or pass init_params for every block."
        )
    return errors.ConvergenceError(
        f"The warm-up of {names}, given new data or the other blocks, ended as {status.name}. "
        "Check that their distribution is proper, centre and rescale them, or work in float64."
    )
