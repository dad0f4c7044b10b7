"""A warm NumPyro state follows a changed model or raises, and a failed status is an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from tests.checks import assert_mean

numpyro = pytest.importorskip("numpyro")
pytestmark = pytest.mark.usefixtures("disable_optimizations")
dist, infer, InAndOut = numpyro.distributions, numpyro.infer, jaxino.numpyro.InAndOut
KEY, CHAINS = jax.random.key(0), 128


def interval(low, width, slope):
    x = numpyro.sample("x", dist.Uniform(low, low + width))
    numpyro.factor("slope", slope * x)


def build_args(low, width, slope=0.0):
    """Arrays, so that every case has the same programs."""
    return tuple(np.full(2, value, np.float64) for value in (low, width, slope))


def build_mcmc(kernel, **keywords):
    defaults = {"num_chains": CHAINS, "chain_method": "vectorized", "progress_bar": False}
    return infer.MCMC(kernel, num_warmup=0, num_samples=10, **defaults | keywords)


def build_warm_mcmc(args, inequalities=None, **keywords):
    kernel = InAndOut(interval, inequalities=inequalities, warmup_chains=CHAINS)
    mcmc = build_mcmc(kernel, **keywords)
    mcmc.post_warmup_state = kernel.init(jax.random.split(KEY, CHAINS), 0, None, args)
    return mcmc


def run_draws(mcmc, args):
    mcmc.run(KEY, *args)
    return np.asarray(mcmc.get_samples(group_by_chain=True)["x"], np.float64)


def test_a_warm_state_follows_a_support_and_a_closure_but_rejects_nan_and_new_shapes():
    limit, wider = 3.0, build_args(0, 2)
    mcmc = build_warm_mcmc(build_args(0, 1), lambda sites: limit - sites["x"].sum() / 10)
    assert_mean(run_draws(mcmc, wider), 1)
    with pytest.raises(jaxino.InputError, match="NaN"):
        mcmc.run(KEY, *build_args(0, 1, np.nan))
    with pytest.raises(jaxino.InputError, match="post_warmup_state = None"):
        mcmc.run(KEY, np.zeros(3), 1, 0)
    limit = -1.0  # MCMC holds a trace for these arguments
    with pytest.raises(jaxino.InfeasibleError):
        mcmc.run(KEY, *wider)


@pytest.fixture(scope="module")
def traced_mcmc():
    mcmc = build_warm_mcmc(build_args(0.1, 0.6), jit_model_args=True)
    mcmc.progress_bar = True  # its step is compiled once
    return mcmc


@pytest.mark.slow
def test_traced_data_may_round_a_bound_differently(traced_mcmc):
    assert np.float32(0.1 + 0.6) != np.float32(0.1) + np.float32(0.6)
    assert_mean(run_draws(traced_mcmc, build_args(0.1, 0.6)), 0.4)


@pytest.mark.parametrize("values", [(0.1, 0.6000001), (0.1, 2), (0.1, 0.6, np.nan)])
def test_traced_data_raise_for_a_changed_support_or_nan(traced_mcmc, values):
    with pytest.raises(jaxino.InputError, match="post_warmup_state = None"):
        traced_mcmc.run(KEY, *build_args(*values))


def test_traced_data_raise_for_a_state_with_other_inequalities(traced_mcmc):
    other = build_warm_mcmc(build_args(0.1, 0.6), lambda sites: 9 - sites["x"].sum())
    state = traced_mcmc.post_warmup_state
    assert other.post_warmup_state.row_digest != state.row_digest
    try:
        traced_mcmc.post_warmup_state = state._replace(
            row_digest=other.post_warmup_state.row_digest
        )
        with pytest.raises(jaxino.InputError, match="constraints have changed"):
            traced_mcmc.run(KEY, *build_args(0.1, 0.6))
    finally:
        traced_mcmc.post_warmup_state = state


@pytest.mark.parametrize(
    ("chain_method", "progress_bar"),
    [("sequential", False), ("vectorized", False), ("vectorized", True), (jax.vmap, False)],
)
def test_a_failure_of_the_last_step_raises(chain_method, progress_bar):
    class FailingKernel(infer.mcmc.MCMCKernel):
        sample_field = "z"

        def init(self, rng_key, *_, **__):
            z, zero = {"x": np.zeros(2)}, np.int32(0)
            return jaxino.numpyro.InAndOutState(z, None, zero, zero, zero, rng_key, *[None] * 6)

        def sample(self, state, *_):
            status = jnp.where(state.i == 9, jnp.int32(jaxino.Status.IMPROPER), state.status)
            return state._replace(i=state.i + 1, status=status)

    mcmc = build_mcmc(FailingKernel(), num_chains=2, chain_method=chain_method)
    mcmc.progress_bar = progress_bar
    with pytest.raises(jaxino.ConvergenceError, match="IMPROPER"):
        mcmc.run(KEY)


def test_a_gibbs_block_that_stops_being_logconcave_raises():
    def model():
        numpyro.sample("x", dist.Gamma(numpyro.sample("a", dist.Uniform(0.5, 3)), 1))

    other = infer.CustomGibbs(lambda rng_key, gibbs_sites, hmc_sites: {"a": jnp.float32(0.5)})
    kernel = infer.Gibbs([(other, ["a"]), (InAndOut(model, warmup_chains=CHAINS), ["x"])])
    mcmc = infer.MCMC(kernel, num_warmup=1, num_samples=2, progress_bar=False)
    with pytest.raises(jaxino.NotLogconcaveError, match="concentration below 1"):
        mcmc.run(KEY, init_params={"a": jnp.float32(2)})
