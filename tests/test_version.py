"""jaxino.__version__ is the only definition of the version."""

import tomllib
from pathlib import Path

from packaging.version import Version

import jaxino

ROOT = Path(__file__).parents[1]


def test_version_is_normalized():
    assert str(Version(jaxino.__version__)) == jaxino.__version__


def test_build_backend_reads_version_from_package():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "version" in config["project"]["dynamic"]
    source = (ROOT / config["tool"]["hatch"]["version"]["path"]).read_text()
    assert f'__version__ = "{jaxino.__version__}"' in source.splitlines()
