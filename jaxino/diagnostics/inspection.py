"""The checks that evaluate V around stationary chains: in float64, and along rays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxino.densities.float64 import call_with_x64, compute_float64_potentials
from jaxino.diagnostics.funnels import find_funnel
from jaxino.diagnostics.modes import find_second_mode, find_wide_component
from jaxino.diagnostics.precision import MAX_POTENTIAL_NOISE
from jaxino.errors import Status
from jaxino.protocols import Target
from jaxino.utils.arrays import enable_full_precision, get_namespace
from jaxino.utils.platforms import get_platform

MAX_INSPECTED_CHAINS = 256
DEFAULT_ESS = 4000
# Weights of two chains' deviations. The first two pairs keep the covariance, so that V stays low
# in any dimension; the others reach further out.
_COMBINATIONS = np.array([[0.99, 0.14], [0.8, 0.6], [1.25, 0.25], [2, 1]])
_NEGLIGIBLE_POTENTIAL = 3.0  # above the highest V among the chains
_MAX_BATCH_FLOATS, _MAX_BATCH_ROWS = 2**24, 512
_MAX_INSPECTED_FLOATS, _MAX_SEARCHED_DIMENSION = 2**20, 20_000
_COSTLY_POTENTIAL, _SEARCH_BUDGET, _MAX_RAYS = 5e3, 1e8, 48


class Inspection(NamedTuple):
    """What V shows around the chains.

    Attributes:
        is_truncated: V is not finite at points that float64 shows to be of high density.
        bias: The most that the rounding of V and its data shifts a mean, in standard deviations.
        hidden_point: If `has_hidden_mass`, a point of a region that no chain visits.
    """

    is_truncated: Any = False
    bias: Any = 0.0
    has_hidden_mass: Any = False
    hidden_point: Any = None

    def compute_status(self, ess: float = DEFAULT_ESS) -> Any:
        xp, is_imprecise = get_namespace(self), self.is_truncated | (self.bias > 0.5 / ess**0.5)
        status = xp.where(self.has_hidden_mass, Status.NOT_LOGCONCAVE, Status.OK)
        return xp.where(is_imprecise, Status.IMPRECISE, status).astype(np.int32)


def needs_inspection(target: Target) -> bool:
    return not (target.density.is_reparameterized or target.density.get_quadratic_form())


def count_batch_rows(target: Target) -> int:
    """Return how many points to evaluate at once, so that V's arrays fit in memory.

    The last batch is padded, so a costly V has small ones.
    """
    fitting = max(_MAX_BATCH_FLOATS // target.density.estimate_cost()[1], 1)
    return min(fitting, 64 if target.estimate_cost() > _COSTLY_POTENTIAL else _MAX_BATCH_ROWS)


def _count_rays(target: Target) -> int:
    """Return the random rays of each search for hidden mass, which evaluates V 130 times a ray.

    In high dimension few rays meet a mode, so there their number follows the cost of V.
    """
    dimension = target.domain.get_shape().dimension
    affordable = int(_SEARCH_BUDGET / (130 * (target.estimate_cost() + 4 * dimension)))
    return _MAX_RAYS if dimension <= 32 else min(max(affordable, 8), _MAX_RAYS)


@enable_full_precision()
def evaluate_rows(target: Target, rows: Array, level: Array, is_precise: bool) -> Array:
    """Return V - `level` at each row, computed in the working dtype or else in float64."""
    if not is_precise:
        return jax.vmap(target.compute_constrained_potential)(rows) - level

    def evaluate_precisely(density: Any, points: Array, level: Array) -> Array:
        return (compute_float64_potentials(density, points) - level.astype(float)).astype(
            points.dtype
        )

    values = call_with_x64(evaluate_precisely, target.density, target.get_argument(rows), level)
    return jnp.where(jax.vmap(target.domain.contains_position)(rows), values, jnp.inf)


def _estimate_bias(errors: Any, deviations: Any, tolerance: Any) -> Any:
    """An error in V shifts the mean of f by Cov(f, error). Count only what exceeds the noise."""
    xp = get_namespace(errors)
    is_finite = xp.isfinite(errors)
    errors = xp.where(is_finite, errors, 0)
    errors = xp.where(is_finite, errors - errors.sum() / is_finite.sum(dtype=errors.dtype), 0)
    functions = xp.hstack([deviations, deviations**2])
    functions -= functions.mean(0, keepdims=True)
    products = errors[:, None] * functions / (functions.std(0, keepdims=True) + 1e-30)
    bias = (abs(products.mean(0)) - 5 * products.std(0) / len(errors) ** 0.5).max()
    is_wrong = (errors.std() > MAX_POTENTIAL_NOISE) | (
        (~is_finite).sum(dtype=errors.dtype) > tolerance
    )
    return xp.where(is_wrong, np.inf, bias if len(errors) >= 32 else 0)


def _find_hidden_mass(
    target: Target, evaluate: Callable, positions: Any, potentials: Any, rank: Any
) -> tuple:
    """Search in the user's free variables, whose axes are the likely directions."""
    xp, axes = get_namespace(positions), getattr(target.domain, "axes", None)
    variables = positions if axes is None else xp.linalg.solve(axes, positions.T).T

    def evaluate_variables(rows: Any) -> Any:
        return evaluate((rows if axes is None else rows @ axes.T).astype(positions.dtype))

    order = None
    if rank is not None:
        moments = positions.mean(0), positions.std(0)
        order = rank(target, *moments) if axes is None else np.arange(len(axes))
    inputs = evaluate_variables, variables, potentials, _count_rays(target), order
    (has_mode, mode), (is_wide, point) = find_second_mode(*inputs), find_wide_component(*inputs)
    is_found, point = has_mode | is_wide, xp.where(has_mode, mode, point)
    can_search_funnel = xp is np and not is_found
    if can_search_funnel and (neck := find_funnel(evaluate_variables, variables)) is not None:
        is_found, point = True, neck
    return is_found, point if axes is None else axes @ point


@enable_full_precision()
@np.errstate(all="ignore")
def inspect_target(
    target: Target,
    centre: Any,
    chains: Any,
    should_search: bool,
    evaluator: Callable = evaluate_rows,
    rank: Callable | None = None,
) -> Inspection:
    """Inspect V around the first `chains`, whose distribution has mean `centre`.

    For NumPy chains only `evaluator` runs in JAX, so that there is little to compile. With few
    chains, `rank` is a form of `modes.rank_axes`.
    """
    if not needs_inspection(target):
        return Inspection()
    count = min(max(_MAX_INSPECTED_FLOATS // len(centre), 32), MAX_INSPECTED_CHAINS)
    positions, potentials = (part.T[:count] for part in chains[:2])
    should_search &= len(centre) <= _MAX_SEARCHED_DIMENSION and not target.domain.has_own_metric
    xp, level, count = get_namespace(positions), potentials.max(), len(positions)

    def evaluate(rows: Any, is_precise: bool = False) -> Any:
        size = min(count_batch_rows(target), _MAX_BATCH_ROWS if xp is np else len(rows))
        padded = xp.pad(rows, ((0, -len(rows) % size), (0, 0)), mode="edge")
        map_batches = (lambda f, batches: np.hstack([*map(f, batches)])) if xp is np else lax.map
        batches = padded.reshape(-1, size, rows.shape[1])
        values = map_batches(lambda batch: evaluator(target, batch, level, is_precise), batches)
        return values.ravel()[: len(rows)]

    potentials = potentials - level
    hidden = (
        _find_hidden_mass(target, evaluate, positions, potentials, rank) if should_search else ()
    )
    if get_platform() == "tpu":  # it has no float64
        return Inspection(False, 0.0, *hidden)

    count = min(count, max(int(_SEARCH_BUDGET / (10 * target.estimate_cost() + 1)), 64))
    positions, potentials = positions[:count], potentials[:count]
    deviations = positions - centre[None]
    pairs = xp.stack([deviations, xp.roll(deviations, 1, 0)])
    points = centre[None] + xp.tensordot(_COMBINATIONS.astype(pairs.dtype), pairs, 1).reshape(
        -1, len(centre)
    )
    precise = evaluate(xp.vstack([positions, points]), is_precise=True)
    is_dense = xp.isfinite(precise[count:]) & (precise[count:] < _NEGLIGIBLE_POTENTIAL)
    excluded_count = (is_dense & ~xp.isfinite(evaluate(points))).sum(dtype=pairs.dtype)
    # Points within rounding of a true boundary may fall on either side of it.
    widths = abs(deviations).max(0) + 1e-30
    spacing = float(np.finfo(centre.dtype).eps) * abs(centre) / widths
    tolerance = 1 + 4 * count * xp.minimum(spacing, 1).sum()
    bias = _estimate_bias(potentials - precise[:count], deviations / widths[None], tolerance)
    return Inspection(excluded_count > tolerance, bias, *hidden)
