"""Preconditions of the calls that run on the host."""

import importlib
from typing import Any

import jax

from jaxino.errors import InputError, JaxinoError
from jaxino.utils.arrays import is_traced


class _MissingPackageError(JaxinoError, ImportError):
    """Callers may catch either."""


def import_package(package: str, feature: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise _MissingPackageError(
            f"{feature} needs {package}. Install it with `pip install {package}`."
        ) from error


def check_untraced(function_name: str, remedy: str, *trees: Any) -> None:
    """Under `jit` or `scan` every operation is traced, even if all of `trees` is concrete."""
    if is_traced(trees, jax.lax.iota("int32", 1)):
        raise InputError(
            f"{function_name} runs on the host, so it cannot run under jit or vmap, or under "
            f"another transformation such as grad or scan. {remedy}"
        )
