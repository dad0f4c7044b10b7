"""Tell whether a stored sampler belongs to a problem, by what the problem is and not how it runs.

Data are compared by digest. Code is compared by its behaviour: V at the chains' positions and at
every stored draw, and whether V is finite at test points on either side of its support's boundary.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxino.diagnostics.convexity import run_midpoint_test
from jaxino.diagnostics.moments import compute_test_functions
from jaxino.domains.traced_constraints import TracedConstraints
from jaxino.domains.traced_rounding import transform_inequalities
from jaxino.errors import InputError
from jaxino.geometry import Polytope
from jaxino.protocols import Target
from jaxino.runtime.problem import compute_polytope_digest
from jaxino.runtime.sampler import Sampler
from jaxino.storage.archive import Archive
from jaxino.utils.arrays import enable_full_precision, is_static, unwrap_key
from jaxino.utils.hashing import compute_named_digest

_RAY_COUNT, _MAX_RAY_SCALE, _BISECTIONS = 256, 4.0, 20
_MIN_GAP = 1e-4  # between a test point and the boundary, relative to the distance from the centre
_POINTS_KEY, _INSIDE_KEY = "landmarks.points", "landmarks.inside"
_DRAWS_PER_CALL = 8


def require_match(path: Path, does_match: Any, reason: str) -> None:
    if not does_match:
        raise InputError(
            f"{path} belongs to a different problem: {reason}. Pass the V, domain and args that it "
            "was made with, or start afresh with another path."
        )


def is_same_polytope(polytope: Polytope, digest: str | None, stored: Any) -> bool:
    if digest is not None:
        return compute_polytope_digest(polytope).tobytes().hex() == digest
    # A traced polytope has no digest, but its rows are the stored inequalities, one for one.
    constraints, (normals, offsets) = TracedConstraints.from_polytope(polytope), stored.inequalities
    row_count, size = constraints.matrix.shape
    shape = row_count, size, size - len(constraints.independent_rows)
    if shape != (len(offsets), *stored.transform.basis.shape):
        return False
    found, margin = jax.device_get(transform_inequalities(constraints, stored.transform))
    same_normals = np.abs(found.normals - normals).max(1) <= 1e-4 + margin
    same_offsets = np.abs(found.offsets - offsets) <= 1e-4 * (1 + offsets) + margin
    return bool(np.all(same_normals & same_offsets))


def compute_args_digest(sampler: Sampler) -> str:
    """Return a digest of the values that V sees, whatever types they came in."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(sampler.target.density.args):
        if is_static(leaf):
            continue
        leaf = np.asarray(unwrap_key(leaf))
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = leaf.astype(sampler.chains.potential.dtype)
        named[jax.tree_util.keystr(path, simple=True, separator=".")] = leaf
    return compute_named_digest(named).hex()


def _is_inside(target: Target, points: Array) -> Array:
    return jnp.isfinite(jax.vmap(target.compute_constrained_potential)(points))


@jax.jit
@enable_full_precision()
def _find_test_points(target: Target, positions: Array, preconditioner: Any) -> tuple[Array, Array]:
    centre = jnp.mean(positions, 1)[None]
    rays = positions[:, :_RAY_COUNT].T - centre

    def bisect_scale(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        scale, width = bracket
        is_inside = _is_inside(target, centre + (scale + width) * rays)[:, None]
        return jnp.where(is_inside, scale + width, scale), width / 2

    start = jnp.ones_like(rays[:, :1]), jnp.asarray((_MAX_RAY_SCALE - 1) / 2, rays.dtype)
    scale, _ = jax.lax.fori_loop(0, _BISECTIONS, bisect_scale, start)
    gap = jnp.clip(16 * jnp.max(preconditioner.compute_relative_float_spacing()), _MIN_GAP, 0.5)
    points = centre + jnp.concatenate([(1 - gap) * scale * rays, (1 + gap) * scale * rays])
    return points, _is_inside(target, points)


def encode_test_points(sampler: Sampler) -> dict[str, np.ndarray]:
    """Return points that would show a domain that has grown, which the chains' positions cannot."""
    if sampler.target.density.is_reparameterized:  # V is known to be finite everywhere
        return {}
    positions, preconditioner = sampler.chains.position, sampler.parameters.preconditioner
    points, is_inside = jax.device_get(_find_test_points(sampler.target, positions, preconditioner))
    return {_POINTS_KEY: points, _INSIDE_KEY: is_inside}


@jax.jit
@enable_full_precision()
def _compare_potentials(target: Target, positions: Array, stored: Array, points: Array) -> tuple:
    potentials = jax.vmap(target.compute_potential, -1)(positions)
    noise = run_midpoint_test(target, positions, potentials).potential_noise
    rounding = jnp.finfo(stored.dtype).eps * jnp.abs(stored) + noise + jnp.mean(noise)
    return potentials, 1e-3 + 16 * rounding, _is_inside(target, points)


@jax.jit
@enable_full_precision()
def _evaluate_draws(target: Target, parameters: Any, draws: Array) -> tuple[Array, Array]:
    """Return the test function of V, and its rounding error, at `draws` of shape (draw, d, chain).

    The error is infinite at a draw that rounding alone has moved across the boundary.
    """
    preconditioner = parameters.preconditioner
    shifts = jnp.array([0, -16, 16]) * jnp.max(preconditioner.compute_relative_float_spacing())

    def evaluate_draw(positions: Array) -> tuple[Array, Array]:
        points = positions + shifts[:, None, None] * (positions - preconditioner.mean[:, None])
        potentials = jax.lax.map(jax.vmap(target.compute_potential, -1), points)
        changes = jnp.where(jnp.isfinite(potentials[0]), abs(potentials - potentials[0]), jnp.inf)
        error = jnp.where(jnp.isfinite(potentials), changes, 0).max(0)
        return compute_test_functions(target, parameters, positions, potentials[0])[-1], error

    return jax.lax.map(evaluate_draw, draws)


def _verify_draws(path: Path, sampler: Sampler, draws: Any, sums: Any, tolerance: float) -> None:
    """Evaluate V at every draw of a stage, whose moment `sums` record each chain's total of V."""
    count, parameters = draws.shape[1], sampler.parameters
    totals, variances = np.zeros((2, len(draws)))
    for start in range(0, count, _DRAWS_PER_CALL):
        block = draws[:, np.arange(start, start + _DRAWS_PER_CALL) % count].transpose(1, 2, 0)
        outputs = jax.device_get(_evaluate_draws(sampler.target, parameters, block))
        values, errors = np.array(outputs, float)[:, : count - start]
        totals += np.nan_to_num(values, nan=1e6).sum(0)  # NaN counts as outside
        variances += (errors**2).sum(0)
    # A difference that is common to all draws is left to the test at the chains' positions.
    differences, scale = totals - sums[0, -1], float(parameters.potential_scale)
    differences = scale * np.abs(differences - np.median(differences))
    accumulated = 4 * np.finfo(draws.dtype).eps * (np.abs(sums[0, -1]) + 4 * sums[1, -1] ** 0.5)
    is_close = differences <= count**0.5 * (tolerance + scale * accumulated) + variances**0.5
    change = f"V has changed at the stored draws, by {differences.max():.3g} in one chain's sum"
    require_match(path, is_close.all(), change)


def verify_sampler(path: Path, stored: Archive, sampler: Sampler) -> Sampler:
    """Return the sampler, if its `args` and its V are those of the file whose chains it holds."""
    require_match(path, compute_args_digest(sampler) == stored.header["args"], "args have changed")
    positions, expected = sampler.chains[:2]
    points = stored.arrays.get(_POINTS_KEY, positions.T[:0])
    compared = _compare_potentials(sampler.target, positions, expected, points)
    potentials, tolerances, is_inside = jax.device_get(compared)
    index = np.argmin(is_close := np.abs(potentials - expected) <= tolerances)
    change = f"V is {potentials[index]:.7g} at a point where it was {expected[index]:.7g}"
    require_match(path, is_close.all(), change)
    is_same_domain = np.array_equal(is_inside, stored.arrays.get(_INSIDE_KEY, is_inside))
    require_match(path, is_same_domain, "the boundary of the domain has changed")
    for name, draws in stored.arrays.items():
        if name.endswith(".draws"):
            sums = stored.arrays[name.replace("draws", "powers")]
            _verify_draws(path, sampler, draws, sums, tolerances.mean())
    return sampler
