"""No limit, failure or interrupt loses the draws of a run."""

import dataclasses
import errno
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxino
from jaxino import ConvergenceError, JaxinoError
from jaxino.backends.local import LocalBackend
from jaxino.runtime import failures
from jaxino.runtime.progress import ProgressMonitor
from jaxino.storage import archive, checkpoint, identity
from tests.checkpointed_runs import (
    KEY,
    V,
    build_raiser,
    count_stored_draws,
    run_action_at_call,
    run_sample,
)
from tests.checks import assert_moments, sample


@pytest.fixture
def result(finished_run):
    return finished_run[0]


@pytest.fixture
def path(finished_run, tmp_path):
    return Path(shutil.copy(finished_run[1], tmp_path))


@pytest.fixture(scope="module")
def slow_sampler(finished_run):
    """Its steps are seven times too short."""
    sampler = finished_run[0].sampler.run(KEY, 1, args=(0.02,), thin=3000)[0]
    return dataclasses.replace(sampler, has_new_args=np.False_)  # or `sample` would tune it again


def test_thinning_keeps_the_stored_draws(slow_sampler, tmp_path):
    path = tmp_path / "run"
    first = sample(slow_sampler, ess=100, checkpoint=path)
    with pytest.raises(ConvergenceError, match="max_time") as caught:
        sample(slow_sampler, ess=1e5, max_time=1e-9, checkpoint=path)
    np.testing.assert_array_equal(caught.value.result.draws, first.draws)
    assert count_stored_draws(path) == first.draws.shape[1]


@pytest.mark.parametrize("limit", ["_THINNING_THRESHOLD_BYTES", "MAX_BYTES"])
def test_diagnostics_describe_draws_of_mixed_spacing(slow_sampler, tmp_path, monkeypatch, limit):
    path = tmp_path / "run"
    first = sample(slow_sampler, ess=100, checkpoint=path)
    monkeypatch.setattr(f"jaxino.runtime.draws.{limit}", 12 * first.draws.nbytes)
    second = sample(slow_sampler, ess=20 * first.ess.min(), checkpoint=path)
    assert archive.read_archive(path).header["run"]["thin"] > 1
    np.testing.assert_array_equal(second.draws[:, : first.draws.shape[1]], first.draws)
    chain_means = second.draws.mean(1, float)
    np.testing.assert_allclose(second.mcse, chain_means.std(0, ddof=1) / 8, rtol=1e-3)
    assert_moments(second.draws, 0, 50)


def test_the_memory_limit_keeps_the_draws(slow_sampler, monkeypatch):
    monkeypatch.setattr("jaxino.runtime.draws.MAX_BYTES", 25 * 64 * 2 * 8)
    with pytest.raises(ConvergenceError, match="memory limit") as caught:
        sample(slow_sampler)
    assert 20 <= caught.value.result.draws.shape[1] <= 25


@pytest.mark.parametrize("write_number", [1, 2])
def test_a_full_disk_keeps_the_result(result, tmp_path, monkeypatch, write_number):
    """The first write precedes the draws, and the second is the last."""
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL", np.inf)
    fail = build_raiser(OSError(errno.ENOSPC, "No space left on device"))
    run_action_at_call(monkeypatch, os, "fsync", write_number, fail)
    with pytest.raises(OSError, match="No space") as caught:
        sample(result.sampler, checkpoint=tmp_path / "run")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, JaxinoError)
        assert error.errno == errno.ENOSPC
        assert error.result.converged == (write_number == 2)
    assert len(list(tmp_path.iterdir())) == write_number - 1


def test_a_deleted_directory_keeps_the_result(path, monkeypatch):
    run_action_at_call(
        monkeypatch, LocalBackend, "run_sampling", 1, lambda: shutil.rmtree(path.parent)
    )
    with pytest.raises(OSError, match="directory") as caught:
        run_sample(draws=12_001, checkpoint=path)
    assert isinstance(caught.value, JaxinoError)
    assert caught.value.result.draws.shape[1] > 12_000


@pytest.mark.parametrize(
    ("owner", "name", "call_number", "error_type"),
    [
        (LocalBackend, "run_sampling", 3, RuntimeError),
        (ProgressMonitor, "show_progress", 2, SystemExit),
        (failures, "check_resolution", 1, jaxino.PrecisionError),
    ],
)
def test_any_exception_carries_the_draws(result, monkeypatch, owner, name, call_number, error_type):
    run_action_at_call(monkeypatch, owner, name, call_number, build_raiser(error_type()))
    with pytest.raises(error_type) as caught:
        sample(result.sampler)
    assert caught.value.result.draws.shape[1] >= 20
    assert not caught.value.result.converged


@pytest.mark.parametrize("phase", ["reading", "tracing", "verifying", "uploading"])
def test_ctrl_c_while_resuming_gives_the_stored_draws(result, path, monkeypatch, phase):
    interrupt = build_raiser(KeyboardInterrupt())
    functions = {
        "reading": (archive, "read_archive"),
        "verifying": (identity, "verify_sampler"),
        "uploading": (LocalBackend, "put_chains"),
    }
    if phase in functions:
        run_action_at_call(monkeypatch, *functions[phase], 1, interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        run_sample(interrupt if phase == "tracing" else V, checkpoint=path)
    np.testing.assert_array_equal(caught.value.result.draws, result.draws)
    np.testing.assert_allclose(caught.value.result.ess, result.ess, rtol=1e-3)
