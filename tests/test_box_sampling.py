"""`sample` and `log_normalizer` on a Gaussian in a box. All cases have 10 variables."""

import jax
import numpy as np
import pytest

import jaxino
from jaxino import Gaussian, Polytope
from jaxino.inference import box_proposal
from jaxino.kernels.in_and_out import ChainState, run_steps
from jaxino.kernels.sequential_conditional import BoxGaussianDensity, IndependenceDiffusion
from jaxino.runtime.problem import read_problem
from jaxino.utils.batching import vmap_last
from jaxino.utils.streams import RandomStream
from tests.checks import sample
from tests.factor_boxes import QUICK_COMPILATION, FactorBox, compute_moment_scores

KEY = jax.random.key(0)
MEAN, SCALE = np.linspace(-1, 1, 10), np.geomspace(0.1, 10, 10)
BOX = FactorBox.build(np.linspace(-0.5, 0.9, 10), np.arange(10) % 4, [*[np.inf] * 6, *[3.5] * 4])
V = Gaussian(MEAN, BOX.covariance * np.outer(SCALE, SCALE))
DOMAIN = Polytope(bounds=(MEAN + SCALE * BOX[1:]).T)


def test_log_normalizer_reaches_a_small_tolerance():
    estimate = jaxino.log_normalizer(KEY, V, domain=DOMAIN, tolerance=0.002)
    assert abs(estimate.value - BOX.compute_log_probability()) < 4 * estimate.stderr < 0.004
    assert (type(estimate.value), estimate.dimension) == (float, 10)


def test_independent_inequalities_are_a_box():
    rows, box = np.random.default_rng(0).normal(size=(10, 12)), BOX._replace(upper=np.inf)
    root = np.linalg.pinv(rows) @ np.linalg.cholesky(box.covariance)
    gaussian = Gaussian(0, root @ root.T + np.eye(12) - np.linalg.pinv(rows) @ rows)
    estimate = jaxino.log_normalizer(KEY, gaussian, domain=Polytope(-rows, -box.lower))
    assert abs(estimate.value - box.compute_log_probability()) < 4 * estimate.stderr < 0.004


@pytest.mark.parametrize("domain", [None, Polytope(bounds=[(-300, 300)] * 10)])
def test_a_log_probability_is_at_most_zero(domain):
    assert -1e-9 < jaxino.log_normalizer(KEY, V, domain=domain).value <= 0


@pytest.mark.parametrize(
    ("size", "upper", "ess", "expected"),
    [(10, 1, 1e7, False), (150, 1, 4000, False), (150, 1, 1e7, True), (150, 100, 1e7, False)],
)
def test_only_many_reflections_repay_the_proposal(size, upper, ess, expected):
    domain = Polytope(bounds=[(0, upper)] * size)
    problem = read_problem(Gaussian(0, np.eye(size) + 1), None, domain, ())
    assert box_proposal._saves_time(problem, ess) == expected


@pytest.fixture(scope="module")
def result():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(box_proposal, "COMPILATION_COST", -np.inf)
        return sample(V, domain=DOMAIN)


def assert_exact(draws):
    expected = BOX.draw_points(50_000, 1)
    assert abs(compute_moment_scores((draws - MEAN) / SCALE, expected)).max() < 4


def test_sample_uses_the_proposal(result):
    assert isinstance(result.sampler.target.density, BoxGaussianDensity)
    assert result.capped < 0.2 * result.trials
    assert_exact(result.draws[:, ::3].reshape(-1, 10))


def test_the_kernel_leaves_exact_draws_exact_with_a_poor_proposal(result):
    target, count = result.sampler.target, 20_000
    shift, basis, _ = result.sampler.build_float64_domain().transform
    proposal = target.density.proposal
    diffusion = IndependenceDiffusion(proposal._replace(shift=proposal.shift + np.float32(0.4)))

    @jax.jit(compiler_options=QUICK_COMPILATION)
    def take_steps(positions):
        stream = RandomStream.from_key(np.arange(4, dtype="u4"), np.arange(count, dtype="u4"), "f4")
        point = vmap_last(diffusion.init_point)(positions, 0 * positions[0])
        chains = ChainState(point, vmap_last(target.compute_potential)(positions))
        return run_steps(diffusion, target.compute_constrained_potential, stream, chains, 0, 3, 1)

    starts = MEAN + SCALE * BOX.draw_points(count, 0)
    chains, info = take_steps(np.float32(np.linalg.solve(basis, (starts - shift).T)))
    assert_exact(shift + (basis @ np.asarray(chains.point.position)).T)
    assert 0.15 < np.mean(info.capped) / 3 < 0.7


def test_a_saved_sampler_continues_with_the_same_draws(result, tmp_path):
    jaxino.save(tmp_path / "file", result.sampler)
    loaded = jaxino.load(tmp_path / "file", V, domain=DOMAIN)
    np.testing.assert_array_equal(sample(loaded).draws, sample(result.sampler).draws)
    with pytest.raises(jaxino.InputError, match="different problem"):
        jaxino.load(tmp_path / "file", Gaussian(MEAN, SCALE**2), domain=DOMAIN)
