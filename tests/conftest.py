from importlib.util import find_spec

import jax
import pytest

from tests.checkpointed_runs import run_sample


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--require-cobra",
        action="store_true",
        help="if cobra is not installed, fail the tests marked cobra instead of skipping them",
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow; use --slow"))
    if config.getoption("--require-cobra") or find_spec("cobra") is not None:
        return
    for item in items:
        if item.get_closest_marker("cobra"):
            item.add_marker(pytest.mark.skip(reason="cobra is not installed; use Python 3.14"))


@pytest.fixture(scope="session", autouse=True)
def _share_compilations(tmp_path_factory):
    """Many targets of one shape compile the same warm-up, so let the workers share it."""
    if jax.config.jax_compilation_cache_dir is None:
        cache_directory = tmp_path_factory.getbasetemp().parent / "jaxino-compilations"
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module")
def disable_optimizations():
    """For modules of short runs, where optimising the programs would take most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def textbook_model():
    import cobra

    return cobra.io.load_model("textbook")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A result that took more cycles than a default request may, and its checkpoint."""
    path = tmp_path_factory.mktemp("finished") / "run"
    return run_sample(draws=12_000, checkpoint=path), path
