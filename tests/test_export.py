"""ArviZ and pandas."""

import dataclasses
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import jaxino
from jaxino.utils.pytrees import PositionSpec

NAMES = ["glucose", "oxygen", "growth"]


@pytest.fixture(scope="module")
def named_result():
    domain = jaxino.Polytope(bounds=[(0, 1), (10, 12), (-3, 0)], names=NAMES)
    return jaxino.sample(jax.random.key(0), domain=domain, chains=128, progress=False)


def restructure_result(result, x0):
    spec = PositionSpec.from_position(x0)
    arrays = {name: spec.unravel(getattr(result, name)) for name in ("draws", "mean")}
    return dataclasses.replace(result, **arrays, _names=None)


@pytest.fixture(scope="module")
def arviz():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("arviz")


def test_arviz_summarises_the_names_of_a_polytope(named_result, arviz):
    with warnings.catch_warnings(action="error"):
        data = named_result.to_arviz()
    assert type(data).__name__ == "DataTree"
    np.testing.assert_array_equal(
        data.posterior["x"].sel(x_dim_0="oxygen"), named_result.draws[..., 1]
    )
    table = arviz.summary(data, round_to=6)
    assert list(table.index) == [f"x[{name}]" for name in NAMES]
    assert np.all(np.abs(table["mean"] - [0.5, 11, -1.5]) < 5 * named_result.mcse)
    assert np.all(np.abs(np.log(table["ess_bulk"] / named_result.ess)) < np.log(2))


def test_arviz_has_a_variable_for_each_array(named_result, arviz):
    result = restructure_result(named_result, {"noise": 0.0, "layer": {"w": np.zeros((2, 1))}})
    posterior = result.to_arviz().posterior
    assert posterior["noise"].dims == ("chain", "draw")
    assert posterior["layer.w"].dims == ("chain", "draw", "layer.w_dim_0", "layer.w_dim_1")
    np.testing.assert_array_equal(posterior["layer.w"], result.draws["layer"]["w"])


@pytest.mark.parametrize("x0", [{"chain": np.zeros(3)}, {"a.b": 0.0, "a": {"b": np.zeros(2)}}])
def test_arviz_rejects_duplicate_names(named_result, arviz, x0):
    with pytest.raises(jaxino.InputError, match="Rename"):
        restructure_result(named_result, x0).to_arviz()


def test_pandas(named_result):
    table = named_result.to_pandas()
    assert list(table.columns) == NAMES
    assert table.index.names == ["chain", "draw"]
    np.testing.assert_array_equal(table.loc[5, 7], named_result.draws[5, 7])
    table.iloc[0, 0] = -1.0
    assert named_result.draws[0, 0, 0] > 0

    nested = restructure_result(named_result, {"noise": 0.0, "w": np.zeros(2)}).to_pandas()
    assert list(nested.columns) == ["noise", "w[0]", "w[1]"]
    np.testing.assert_array_equal(nested["w[1]"], named_result.draws[..., 2].ravel())


@pytest.mark.parametrize("package", ["arviz", "pandas"])
def test_a_missing_package_is_named(named_result, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        getattr(named_result, f"to_{package}")()


def test_importing_jaxino_loads_no_optional_package():
    optional = {"arviz", "xarray", "pandas", "numpyro", "blackjax", "cobra", "matplotlib"}
    code = f"import sys, jaxino; assert not {optional} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
