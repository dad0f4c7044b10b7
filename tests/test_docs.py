"""Every example in the manual runs, and every link in it resolves."""

import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def needs_cobra(example):
    return "cobra" in example


def generate_example_cases():
    """For each page, the examples without cobra; and all examples up to the last that needs it."""
    for page in PAGES:
        sources = list_examples(page)
        if without_cobra := [source for source in sources if not needs_cobra(source)]:
            yield pytest.param(page, without_cobra, id=page.name)
        if cobra_indices := [index for index, source in enumerate(sources) if needs_cobra(source)]:
            with_cobra = sources[: cobra_indices[-1] + 1]
            yield pytest.param(page, with_cobra, id=f"{page.name}-cobra", marks=pytest.mark.cobra)


@pytest.mark.docs
@pytest.mark.parametrize(("page", "sources"), list(generate_example_cases()))
def test_examples_run(page, sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {"__name__": "__main__"}
    for example in sources:
        exec(compile(example, str(page), "exec"), namespace)
    origins = (getattr(value, "__module__", None) or name for name, value in namespace.items())
    assert any(origin.startswith("jaxino") for origin in origins)


@pytest.mark.docs
def test_the_demo_prints_a_summary(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert re.search(r"bmi +0\.\d+.*highest R-hat", capsys.readouterr().out, re.DOTALL)


def test_the_comparison_of_two_conditions_takes_15_lines():
    example = list_examples(ROOT / "docs" / "flux.md")[0]
    assert len(example.splitlines()) <= 15
    for name in ("fraction_of_optimum", "Gaussian", "compare_results", "plot_marginals"):
        assert name in example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
