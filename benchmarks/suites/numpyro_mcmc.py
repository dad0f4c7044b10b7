"""One NumPyro model, sampled by `InAndOut`, NUTS, `sample_posterior` and `jaxino.sample`."""

import dataclasses
import time
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

import jaxino
from benchmarks.measure import Measurement, compute_max_z_score, measure_jaxino, select_median_run
from benchmarks.report import is_installed, log_message, print_table
from benchmarks.targets import standardise_columns

CAPTION = (
    "The logistic regression with slopes >= 0. ESS per second after warm-up and excluding "
    "compilation, minimum over the coordinates of x and (x - mean)^2; median of three runs. "
    "`sample` uses the same numbers of chains (512 is its default on a CPU) and draws, and the "
    "model's log density. NUTS is NumPyro's, in the best of three configurations: one chain with "
    "a diagonal or a dense mass matrix, or a vectorised batch. The z-score is the largest "
    "difference between the means of InAndOut and NUTS, in combined standard errors."
)
# (dense_mass, chain count, warm-up steps, draw count). Each step of a batch costs as much as its
# deepest tree, which with a dense mass matrix makes a batch ten times slower than one chain.
NUTS_CONFIGS = (False, 1, 2000, 15_000), (True, 1, 2000, 15_000), (False, 16, 600, 800)
COLUMNS = [
    "Chains",
    "InAndOut",
    "sample",
    "Ratio to sample",
    "NUTS",
    "Ratio to NUTS",
    "Largest z-score",
]
POSTERIOR_CAPTION = (
    "The same model and 512 chains. ESS per second of a whole call whose programs are compiled "
    "already, so reading the model and warm-up are included; median of five alternating runs. "
    "`sample` is given the model's log density and its bounds. The last column uses process CPU "
    "time instead of elapsed time."
)
POSTERIOR_COLUMNS = ["Requested ESS", "sample_posterior", "sample", "Ratio", "Ratio in CPU time"]
POSTERIOR_ESS = 4000, 40_000


def build_nonnegative_regression():
    """Return (model, V, domain) of the logistic regression with half-normal slope priors."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import log_density

    features, benign = datasets.load_breast_cancer(return_X_y=True)
    design, malignant = jnp.asarray(standardise_columns(features)), jnp.asarray(1.0 - benign)

    def model():
        intercept = numpyro.sample("intercept", dist.Normal())
        slopes = numpyro.sample("slopes", dist.HalfNormal().expand([design.shape[1]]))
        numpyro.sample("y", dist.Bernoulli(logits=intercept + design @ slopes), obs=malignant)

    def V(x):
        return -log_density(model, (), {}, {"intercept": x[0], "slopes": x[1:]})[0]

    return model, V, jaxino.Polytope(bounds=[(None, None)] + [(0, None)] * design.shape[1])


def time_without_compilation(function):
    """Time `function()` and subtract compilation, which `MCMC.run` repeats on every call."""
    spans = []

    def record_span(event, start, end, **_):
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(record_span)
    start_time = time.time()
    jax.block_until_ready(function())
    seconds, covered_until = time.time() - start_time, start_time
    jax.monitoring.unregister_event_time_span_listener(record_span)
    for start, end in sorted(spans):  # traces nest
        seconds -= max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return seconds


def join_columns(draws):
    """Return a pytree of draws as one array, of shape (chain, draw, column)."""
    return np.concatenate([np.reshape(a, (*a.shape[:2], -1)) for a in jax.tree.leaves(draws)], -1)


def measure_mcmc(label, kernel, chain_count, warmup_steps, draw_count):
    """Return the median of three runs of `kernel`, as `measure_jaxino` does."""
    from numpyro.infer import MCMC

    batch_options = {"num_chains": chain_count, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=warmup_steps, num_samples=draw_count, **batch_options)
    mcmc.warmup(jax.random.key(0))

    def time_run(seed):
        def run_mcmc():
            mcmc.run(jax.random.key(seed))
            return mcmc.get_samples(group_by_chain=True)

        seconds = time_without_compilation(run_mcmc)
        sites = mcmc.get_samples(group_by_chain=True)
        return Measurement.from_draws(join_columns(sites), seconds)

    run = select_median_run([time_run(seed) for seed in (1, 2, 3)])
    log_message(f"{label}: {run.format_summary()}")
    return run


def measure_sample(chain_count):
    _, V, domain = build_nonnegative_regression()
    return measure_jaxino(f"sample, {chain_count} chains", V, domain=domain, chains=chain_count)[0]


@cache
def measure_nuts():
    from numpyro.infer import NUTS

    model = build_nonnegative_regression()[0]
    runs = [
        measure_mcmc(f"NUTS, dense_mass={dense}", NUTS(model, dense_mass=dense), *sizes)
        for dense, *sizes in NUTS_CONFIGS
    ]
    return max(runs, key=lambda run: run.ess_per_second)


def measure_row(chain_count, options):
    label = f"InAndOut, {chain_count} chains"
    kernel = jaxino.numpyro.InAndOut(build_nonnegative_regression()[0])
    sample_run = measure_sample(chain_count)
    # Use the same draw count, because the ESS estimate of a shorter run is biased low.
    mcmc_run = measure_mcmc(label, kernel, chain_count, 0, sample_run.draw_count)
    cells = {
        "InAndOut": mcmc_run,
        "sample": sample_run,
        "Ratio to sample": mcmc_run.ess_per_second / sample_run.ess_per_second,
    }
    if options.peers:
        nuts_run = measure_nuts()
        cells |= {
            "NUTS": nuts_run,
            "Ratio to NUTS": mcmc_run.ess_per_second / nuts_run.ess_per_second,
        }
        cells["Largest z-score"] = compute_max_z_score(mcmc_run, nuts_run)
    return cells


def measure_call(function, seed):
    """Return the measurements of one call in elapsed time and in process CPU time."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    draws = function(seed).draws
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    run = Measurement.from_draws(join_columns(draws), seconds)
    return run, dataclasses.replace(run, seconds=cpu_seconds)


def measure_posterior_row(ess):
    model, V, domain = build_nonnegative_regression()
    options = {"ess": ess, "chains": 512, "progress": False}
    functions = {
        "sample_posterior": partial(jaxino.numpyro.sample_posterior, model=model, **options),
        "sample": partial(jaxino.sample, V=V, domain=domain, **options),
    }
    runs = {name: [] for name in functions}
    for seed in range(6):
        for name, function in functions.items():
            runs[name].append(measure_call(function, seed))
    cells, cpu_runs = {}, {}
    for name, (_, *compiled_runs) in runs.items():  # the first call compiles
        cells[name], cpu_runs[name] = map(select_median_run, zip(*compiled_runs, strict=True))
        log_message(f"{name}, ess={ess}: {cells[name].format_summary()}")
    for column, medians in (("Ratio", cells), ("Ratio in CPU time", cpu_runs)):
        cells[column] = (
            medians["sample_posterior"].ess_per_second / medians["sample"].ess_per_second
        )
    return cells


def run_suite(options):
    if not is_installed("numpyro"):
        log_message("numpyro_mcmc: skipped, because NumPyro is not installed")
        return
    rows = {
        f"{chain_count:,}": partial(measure_row, chain_count, options)
        for chain_count in (512, 2048)
    }
    print_table(options, "Through NumPyro's MCMC", CAPTION, COLUMNS, rows)
    rows = {f"ESS {ess:,}": partial(measure_posterior_row, ess) for ess in POSTERIOR_ESS}
    print_table(options, "A posterior in one call", POSTERIOR_CAPTION, POSTERIOR_COLUMNS, rows)
