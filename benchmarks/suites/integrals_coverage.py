"""Coverage of the confidence intervals of integrals."""

import math
from functools import partial

import numpy as np

from benchmarks import problems
from benchmarks.report import print_table
from benchmarks.suites.integrals import (
    build_orthant_case,
    build_volume_case,
    compute_nonsmooth_potential,
    time_log_normalizer,
)

KEY_COUNT = 100
CAPTION = (
    f"Over {KEY_COUNT} keys: the number of 95% intervals that contain the true value, and the mean "
    "and the root mean square of the error, in units of the mean standard error."
)


def measure_coverage(keywords, true_value):
    estimates = [time_log_normalizer(seed, **keywords)[0] for seed in range(KEY_COUNT)]
    errors, stderrs = np.array(
        [(estimate.value - true_value, estimate.stderr) for estimate in estimates]
    ).T
    return {
        "Standard error": f"{stderrs.mean():.4f}",
        "Covered": int(np.sum(np.abs(errors) < 1.96 * stderrs)),
        "Mean error": float(errors.mean() / stderrs.mean()),
        "RMS error": float(np.sqrt(np.mean(errors**2)) / stderrs.mean()),
    }


def run_suite(options):
    cases = {
        "50-d simplex": build_volume_case(problems.build_simplex(50), -math.lgamma(51)),
        "20-d orthant": build_orthant_case(20, 0, -math.log(21)),
        "20-d kinked density": (
            {"V": compute_nonsmooth_potential, "x0": np.zeros(20)},
            20 * -0.540541,
        ),
    }
    columns = ["Problem", "Standard error", "Covered", "Mean error", "RMS error"]
    rows = {name: partial(measure_coverage, *case) for name, case in cases.items()}
    print_table(options, "Coverage of integrals", CAPTION, columns, rows)
