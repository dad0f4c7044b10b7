"""A checkpoint has one writer, and no resumed run is silently wrong."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino import ConvergenceError, InputError
from jaxino.backends.local import LocalBackend
from jaxino.runtime.progress import ProgressMonitor
from jaxino.storage import archive
from tests.checkpointed_runs import (
    RELEASED,
    TRIANGLE,
    X0,
    V,
    build_potential,
    count_stored_draws,
    run_action_at_call,
    run_sample,
)
from tests.checks import sample
from tests.test_storage import PROBLEM


@pytest.fixture
def result(finished_run):
    return finished_run[0]


@pytest.fixture
def path(finished_run, tmp_path):
    return Path(shutil.copy(finished_run[1], tmp_path))


def test_a_live_run_excludes_other_writers(result, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_LOCK_TIMEOUT", 0)
    path = tmp_path / "run"

    def write_concurrently():
        assert not path.exists()
        with pytest.raises(InputError, match="in progress"):
            run_sample(checkpoint=path)
        with pytest.raises(InputError, match="in progress"):
            jaxino.save(path, result.sampler)
        raise KeyboardInterrupt

    run_action_at_call(monkeypatch, LocalBackend, "run_warmup", 1, write_concurrently)
    with pytest.raises(KeyboardInterrupt):
        run_sample(checkpoint=path)
    run_sample(checkpoint=path)
    assert list(tmp_path.iterdir()) == [path]


HOLD_LOCK = """
import sys, filelock
with filelock.FileLock(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_killing_a_process_releases_its_lock(path):
    command = [sys.executable, "-c", HOLD_LOCK, path.with_name(f".{path.name}.lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(InputError, match="in progress"):
            run_sample(checkpoint=path)
        process.kill()
    assert run_sample(checkpoint=path).converged


def test_save_refuses_a_checkpoint_and_replaces_a_sampler(result, path, tmp_path):
    for target in (path, Path(shutil.copy(RELEASED / "format1_ball.npz", tmp_path))):
        before = target.read_bytes()
        with pytest.raises(InputError, match="is a checkpoint"):
            jaxino.save(target, result.sampler)
        assert target.read_bytes() == before
    for _ in range(2):
        jaxino.save(tmp_path / "sampler", result.sampler)


def test_only_writing_needs_filelock(result, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    jaxino.load(path, V, args=(1.0,))
    with pytest.raises(ImportError, match="pip install filelock"):
        jaxino.save(path.with_name("sampler"), result.sampler)


def test_a_smaller_request_gives_the_stored_result(result, path, monkeypatch):
    monkeypatch.delattr(archive, "write_archive")
    stored = run_sample(checkpoint=path)
    assert stored.converged
    np.testing.assert_array_equal(stored.draws, result.draws)


def test_a_smaller_request_abandons_the_stage_of_a_larger_one(result, path, monkeypatch):
    def expire(*_):
        patch.setattr(ProgressMonitor, "is_expired", True)

    with monkeypatch.context() as patch, pytest.raises(ConvergenceError, match="max_time"):
        patch.setattr(ProgressMonitor, "show_progress", expire)
        run_sample(draws=50_000, checkpoint=path)
    stored_count = count_stored_draws(path)
    assert stored_count > result.draws.shape[1]
    assert run_sample(draws=12_000, checkpoint=path).draws.shape[1] == stored_count


@pytest.mark.parametrize(("slope", "edge"), [(100, 3.5), (1, 4.0), (-1, 4.0)])
def test_a_change_of_v_in_a_tail_is_refused(result, path, slope, edge):
    assert result.draws[..., 0].min() < -edge < result.sampler.position[:, 0].min()
    with pytest.raises(InputError, match="V has changed at the stored draws") as caught:
        run_sample(build_potential(slope, edge), checkpoint=path)
    assert caught.value.result is None


def test_v_is_tested_at_each_draw_of_a_released_checkpoint():
    path = RELEASED / "format1_ball.npz"
    with np.load(path) as file:
        scale = file["stage0.draws"][0, 0, 0]
        assert scale not in file["chains.position"]

    def load_changed(penalty, width):
        constants = np.array([penalty, width], np.float32)

        def changed(x, centre):
            penalty, width = jnp.asarray(constants)
            return PROBLEM["V"](x, centre) + jnp.where(abs(x["scale"] - scale) <= width, penalty, 0)

        return jaxino.load(path, **PROBLEM | {"V": changed})

    for penalty in (0.1, np.inf, np.nan):
        with pytest.raises(InputError, match="V has changed at the stored draws"):
            load_changed(penalty, 3e-5)
    load_changed(np.inf, 0)  # within rounding error of the domain


@pytest.mark.parametrize("chain_count", [2, 15])
def test_a_sampler_with_too_few_chains_is_refused(result, chain_count):
    chains = jax.tree.map(lambda a: a[..., :chain_count], result.sampler.chains)
    with pytest.raises(InputError, match=f"has {chain_count}.*chains=16"):
        sample(dataclasses.replace(result.sampler, chains=chains))


def test_check_convexity_applies_to_a_sampler(result, tmp_path):
    bimodal = jax.tree.map(np.asarray, result.sampler)
    constants = [bimodal.target.density.constants[0], np.float32([0, 0, 1.5])]
    density = dataclasses.replace(bimodal.target.density, constants=constants)
    target = bimodal.target._replace(density=density)
    potentials = jax.vmap(target.compute_potential, -1)(bimodal.chains.position)
    chains = bimodal.chains._replace(potential=np.asarray(potentials))
    bimodal = dataclasses.replace(bimodal, target=target, chains=chains)
    with pytest.raises(jaxino.NotLogconcaveError) as caught:
        sample(bimodal)
    unchecked = sample(caught.value.result.sampler, check_convexity=False).sampler
    assert sample(unchecked, checkpoint=tmp_path / "run").converged
    with pytest.raises(InputError, match="different check_convexity"):
        sample(unchecked, check_convexity=True, checkpoint=tmp_path / "run")
    with pytest.raises(jaxino.NotLogconcaveError):
        sample(unchecked, check_convexity=True)


def test_sample_under_tracing_names_the_cause(result, path):
    key, one = jax.random.PRNGKey(0), jnp.ones(1)
    for call in [
        jax.jit(lambda: jaxino.sample(key, V, X0, args=(1.0,))),
        jax.jit(lambda: jaxino.sample(key, domain=TRIANGLE)),
        jax.jit(lambda: jaxino.save(path.with_name("sampler"), result.sampler)),
        jax.jit(lambda: jaxino.load(path, V, args=(1.0,))),
        lambda: jax.lax.map(lambda _: jaxino.sample(key, result.sampler), one),
        lambda: jax.vmap(lambda ess: run_sample(ess=ess))(one),
        lambda: jax.grad(lambda c: run_sample(lambda x, p: V(x - c, p)))(1.0),
        lambda: jax.vmap(lambda c: run_sample(lambda x, p: V(x - c, p), checkpoint=path))(one),
    ]:
        with pytest.raises(InputError, match="cannot run under jit or vmap"):
            call()
