"""Sampling of logconcave densities with parallel In-and-Out chains."""

import importlib
from types import ModuleType

from jaxino import theory
from jaxino.densities.quadratic import Gaussian, Linear
from jaxino.errors import (
    ConvergenceError,
    ImproperError,
    InfeasibleError,
    InputError,
    JaxinoError,
    NotLogconcaveError,
    PrecisionError,
    Status,
    WriteError,
)
from jaxino.geometry import Polytope
from jaxino.inference.sampling import sample
from jaxino.inference.truncated import step_truncated_gaussian
from jaxino.inference.warmup import warm_up
from jaxino.integration import Estimate, log_normalizer, log_volume
from jaxino.integration.probability import estimate_log_probability
from jaxino.paper import in_and_out
from jaxino.runtime.comparison import compare_results
from jaxino.runtime.result import Result
from jaxino.runtime.sampler import Sampler
from jaxino.storage import load, save

__version__ = "0.2.0.dev0"

__all__ = [
    "ConvergenceError",
    "Estimate",
    "Gaussian",
    "ImproperError",
    "InfeasibleError",
    "InputError",
    "JaxinoError",
    "Linear",
    "NotLogconcaveError",
    "Polytope",
    "PrecisionError",
    "Result",
    "Sampler",
    "Status",
    "WriteError",
    "compare_results",
    "estimate_log_probability",
    "in_and_out",
    "load",
    "log_normalizer",
    "log_volume",
    "sample",
    "save",
    "step_truncated_gaussian",
    "theory",
    "warm_up",
]


def __getattr__(name: str) -> ModuleType:
    """The adapters import optional libraries, so they load on first use."""
    if name in ("blackjax", "numpyro"):
        return importlib.import_module(f"jaxino.{name}")
    raise AttributeError(f"module 'jaxino' has no attribute {name!r}")
