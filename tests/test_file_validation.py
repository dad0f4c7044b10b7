"""A damaged file is refused with its cause, and a valid one is not."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import jaxino
from jaxino import InputError, Polytope
from jaxino.storage import archive
from tests.checkpointed_runs import RELEASED, TRIANGLE
from tests.checks import sample


def rewrite_file(path, edit):
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").tobytes())
    edit(header, arrays)
    header["arrays"] = sorted(arrays)
    np.savez(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@pytest.fixture
def released_path(tmp_path):
    return Path(shutil.copy(RELEASED / "3e6b94b" / "checkpoint.npz", tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a[None],
        lambda a: a.astype("U8"),
        lambda a: np.append(a, a, 0) if a.ndim else a[None],
        None,
    ],
    ids=["rank", "dtype", "length", "missing"],
)
def test_every_array_is_validated(released_path, change):
    original = released_path.read_bytes()
    for name in archive.read_archive(released_path).arrays.keys() - {
        "walls.facets",
        "chart.residue",
    }:

        def edit(_, arrays, name=name):
            array = arrays.pop(name)
            arrays |= {name: change(array)} if change else {}

        rewrite_file(released_path, edit)
        with pytest.raises(InputError, match=rf"damaged.*\(.*({name}|has shape)"):
            jaxino.load(released_path, domain=TRIANGLE)
        released_path.write_bytes(original)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda h, a: h["position"].update(containers={"array": [4]}), "position"),
        (lambda h, a: h["position"].update(containers={"array": "3"}), "position"),
        (lambda h, a: h["position"].update(arrays=[["x", [-3]]]), "position"),
        (lambda h, a: h.pop("position"), "position"),
        (lambda h, a: h.update(method="other"), "method"),
        (lambda h, a: h["run"].update(thin=0), "thin"),
        (lambda h, a: h["run"].update(goals=[10]), "stage1.draws"),
        (lambda h, a: h["run"].update(goals=[11, 10]), "stage0.draws"),
        (lambda h, a: a["stage0.draws"].fill(np.nan), "NaN"),
        (lambda h, a: a["chains.ids"].fill(0), "duplicates"),
        (lambda h, a: a["walls.facets"].fill(3), "out of range"),
        (lambda h, a: a["tuning.frame.inverse"].fill(1), "invert"),
        (lambda h, a: a["exact_chart"].fill(1), "exact_chart"),
    ],
)
def test_an_inconsistent_file_names_the_cause(released_path, edit, cause):
    rewrite_file(released_path, edit)
    with pytest.raises(InputError, match=rf"damaged.*\(.*{cause}"):
        sample(domain=TRIANGLE, checkpoint=released_path)


def test_an_edited_npy_shape_names_the_array(released_path):
    with zipfile.ZipFile(released_path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["walls.facets.npy"] = members["walls.facets.npy"].replace(b"(3,)", b"(2,)")
    with zipfile.ZipFile(released_path, "w") as file:
        for name, data in members.items():
            file.writestr(name, data)
    with pytest.raises(InputError, match=r"walls\.facets has more data"):
        jaxino.load(released_path, domain=TRIANGLE)


def test_a_sparse_polytope_without_equations_is_loaded(tmp_path):
    """Each equality fixes a variable, so the stored equations are empty."""
    fixing = sparse.eye_array(800, 1000, format="csr")
    domain = Polytope(A_eq=fixing, b_eq=np.full(800, 0.5), bounds=(0, 1))
    sampler = jaxino.warm_up(0, domain=domain, progress=False)
    assert sampler.target.domain.equation_indices.size == 0
    jaxino.save(tmp_path / "sampler", sampler)
    loaded = jaxino.load(tmp_path / "sampler", domain=domain)
    np.testing.assert_array_equal(loaded.position, sampler.position)
