"""`sample_posterior` and `estimate_log_evidence`, against conjugate models."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxino
from tests.checks import record_compilations

numpyro = pytest.importorskip("numpyro")
pytestmark = pytest.mark.usefixtures("disable_optimizations")
dist, handlers = numpyro.distributions, numpyro.handlers
sample_posterior = jaxino.numpyro.sample_posterior
estimate_log_evidence = jaxino.numpyro.estimate_log_evidence

CONCENTRATION, COUNTS = np.array([1.0, 2.0, 3.0]), np.array([4, 9, 2])
OBSERVATIONS = np.array([[0.3, 1.1], [-0.4, 0.9], [0.8, 0.2]])


def assert_evidence(estimate, expected, tolerance):
    assert 0 < estimate.stderr <= tolerance
    assert abs(estimate.value - expected) < 4 * estimate.stderr, (estimate, expected)


def assert_mean(result, name, expected):
    assert np.all(np.abs(result.mean[name] - expected) < 4 * result.mcse[name]), name


def dirichlet_model(counts, concentration=CONCENTRATION):
    shares = numpyro.sample("shares", dist.Dirichlet(concentration))
    numpyro.deterministic("doubled", 2 * shares)
    numpyro.deterministic("is_majority", shares[..., 1] > 0.5)
    numpyro.deterministic("constant", 0.1)
    numpyro.sample("counts", dist.Multinomial(counts.sum(-1), shares), obs=counts)


def compute_dirichlet_evidence(counts):
    return stats.dirichlet_multinomial.logpmf(counts, CONCENTRATION, counts.sum(-1)).sum()


def normal_model(observations):
    location = numpyro.sample("location", dist.Normal(0, 2).expand([2]))
    numpyro.sample("y", dist.Normal(location, 1), obs=observations)


def compute_normal_evidence(observations):
    covariance = np.eye(len(observations)) + 4
    return stats.multivariate_normal(cov=covariance).logpdf(observations.T).sum()


@pytest.fixture(scope="module")
def result():
    return sample_posterior(0, dirichlet_model, (COUNTS,))


def test_statistics_describe_the_constrained_sites(result):
    posterior = CONCENTRATION + COUNTS
    marginals = stats.beta(posterior, posterior.sum() - posterior)
    assert result.converged and result.ess["shares"].min() >= 4000
    assert_mean(result, "shares", marginals.mean())
    np.testing.assert_allclose(result.draws["shares"].sum(-1), 1, atol=1e-9)
    levels = marginals.cdf(result.compute_quantiles(0.1)["shares"])
    assert np.all(np.abs(levels - 0.1) < 4 * np.sqrt(0.09 / 4000))
    assert_mean(result, "is_majority", marginals.sf(0.5)[1])


def test_deterministic_sites_have_the_statistics_of_latent_sites(result):
    for field, factor in {"draws": 2, "mean": 2, "sd": 2, "mcse": 2, "ess": 1}.items():
        values = getattr(result, field)
        np.testing.assert_allclose(values["doubled"], factor * values["shares"], rtol=2e-3)
    np.testing.assert_allclose(result.rhat["doubled"], result.rhat["shares"], atol=2e-3)
    assert result.draws["is_majority"].dtype == bool
    assert (result.sd["constant"], result.mcse["constant"], result.rhat["constant"]) == (0, 0, 1)
    assert str(result).splitlines()[1].split()[-2:] == ["fixed", "fixed"]


def test_exports_use_the_site_names(result):
    vectors = [[f"{name}[{index}]" for index in range(3)] for name in ("doubled", "shares")]
    assert result.labels == ["constant", *vectors[0], "is_majority", *vectors[1]]
    assert result.get_draws(4000)["doubled"].shape == (4000, 3)
    assert pickle.loads(pickle.dumps(result)).labels == result.labels
    pytest.importorskip("pandas")
    column = result.to_pandas()["shares[1]"]
    np.testing.assert_array_equal(column, result.draws["shares"][..., 1].ravel())
    pytest.importorskip("arviz")
    assert set(result.to_arviz().posterior.data_vars) == set(result.draws)


def test_a_seed_equals_its_key_and_deterministic_sites_are_optional(result):
    other = sample_posterior(
        jax.random.key(0), dirichlet_model, (), {"counts": COUNTS}, deterministic=False
    )
    assert list(other.draws) == ["shares"]
    np.testing.assert_array_equal(other.draws["shares"], result.draws["shares"])
    pytest.importorskip("arviz")
    assert list(other.to_arviz().posterior["shares_dim_0"]) == [0, 1, 2]


def test_new_data_compile_nothing(result):
    counts = np.array([20, 3, 7])
    with record_compilations() as names:
        other = sample_posterior(1, dirichlet_model, (counts,))
    assert names == []
    assert_mean(other, "doubled", 2 * (CONCENTRATION + counts) / (CONCENTRATION + counts).sum())


def test_a_partial_result_has_every_site(result):
    with pytest.raises(jaxino.ConvergenceError, match="max_time") as caught:
        sample_posterior(0, dirichlet_model, (COUNTS,), max_time=1e-3)
    assert not caught.value.result.converged
    assert caught.value.result.labels == result.labels


def test_dirichlet_evidence():
    estimate = estimate_log_evidence(0, dirichlet_model, (COUNTS,), tolerance=0.01)
    assert_evidence(estimate, compute_dirichlet_evidence(COUNTS), 0.01)
    assert estimate.dimension == 2
    counts = np.array([1, 12, 5])
    with record_compilations() as names:
        estimate = estimate_log_evidence(1, dirichlet_model, (counts,), tolerance=0.01)
    assert names == []
    assert_evidence(estimate, compute_dirichlet_evidence(counts), 0.01)


def test_evidence_with_positive_and_unit_interval_sites():
    def model(trials, successes, events):
        probability = numpyro.sample("probability", dist.Beta(2.0, 3.0))
        rate = numpyro.sample("rate", dist.Gamma(3.0, 2.0))
        numpyro.sample("successes", dist.Binomial(trials, probability), obs=successes)
        numpyro.sample("events", dist.Poisson(rate), obs=events)

    for seed, (trials, successes, events) in enumerate([(20, 13, 4), (24, 14, 5)]):
        with record_compilations() as names:
            estimate = estimate_log_evidence(
                seed, model, (trials, successes, events), tolerance=0.02
            )
        expected = stats.betabinom.logpmf(successes, trials, 2, 3)
        assert_evidence(estimate, expected + stats.nbinom.logpmf(events, 3, 2 / 3), 0.02)
    assert names == []


def test_normal_evidence():
    estimate = estimate_log_evidence(0, normal_model, (OBSERVATIONS,), tolerance=0.01)
    assert_evidence(estimate, compute_normal_evidence(OBSERVATIONS), 0.01)


def compute_location_difference(sites):
    return sites["location"][0] - sites["location"][1]


@pytest.mark.slow
def test_inequalities_truncate_the_prior_and_normalize_it():
    options = {"inequalities": compute_location_difference, "tolerance": 0.01}
    for seed, observations in enumerate((OBSERVATIONS, OBSERVATIONS[:, ::-1])):
        variance = 1 / (len(observations) + 1 / 4)
        difference = variance * observations.sum(0) @ [1, -1]
        log_odds = stats.norm.logcdf(difference / np.sqrt(2 * variance)) - np.log(0.5)
        with record_compilations() as names:
            estimate = estimate_log_evidence(seed, normal_model, (observations,), **options)
        assert_evidence(estimate, compute_normal_evidence(observations) + log_odds, 0.01)
    assert names == []


@pytest.mark.slow
def test_equalities_condition_the_prior_of_only_the_sites_that_they_involve():
    """Equal shares are a single point, so the prior's integral is exact."""

    def model(observations):
        normal_model(observations)
        dirichlet_model(COUNTS)

    options = {"equalities": lambda sites: jnp.diff(sites["shares"]), "tolerance": 0.01}
    estimate = estimate_log_evidence(0, model, (OBSERVATIONS,), **options)
    expected = stats.multinomial.logpmf(COUNTS, COUNTS.sum(), np.full(3, 1 / 3))
    assert_evidence(estimate, expected + compute_normal_evidence(OBSERVATIONS), 0.01)


@pytest.mark.slow
def test_inequalities_on_a_simplex():
    options = {"inequalities": lambda sites: sites["shares"][1] - 0.5}
    estimate = estimate_log_evidence(0, dirichlet_model, (COUNTS,), tolerance=0.01, **options)
    log_odds = stats.beta.logsf(0.5, 11, 10) - stats.beta.logsf(0.5, 2, 4)
    assert_evidence(estimate, compute_dirichlet_evidence(COUNTS) + log_odds, 0.01)
    result = sample_posterior(0, dirichlet_model, (COUNTS,), **options)
    assert result.draws["shares"][..., 1].min() >= 0.5
    expected = stats.beta(11, 10).expect(lb=0.5, conditional=True)
    assert abs(result.mean["shares"][1] - expected) < 4 * result.mcse["shares"][1]


@pytest.mark.slow
def test_a_prior_on_every_kind_of_support_integrates_to_one():
    transforms = dist.transforms

    def model():
        with numpyro.plate("groups", 2):
            numpyro.sample("batched", dist.Dirichlet(jnp.array([2.0, 1.0, 3.0, 2.0])))
        numpyro.sample("zero_sum", dist.ZeroSumNormal(0.7, (2, 3)))
        numpyro.sample("interval", dist.TruncatedNormal(1.0, 2.0, low=-1.0, high=4.0))
        for name, base, transform in (
            ("stick", dist.Normal(0, 0.3).expand([2]), transforms.StickBreakingTransform()),
            ("ordered", dist.Normal(0, 0.3).expand([2]), transforms.OrderedTransform()),
            ("cutpoints", dist.Dirichlet(jnp.full(3, 4.0)), transforms.SimplexToOrderedTransform()),
        ):
            numpyro.sample(name, dist.TransformedDistribution(base, transform))

    assert_evidence(estimate_log_evidence(0, model, tolerance=0.02), 0, 0.02)


@pytest.mark.slow
def test_a_constraint_on_a_scanned_site():
    from numpyro.contrib.control_flow import scan

    def model():
        def step(previous, _):
            current = numpyro.sample("walk", dist.Normal(previous, 1))
            return current, numpyro.deterministic("increment", current - previous)

        scan(step, 0.0, None, length=3)
        numpyro.sample("other", dist.Normal())
        numpyro.factor("constant", 1.5)

    options = {"inequalities": lambda sites: sites["walk"]}
    assert_evidence(estimate_log_evidence(0, model, tolerance=0.02, **options), 1.5, 0.02)
    draws = sample_posterior(0, model, **options).draws
    np.testing.assert_allclose(draws["increment"].cumsum(-1), draws["walk"], atol=1e-4)


@pytest.mark.slow
def test_a_large_model_with_few_chains():
    def model():
        scales = numpyro.sample("scales", dist.HalfNormal().expand([1500]))
        numpyro.deterministic("total", scales.sum())
        numpyro.deterministic("first", scales[0])

    result = sample_posterior(0, model, ess=400)
    assert len(result.draws["total"]) < 128
    assert_mean(result, "total", 1500 * np.sqrt(2 / np.pi))
    np.testing.assert_allclose(result.ess["first"], result.ess["scales"][0], rtol=0.01)


@pytest.mark.slow
def test_float64_evidence_of_a_large_sample():
    counts = 10_000 * COUNTS
    with jax.enable_x64():
        estimate = estimate_log_evidence(0, dirichlet_model, (counts,), tolerance=0.01)
    expected = special.gammaln(counts.sum() + 1) - special.gammaln(counts + 1).sum()
    for sign, concentration in ((1, CONCENTRATION + counts), (-1, CONCENTRATION)):
        expected += sign * (
            special.gammaln(concentration).sum() - special.gammaln(sum(concentration))
        )
    assert_evidence(estimate, expected, 0.01)


@pytest.mark.slow
def test_a_bimodal_model_is_refused_by_site_name():
    def model():
        root = numpyro.sample("root", dist.Normal(0, 3))
        numpyro.sample("square", dist.Normal(root**2, 0.5), obs=4.0)

    for function in (sample_posterior, estimate_log_evidence):
        with pytest.raises(jaxino.NotLogconcaveError, match=r"\['root'\]"):
            function(0, model)


def build_model(distribution):
    return lambda: numpyro.sample("x", distribution)


def subsampled_model():
    location = numpyro.sample("location", dist.Normal())
    with numpyro.plate("rows", 10, subsample_size=5) as indices:
        numpyro.sample("y", dist.Normal(location), obs=jnp.zeros(10)[indices])


def dependent_support_model():
    numpyro.sample("x", dist.Uniform(0, numpyro.sample("top", dist.Exponential())))


@pytest.mark.parametrize("function", [sample_posterior, estimate_log_evidence])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((build_model(dist.Poisson(2.0)),), r"discrete sites \['x'\].*sum them out"),
        ((subsampled_model,), r"\['rows'\] subsample.*subsample_size"),
        ((dependent_support_model,), r"depends on \['top'\]"),
        ((build_model(dist.LKJCholesky(2)),), "not a set of linear constraints"),
        ((build_model(dist.Delta(0.0)),), "no density.*numpyro.deterministic"),
        (
            (
                build_model(
                    dist.TransformedDistribution(
                        dist.Dirichlet(CONCENTRATION), dist.transforms.AffineTransform(0, 2)
                    )
                ),
            ),
            "no density.*base distribution",
        ),
        ((lambda: None,), "no latent site"),
        (("model",), "model must be a NumPyro model"),
        ((normal_model, OBSERVATIONS), r"model_args must be a tuple.*\(data,\)"),
        ((normal_model, (), (OBSERVATIONS,)), "model_kwargs must be a dict"),
        ((normal_model, (OBSERVATIONS * np.nan,)), "hold no NaN"),
    ],
)
def test_unsupported_input_is_refused(function, arguments, message):
    with pytest.raises(jaxino.InputError, match=message):
        function(0, *arguments)


IMPROPER_UNIFORM = dist.ImproperUniform(dist.constraints.real, (), ())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (build_model(IMPROPER_UNIFORM), "ImproperUniform"),
        (build_model(IMPROPER_UNIFORM.expand([2]).to_event()), "ImproperUniform"),
        (handlers.mask(build_model(dist.Normal()), False), "masked"),
        (handlers.scale(build_model(dist.Normal()), 2.0), "scaled"),
    ],
)
def test_the_evidence_needs_a_proper_prior(model, cause):
    with pytest.raises(jaxino.InputError, match=f"'x' is {cause}.*evidence is undefined"):
        estimate_log_evidence(0, model)


@pytest.mark.parametrize("function", [sample_posterior, estimate_log_evidence])
def test_infeasible_constraints_and_tracing_are_refused(function):
    with pytest.raises(jaxino.InfeasibleError):
        function(0, dirichlet_model, (COUNTS,), inequalities=lambda sites: sites["shares"][0] - 2)
    with pytest.raises(jaxino.InputError, match=f"{function.__name__} runs on the host"):
        jax.jit(lambda data: function(0, normal_model, (data,)))(OBSERVATIONS)


def test_deterministic_sites_beyond_the_memory_limit_are_refused_before_sampling():
    def model():
        numpyro.deterministic("image", numpyro.sample("x", dist.Normal()) * jnp.ones(10**6))

    with pytest.raises(jaxino.InputError, match=r"\['image'\].*deterministic=False"):
        sample_posterior(0, model)
