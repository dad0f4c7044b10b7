"""Saving, loading and checkpoints."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxino
from jaxino import Gaussian, InputError, Polytope
from jaxino.runtime.draws import DrawBuffer
from jaxino.storage import archive, checkpoint

KEY = jax.random.key(0)
X0 = {"scale": 0.5, "w": [np.zeros(2), None]}
ARGS = (np.array([0.3, -0.2]),)
OPTIONS = {"chains": 128, "progress": False}
TRIANGLE = {"A_eq": [[1.0, 1.0, 1.0]], "b_eq": [1.0], "bounds": (0, None), "names": list("abc")}
NORMAL = Gaussian([0.5, 0.2, 0.1], 0.1)


def compute_potential(x, centre):
    return jnp.abs(x["w"][0] - centre).sum() + x["scale"] ** 2


def build_ball(radius):
    return lambda x, centre: jnp.sum(x["w"][0] ** 2) + x["scale"] ** 2 <= radius**2


PROBLEM = {"V": compute_potential, "domain": build_ball(2.0), "args": ARGS}


def run_sample(key=KEY, **changes):
    return jaxino.sample(key, **PROBLEM | OPTIONS | {"x0": X0, "draws": 300} | changes)


def assert_trees_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.fixture(scope="module")
def full_result():
    return run_sample()


@pytest.fixture(scope="module")
def saved_path(full_result, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "sampler"
    jaxino.save(path, full_result.sampler)
    return path


@pytest.fixture(scope="module")
def triangle_sampler():
    return jaxino.sample(KEY, NORMAL, domain=Polytope(**TRIANGLE), **OPTIONS).sampler


def test_a_save_in_the_middle_changes_no_draw(full_result, tmp_path):
    _, expected, _ = full_result.sampler.run(KEY, 200)
    sampler, first, _ = full_result.sampler.run(KEY, 100)
    jaxino.save(tmp_path / "half", sampler)
    _, second, _ = jaxino.load(tmp_path / "half", **PROBLEM).run(KEY, 100)
    assert_trees_equal(jax.tree.map(lambda *a: np.concatenate(a, 1), first, second), expected)
    assert len(np.unique(second["scale"], axis=0)) == 128
    assert [path.name for path in tmp_path.iterdir()] == ["half"]


@pytest.mark.slow
def test_a_polytope_is_not_prepared_again(triangle_sampler, tmp_path, monkeypatch):
    jaxino.save(tmp_path / "file", triangle_sampler)
    monkeypatch.delattr(Polytope, "find_hull")
    domain = Polytope(**TRIANGLE | {"A_eq": sparse.csr_array(TRIANGLE["A_eq"])})
    loaded = jaxino.load(str(tmp_path / "file"), NORMAL, domain=domain)
    first, second = (jaxino.sample(KEY, sampler) for sampler in (triangle_sampler, loaded))
    assert_trees_equal(first.draws, second.draws)
    assert second.labels == list("abc")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"V": lambda x, centre: 1.01 * compute_potential(x, centre)}, "V is"),
        ({"V": None}, "with a V"),
        ({"args": (ARGS[0] + 1e-5,)}, "args"),
        ({"domain": build_ball(1.9)}, "V is|boundary"),
        ({"domain": build_ball(2.05)}, "boundary"),
        ({"domain": None}, "boundary"),
        ({"domain": Polytope(bounds=[(-2, 2)] * 3)}, "not a Polytope"),
        ({"x0": np.zeros(3)}, "x0"),
    ],
)
def test_a_different_problem_is_rejected(saved_path, changes, reason):
    with pytest.raises(InputError, match=f"different problem.*({reason})"):
        jaxino.load(saved_path, **PROBLEM | changes)


@pytest.mark.parametrize(
    ("potential", "changes"),
    [
        (NORMAL, {"bounds": (0, 0.99)}),
        (NORMAL, {"b_eq": [1.001]}),
        (Gaussian([0.5, 0.2, 0.11], 0.1), {}),
        (Gaussian([0.5, 0.2], 0.1), {}),
        (jnp.sum, {}),
        (None, {}),
    ],
)
def test_a_different_problem_on_a_polytope_is_rejected(
    triangle_sampler, tmp_path, potential, changes
):
    jaxino.save(tmp_path / "file", triangle_sampler)
    with pytest.raises(InputError, match="different problem"):
        jaxino.load(tmp_path / "file", potential, domain=Polytope(**TRIANGLE | changes))


def test_the_same_function_written_otherwise_is_accepted(saved_path, full_result):
    def compute_equivalent_potential(x, centre):
        return jnp.square(x["scale"]) + jnp.sqrt((centre - x["w"][0]) ** 2) @ jnp.ones(2)

    loaded = jaxino.load(
        saved_path, compute_equivalent_potential, domain=build_ball(2.0), args=jnp.asarray(ARGS[0])
    )
    assert_trees_equal(loaded.position, full_result.sampler.position)


def test_a_user_defined_container_requires_x0(tmp_path):
    class Position(NamedTuple):
        z: float
        a: np.ndarray

    def compute_container_potential(point, centre):
        return compute_potential({"scale": point.z, "w": [point.a]}, centre)

    def contains_point(point, centre):
        return build_ball(2.0)({"scale": point.z, "w": [point.a]}, centre)

    x0, problem = (
        Position(0.5, np.zeros(2)),
        {"V": compute_container_potential, "domain": contains_point, "args": ARGS},
    )
    sampler = jaxino.warm_up(KEY, x0=x0, **problem, **OPTIONS)
    jaxino.save(tmp_path / "file", sampler)
    with pytest.raises(InputError, match=r"Position.*x0"):
        jaxino.load(tmp_path / "file", **problem)
    assert_trees_equal(jaxino.load(tmp_path / "file", x0=x0, **problem).position, sampler.position)


def test_corruption_is_rejected_or_harmless(saved_path, tmp_path):
    data, expected, path = (
        saved_path.read_bytes(),
        archive.read_archive(saved_path),
        tmp_path / "damaged",
    )
    for length in (0, 3, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="damaged"):
            jaxino.load(path, **PROBLEM)
    rejected_count = 0
    for index in range(0, len(data), len(data) // 300):
        path.write_bytes(data[:index] + bytes([data[index] ^ 8]) + data[index + 1 :])
        try:
            found = archive.read_archive(path)
        except InputError:
            rejected_count += 1
        else:  # a byte that carries nothing, such as a date
            assert found.header == expected.header
            assert_trees_equal(found.arrays, expected.arrays)
    assert rejected_count > 200


def test_other_files_are_rejected(tmp_path):
    def write_header(**header):
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        np.savez(tmp_path / "file.npz", header=text)
        return tmp_path / "file.npz"

    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        jaxino.load(write_header(format="jaxino", version=3), compute_potential)
    with pytest.raises(InputError, match="not written by jaxino"):
        jaxino.load(write_header(format="other", version=1), compute_potential)
    np.savez(tmp_path / "pickle.npz", header=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle"):
        jaxino.load(tmp_path / "pickle.npz", compute_potential)
    with pytest.raises(FileNotFoundError, match="no file"):
        jaxino.load(tmp_path / "missing", compute_potential)


def test_bad_arguments(full_result, tmp_path):
    batch = jax.tree.map(lambda a: np.stack([a, a]), full_result.sampler)
    for path, sampler, message in [
        (tmp_path / "file", full_result, r"result\.sampler"),
        (tmp_path / "file", batch, "batch"),
        (tmp_path, full_result.sampler, "regular file"),
        (tmp_path / "no" / "file", full_result.sampler, "directory"),
        (3, full_result.sampler, "path"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxino.save(path, sampler)
    with pytest.raises(InputError, match="directory"):
        run_sample(checkpoint=tmp_path / "no" / "file")


def test_a_failed_write_leaves_the_old_file(full_result, tmp_path, monkeypatch):
    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        jaxino.save(tmp_path / "file", full_result.sampler)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


KILLED_RUN = """
import os, sys
sys.path.insert(0, sys.argv[1])
import test_storage as test

test.checkpoint.MIN_WRITE_INTERVAL = test.checkpoint.WRITE_INTERVAL_FACTOR = 0
test.jaxino.backends.local.CPU_QUEUE_LENGTH = 1
add = test.DrawBuffer.add_block
test.DrawBuffer.add_block = lambda self, *a: os._exit(9) if self.draw_count > 130 else add(self, *a)
test.run_sample(checkpoint=sys.argv[2])
"""


def test_a_killed_run_resumes_to_the_same_result(full_result, tmp_path, monkeypatch):
    path, test_directory = tmp_path / "run", Path(__file__).parent
    command = [sys.executable, "-c", KILLED_RUN, test_directory, path]
    assert subprocess.run(command, cwd=test_directory.parent, timeout=300).returncode == 9

    added, add_block = [], DrawBuffer.add_block

    def count_draws(self, block, *arguments):
        added.append(block.draw_count)
        add_block(self, block, *arguments)

    monkeypatch.setattr(DrawBuffer, "add_block", count_draws)
    monkeypatch.delattr("jaxino.inference.sampling.warm_up_ensemble")
    length = full_result.draws["scale"].shape[1]
    for max_added in (length - 130, 0):  # the second call finds the run complete
        added.clear()
        resumed = run_sample(checkpoint=path)
        assert sum(added) <= max_added
        for field in ("draws", "mean", "ess", "rhat", "trials", "capped"):
            assert_trees_equal(getattr(resumed, field), getattr(full_result, field))

    longer = run_sample(checkpoint=path, draws=2 * length)
    assert_trees_equal(longer.draws["scale"][:, :length], full_result.draws["scale"])
    assert_trees_equal(jaxino.load(path, **PROBLEM).position, longer.sampler.position)


def test_a_checkpoint_belongs_to_one_run(full_result, saved_path, tmp_path):
    path = tmp_path / "run"
    run_sample(checkpoint=path, draws=1)
    before = path.read_bytes()
    for changes, message in [
        ({"key": jax.random.key(1)}, "key"),
        ({"chains": 256}, "chains"),
        ({"max_trials": 2}, "max_trials"),
        ({"args": (2 * ARGS[0],)}, "args"),
        ({"checkpoint": saved_path}, "overwrite"),
    ]:
        with pytest.raises(InputError, match=message):
            run_sample(**{"checkpoint": path} | changes)
    with pytest.raises(InputError, match="starting sampler"):
        jaxino.sample(KEY, full_result.sampler, checkpoint=path)
    assert path.read_bytes() == before


def test_a_continuation_resumes_after_a_timeout(triangle_sampler, tmp_path):
    with pytest.raises(jaxino.ConvergenceError):
        jaxino.sample(KEY, triangle_sampler, max_time=1e-9, checkpoint=tmp_path / "run")
    resumed = jaxino.sample(KEY, triangle_sampler, checkpoint=tmp_path / "run")
    assert_trees_equal(resumed.draws, jaxino.sample(KEY, triangle_sampler).draws)


def test_writing_takes_a_bounded_fraction_of_a_long_run(full_result, tmp_path, monkeypatch):
    now, call_count, write_seconds = 0.0, 20_000, []

    def write_slowly(path, contents):  # its time grows with the draws so far
        nonlocal now
        write_seconds.append(0.01 * call_index)
        now += write_seconds[-1]

    monkeypatch.setattr(archive, "write_archive", write_slowly)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    file = checkpoint.Checkpoint(tmp_path / "run", np.zeros(4, np.uint32), None)
    for call_index in range(call_count):  # noqa: B007
        if file.is_due():
            file.write_run(full_result.sampler, DrawBuffer())
        now += 0.5
    assert len(write_seconds) > 10
    assert sum(write_seconds) < 0.1 * 0.5 * call_count


@pytest.mark.parametrize("name", ["ball", "triangle"])
def test_files_of_format_1_still_open(name, tmp_path):
    """Never write these files again: they represent the files that users have."""
    path = Path(__file__).parent / "data" / f"format1_{name}.npz"
    if name == "ball":  # a checkpoint, stopped part-way
        result = run_sample(checkpoint=shutil.copy(path, tmp_path), draws=1)
        stored = np.load(path)["stage0.draws"]
        assert_trees_equal(result.draws["scale"][:, : stored.shape[1]], stored[..., 0])
        assert abs(result.mean["scale"]) < 5 * result.mcse["scale"]
    else:
        normal, domain = Gaussian(np.zeros(3), 0.1), Polytope(**TRIANGLE)
        result = jaxino.sample(KEY, jaxino.load(path, normal, domain=domain))
        assert np.all(np.abs(result.mean - 1 / 3) < 5 * result.mcse)
        np.testing.assert_allclose(result.draws.sum(-1), 1, atol=1e-12)
