# The benchmarks compare with hopsy, which has no build for Python 3.15.
PYTHON ?= $(if $(filter benchmarks,$(MAKECMDGOALS)),python3.14,python3.15)
VENV ?= .venv-$(notdir $(PYTHON))
BIN := $(VENV)/bin
TESTS ?=

# Without bytecode, every process that the tests start would take seconds to import JAX.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmarks

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --durations 10 $(TESTS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks $(SUITES)

# pyenv's shims resolve only the version in .python-version, unless PYENV_VERSION overrides it.
SELECT_PYENV_VERSION := $(patsubst python%,PYENV_VERSION=%,$(filter python3.%,$(PYTHON)))

$(BIN)/uv:
	$(SELECT_PYENV_VERSION) $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q uv

$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e ".[$*]"
	touch $@
