"""Large sparse polytopes, which are prepared and sampled without a null-space basis."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, stats

import jaxino
from jaxino import Polytope
from jaxino.domains.sparse_polytope import SparsePolytope
from jaxino.geometry import round_polytope
from jaxino.geometry.constraints import CooMatrix
from jaxino.geometry.sparse_linalg import compute_sparse_null_space
from jaxino.geometry.sparse_rounding import round_sparse_polytope
from jaxino.kernels.composition import Composition, EnsembleState, StepCounters
from jaxino.kernels.split_hmc import SplitHMC, SplitParameters
from jaxino.preconditioners.low_rank import LowRankPreconditioner
from jaxino.protocols import Target
from jaxino.runtime.problem import build_quadratic_density
from jaxino.utils.algebra import QuadraticForm
from jaxino.utils.batching import vmap_last
from jaxino.utils.streams import RandomStream
from tests.checks import sample
from tests.test_large_densities import assert_moments

COUNT = 260  # simplices of 4 variables, so that the polytope is large enough to be sparse
UNITS = 10.0 ** np.random.default_rng(0).uniform(-5, 5, 4 * COUNT)
IS_INDEPENDENT = np.arange(4 * COUNT) % 4 > 0
SUMS = sparse.kron(sparse.eye_array(COUNT), np.ones((1, 4)), "csr")
SIMPLICES = Polytope(A_eq=SUMS / UNITS, b_eq=np.ones(COUNT), bounds=(0, None))


@pytest.fixture(scope="module")
def result():
    return sample(domain=SIMPLICES, ess=300)


def assert_feasible(draws):
    assert draws.dtype == np.float64 and draws.min() >= 0
    np.testing.assert_allclose((draws / UNITS).reshape(-1, 4).sum(1), 1, rtol=1e-11)


def test_a_product_of_simplices_in_mixed_units(result):
    assert isinstance(result.sampler.target.domain, SparsePolytope)
    assert SIMPLICES.dimension == 3 * COUNT and result.ess.min() >= 300
    assert_feasible(result.draws)
    assert_feasible(result.mean)
    assert_moments((result.draws / UNITS)[..., IS_INDEPENDENT], *stats.beta(1, 3).stats())
    gauges = (1 - 4 * result.draws[:, ::2] / UNITS).max(2)
    assert stats.kstest(gauges.ravel() ** (3 * COUNT), "uniform").pvalue > 1e-4


def test_a_saved_or_pickled_sampler_continues(result, tmp_path):
    jaxino.save(tmp_path / "sampler", result.sampler)
    expected = sample(result.sampler, ess=100, checkpoint=tmp_path / "run").draws
    loaded = jaxino.load(tmp_path / "sampler", domain=SIMPLICES)
    for sampler in (loaded, pickle.loads(pickle.dumps(result)).sampler):
        np.testing.assert_array_equal(sample(sampler, ess=100).draws, expected)
    resumed = sample(result.sampler, ess=100, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.draws, expected)


def test_a_potential_that_is_much_narrower_than_the_polytope():
    shapes = np.ones(4 * COUNT)
    shapes[:8] = 2000

    def V(x):
        return -(shapes[:8] - 1) @ jnp.log(x[:8] / UNITS[:8] * 4)

    result = sample(V, domain=SIMPLICES, ess=200)
    assert isinstance(result.sampler.target.domain, SparsePolytope)
    assert_feasible(result.draws)
    exact = stats.beta(shapes[IS_INDEPENDENT], 3 * shapes[IS_INDEPENDENT])
    assert_moments((result.draws / UNITS)[..., IS_INDEPENDENT], *exact.stats())


@pytest.mark.slow
def test_a_linear_potential_on_an_unbounded_polytope():
    """Each pair of variables is equal, and so exponential."""
    equalities = sparse.kron(sparse.eye_array(500), [[1, -1]], "csr")
    domain = Polytope(A_eq=equalities, b_eq=np.zeros(500), bounds=(0, None))
    result = sample(jaxino.Linear(np.full(1000, 2.0)), domain=domain, ess=200)
    assert result.sampler.target.domain.dimension == 500
    assert_moments(result.draws[..., ::2], 1 / 4, 1 / 16)


# x[0] + x[1] + x[2] <= 1 is a simplex. x[3] = 2 x[0] has no bounds, x[4] is fixed implicitly, x[1]
# has an upper bound of 1/2 that cuts the simplex, and the last equality is redundant.
SMALL = Polytope(
    A_ub=[[1, 1, 1, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, -1]],
    b_ub=[1, 3, -3],
    A_eq=[[2, 0, 0, -1, 0], [-4, 0, 0, 2, 0]],
    b_eq=[0, 0],
    bounds=[(0, None), (0, 0.5), (0, None), (None, None), (None, None)],
)


def draw_exact_points(rate, count, seed):
    generator = np.random.default_rng(seed)
    points = generator.dirichlet(np.ones(4), 4 * count)
    is_kept = (points[:, 1] < 0.5) & (generator.exponential(size=len(points)) > rate * points[:, 0])
    return points[is_kept][:count]


@pytest.mark.parametrize(("rate", "max_reflections"), [(0, 2), (3, 1)], ids=["uniform", "linear"])
def test_trajectories_are_exact(rate, max_reflections):
    form = QuadraticForm(np.zeros((0, 5)), np.zeros(5), rate * np.eye(5)[0]) if rate else None
    rounded, count = round_sparse_polytope(SMALL, form, None), 100_000
    domain, variables = SparsePolytope.from_rounded(rounded, 5, np.float32), rounded.variables
    assert domain.dimension == 4  # the two proportional variables share a coordinate
    target = Target(build_quadratic_density(form, domain.build_transform(), np.float32), domain)
    start, indices = np.empty((count, 4), np.float32), [0, 1, 2, 5]
    points = draw_exact_points(rate, count, 0)
    start[:, variables.groups[indices]] = (
        points - variables.shift[indices]
    ) / variables.coefficients[indices]
    kernel = SplitHMC(0.01)

    @jax.jit
    def run_cycle(target, position):
        parameters = SplitParameters(*jnp.array([0.7, 1.2]), *jnp.array([3, max_reflections]), 0.0)
        preconditioner = LowRankPreconditioner.build_identity(position[:, 0])
        potentials, ids = (
            vmap_last(target.compute_potential)(position),
            jnp.arange(count, dtype=jnp.uint32),
        )
        stream = RandomStream.from_key(jnp.array([0, 1, 0, 0], jnp.uint32), ids, jnp.float32)
        counters = StepCounters(jnp.uint32(0), jnp.zeros(1, jnp.uint32))
        shared = (
            target,
            [kernel.build_step(target, preconditioner, parameters)],
            jnp.array([6.0]),
            stream,
        )
        composition = Composition((kernel,), LowRankPreconditioner, 1, False)
        return composition.run_cycle(
            *shared, counters, EnsembleState(position, potentials, potentials, ids)
        )[1]

    end = domain.build_exact_transform()(np.float64(run_cycle(target, start.T).position.T))
    np.testing.assert_allclose(
        end[:, 3:], np.column_stack([2 * end[:, 0], np.full(count, 3)]), 1e-9
    )
    found = np.column_stack([end[:, :3], 1 - end[:, :3].sum(1)])
    assert stats.ks_2samp(found, draw_exact_points(rate, count, 1)).pvalue.min() > 1e-5
    assert np.corrcoef(found[:, 0], points[:, 0])[0, 1] < 0.5


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("angle", [0, 1e-7])
def test_the_rank_counts_nearly_dependent_rows(seed, angle):
    generator = np.random.default_rng(seed)
    rows = sparse.random_array((20, 50), density=0.2, rng=generator).toarray() + np.eye(20, 50)
    dependent = generator.integers(-2, 3, (12, 20)) @ rows + angle * np.eye(12, 50, 30)
    matrix = np.vstack([rows, dependent]) * 10.0 ** generator.integers(-2, 3, (32, 1))
    null_space = compute_sparse_null_space(CooMatrix.from_array(generator.permutation(matrix)))
    assert null_space.dimension == (18 if angle else 30)


@pytest.mark.parametrize("lower", [0, None], ids=["ray", "line"])
def test_an_unbounded_polytope_gives_a_direction(lower):
    matrix = sparse.block_diag([SUMS, [[1, -2]]], "csr")
    bounds = [(0, None)] * (4 * COUNT) + [(lower, None)] * 2
    with pytest.raises(jaxino.ImproperError) as caught:
        sample(domain=Polytope(A_eq=matrix, b_eq=np.ones(COUNT + 1), bounds=bounds))
    np.testing.assert_allclose(abs(caught.value.direction), np.r_[np.zeros(4 * COUNT), 1, 0.5])


def test_an_infeasible_polytope_names_its_rows():
    with pytest.raises(jaxino.InfeasibleError, match=r"A_eq\[7\]"):
        sample(
            domain=Polytope(A_eq=SUMS, b_eq=np.where(np.arange(COUNT) == 7, 5, 1), bounds=(0, 1))
        )


def test_an_ordered_set_takes_its_slacks_as_axes():
    steps = -np.diff(np.eye(12), axis=0)
    rounded = round_polytope(Polytope(steps, np.zeros(11), bounds=(0, 1)))
    changes = abs(rounded.normals[rounded.facets] @ rounded.axes) > 1e-9
    assert (changes.sum(0) == 2).all() and changes.sum(1).max() == 12
