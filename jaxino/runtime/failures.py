"""Turn a failed status into an error that names the cause and the remedy."""

from typing import Any

import jax
import numpy as np

from jaxino.densities.tracing import compute_potentials
from jaxino.diagnostics import precision
from jaxino.diagnostics.inspection import Inspection
from jaxino.errors import ImproperError, InputError, NotLogconcaveError, PrecisionError, Status
from jaxino.runtime.sampler import Sampler

_NONCONVEX_REMEDY = (
    "For a hierarchical scale, sample z in place of x = mean + scale * z. For several modes, "
    "restrict the domain to one at a time, and weight them by log_normalizer. Or pass "
    "check_convexity=False to sample at the risk of missing some mass."
)


class ImproperOrImpreciseError(ImproperError, PrecisionError):
    """The chains diverged until rounding stopped them, which both errors would cause."""


class _DegenerateStartError(InputError, PrecisionError):
    """The start is in a corner, or the target is below the resolution of floats."""


def _suggest_float64(dtype: Any) -> str:
    if dtype == np.float64:
        return ""
    return ', or work in float64: call jax.config.update("jax_enable_x64", True) at start-up'


def build_precision_error(dtype: Any, cause: str, remedy: str) -> PrecisionError:
    return PrecisionError(
        f"The precision of {np.dtype(dtype)} is too coarse for this target: {cause}. "
        f"{remedy}{_suggest_float64(dtype)}."
    )


def _is_quantized(sampler: Sampler) -> bool:
    """Whether V has lost its low digits: it is on a coarse grid, or ignores small steps."""
    target, values = sampler.target, np.asarray(sampler.chains.potential)
    if np.median(values) < -1e12:  # the chains have followed a concave V downwards
        return False
    if np.ptp(values) == 0 or np.all(values * 8 == np.round(values * 8)):
        return bool(np.ptp(values))
    points = np.asarray(jax.vmap(target.get_argument)(sampler.chains.position.T))
    nearby = points + (np.roll(points, 1, 0) - points) / 1000
    same = np.equal(*(compute_potentials(target.density, each) for each in (points, nearby)))
    visible = (points != nearby).any(1) & (np.spacing(np.abs(values)) < 1e-5)
    return bool(np.mean(same & visible & (values > values.min())) > 0.25)


def build_convexity_error(sampler: Sampler) -> Exception:
    """The error for a V that was too high between two chains."""
    if _is_quantized(sampler):
        cause = "V changes in visible steps, as when large terms cancel"
        return build_precision_error(sampler.chains.potential.dtype, cause, "Remove those terms")
    return NotLogconcaveError(
        "V or its domain is not convex: halfway between two chains, V was often above their "
        "average or not finite. Check that V is minus the log density. " + _NONCONVEX_REMEDY
    )


def _explain_inspection(sampler: Sampler, inspection: Inspection) -> Exception:
    dtype = sampler.chains.potential.dtype
    if sampler.status == Status.NOT_LOGCONCAVE:
        point = sampler.build_float64_domain().transform_to_user(inspection.hidden_point)
        return NotLogconcaveError(
            "V has a second mode, a wide plateau or a funnel that no chain visits, near "
            f"{np.array2string(point, precision=3, threshold=12)}. {_NONCONVEX_REMEDY}"
        )
    if inspection.is_truncated:
        cause = "V overflows or rounds to NaN at points of high density, which would exclude them"
        remedy = (
            "Use stable forms such as jax.nn.softplus, jax.nn.log_sigmoid, logcdf and sums of logs"
        )
        return build_precision_error(dtype, cause, remedy)
    cause = "V differs visibly from its value in float64, as when large terms cancel"
    return build_precision_error(
        dtype, cause, "Centre x and the data, in NumPy, before V sees them"
    )


def _build_user_factor(sampler: Sampler) -> np.ndarray:
    """Return a factor of the chains' covariance, in the user's coordinates.

    Few chains supply it themselves, since a d x d matrix may not fit in memory.
    """
    factor: Any
    if sampler.config.has_few_chains:
        positions = np.nan_to_num(np.float64(sampler.chains.position))
        factor = (positions - positions.mean(1, keepdims=True)) / sampler.num_chains**0.5
    else:
        factor, _ = sampler.build_float64_preconditioner().build_matrices()
    return sampler.build_float64_domain().transform_directions(factor)


def _find_widest_direction(sampler: Sampler) -> tuple[Any, str]:
    """The direction in which the chains are widest, like x0 and as text."""
    mean, factor = sampler.compute_user_moments()[0], _build_user_factor(sampler)
    if sampler.config.has_few_chains and sampler.status == Status.IMPROPER:
        factor = np.column_stack([factor, mean])  # the optimiser may have moved them all alike
    direction = np.linalg.svd(factor, full_matrices=False)[0][:, 0]
    direction *= (1 if direction @ mean >= 0 else -1) / np.abs(direction).max()
    labels = sampler.names or sampler.position_spec.list_labels()
    leading = [i for i in np.argsort(-np.abs(direction))[:6] if abs(direction[i]) > 0.01]
    text = ", ".join(f"{labels[i]}: {direction[i]:+.2g}" for i in sorted(leading))
    return sampler.position_spec.unravel(direction), text


def _explain_imprecision(sampler: Sampler, start: np.ndarray) -> Exception:
    values = sampler.chains.potential
    dtype, eps = values.dtype, np.finfo(values.dtype).eps
    if eps * np.median(np.abs(values)) > precision.MAX_POTENTIAL_SPACING / 2:
        cause = f"V is about {np.median(values):.3g}, where its changes are lost to rounding"
        return build_precision_error(dtype, cause, "Subtract a constant inside the terms of V")
    if np.all(sampler.chains.position == start[:, None], 1).any():
        return _DegenerateStartError(
            "No chain could leave x0 in every coordinate. Start strictly inside the domain, and "
            "state equalities with a Polytope. "
            f"If the target is narrower there than the precision of {dtype}, "
            f"centre and rescale x{_suggest_float64(dtype)}."
        )
    (mean, scales), factor = sampler.compute_user_moments(), _build_user_factor(sampler)
    size = np.abs(mean) + scales
    relative = np.linalg.svd(factor[size > 0] / size[size > 0, None], compute_uv=False)
    is_coarse = eps > relative.min() * precision.MAX_POSITION_SPACING / 10
    if sampler.config.has_few_chains:  # they do not span the space
        spacing = sampler.parameters.preconditioner.compute_relative_float_spacing()
        is_coarse = spacing.max() > precision.MAX_POSITION_SPACING / 10
    if is_coarse and np.all(scales >= 1e-4 * size):
        direction, text = _find_widest_direction(sampler)
        return ImproperOrImpreciseError(
            f"The chains diverged along ({text}) until {dtype} could not resolve the width across "
            "it. Either exp(-V) is improper, and needs a prior or a bound in that direction; or it "
            f"is too elongated for this precision: rescale it{_suggest_float64(dtype)}.",
            direction,
        )
    if is_coarse or precision.has_wide_margin(sampler.target, sampler.parameters.preconditioner, 0):
        cause = "its width is near the spacing of floats around its centre"
        return build_precision_error(dtype, cause, "Centre and rescale x")
    cause = "V is noisy, and changes between neighbouring floats"
    return build_precision_error(dtype, cause, "Centre x, and avoid large terms that cancel")


def build_error(
    sampler: Sampler, start: Any = None, inspection: Inspection | None = None
) -> Exception:
    """The error for a sampler, on the host, whose status is a failure."""
    status, values = Status(int(sampler.status)), np.asarray(sampler.chains.potential)
    if inspection is not None:
        return _explain_inspection(sampler, inspection)
    if status == Status.BAD_START and sampler.target.density.is_uniform:
        return InputError("x0 is outside the domain. Pass an x0 at which the domain holds.")
    if status == Status.BAD_START and sampler.target.domain.has_transform:
        return InputError(
            "V is not finite at the polytope's centre, or at any other point tried. Pass an x0 "
            "inside the polytope at which V is finite, or add the limits of V's support to it."
        )
    if status == Status.BAD_START:
        return InputError(
            f"V(x0) is not finite ({values[~np.isfinite(values)][0]}): the start is outside the "
            "domain. Pass an x0 at which V is finite and the domain holds. Linear constraints "
            "given as domain=Polytope(...) need no start."
        )
    if status == Status.IMPROPER:
        direction, text = _find_widest_direction(sampler)
        cause = "exp(-V) appears to be improper"
        remedy = "a prior or a bound in that direction, and check that V is minus the log density"
        if sampler.target.density.is_uniform:
            cause, remedy = "The domain appears to be unbounded", "a bound in that direction"
        message = f"{cause}: the chains diverged along ({text}). Add {remedy}."
        return ImproperError(message, direction)
    if status == Status.NOT_LOGCONCAVE:
        return build_convexity_error(sampler)
    if status == Status.IMPRECISE:
        return _explain_imprecision(sampler, np.full(1, np.nan) if start is None else start)
    return InputError("This sampler has not finished warming up. Give warm_up more num_steps.")


def check_resolution(sampler: Sampler, ess: np.ndarray) -> None:
    """At a boundary, rounding shifts a mean by up to half the spacing of floats."""
    preconditioner = sampler.parameters.preconditioner
    mean, scales = preconditioner.mean, preconditioner.compute_scales()
    is_coarse = np.spacing(np.abs(mean)) / scales * np.sqrt(ess[: len(mean)]) > 1
    if is_coarse.any() and not sampler.target.domain.has_transform:
        cause = "floats around its centre are further apart than the standard error"
        raise build_precision_error(mean.dtype, cause, "Centre x, lower ess")
