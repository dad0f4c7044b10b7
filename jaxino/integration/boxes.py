"""`log_normalizer` for a Gaussian in a box, by the sequential conditional proposal."""

import math
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp

from jaxino.errors import ConvergenceError
from jaxino.gaussians.box import standardize_covariance
from jaxino.gaussians.estimator import estimate_box
from jaxino.integration.estimate import Estimate
from jaxino.runtime.boxes import convert_to_box
from jaxino.runtime.host import check_untraced
from jaxino.runtime.problem import Problem
from jaxino.runtime.progress import ProgressMonitor

_PILOT_SIZE, _MAX_POINTS = 2**12, 2**27
_MIN_EFFICIENCY = 0.05  # with fewer effective points than about 200, annealing is more reliable


def integrate_box(
    key_data: Any, problem: Problem, tolerance: float, monitor: ProgressMonitor
) -> Estimate | None:
    """Return None if the problem is no such box, or if the proposal does not suit it."""
    if (converted := convert_to_box(problem.form, problem.rounded, problem.polytope)) is None:
        return None
    check_untraced("log_normalizer", "Use estimate_log_probability there.", key_data)
    (matrix, box, _), dimension = converted, len(problem.start)
    if len(matrix) == 0:
        return Estimate(0.0, 0.0, dimension)
    covariance = standardize_covariance(matrix)
    generator = np.random.default_rng(jax.device_get(key_data).tolist())
    batch_size = 2**16 if len(matrix) <= 256 else 2**13  # at most a few seconds

    def run_batch(size: int) -> np.ndarray:
        with jax.enable_x64():
            words = generator.integers(2**32, size=4, dtype=np.uint32)
            return np.array(jax.device_get(estimate_box(words, covariance, box, size)[:4]))

    value, stderr, rounding_error, efficiency = run_batch(_PILOT_SIZE).tolist()
    if not (efficiency > _MIN_EFFICIENCY and rounding_error < tolerance / 2):
        return None
    batches: list[np.ndarray] = []
    # A stderr has few degrees of freedom, so stopping at the tolerance would favour low ones.
    while stderr > tolerance / 2:
        count = len(batches)
        if count * batch_size * (2 * stderr / tolerance) ** 2 > _MAX_POINTS:
            return None
        if monitor.is_expired:
            raise ConvergenceError(
                f"max_time of {monitor.max_time:g} s ran out before the stderr reached "
                f"{tolerance:g}. Allow more time or raise the tolerance. The estimate so far is in "
                "this error's .result.",
                Estimate(value, stderr, dimension),
            )
        monitor.show_progress("points", count * batch_size)
        batches.append(run_batch(batch_size))
        values, stderrs, *_ = np.transpose(batches)
        value = float(logsumexp(values)) - math.log(count + 1)
        stderr = max(
            float(np.linalg.norm(np.exp(values - value) * stderrs)) / (count + 1), rounding_error
        )
    return Estimate(value, stderr, dimension)
