"""`InAndOut` inside the real NumPyro, against known answers."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino

numpyro = pytest.importorskip("numpyro")
pytestmark = pytest.mark.usefixtures("disable_optimizations")
dist, infer = numpyro.distributions, numpyro.infer
constraints, InAndOut = dist.constraints, jaxino.numpyro.InAndOut
KEY = jax.random.key(0)


def assert_mean(draws, expected, max_stderr):
    """Compare within 5 standard errors, which come from the independent rows of `draws`."""
    means = np.asarray(draws, np.float64).mean(1)
    error = means.std(0, ddof=1) / np.sqrt(len(means))
    assert np.all(error < max_stderr)
    assert np.all(np.abs(means.mean(0) - expected) < 5 * error), (means.mean(0), expected, error)


def split_batches(chains):
    """Split long chains into 40 batches, each far longer than the autocorrelation time."""
    return np.reshape(chains, (40, -1, *chains.shape[2:]))


def test_importing_jaxino_loads_neither_library():
    check = "import sys, jaxino; assert not {'numpyro', 'blackjax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def all_supports_model(shift, top):
    def sample_improper(name, support, size):
        return numpyro.sample(name, dist.ImproperUniform(support, (), (size,)))

    with numpyro.plate("pair", 2):
        numpyro.sample("interval", dist.Uniform(jnp.array([-1.0, 1.0]), top))
    positive = numpyro.sample("positive", dist.Gamma(3.0, 2.0))
    numpyro.deterministic("doubled", 2 * positive)
    numpyro.sample("simplex", dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])))
    numpyro.sample("zero_sum", dist.ZeroSumNormal(1.0, (2,)))
    numpyro.factor(
        "normal", -jnp.sum(sample_improper("ordered", constraints.ordered_vector, 3) ** 2) / 2
    )
    numpyro.factor(
        "decay", -sample_improper("rising", constraints.positive_ordered_vector, 2).sum()
    )
    numpyro.sample("tied", dist.Normal().expand([2]))
    # Only the support of this observation holds the site within (1, 2).
    centre = numpyro.sample("centre", dist.ImproperUniform(constraints.real, (), ()))
    numpyro.sample("window", dist.Uniform(centre - 0.5, centre + 0.5), obs=1.5)
    with numpyro.handlers.scale(scale=3.0):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=shift)


def compute_tie_residual(sites):
    return sites["tied"].sum() - 4


@pytest.fixture(scope="module")
def warm_mcmc():
    batch = {"num_chains": 128, "chain_method": "vectorized", "jit_model_args": True}
    kernel = InAndOut(all_supports_model, equalities=compute_tie_residual, warmup_chains=128)
    # The progress bar's loop is compiled once, and the silent one for every run.
    mcmc = infer.MCMC(kernel, num_warmup=0, num_samples=60, **batch)
    mcmc.progress_bar = True
    mcmc.warmup(KEY, 0.0, 3.0)
    return mcmc


def test_supports_and_equalities_become_a_polytope(warm_mcmc):
    warm_mcmc.run(KEY, 0.0, 3.0)
    draws = warm_mcmc.get_samples(group_by_chain=True)
    expected = {
        "interval": [1, 2],
        "positive": 1.5,
        "doubled": 3,
        "simplex": np.array([1, 2, 3]) / 6,
        "zero_sum": 0,
        "ordered": [-0.846284, 0, 0.846284],
        "rising": [0.5, 1.5],
        "tied": 2,
        "centre": 1.5,
        "mean": 0,
    }
    assert draws.keys() == expected.keys()
    for name, mean in expected.items():
        assert_mean(draws[name], mean, 0.05)
    assert_mean(draws["zero_sum"] ** 2, 1 / 2, 0.03)
    assert_mean(draws["mean"] ** 2, 1 / 6, 0.01)
    assert np.abs(draws["centre"] - 1.5).max() <= 0.5
    assert np.allclose(draws["simplex"].sum(-1), 1, atol=1e-5)
    assert np.allclose(draws["tied"].sum(-1), 4, atol=1e-5)
    assert len(np.unique(draws["tied"][:, -1], axis=0)) == 128


def test_a_warm_state_follows_new_data(warm_mcmc):
    warm_mcmc.run(KEY, 1.0, 3.0)
    assert_mean(warm_mcmc.get_samples(group_by_chain=True)["mean"][:, 30:], 0.5, 0.02)
    # Every value of V has risen, so a chain that kept its old one would reject every proposal.
    assert np.all(np.ptp(warm_mcmc.get_samples(group_by_chain=True)["mean"], axis=1) > 0)


@pytest.mark.slow
def test_a_warm_state_may_lack_its_cached_diffusions(warm_mcmc):
    """As one pickled by 0.1.0 does."""
    step = jax.jit(lambda state: warm_mcmc.sampler.sample(state, (0.0, 3.0), {}))
    state = step(warm_mcmc.post_warmup_state)
    kept, built = step(state), step(state._replace(diffusions=None))
    assert np.mean(np.isclose(kept.z["mean"], built.z["mean"], atol=1e-4)) > 0.95
    assert np.mean(kept.z["mean"] != state.z["mean"]) > 0.5


def test_a_warm_state_rejects_new_supports(warm_mcmc):
    with pytest.raises(jaxino.InputError, match="changed since warm-up"):
        warm_mcmc.run(KEY, 0.0, 4.0)


def test_results_reach_arviz_and_pickle(warm_mcmc):
    warm_mcmc.run(KEY, 0.0, 3.0)
    restored = pickle.loads(pickle.dumps(warm_mcmc))
    assert np.array_equal(restored.get_samples()["tied"], warm_mcmc.get_samples()["tied"])
    data = pytest.importorskip("arviz").from_numpyro(warm_mcmc, log_likelihood=False)
    assert np.array_equal(data.posterior["simplex"], warm_mcmc.get_samples(True)["simplex"])


def cube_model():
    numpyro.sample("x", dist.Uniform().expand([20]))


def compute_simplex_slack(sites):
    return 1 - sites["x"].sum()


def truncated_cube_model():
    x = numpyro.sample("x", dist.Uniform().expand([20]))
    numpyro.factor("truncation", jnp.where(x.sum() <= 1, 0, -jnp.inf))


@pytest.mark.slow
def test_a_cube_truncated_to_a_simplex_with_sequential_chains():
    kernel = InAndOut(cube_model, inequalities=compute_simplex_slack, warmup_chains=128)
    mcmc = infer.MCMC(
        kernel, num_warmup=10, num_samples=2000, num_chains=2, chain_method="sequential"
    )
    mcmc.progress_bar = True
    mcmc.run(KEY)
    x = np.asarray(mcmc.get_samples(group_by_chain=True)["x"])
    assert x.min() >= 0 and x.sum(-1).max() <= 1 + 1e-6
    assert not np.array_equal(x[0], x[1])
    assert_mean(split_batches(x), 1 / 21, 0.003)
    assert_mean(split_batches(x**2), 2 / (21 * 22), 0.001)
    assert_mean(split_batches(1 - x.sum(-1)), 1 / 21, 0.003)


def test_nuts_cannot_start_on_that_simplex():
    with pytest.raises(RuntimeError, match="initial parameters"):
        infer.NUTS(truncated_cube_model).init(KEY, 0)


def test_traced_chains_have_distinct_starts_in_one_warm_ensemble():
    kernel = InAndOut(cube_model, inequalities=compute_simplex_slack, warmup_chains=128)
    x = np.asarray(jax.vmap(lambda key: kernel.init(key, 0).z["x"])(jax.random.split(KEY, 4096)))
    starts = np.unique(x, axis=0)
    assert len(starts) == 128
    assert_mean(starts.sum(-1)[:, None], 20 / 21, 0.01)


@pytest.mark.parametrize("jit_model_args", [False, True])
@pytest.mark.slow
def test_a_warm_state_follows_a_wider_constraint(jit_model_args):
    """The wider box leaves V as it was at every chain."""

    def model(width, key):
        x = numpyro.sample("x", dist.ImproperUniform(constraints.real_vector, (), (2,)))
        offset = jax.random.uniform(key, maxval=1e-6)
        numpyro.factor("box", jnp.where(jnp.all(jnp.abs(x - offset) < width), 0, -jnp.inf))

    batch = {"num_chains": 256, "chain_method": "vectorized", "progress_bar": False}
    kernel = InAndOut(model, warmup_chains=256)
    mcmc = infer.MCMC(kernel, num_warmup=1, num_samples=5, jit_model_args=jit_model_args, **batch)
    mcmc.warmup(KEY, np.ones(2), KEY)
    for width in (1000.0,) if jit_model_args else (1000.0, 1.0):
        mcmc.run(KEY, np.full(2, width), KEY)
        mcmc.post_warmup_state = mcmc.last_state
        x = mcmc.get_samples(group_by_chain=True)["x"] / width
        assert_mean(x, 0, 0.05)
        assert_mean(x**2, 1 / 3, 0.03)


def truncated_normal_model(mean):
    numpyro.sample("x", dist.TruncatedNormal(mean, 1.0, low=0.0))


def test_an_unpickled_warm_state_follows_new_data():
    """Its kernel warms up afresh, in other coordinates than the state's."""
    batch = {"num_chains": 128, "chain_method": "vectorized", "progress_bar": False}
    mcmc = infer.MCMC(
        InAndOut(truncated_normal_model, warmup_chains=128), num_warmup=1, num_samples=20, **batch
    )
    mcmc.warmup(KEY, 0.0)
    mcmc = pickle.loads(pickle.dumps(mcmc))
    mcmc.run(KEY, 8.0)
    x = mcmc.get_samples(group_by_chain=True)["x"]
    assert_mean(x, 8, 0.05)
    assert_mean((x - 8) ** 2, 1, 0.1)


def test_the_start_avoids_clipped_probabilities():
    ages = np.linspace(20, 80, 200)
    ill = np.random.default_rng(0).random(200) < 1 / (1 + np.exp(5 - ages / 10))

    def model():
        intercept, slope = numpyro.sample("line", dist.Uniform(-10, 20).expand([2]))
        numpyro.sample("y", dist.Bernoulli(jax.nn.sigmoid(intercept + slope * ages)), obs=ill)

    state = InAndOut(model, warmup_chains=128).init(jax.random.split(KEY, 128), 0)
    slopes = state.z["line"][:, 1]
    assert abs(slopes.mean() - 0.1) < 4 * slopes.std() < 0.1


DESIGN = np.random.default_rng(0).normal(size=(12, 3))
RESPONSE = DESIGN @ [3.0, 3.0, 10.0] + 5 * np.random.default_rng(1).normal(size=12)


def regression_model(design, response):
    slopes = numpyro.sample("slopes", dist.ImproperUniform(constraints.ordered_vector, (), (3,)))
    variance = numpyro.sample("variance", dist.InverseGamma(3.0, 1.0))
    numpyro.sample("y", dist.Normal(design @ slopes, jnp.sqrt(variance)), obs=response)


def draw_exact_regression(size=1_000_000):
    """Draw from the conjugate posterior without the order, and keep what is ordered."""
    generator = np.random.default_rng(2)
    fitted, (residual,), *_ = np.linalg.lstsq(DESIGN, RESPONSE)
    variance = (1 + residual / 2) / generator.gamma(3 + (12 - 3) / 2, size=size)
    noise = generator.multivariate_normal(np.zeros(3), np.linalg.inv(DESIGN.T @ DESIGN), size)
    slopes = fitted + np.sqrt(variance)[:, None] * noise
    return np.column_stack([slopes, np.log(variance)])[np.all(np.diff(slopes) > 0, 1)]


@pytest.mark.slow
def test_ordered_regression_with_unknown_noise_as_a_gibbs_block():
    block = InAndOut(regression_model, warmup_chains=128)
    kernel = infer.Gibbs([(block, ["slopes"]), (infer.NUTS(regression_model), None)])
    mcmc = infer.MCMC(kernel, num_warmup=100, num_samples=4000, progress_bar=False)
    mcmc.run(KEY, DESIGN, RESPONSE, extra_fields=["block_states.0.parameters.kernels"])
    sites, exact = mcmc.get_samples(), draw_exact_regression()
    draws = split_batches(np.column_stack([sites["slopes"], np.log(sites["variance"])])[None])
    assert_mean(draws, exact.mean(0), 0.05 * exact.std(0))
    assert_mean((draws - exact.mean(0)) ** 2, exact.var(0), 0.08 * exact.var(0))
    ((coordinate, joint),) = mcmc.get_extra_fields().values()
    step_sizes = np.column_stack([coordinate.step_sizes, joint.step_size])
    assert not np.ptp(step_sizes, axis=0).any()


@pytest.mark.slow
def test_the_same_regression_as_a_whole():
    sites = (
        InAndOut(regression_model).init(jax.random.split(KEY, 512), 0, None, (DESIGN, RESPONSE)).z
    )
    draws = np.column_stack([sites["slopes"], np.log(sites["variance"])])[:, None]
    exact = draw_exact_regression()
    assert_mean(draws, exact.mean(0), 0.06 * exact.std(0))
    assert_mean((draws - exact.mean(0)) ** 2, exact.var(0), 0.15 * exact.var(0))


def hierarchical_model():
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal())))


def dependent_bound_model():
    numpyro.sample("x", dist.TruncatedNormal(low=numpyro.sample("low", dist.Normal())))


def subsampled_model():
    with numpyro.plate("rows", 10, subsample_size=5):
        numpyro.sample("x", dist.Normal())


def partly_observed_model():
    numpyro.sample("x", dist.Normal().expand([2]), obs=np.ones(2), obs_mask=np.array([True, False]))


def build_single_site_model(distribution, obs=None):
    return lambda: numpyro.sample("x", distribution, obs=obs)


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (build_single_site_model(dist.Bernoulli(0.5)), {}, "discrete sites.*DiscreteGibbs"),
        (build_single_site_model(dist.Normal(), obs=1.0), {}, "no latent site"),
        (
            build_single_site_model(dist.ImproperUniform(constraints.sphere, (), (3,))),
            {},
            "NUTS block",
        ),
        (dependent_bound_model, {}, r"support of 'x' depends on \['low'\]"),
        (subsampled_model, {}, "subsample"),
        (partly_observed_model, {}, "obs_mask.*handlers.mask"),
        (truncated_cube_model, {}, "No start.*inequalities="),
        (hierarchical_model, {"inequalities": lambda sites: sites["x"]}, "normalising constant"),
        (hierarchical_model, {"inequalities": lambda sites: 9 - abs(sites["mean"])}, "linear"),
        (hierarchical_model, {"inequalities": lambda sites: sites["mean"] > 0}, "comparisons"),
        (hierarchical_model, {"equalities": lambda sites: sites["typo"]}, "reads 'typo'"),
        (hierarchical_model, {"equalities": np.eye(2)}, "functions of the sites"),
        (hierarchical_model, {"warmup_chains": 4}, "warmup_chains"),
    ],
)
def test_invalid_input_is_rejected(model, keywords, message):
    with pytest.raises(jaxino.InputError, match=message):
        InAndOut(model, **keywords).init(KEY, 0)


def test_a_block_rejects_a_truncation_that_depends_on_another_block():
    block = InAndOut(hierarchical_model, inequalities=lambda sites: sites["x"])
    other = infer.CustomGibbs(lambda rng_key, gibbs_sites, hmc_sites: gibbs_sites)
    with pytest.raises(jaxino.InputError, match=r"depends on \['mean'\]"):
        infer.Gibbs([(block, ["x"]), (other, None)]).init(KEY, 0, None, (), {})


def test_bad_starts_empty_domains_and_traced_data_are_rejected():
    with pytest.raises(jaxino.InputError, match="init_params"):
        InAndOut(cube_model).init(KEY, 0, {"x": np.zeros(3)})
    with pytest.raises(jaxino.InfeasibleError):
        InAndOut(cube_model, inequalities=lambda sites: sites["x"].sum() - 21).init(KEY, 0)
    with pytest.raises(jaxino.InputError, match="cannot be traced"):
        jax.jit(lambda y: InAndOut(regression_model).init(KEY, 0, None, (DESIGN, y)))(RESPONSE)
