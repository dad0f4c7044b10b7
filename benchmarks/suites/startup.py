"""Seconds from a fresh process to a result, against NumPyro's NUTS."""

import math
import statistics
import subprocess
import sys
import time
from operator import attrgetter, itemgetter

import jax
import numpy as np

from benchmarks.fresh import time_in_subprocess
from benchmarks.report import CORE_COUNT, log_message, print_table
from benchmarks.targets import build_logistic_regression

TARGET_ESS, REPEAT_COUNT = 1000, 9
CAPTION = (
    f"Seconds to ESS {TARGET_ESS:,} on the logistic regression in a fresh process, including "
    "compilation and warm-up. The whole process also includes imports. The draw count of NUTS is "
    f"calibrated in advance to reach that ESS. Medians of {REPEAT_COUNT} alternating runs."
)
IMPORTS = "import jax, scipy.optimize"
SMALL_PROBLEM = """
import jaxino
domain = jaxino.Polytope(A_ub=[[1, 2, 3]], b_ub=[4], bounds=(0, None))
jaxino.sample(0, domain=domain, ess=1000)
"""
# The draw counts are initial values, which `calibrate_nuts` adjusts.
PARALLEL_CONFIG = {"chains": CORE_COUNT, "chain_method": "parallel", "warm_up": 500}
NUTS_CONFIGS = [
    {**PARALLEL_CONFIG, "dense": True, "draws": 2050 // CORE_COUNT},
    {**PARALLEL_CONFIG, "dense": False, "draws": 2850 // CORE_COUNT},
    {"chains": 1, "chain_method": "sequential", "warm_up": 500, "dense": True, "draws": 2050},
]


def prepare_jaxino():
    import jaxino

    target, key = build_logistic_regression(), jax.random.key(0)
    return lambda: jaxino.sample(key, target.V, target.x0, ess=TARGET_ESS, progress=False).draws


def prepare_nuts(config):
    chain_count = config["chains"]
    if config["chain_method"] == "parallel":
        jax.config.update("jax_num_cpu_devices", chain_count)
    from numpyro.infer import MCMC, NUTS

    target, key = build_logistic_regression(), jax.random.key(0)

    def run_nuts():
        mcmc = MCMC(
            NUTS(potential_fn=target.V, dense_mass=config["dense"]),
            num_warmup=config["warm_up"],
            num_samples=config["draws"],
            num_chains=chain_count,
            chain_method=config["chain_method"],
            progress_bar=False,
        )
        mcmc.run(key, init_params=np.tile(target.x0, (chain_count, 1)).squeeze())
        return np.asarray(mcmc.get_samples(group_by_chain=True))

    return run_nuts


def calibrate_nuts(config, max_attempts=3):
    """Return the seconds and the configuration at which the ESS is 0.95 to 1.1 times TARGET_ESS."""
    for _ in range(max_attempts):
        result = time_in_subprocess(prepare_nuts, config)
        log_message(f"NUTS, {config}: {result.call_seconds:.1f} s, ESS {result.ess:,.0f}")
        if 0.95 * TARGET_ESS <= result.ess <= 1.1 * TARGET_ESS:
            break
        config = {**config, "draws": math.ceil(config["draws"] * TARGET_ESS / result.ess)}
    return result.call_seconds, config


def measure_row(options):
    calls, cells = {"jaxino": (prepare_jaxino,)}, {}
    if options.includes_peer("numpyro"):
        calls["NUTS"] = prepare_nuts, min(map(calibrate_nuts, NUTS_CONFIGS), key=itemgetter(0))[1]
    rounds = [[time_in_subprocess(*call) for call in calls.values()] for _ in range(REPEAT_COUNT)]
    runs = {
        sampler: sorted(results, key=attrgetter("call_seconds"))[REPEAT_COUNT // 2]
        for sampler, results in zip(calls, zip(*rounds, strict=True), strict=True)
    }
    if "NUTS" in runs:
        cells["Ratio of first calls"] = runs["NUTS"].call_seconds / runs["jaxino"].call_seconds
    for sampler, result in runs.items():
        cells[f"{sampler}, first call"] = result.call_seconds
        cells[f"{sampler}, whole process"] = result.process_seconds
        cells[f"{sampler}, ESS"] = result.ess
    return cells


def time_process(code):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - start


def measure_small_problem():
    pairs = [(time_process(SMALL_PROBLEM), time_process(IMPORTS)) for _ in range(REPEAT_COUNT)]
    jaxino_seconds, import_seconds = map(statistics.median, zip(*pairs, strict=True))
    return {
        "jaxino": jaxino_seconds,
        "Imports alone": import_seconds,
        "Ratio": jaxino_seconds / import_seconds,
    }


def run_suite(options):
    samplers = ["jaxino", "NUTS"] if options.includes_peer("numpyro") else ["jaxino"]
    metrics = ("first call", "whole process", "ESS")
    columns = ["Target", *(f"{sampler}, {metric}" for sampler in samplers for metric in metrics)]
    if "NUTS" in samplers:
        columns.append("Ratio of first calls")
    rows = {"logistic regression": lambda: measure_row(options)}
    print_table(options, "Start-up", CAPTION, columns, rows)
    caption = (
        f"Seconds for a whole process, against one that only runs `{IMPORTS}`; "
        f"median of {REPEAT_COUNT} runs."
    )
    columns = ["Problem", "jaxino", "Imports alone", "Ratio"]
    rows = {"3-d polytope, ESS 1,000": measure_small_problem}
    print_table(options, "A small problem", caption, columns, rows)
