"""A `log_prob` is -inf outside its support wherever a NumPyro model evaluates it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

numpyro = pytest.importorskip("numpyro")
from numpyro.contrib.control_flow import cond, scan  # noqa: E402

from jaxino.numpyro.sites import ModelCall, Sites  # noqa: E402
from jaxino.numpyro.validation import enforce_supports  # noqa: E402

dist = numpyro.distributions
Y = np.array([0.2, 0.5, 0.9])


def build_window(m, **keywords):
    return dist.Uniform(m - 1, m + 1, **keywords)


def add_factor(m, y):
    numpyro.factor("y", build_window(m).log_prob(y).sum())


def observe(m, y, **keywords):
    numpyro.sample("y", build_window(m, **keywords), obs=y)


def add_shifted_factor(m, y):
    numpyro.factor("y", dist.Uniform(-1, 1).log_prob(y - m).sum())


def add_flattened_factor(m, y):
    numpyro.factor("y", jax.jit(lambda window: window.log_prob(y))(build_window(m)).sum())


def observe_transformed(m, y):
    transformed = dist.TransformedDistribution(build_window(m), dist.transforms.ExpTransform())
    numpyro.sample("y", transformed, obs=jnp.exp(y))


def wrap_in_scan(term):
    return lambda m, y: scan(lambda _, row: (None, term(m, row)), None, y)


def wrap_in_cond(term):
    return lambda m, y: cond(m > 0, lambda _: term(m, y), lambda _: term(m, y), None)


def build_potential(model):
    call = ModelCall(model, (), {})
    return jax.jit(jax.vmap(Sites.from_trace(call, call.trace_prototype()).build_potential(call)))


def list_finite(term):
    """The support is (-0.1, 1.2)."""
    potential = build_potential(lambda: term(numpyro.sample("m", dist.Normal(0, 3)), Y))
    return np.isfinite(potential({"m": np.array([-0.11, -0.09, 1.19, 1.21])})).tolist()


TERMS = {
    "factor": add_factor,
    "factor of a latent value": add_shifted_factor,
    "factor of a flattened distribution": add_flattened_factor,
    "factor in scan": wrap_in_scan(add_factor),
    "factor in cond": wrap_in_cond(add_factor),
    "site in scan": wrap_in_scan(observe),
    "site in cond": wrap_in_cond(observe),
    "transformed site in scan": wrap_in_scan(observe_transformed),
    "site without validation": lambda m, y: observe(m, y, validate_args=False),
}


@pytest.mark.parametrize("name", TERMS)
def test_the_support_is_enforced(name):
    assert list_finite(TERMS[name]) == [False, True, True, False]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_global_setting_is_ignored_and_restored(is_enabled):
    with numpyro.validation_enabled(is_enabled):
        before = dict(vars(dist.Distribution))
        assert list_finite(add_factor) == [False, True, True, False]
        with pytest.raises(ZeroDivisionError):
            list_finite(lambda m, y: 1 / 0)
        assert dict(vars(dist.Distribution)) == before


def test_an_equality_allows_for_rounding_and_a_trial_parameter_may_be_invalid():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
        numpyro.factor("simplex", dist.Dirichlet(jnp.ones(2)).log_prob(x))
        numpyro.factor("scale", dist.Normal(0, x[0]).log_prob(1.0))
        numpyro.factor("count", dist.Poisson(x[1], validate_args=False).log_prob(2.5))

    x = np.array([[0.5, 0.500005], [0.5, 0.51]])
    assert np.isfinite(build_potential(model)({"x": x})).tolist() == [True, False]


def observe_zeros(build):
    return lambda m, y: numpyro.sample("y", build(m), obs=np.zeros(3, int))


PARAMETERS = {
    "rate": lambda m: dist.Poisson(jnp.minimum(m + 0.1, 1.2 - m)),
    "probs": lambda m: dist.Binomial(5, (m + 0.1) / 1.3, validate_args=False).expand([3]),
    "simplex": lambda m: dist.Categorical(jnp.stack([1.3, m + 0.1, 1.2 - m]) / 2.6),
    "cutpoints": lambda m: dist.OrderedLogistic(0.0, jnp.stack([-0.1, m, 1.2])),
    "masked": lambda m: dist.Poisson(jnp.stack([m + 0.1, 1.2 - m, -1])).mask(np.arange(3) < 2),
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_invalid_parameters_have_zero_density(name):
    term = observe_zeros(PARAMETERS[name])
    with numpyro.validation_enabled(False):
        assert list_finite(term) == list_finite(wrap_in_cond(term)) == [False, True, True, False]


@pytest.mark.parametrize("name", ["Normal", "Laplace", "Logistic", "Gumbel", "Cauchy"])
def test_a_negative_scale_has_zero_density(name):
    term = observe_zeros(lambda m: getattr(dist, name)(0, jnp.minimum(m + 0.1, 1.2 - m)))
    assert list_finite(term) == [False, True, True, False]


def test_parameters_may_have_rounding_error():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 1).expand([50]))
        weights = jax.nn.softmax(x)
        numpyro.sample("rate", dist.Poisson(jnp.exp(x - 1000)), obs=0)
        numpyro.sample("simplex", dist.Categorical(weights), obs=0)
        numpyro.sample("probs", dist.Bernoulli(weights.sum()), obs=1)
        covariance = jnp.outer(x, weights) * x / weights + jnp.eye(50)
        numpyro.sample("matrix", dist.MultivariateNormal(0, covariance), obs=np.zeros(50))

    x = np.random.default_rng(0).normal(size=(100, 50))
    assert np.isfinite(build_potential(model)({"x": x})).all()


def test_constant_parameters_are_tested_during_tracing():
    def compute_log_prob(value):
        with enforce_supports(False):
            return dist.Exponential(np.ones(3)).log_prob(value)

    program = jax.make_jaxpr(compute_log_prob)(np.zeros(3))
    assert not {"lt", "gt"} & {equation.primitive.name for equation in program.eqns}


def test_a_mixture_enforces_the_supports_of_its_components():
    def observe_mixture(m, y):
        components = [build_window(m, validate_args=False)] * 2
        weights, support = dist.Categorical(np.full(2, 0.5)), dist.constraints.real
        numpyro.sample("y", dist.MixtureGeneral(weights, components, support=support), obs=y)

    assert list_finite(observe_mixture) == [False, True, True, False]
