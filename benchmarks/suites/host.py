"""The fraction of a call of `sample` that is spent outside the compiled programs."""

import statistics
import threading
import time
from functools import partial
from unittest import mock

import jax
import numpy as np

import jaxino
from benchmarks import problems
from benchmarks.report import print_table
from benchmarks.targets import build_logistic_regression, build_product_laplace
from jaxino.runtime import result

TARGET_ESS = 200_000
CAPTION = (
    f"A call of `sample` for ESS {TARGET_ESS:,} that continues a warmed-up sampler; median of five "
    "calls. Host work is the CPU time of all Python threads, excluding the final copy of the "
    "draws. It overlaps the compiled programs, which XLA runs in its own threads."
)


def read_clocks():
    """Return the elapsed time, and the CPU times of the process and of its Python threads."""
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
    return time.perf_counter(), time.process_time(), sum(map(time.clock_gettime, clocks))


def profile_call(sampler, seed):
    readings, assemble = [], result._assemble_draws

    def time_copy(*arguments):
        readings.append(read_clocks())
        draws = assemble(*arguments)
        readings.append(read_clocks())
        return draws

    key = jax.random.key(seed)
    with mock.patch.object(result, "_assemble_draws", time_copy):
        readings.append(read_clocks())
        sample_result = jaxino.sample(key, sampler, ess=TARGET_ESS, progress=False)
        readings.append(read_clocks())
    del sample_result
    before, copy, after = np.diff(readings, axis=0)
    (elapsed, cpu, _), host = before + copy + after, before[2] + after[2]
    return np.array(
        [elapsed, 100 * copy[0] / elapsed, 100 * host / cpu, 100 * host / elapsed]
    ).tolist()


def profile_problem(V, x0, domain):
    sampler = jaxino.sample(jax.random.key(0), V, x0, domain=domain, progress=False).sampler
    runs = [profile_call(sampler, seed) for seed in range(5)]
    return dict(zip(COLUMNS[1:], map(statistics.median, zip(*runs, strict=True)), strict=True))


COLUMNS = (
    "Target",
    "Seconds",
    "Final copy, % of elapsed time",
    "Host work, % of CPU time",
    "Host work, % of elapsed time",
)


def run_suite(options):
    densities = build_logistic_regression(), build_product_laplace()
    polytopes = {
        "simplex": problems.build_simplex(),
        "200 random facets": problems.build_random_facets(),
        "Gaussian, AR(1) 0.7, x >= 0": problems.build_gaussian_orthant(),
    }
    rows = {
        target.name: partial(profile_problem, target.V, target.x0, None) for target in densities
    }
    for name, problem in polytopes.items():
        domain = jaxino.Polytope(**problem.constraints)
        rows[name] = partial(profile_problem, problem.build_potential(), None, domain)
    print_table(options, "Host work", CAPTION, COLUMNS, rows)
