"""Every kernel leaves its target invariant: exact draws are still exact a few steps later."""

import dataclasses
from functools import partial
from itertools import chain, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxino.densities.quadratic import QuadraticDensity
from jaxino.domains.box import BoxDomain
from jaxino.domains.dense_polytope import DensePolytope, Inequalities
from jaxino.domains.flow import GaussianReference
from jaxino.domains.unconstrained import Unconstrained
from jaxino.kernels.composition import Composition, EnsembleState, StepCounters
from jaxino.kernels.coordinate_hit_and_run import ChordDiffusion, CoordinateHitAndRun
from jaxino.kernels.coordinate_metropolis import CoordinateDiffusion, CoordinateMetropolis
from jaxino.kernels.in_and_out import ChainState, run_steps
from jaxino.kernels.lifted import LiftedDiffusion, LiftedProximal
from jaxino.kernels.reflective_hmc import ReflectiveHMC, TrajectoryDiffusion
from jaxino.kernels.sequential_conditional import SequentialConditional
from jaxino.kernels.sparse_hit_and_run import SparseCoordinateHitAndRun
from jaxino.kernels.split_hmc import SplitHMC, SplitParameters
from jaxino.kernels.student_t import StudentTCrankNicolson, StudentTDiffusion
from jaxino.preconditioners.dense import DensePreconditioner
from jaxino.preconditioners.low_rank import LowRankPreconditioner
from jaxino.protocols import LiftedPoint, Target
from jaxino.runtime import components
from jaxino.runtime.problem import build_target
from jaxino.utils.algebra import AffineTransform, QuadraticForm
from jaxino.utils.batching import vmap_last
from jaxino.utils.platforms import platform_override
from jaxino.utils.pytrees import PositionSpec, pytree_dataclass
from jaxino.utils.streams import RandomStream

CHAIN_COUNT = 100_000
SIGNIFICANCE = 1e-5
ORIGIN, IDENTITY = np.zeros(3, np.float32), np.eye(3, dtype=np.float32)


def build_polytope(normals, offsets, axis_rows=None):
    """Return the domain normals @ x <= offsets, in which every row is a facet."""
    inequalities = Inequalities(np.asarray(normals, np.float32), np.asarray(offsets, np.float32))
    transform = AffineTransform(ORIGIN, IDENTITY)
    return DensePolytope(inequalities, np.arange(len(offsets)), axis_rows, transform, IDENTITY)


FACTOR = np.array([[1.0, 0, 0], [0.4, 1.3, 0], [-0.3, 0.2, 0.8]], np.float32)
PRECONDITIONER = DensePreconditioner(
    np.array([0.7, 0.3, -0.2], np.float32), FACTOR, np.linalg.inv(FACTOR)
)
SIMPLEX = build_polytope(
    np.vstack([-np.eye(3), np.full(3, 3**-0.5)]),
    [0, 0, 0, 3**-0.5],
    np.array([[0, 3], [1, 3], [2, 3]], np.int32),
)
QUADRANT = build_polytope(-np.eye(2, 3), [0, 0])  # x[0] >= 0 and x[1] >= 0; x[2] is free
UNCONSTRAINED = Unconstrained(3)


def compute_mixed_potential(x):
    """The coordinates are exponential (bounded), Laplace (non-smooth) and normal (smooth)."""
    return jnp.where(x[0] >= 0, x[0] + jnp.abs(x[1]) + x[2] ** 2 / 2, jnp.inf)


def compute_quadrant_potential(x):
    return jnp.where(x[1] >= 0, compute_mixed_potential(x), jnp.inf)


def compute_simplex_potential(x):
    return jnp.where(SIMPLEX.contains_position(x), 0.0, jnp.inf)


def draw_exact_positions(potential, rng):
    """A `potential` of None denotes the uniform distribution on the simplex."""
    if potential in (compute_simplex_potential, None):
        return rng.dirichlet(np.ones(4), CHAIN_COUNT).T[:3]
    draw_second = rng.laplace if potential is compute_mixed_potential else rng.exponential
    return np.stack([draw(size=CHAIN_COUNT) for draw in (rng.exponential, draw_second, rng.normal)])


def compute_p_value(potential, positions):
    """Return the minimum over the coordinates, V and the distance to the nearest facet."""
    x = positions.astype(float)
    if potential in (compute_simplex_potential, None):
        slacks = np.vstack([x, 1 - x.sum(0)])
        cases = [(values, stats.beta(1, 3)) for values in (*slacks, 4 * slacks.min(0))]
    else:
        cases = [
            (x[0], stats.expon()),
            (x[1], stats.laplace() if potential is compute_mixed_potential else stats.expon()),
            (x[2], stats.norm()),
            (x[0] + np.abs(x[1]) + x[2] ** 2 / 2, stats.gamma(2.5)),
            (np.minimum(x[0], np.abs(x[1])), stats.expon(scale=0.5)),
        ]
    counts = [np.histogram(exact.cdf(values), 40, (0, 1))[0] for values, exact in cases]
    errors = [(values.mean() - exact.mean()) / exact.std() for values, exact in cases]
    z_scores = np.abs(errors) * CHAIN_COUNT**0.5
    return min(stats.chisquare(counts, axis=1).pvalue.min(), 2 * stats.norm.sf(z_scores).min())


def run_diffusion(diffusion, potential, max_trials, step_count, position, level_slack, seed=0):
    """Return the final positions, their level slacks, and the `KernelInfo`."""
    diffusion = jax.tree.map(jnp.asarray, diffusion)

    @jax.jit
    def run_chains(position, level_slack):
        values = vmap_last(potential)(position) if potential else 0 * level_slack
        start = ChainState(vmap_last(diffusion.init_point)(position, level_slack), values)
        key_data = jnp.array([seed, 1, 0, 0], jnp.uint32)
        chain_ids = jnp.arange(CHAIN_COUNT, dtype=jnp.uint32)
        stream = RandomStream.from_key(key_data, chain_ids, jnp.float32)
        (end, _), info = run_steps(diffusion, potential, stream, start, 0, step_count, max_trials)
        return vmap_last(diffusion.get_position)(end), end.level_slack, info

    return jax.device_get(run_chains(position.astype(np.float32), level_slack.astype(np.float32)))


def run_from_exact_draws(diffusion, potential, max_trials, step_count=3):
    """Return the initial positions, followed by the results of `run_diffusion`."""
    rng = np.random.default_rng(1)
    start, level_slack = draw_exact_positions(potential, rng), rng.exponential(size=CHAIN_COUNT)
    return start, *run_diffusion(diffusion, potential, max_trials, step_count, start, level_slack)


def assert_exact_and_mixing(potential, start, end, max_correlation=0.97):
    assert compute_p_value(potential, end) > SIGNIFICANCE
    for before, after in zip(start, end, strict=True):
        assert np.corrcoef(before, after)[0, 1] < max_correlation


def build_trajectory(domain, precision, duration, max_reflections, length_jitter=None):
    """A `precision` of None gives straight trajectories, and 0 gives parabolic ones."""
    linear_term = jnp.array([0.8, 0.5, 0.1])
    reference = (
        None if precision is None else GaussianReference(jnp.float32(precision), linear_term)
    )
    domain, preconditioner = jax.device_put((domain, PRECONDITIONER))
    flow = domain.build_flow(preconditioner, reference, jnp.int32(max_reflections))
    return TrajectoryDiffusion(flow, jnp.float32(duration), length_jitter)


def build_chord(domain, directions):
    return ChordDiffusion(directions, domain, domain.compute_normal_velocities(directions))


def build_sparse_chord(domain):
    preconditioner = DensePreconditioner.build_identity(ORIGIN)
    return SparseCoordinateHitAndRun().build_step(Target(None, domain), preconditioner, None)


DIFFUSIONS = {
    "lifted": (partial(LiftedDiffusion, 0.15, 3), compute_mixed_potential),
    "unlifted": (partial(LiftedDiffusion, 0.01, 3, is_lifted=False), compute_simplex_potential),
    "coordinate": (partial(CoordinateDiffusion, 2 * FACTOR.T), compute_mixed_potential),
    "Student-t": (
        partial(StudentTDiffusion, PRECONDITIONER, 0.9, 5.0),
        compute_mixed_potential,
    ),
    "chord": (partial(build_chord, QUADRANT, 4 * FACTOR.T), compute_quadrant_potential),
    "harmonic trajectory": (
        partial(build_trajectory, QUADRANT, 0.5, 1.2, 3, length_jitter=1.0),
        compute_quadrant_potential,
    ),
}


@pytest.mark.parametrize("max_trials", [1, 4, pytest.param(256, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DIFFUSIONS)
def test_diffusion_is_exact(name, max_trials):
    build_diffusion, potential = DIFFUSIONS[name]
    step_count = 1 if (name, max_trials) == ("harmonic trajectory", 256) else 3
    start, end, level_slack, info = run_from_exact_draws(
        build_diffusion(), potential, max_trials, step_count
    )
    assert_exact_and_mixing(potential, start, end)
    assert np.all((info.trials >= step_count) & (info.trials <= step_count * max_trials))
    assert np.all(info.trials >= info.capped * max_trials)
    if max_trials < 256:
        assert info.capped.mean() > 0.01
    if potential is not compute_simplex_potential:
        assert stats.kstest(level_slack, "expon").pvalue > SIGNIFICANCE


UNCONSTRAINED_DIFFUSIONS = {
    "chord": partial(build_chord, UNCONSTRAINED, 4 * FACTOR.T),
    "straight trajectory": partial(build_trajectory, UNCONSTRAINED, None, 0.8, 0),
    "harmonic trajectory": partial(build_trajectory, UNCONSTRAINED, 0.5, 1.2, 0, length_jitter=1.0),
}


@pytest.mark.parametrize("max_trials", [1, 4])
@pytest.mark.parametrize("name", UNCONSTRAINED_DIFFUSIONS)
def test_chords_and_trajectories_are_exact_on_the_unconstrained_domain(name, max_trials):
    diffusion, potential = UNCONSTRAINED_DIFFUSIONS[name](), compute_mixed_potential
    start, end, level_slack, info = run_from_exact_draws(diffusion, potential, max_trials)
    assert_exact_and_mixing(potential, start, end)
    assert stats.kstest(level_slack, "expon").pvalue > SIGNIFICANCE
    assert not info.aborted.any() and not info.reflections.any()


@pytest.mark.parametrize(
    "build_diffusion",
    [build_sparse_chord, partial(build_chord, directions=IDENTITY)],
    ids=["sparse", "dense"],
)
def test_chords_are_exact_for_the_uniform_distribution(build_diffusion):
    start, end, _, info = run_from_exact_draws(build_diffusion(SIMPLEX), None, 1)
    assert_exact_and_mixing(None, start, end, max_correlation=0.7)
    assert not info.capped.any()


@pytest.mark.parametrize("has_low_limit", [False, True])
@pytest.mark.parametrize(
    ("domain", "potential", "precision", "duration"),
    [
        (SIMPLEX, compute_simplex_potential, None, 0.4),
        (QUADRANT, compute_quadrant_potential, 0.0, 1.0),
        (QUADRANT, compute_quadrant_potential, 1.0, 2.0),
    ],
    ids=["straight", "parabolic", "harmonic"],
)
def test_trajectories_are_exact_even_if_most_exceed_max_reflections(
    domain, potential, precision, duration, has_low_limit
):
    max_reflections = 40 if not has_low_limit else 1 if precision is None else 0
    diffusion = build_trajectory(domain, precision, duration, max_reflections)
    start, end, _, info = run_from_exact_draws(diffusion, potential, 1, step_count=6)
    assert_exact_and_mixing(potential, start, end, max_correlation=0.97 if has_low_limit else 0.7)
    abort_rate = info.aborted.mean() / 6
    assert abort_rate > 0.5 if has_low_limit else abort_rate < 0.02


def trace_target(V, contains=None, domain=None):
    return build_target(V, contains, PositionSpec.from_position(ORIGIN), np.float32, (), domain)


QUADRANT_FORM = QuadraticForm(IDENTITY[2:], None, 1 - IDENTITY[2])
# A function that builds the target, and its potential on all of R^3. On a polytope V is finite
# everywhere, so only the domain keeps the chains inside.
TARGETS = {
    "unconstrained": (partial(trace_target, compute_mixed_potential), compute_mixed_potential),
    "predicate": (
        partial(trace_target, None, SIMPLEX.contains_position),
        compute_simplex_potential,
    ),
    "polytope": (
        partial(trace_target, QUADRANT_FORM.compute_value, domain=QUADRANT),
        compute_quadrant_potential,
    ),
    "quadratic on a polytope": (
        partial(Target, QuadraticDensity(QUADRANT_FORM), QUADRANT),
        compute_quadrant_potential,
    ),
    "uniform on a polytope": (
        partial(Target, QuadraticDensity(None), SIMPLEX),
        compute_simplex_potential,
    ),
}
KERNELS = [
    CoordinateMetropolis,
    CoordinateHitAndRun,
    StudentTCrankNicolson,
    ReflectiveHMC,
    LiftedProximal,
]
# Sparse hit-and-run draws from the whole chord, so it requires a uniform target on a polytope.
KERNEL_CASES = [*product(KERNELS, TARGETS), (SparseCoordinateHitAndRun, "uniform on a polytope")]


@pytest.mark.parametrize(("kernel_type", "target_name"), KERNEL_CASES)
def test_each_kernel_is_exact_on_each_domain(kernel_type, target_name):
    """The kernel has its initial parameters, and a preconditioner that does not fit the target."""
    (build, potential), kernel = TARGETS[target_name], kernel_type()
    composition = Composition((kernel,), DensePreconditioner, 1, False)
    scale = 0.2 if potential is compute_simplex_potential else 1.0
    preconditioner = dataclasses.replace(
        PRECONDITIONER.scale_factor(scale), mean=scale * PRECONDITIONER.mean
    )

    @jax.jit
    def run_cycle(target, preconditioner, position, level_slack):
        parameters = kernel.init_parameters(target, preconditioner.mean)
        diffusions = [kernel.build_step(target, preconditioner, parameters)]
        potentials, ids = (
            vmap_last(target.compute_potential)(position),
            jnp.arange(CHAIN_COUNT, dtype=jnp.uint32),
        )
        stream = RandomStream.from_key(jnp.array([0, 1, 0, 0], jnp.uint32), ids, jnp.float32)
        counters = StepCounters(jnp.uint32(0), jnp.zeros(1, jnp.uint32))
        chains = EnsembleState(position, potentials, level_slack, ids)
        block_counts = jnp.array([16 / kernel.block_size])
        return composition.run_cycle(target, diffusions, block_counts, stream, counters, chains)[1]

    rng = np.random.default_rng(1)
    start, level_slack = draw_exact_positions(potential, rng), rng.exponential(size=CHAIN_COUNT)
    end = np.asarray(run_cycle(build(), preconditioner, start, level_slack).position)
    assert_exact_and_mixing(potential, start, end)


def test_every_selectable_kernel_has_an_exactness_test():
    rows = chain(components.COORDINATE_KERNELS, *components.JOINT_KERNELS.values())
    selectable = {type(kernel) for _, kernels in rows for kernel in kernels}
    tested_elsewhere = {SequentialConditional}  # in test_box_sampling.py
    assert selectable == {kernel_type for kernel_type, _ in KERNEL_CASES} | tested_elsewhere


@jax.custom_jvp
def distort_gradient(x, factors):
    """The identity, whose derivative is multiplied by `factors`."""
    return x


distort_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[0] * primals[1]))


def build_low_rank(directions, stretches):
    arrays = PRECONDITIONER.mean, [0.8, 1.2, 1.0], [directions], [stretches]
    return LowRankPreconditioner(*map(np.float32, arrays), np.int32(1))


LOW_RANK = build_low_rank([[0.6, 0, 0.8], [0.64, 0.6, -0.48]], [1.5, 0.6])
# A box allows no correlations with x[0], which it bounds.
FREE_LOW_RANK = build_low_rank([[0, 0.6, 0.8]], [1.5])
HALF_SPACE = BoxDomain.from_bounds(np.array([0, -np.inf, -np.inf]), np.full(3, np.inf), np.float32)
SPLIT_CASES = {
    "unconstrained, dense": (UNCONSTRAINED, PRECONDITIONER, compute_mixed_potential),
    "unconstrained, low rank": (UNCONSTRAINED, LOW_RANK, compute_mixed_potential),
    "box, low rank": (HALF_SPACE, FREE_LOW_RANK, compute_mixed_potential),
    "box with double reflections, diagonal": (
        BoxDomain.from_bounds(np.zeros(3), np.ones(3), np.float32),
        LowRankPreconditioner.build_identity(ORIGIN),
        compute_simplex_potential,
    ),
    "polytope, dense": (QUADRANT, PRECONDITIONER, compute_quadrant_potential),
    "polytope, low rank": (QUADRANT, LOW_RANK, compute_quadrant_potential),
}


@pytest.mark.parametrize(
    ("name", "platform"), [*product(SPLIT_CASES, ["cpu"]), ("box, low rank", "gpu")]
)
def test_split_hmc_is_exact_with_any_gradient(name, platform):
    (domain, preconditioner, potential), kernel = SPLIT_CASES[name], SplitHMC(0.01)
    spec, rng = PositionSpec.from_position(ORIGIN), np.random.default_rng(1)
    start = draw_exact_positions(potential, rng).astype(np.float32)
    composition = Composition((kernel,), type(preconditioner), 1, False)

    @jax.jit
    def run_cycle(domain, preconditioner, position, factors, tolerance):
        target = build_target(
            lambda x: potential(distort_gradient(x, factors)), None, spec, np.float32, (), domain
        )
        parameters = SplitParameters(*jnp.array([0.5, 1.0]), *jnp.array([3, 1]), tolerance)
        diffusions = [kernel.build_step(target, preconditioner, parameters)]
        potentials, ids = vmap_last(potential)(position), jnp.arange(CHAIN_COUNT, dtype=jnp.uint32)
        stream = RandomStream.from_key(jnp.array([0, 1, 0, 0], jnp.uint32), ids, jnp.float32)
        state = (
            StepCounters(jnp.uint32(0), jnp.zeros(1, jnp.uint32)),
            EnsembleState(position, potentials, potentials, ids),
        )
        return composition.run_cycle(target, diffusions, jnp.array([8.0]), stream, *state)[1]

    def run_chains(factors, tolerance=0.0):
        with platform_override(platform):
            end = run_cycle(
                domain, preconditioner, start, np.float32(factors), np.float32(tolerance)
            )
        return np.asarray(end.position)

    for factors in ([1, 1, 1], [-1, 3, 0], [0, 0, np.nan]):
        assert_exact_and_mixing(potential, start, run_chains(factors), max_correlation=0.9)
    if potential is not compute_simplex_potential:  # on which energy has no error
        assert compute_p_value(potential, run_chains([-1, 3, 0], tolerance=0.3)) < SIGNIFICANCE


def pad_simplex(row_count):
    """Return the simplex as `row_count` inequalities, of which all but four are redundant."""
    normals = np.random.default_rng(2).normal(size=(row_count - 4, 3)).astype(np.float32)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    offsets = np.append(normals.max(1).clip(0) + 0.01, SIMPLEX.inequalities.offsets)
    return build_polytope(np.vstack([normals, SIMPLEX.inequalities.normals]), offsets)


@pytest.mark.parametrize("row_count", [40, 260])
def test_trajectories_are_exact_with_many_inequalities(row_count):
    """Each `row_count` selects a different search for the next facet."""
    diffusion = build_trajectory(pad_simplex(row_count), None, 0.2, 4)
    start, end, _, _ = run_from_exact_draws(diffusion, compute_simplex_potential, 1)
    assert_exact_and_mixing(compute_simplex_potential, start, end, max_correlation=0.7)


def compute_accelerator_p_value(build_diffusion, potential, max_trials=1, step_count=7):
    """Run an accelerator's loops. On an NVIDIA GPU, trajectories use the fused kernel."""
    with platform_override("gpu"):
        start, end, _, _ = run_from_exact_draws(
            build_diffusion(), potential, max_trials, step_count
        )
    assert max(np.corrcoef(*pair)[0, 1] for pair in zip(start, end, strict=True)) < 0.9
    return compute_p_value(potential, end)


ACCELERATOR_CASES = {
    name: partial(compute_accelerator_p_value, *case)
    for name, case in {
        "straight trajectories": (
            partial(build_trajectory, SIMPLEX, None, 0.4, 3),
            compute_simplex_potential,
        ),
        "parabolic trajectories": (
            partial(build_trajectory, QUADRANT, 0.0, 1.0, 2),
            compute_quadrant_potential,
        ),
        "harmonic trajectories": (
            partial(build_trajectory, QUADRANT, 1.0, 1.0, 2),
            compute_quadrant_potential,
        ),
        "blocks of steps": DIFFUSIONS["Student-t"],
        "blocks of trials": (partial(LiftedDiffusion, 0.3, 3), compute_mixed_potential, 4),
    }.items()
}
if jax.default_backend() == "gpu":  # a chain then spans several warps
    ACCELERATOR_CASES["trajectories among 3,000 rows"] = partial(
        compute_accelerator_p_value,
        partial(build_trajectory, pad_simplex(3000), None, 0.2, 4),
        compute_simplex_potential,
    )


@pytest.mark.parametrize("name", ACCELERATOR_CASES)
def test_accelerator_forms_are_exact(name):
    assert ACCELERATOR_CASES[name]() > SIGNIFICANCE


def test_each_trajectory_of_a_batch_has_its_own_max_reflections():
    """Under `vmap`, the loop runs for the largest `max_reflections` of the batch."""
    noise = np.random.default_rng(3).normal(size=(3, 500)).astype(np.float32)
    start = LiftedPoint(jnp.full(3, 0.2), jnp.float32(1))

    def propose_points(max_reflections):
        diffusion = build_trajectory(SIMPLEX, 0.5, 0.4, max_reflections)
        propose_point = partial(diffusion.propose_point, start, None, half_steps=2)
        end, info = vmap_last(propose_point)(noise)
        return end.position, *info

    limits = np.array([[0, 2], [1, 30]], np.int32)
    batched = jax.jit(jax.vmap(jax.vmap(propose_points)))(limits)
    for index in np.ndindex(limits.shape):
        for batch, expected in zip(batched, jax.jit(propose_points)(limits[index]), strict=True):
            np.testing.assert_allclose(batch[index], expected, rtol=1e-3, atol=1e-4)
    abort_rates = np.mean(batched[1], -1)
    assert abort_rates[0, 0] > abort_rates[1, 0] > abort_rates[0, 1] > abort_rates[1, 1] == 0


def test_the_p_value_detects_repeating_rejected_steps():
    rng, potential = np.random.default_rng(1), compute_mixed_potential
    start = draw_exact_positions(potential, rng), rng.exponential(size=CHAIN_COUNT)
    run_step = partial(run_diffusion, CoordinateDiffusion(2 * FACTOR.T), potential, 4, 1, *start)
    first, _, info = run_step()
    second, *_ = run_step(seed=1)
    assert compute_p_value(potential, first) > SIGNIFICANCE
    assert compute_p_value(potential, np.where(info.capped, second, first)) < SIGNIFICANCE


def test_the_p_value_detects_a_lift_without_drift():
    @pytree_dataclass
    class DriftlessDiffusion(LiftedDiffusion):
        def propose_point(self, point, auxiliary, noise, half_steps):
            point, info = super().propose_point(point, auxiliary, noise, half_steps)
            drift = self.dimension**2 * half_steps * self.variance / 2
            return point._replace(level_slack=point.level_slack + drift), info

    _, end, _, _ = run_from_exact_draws(DriftlessDiffusion(0.15, 3), compute_mixed_potential, 4)
    assert compute_p_value(compute_mixed_potential, end) < SIGNIFICANCE
