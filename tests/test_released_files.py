"""What a released version stored still opens, and continues with the right distribution.

Commit 3e6b94b wrote tests/data/3e6b94b by calling `write_files`, and by pickling a dict of public
objects to objects.pickle. Never write those files again: they represent the files that users have.
"""

import json
import pickle
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxino
from jaxino import Gaussian, Linear, Polytope
from jaxino.runtime.sampler import RunInfo
from tests.checks import assert_moments, sample

DIRECTORY = Path(__file__).parent / "data" / "3e6b94b"
KEY = jax.random.key(7)
CHAINS = 128
ORTHANT = Polytope(bounds=[(0, None)] * 3)
TRIANGLE = Polytope(A_eq=[[1, 1, 1]], b_eq=[1], bounds=(0, None))


def compute_laplace_potential(x):
    return jnp.abs(x - 1).sum()


def is_in_cube(x):
    return jnp.all(jnp.abs(x) <= 1)


# V, the domain, further keywords of `warm_up`, and each coordinate's mean and variance.
SAMPLERS = {
    "density": (compute_laplace_potential, None, {}, 1, 2),
    "float64": (compute_laplace_potential, None, {}, 1, 2),
    "lifted": (compute_laplace_potential, None, {"method": "lifted", "max_trials": 4}, 1, 2),
    "predicate": (None, is_in_cube, {}, 0, 1 / 3),
    "uniform_with_equalities": (None, TRIANGLE, {}, 1 / 3, 1 / 18),
    "uniform_sparse": (None, Polytope(bounds=[(0, 1)] * 3), {}, 1 / 2, 1 / 12),
    "gaussian": (Gaussian(np.zeros(3), 1), ORTHANT, {}, (2 / np.pi) ** 0.5, 1 - 2 / np.pi),
    "linear": (Linear(np.ones(3)), ORTHANT, {}, 1, 1),
    "function_on_polytope": (jnp.sum, ORTHANT, {}, 1, 1),
    "traced_polytope": (jnp.sum, ORTHANT, {"num_steps": 500}, 1, 1),
}


def sample_triangle(path, draws):
    return sample(domain=TRIANGLE, chains=CHAINS, ess=100, draws=draws, checkpoint=path)


def half_normal_model():
    """numpyro.pickle refers to this function by its module and name."""
    import numpyro

    numpyro.sample("x", numpyro.distributions.HalfNormal().expand([3]))


def build_mcmc(kernel):
    from numpyro.infer import MCMC

    batch = {"num_chains": CHAINS, "chain_method": "vectorized", "progress_bar": False}
    return MCMC(kernel, num_warmup=1, num_samples=40, **batch)


def write_sampler(directory, name):
    V, domain, keywords, *_ = SAMPLERS[name]

    def warm_up_sampler(domain):
        x0 = np.full(3, 1 / 3)
        return jaxino.warm_up(KEY, V, x0, domain=domain, chains=CHAINS, **keywords)

    with jax.enable_x64(name == "float64"):
        if name == "traced_polytope":
            sampler = jax.jit(lambda a: warm_up_sampler(Polytope(bounds=[(a, None)] * 3)))(0.0)
        else:
            sampler = warm_up_sampler(domain)
        jaxino.save(directory / f"{name}.npz", sampler)


def write_files(directory):
    for name in SAMPLERS:
        write_sampler(directory, name)
    sample_triangle(directory / "checkpoint.npz", draws=20)
    mcmc = build_mcmc(jaxino.numpyro.InAndOut(half_normal_model, warmup_chains=CHAINS))
    mcmc.warmup(KEY)
    (directory / "numpyro.pickle").write_bytes(pickle.dumps((mcmc.sampler, mcmc.post_warmup_state)))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_continues(name):
    V, domain, _, mean, variance = SAMPLERS[name]
    path = DIRECTORY / f"{name}.npz"
    with jax.enable_x64(name == "float64"):
        sampler = jaxino.load(path, V, domain=domain)
        np.testing.assert_array_equal(sampler.chains.position, np.load(path)["chains.position"])
        assert_moments(sample(sampler).draws, mean, variance)


def test_a_checkpoint_keeps_its_draws_and_continues(tmp_path):
    path = shutil.copy(DIRECTORY / "checkpoint.npz", tmp_path)
    with np.load(path) as file:
        transform = file["exact_chart"]
        stored = transform[:, 0] + file["stage0.draws"] @ transform[:, 1:].T
    result = sample_triangle(path, draws=100)
    np.testing.assert_allclose(result.draws[:, : stored.shape[1]], stored, atol=1e-12)
    np.testing.assert_allclose(result.mean, result.draws.mean((0, 1)), atol=1e-6)
    assert_moments(result.draws, 1 / 3, 1 / 18)


def test_a_pickled_numpyro_state_continues():
    kernel, state = pickle.loads((DIRECTORY / "numpyro.pickle").read_bytes())
    mcmc = build_mcmc(kernel)
    mcmc.post_warmup_state = state
    mcmc.run(state.rng_key)
    assert_moments(mcmc.get_samples(group_by_chain=True)["x"], *SAMPLERS["gaussian"][3:])


def read_schema(path):
    """Return the required keys of the header and its run, and the dtype and rank of each array."""
    with np.load(path) as file:
        header = json.loads(file["header"].tobytes())
        arrays = {key: (file[key].dtype, file[key].ndim) for key in file}
    return set(header), set(header.get("run", ())) - {"request"}, arrays


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.slow
def test_save_writes_the_keys_of_format_1(name, tmp_path):
    write_sampler(tmp_path, name)
    assert read_schema(tmp_path / f"{name}.npz") == read_schema(DIRECTORY / f"{name}.npz")


def test_a_checkpoint_has_the_keys_of_format_1(tmp_path):
    def read_checkpoint_schema(path):
        """The number of stages is random, so their indices are removed."""
        *header, arrays = read_schema(path)
        return *header, {re.sub(r"^stage\d+", "stage", key): kind for key, kind in arrays.items()}

    sample_triangle(tmp_path / "checkpoint.npz", draws=20)
    expected = read_checkpoint_schema(DIRECTORY / "checkpoint.npz")
    assert read_checkpoint_schema(tmp_path / "checkpoint.npz") == expected


def assert_same_contents(path, released_path, ignored_prefixes):
    """Compare keys, shapes and dtypes; and values, except for keys with `ignored_prefixes`."""
    with np.load(path) as file, np.load(released_path) as released_file:
        assert set(file) == set(released_file)
        header, released_header = (json.loads(f["header"].tobytes()) for f in (file, released_file))
        if released_header["polytope"] is None and "walls.normals" in released_file:
            # A traced polytope has no digest. `load` adds that of its concrete `domain`.
            released_header["polytope"] = header["polytope"]
        assert header == released_header | {"version": 2}
        for key in set(file) - {"header"}:
            found, expected = file[key], released_file[key]
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), key
            if not key.startswith(ignored_prefixes):
                np.testing.assert_array_equal(found, expected, err_msg=key)


@pytest.mark.parametrize("name", SAMPLERS)
def test_loading_and_saving_reproduces_a_released_file(name, tmp_path):
    V, domain, *_ = SAMPLERS[name]
    with jax.enable_x64(name == "float64"):
        sampler = jaxino.load(DIRECTORY / f"{name}.npz", V, domain=domain)
        jaxino.save(tmp_path / "file", sampler)
    # Boundary test points are recomputed, and parameters that the kernel lacks are placeholders.
    fields = {"tuning.freedom": "degrees_of_freedom", "tuning.max_bounces": "max_reflections"}
    joint = sampler.parameters.kernels[1]
    unused = [key for key, field in fields.items() if getattr(joint, field, None) is None]
    assert_same_contents(tmp_path / "file", DIRECTORY / f"{name}.npz", ("landmarks.", *unused))


def test_resuming_a_complete_checkpoint_leaves_the_released_file_unchanged(tmp_path):
    path = shutil.copy(DIRECTORY / "checkpoint.npz", tmp_path)
    assert sample_triangle(path, draws=20).converged
    assert Path(path).read_bytes() == (DIRECTORY / "checkpoint.npz").read_bytes()


@pytest.fixture(params=["released", "pickled again"])
def objects(request):
    loaded = pickle.loads((DIRECTORY / "objects.pickle").read_bytes())
    return loaded if request.param == "released" else pickle.loads(pickle.dumps(loaded))


def test_a_pickled_polytope_can_be_sampled(objects):
    """It equals `TRIANGLE`, and was pickled with its cached hull."""
    assert objects["polytope"].dimension == 2
    draws = sample(domain=objects["polytope"], chains=CHAINS).draws
    np.testing.assert_array_equal(draws, sample(domain=TRIANGLE, chains=CHAINS).draws)
    assert_moments(draws, 1 / 3, 1 / 18)


def test_pickled_potentials_can_be_evaluated_and_sampled(objects):
    """They are Gaussian([1, 2], 2) and Linear([1, 2])."""
    gaussian, linear, point = objects["gaussian"], objects["linear"], np.array([0.5, -1.0])
    assert (type(gaussian), type(linear)) == (Gaussian, Linear)
    assert gaussian(point) == pytest.approx(-stats.multivariate_normal([1, 2], 2).logpdf(point))
    assert linear(point) == pytest.approx(-1.5)
    assert_moments(sample(gaussian, chains=CHAINS).draws, [1, 2], 2)
    draws = sample(linear, domain=Polytope(bounds=[(0, None)] * 2), chains=CHAINS).draws
    assert_moments(draws, [1, 1 / 2], [1, 1 / 4])


def test_pickled_outputs_keep_their_types_and_values(objects):
    assert objects["status"] is jaxino.Status.IMPROPER
    assert objects["estimate"] == jaxino.Estimate(1.0, 0.1, 2)
    info = objects["info"]
    assert type(info) is RunInfo
    assert info.status == jaxino.Status.OK
    assert (info.trials.tolist(), info.nans.tolist()) == ([8] * CHAINS, [0] * CHAINS)
    assert info.capped[:3].tolist() == [8, 6, 5]


def test_a_pickled_state_of_the_papers_chain_continues(objects):
    chain, keys = jaxino.in_and_out(compute_laplace_potential, 0.05), jax.random.split(KEY, CHAINS)
    assert objects["state"].potential == compute_laplace_potential(objects["state"].position) == 3
    states, _ = jax.jit(jax.vmap(chain.step, (0, None)))(keys, objects["state"])
    assert np.any(states.position != 0)
    assert np.all(states.headroom >= 0)
    np.testing.assert_allclose(
        states.potential, jax.vmap(compute_laplace_potential)(states.position), rtol=1e-5
    )
