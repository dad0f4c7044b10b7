"""The notebooks run, and are stored with clean output."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent
NAMES = ["first_look", "fluxes", "numpyro_model", "probit", "scaling_laws"]

pytestmark = pytest.mark.docs


def read_notebook(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def list_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def assert_every_plot_is_shown(notebook):
    for cell in list_code_cells(notebook):
        images = sum("image/png" in output.get("data", {}) for output in cell.outputs)
        assert images == cell.source.count("plt.show()"), cell.source


def test_every_notebook_is_tested():
    assert sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb")) == NAMES


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.cobra if name == "fluxes" else ()) for name in NAMES],
)
@pytest.mark.slow
def test_runs_at_a_small_size(name, monkeypatch):
    monkeypatch.setenv("JAXINO_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's default embeds the plots
    notebook = read_notebook(name)
    nbclient.execute(notebook, cwd=str(ROOT), timeout=300)
    assert_every_plot_is_shown(notebook)


@pytest.mark.parametrize("name", NAMES)
def test_is_stored_with_clean_output(name):
    notebook = read_notebook(name)
    cells = list_code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert_every_plot_is_shown(notebook)
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(^|\s)/\w+/", text), "The output holds a path."
