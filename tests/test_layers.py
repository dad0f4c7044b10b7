"""Each layer of the package imports only from the layers before it."""

import ast
from pathlib import Path

import pytest

import jaxino

PACKAGE = Path(jaxino.__file__).parent
LAYERS = [
    {"errors"},
    {"utils"},
    {"protocols"},
    {"geometry", "ops"},
    {"densities", "preconditioners"},
    {"domains"},
    {"gaussians"},
    {"diagnostics"},
    {"kernels"},
    {"adaptation"},
    {"backends"},
    {"runtime"},
    {"storage"},
    {"inference"},
    {"integration"},
    {"paper"},
    {"theory"},
    {"blackjax", "numpyro"},
    {"__init__"},
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def list_imported_layers(source):
    """Yield the first component below `jaxino` of every import, those in functions included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this test"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, layer, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "jaxino":
                yield layer if layer in RANKS else "__init__"


def find_violations(layer, source):
    imported = set(list_imported_layers(source)) - {layer}
    return sorted(name for name in imported if RANKS[name] >= RANKS[layer])


def test_no_module_imports_from_a_later_layer():
    violations = {
        str(path): found
        for path in (each.relative_to(PACKAGE) for each in PACKAGE.rglob("*.py"))
        if (found := find_violations(Path(path.parts[0]).stem, (PACKAGE / path).read_text()))
    }
    assert violations == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from jaxino.runtime.sampler import Sampler", ["runtime"]),
        ("def run():\n    from jaxino import storage", ["storage"]),
        ("from jaxino import sample", ["__init__"]),
        ("import jaxino", ["__init__"]),
        ("import jaxino.utils.loops, jax", []),
    ],
)
def test_every_form_of_import_is_detected(source, expected):
    assert find_violations("kernels", source) == expected


def test_the_code_map_lists_every_layer_in_order():
    text = (Path(__file__).parents[1] / "docs" / "code.md").read_text().split("## Layers")[1]
    offsets = [min(text.index(f"| `{name}") for name in layer) for layer in LAYERS[:-1]]
    assert offsets == sorted(offsets)
