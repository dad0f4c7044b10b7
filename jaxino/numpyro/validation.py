"""Make `log_prob` -inf outside the support, or for invalid parameters, while a model is evaluated.

NumPyro does that only under validation, and its own setting does not serve. A distribution loses
it when it is flattened, as by `scan` and `cond`. It also raises for the parameters at a trial
point, compares NumPy values with traced limits by using NumPy, and rejects a rounded equality.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import zip_longest
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, MixtureGeneral

from jaxino.numpyro.supports import find_violations, is_in_support
from jaxino.utils.arrays import is_traced

_LOCK = threading.RLock()  # overlapping replacements would restore each other's attributes
_COMPONENT_LOG_PROBS = MixtureGeneral.component_log_probs
# Their only limited parameter is a scale, whose logarithm is NaN if it is invalid. A mask would
# make a cheap likelihood several times slower.
_LOCATION_SCALE = dist.Normal, dist.Laplace, dist.Logistic, dist.Gumbel, dist.Cauchy


@contextmanager
def enforce_supports(is_enabled: bool | None, *, overrides: bool = False) -> Iterator[None]:
    """Replace the validation of `Distribution` in this context; None keeps NumPyro's setting.

    A distribution's own `validate_args` has precedence, unless `overrides`. These settings apply to
    the support only: parameters are always tested.
    """

    def validate_sample(distribution: Distribution, value: Any) -> Any:
        own = None if overrides else vars(distribution).get("_validate_args")
        is_valid = _has_valid_parameters(distribution)
        if default if own is None else own:
            return is_in_support(distribution.support, jnp.asarray(value)) & is_valid
        return is_valid

    def set_flag(distribution: Distribution, value: bool | None) -> None:
        vars(distribution)["_validate_args"] = value

    def compute_log_probs(mixture: MixtureGeneral, value: Any) -> Any:
        # A mixture with its own support relies on components whose flag is set to enforce theirs.
        with nullcontext() if mixture._support is None else enforce_supports(True, overrides=True):
            return _COMPONENT_LOG_PROBS(mixture, value)

    replacements: dict[tuple[type, str], Any] = {
        (Distribution, "_validate_args"): property(lambda self: True, set_flag),
        (Distribution, "_validate_sample"): validate_sample,
        (Distribution, "validate_args"): lambda self, strict=True: None,
        (MixtureGeneral, "component_log_probs"): compute_log_probs,
    }
    with _LOCK:
        originals = {(owner, name): vars(owner)[name] for owner, name in replacements}
        default = bool(Distribution._validate_args if is_enabled is None else is_enabled)
        try:
            _set_attributes(replacements)
            yield
        finally:
            _set_attributes(originals)


def _has_valid_parameters(distribution: Distribution) -> Any:
    """Return a mask over the batch. Concrete parameters are tested with NumPy, during tracing."""
    if type(distribution) in _LOCATION_SCALE:
        return True
    is_valid: Any = True
    for name, constraint in distribution.arg_constraints.items():
        # A lazy property is absent or derived, and computing it would take time.
        if not isinstance(value := vars(distribution).get(name), jax.Array | np.ndarray | Real):
            continue
        is_invalid = find_violations(constraint, value)
        if is_traced(is_invalid) or is_invalid.any():
            sizes = zip_longest(is_invalid.shape[::-1], distribution.batch_shape[::-1], fillvalue=0)
            is_batched = all(size in (0, batch) or (size == 1 and batch) for size, batch in sizes)
            is_valid = is_valid & ~(is_invalid if is_batched else is_invalid.any())
    return is_valid


def _set_attributes(attributes: dict[tuple[type, str], Any]) -> None:
    for (owner, name), value in attributes.items():
        setattr(owner, name, value)
