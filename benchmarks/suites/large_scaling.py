"""How time and memory grow with the dimension, and the coverage of intervals from few chains."""

from functools import partial

import jax
import numpy as np

import jaxino
from benchmarks.fresh import time_in_subprocess
from benchmarks.large_targets import build_deblurring, build_product_laplace
from benchmarks.report import print_table
from benchmarks.suites.large import prepare_jaxino

KEY_COUNT, COVERAGE_ESS = 100, 400
CASES = {
    "product Laplace, d = 1,000": (partial(build_product_laplace, 1000), 1000),
    "product Laplace, d = 10,000": (partial(build_product_laplace, 10_000), 1000),
    "total variation deblurring, 320 x 320, x >= 0": (partial(build_deblurring, 320, True), 400),
}


def measure_case(build_target, ess):
    run = time_in_subprocess(prepare_jaxino, build_target, ess)
    return {"ESS": ess, "Seconds": run.call_seconds, "Peak GB": run.peak_gigabytes}


def measure_coverage():
    target, options = build_product_laplace(), {"ess": COVERAGE_ESS, "progress": False}
    keys = jax.random.split(jax.random.key(0), KEY_COUNT)
    results = (jaxino.sample(key, target.V, np.ones(target.dimension), **options) for key in keys)
    counts = sum(abs(result.mean) < 1.96 * result.mcse for result in results)
    return {"First coordinate": int(counts[0]), "Mean of all": float(counts.mean())}


def run_suite(options):
    caption = "Seconds and peak memory of a fresh process, from the call to the ESS shown."
    rows = {name: partial(measure_case, *case) for name, case in CASES.items()}
    print_table(options, "Dimension", caption, ["Target", "ESS", "Seconds", "Peak GB"], rows)
    caption = (
        f"Of {KEY_COUNT} keys, how many intervals of 1.96 standard errors hold the true mean, with "
        f"the default number of chains and ESS {COVERAGE_ESS}."
    )
    columns = ["Target", "First coordinate", "Mean of all"]
    rows = {"coverage on the product Laplace, d = 1,000": measure_coverage}
    print_table(options, "Coverage with few chains", caption, columns, rows)
