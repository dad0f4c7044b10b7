"""Time and memory of every entry point, varying one parameter at a time."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fresh import read_peak_gigabytes
from benchmarks.report import Options, format_cell, is_installed, log_message, print_table

TIMEOUT = 60
MAX_TRACED_DIMENSION = 200  # traced code has no timeout
FIRST_CALL_CAPTION = (
    "Seconds for the first call. Each column is a fresh process that runs the rows in order, so a "
    "row reuses the programs that earlier rows compiled. The density is a correlated logistic "
    "distribution, and the polytope is a box intersected with d / 2 random half-spaces. Settings "
    "are the defaults, at d = 20, unless the column states otherwise. Calls time out after "
    f"{TIMEOUT} s."
)
# (title, caption) of each table, in the order of the cells that `measure_entry_point` returns.
TABLES = (
    ("First call of each entry point", FIRST_CALL_CAPTION),
    (
        "Repeated call of each entry point",
        "Seconds for a second call in the same process. It is skipped if the first call took "
        f"{TIMEOUT / 4:g} s or more.",
    ),
    ("Peak memory of each entry point", "Peak memory of the process during the first call, in GB."),
)
COLUMNS = {
    "d = 2": {"dimension": 2},
    "d = 20": {},
    "d = 200": {"dimension": 200},
    "d = 1,000": {"dimension": 1000},
    "16 chains": {"chain_count": 16},
    "16,384 chains": {"chain_count": 16_384},
    "float64": {"x64": True},
}


def build_entry_points(dimension, chain_count, directory):
    """Map each row name to a function of the results of the earlier rows, a dict by row name."""
    import jax
    import jax.numpy as jnp
    from scipy.optimize import NonlinearConstraint

    import jaxino

    rng, key, x0 = np.random.default_rng(5), jax.random.key(0), np.zeros(dimension)
    normals, path = rng.normal(size=(dimension // 2, dimension)), directory / "sampler.npz"
    common_options = {"max_time": TIMEOUT, "progress": False}
    sampler_options = {**common_options, "chains": chain_count}

    def V(x):
        y = x - 0.5 * jnp.append(x[1:], 0)
        return jnp.sum(jnp.abs(y) + 2 * jnp.log1p(jnp.exp(-jnp.abs(y))))

    def prepare_polytope():
        domain = jaxino.Polytope(normals, np.linalg.norm(normals, axis=1), bounds=(-1, 1))
        assert domain.dimension == dimension
        return domain

    def run_paper_chain(_):
        chain, batch_size = jaxino.in_and_out(V, dimension**-2.0), chain_count or 512
        states = jax.vmap(chain.init)(
            jnp.zeros((batch_size, dimension)), jax.random.split(key, batch_size)
        )
        return jax.block_until_ready(chain.run(key, states, 100))

    def run_blackjax(_):
        from blackjax.util import run_inference_algorithm

        algorithm = jaxino.blackjax.in_and_out(lambda x: -V(x), 1 / dimension)

        def run_chain(key):
            return run_inference_algorithm(key, algorithm, 100, initial_position=x0)[0]

        return jax.block_until_ready(jax.vmap(run_chain)(jax.random.split(key, chain_count or 512)))

    def run_adaptation(_):
        return jax.block_until_ready(jaxino.blackjax.run_adaptation(key, lambda x: -V(x), x0))

    def model():
        import numpyro
        from numpyro.distributions import Uniform

        numpyro.factor("V", -V(numpyro.sample("x", Uniform(-3, 3).expand([dimension]))))

    def run_numpyro(_):
        import numpyro

        kernel = jaxino.numpyro.InAndOut(model, max_time=TIMEOUT)
        batch_options = {
            "num_chains": chain_count or 512,
            "chain_method": "vectorized",
            "progress_bar": False,
        }
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=20, **batch_options)
        mcmc.run(key)
        return jax.block_until_ready(mcmc.get_samples())

    def sample_measurements(_):
        import pandas

        names = [f"v{index}" for index in range(dimension)]
        measured = jaxino.Gaussian(pandas.Series(0.1, names[:2]), 0.01)
        domain = [prepare_polytope(), jaxino.Polytope(names=names)]
        return jaxino.sample(key, measured, domain=domain, **sampler_options)

    @jax.jit
    def sample_traced_simplex(total):
        domain = jaxino.Polytope(A_eq=np.ones(dimension), b_eq=total, bounds=(0, None))
        sampler = jaxino.warm_up(key, domain=domain, chains=chain_count, num_steps=500)
        return sampler.run(key, 10)[1]

    def apply_to_result(function):
        return lambda results: function(results["`sample`, density"])

    ball = NonlinearConstraint(lambda x: jnp.sum((x - 0.2) ** 2), -np.inf, 0.03 * dimension)
    lags = np.subtract.outer(*[np.arange(dimension)] * 2)
    gaussian, ones = jaxino.Gaussian(x0, 0.5 ** abs(lags)), np.ones(dimension)
    entry_points = {
        "`warm_up`": lambda _: jaxino.warm_up(key, V, x0, **sampler_options),
        "`sample`, density": lambda _: jaxino.sample(key, V, x0, **sampler_options),
        "`Sampler.run`, 10 draws": lambda results: jax.block_until_ready(
            results["`warm_up`"].run(key, 10)
        ),
        "`save`": lambda results: jaxino.save(path, results["`warm_up`"]),
        "`load`": lambda results: (results["`save`"], jaxino.load(path, V)),
        "`Polytope.dimension`": lambda _: prepare_polytope(),
        "`sample`, polytope": lambda _: jaxino.sample(
            key, domain=prepare_polytope(), **sampler_options
        ),
        "`sample`, polytope and ball": lambda _: jaxino.sample(
            key, domain=[prepare_polytope(), ball], **sampler_options
        ),
        "`get_draws`, 1,000": apply_to_result(lambda result: result.get_draws(1000)),
        "`compute_quantiles`": apply_to_result(
            lambda result: result.compute_quantiles([0.05, 0.95])
        ),
        "`in_and_out`, 100 steps": run_paper_chain,
    }
    if is_installed("blackjax"):
        entry_points["BlackJAX, 100 steps"] = run_blackjax
    if is_installed("numpyro"):
        entry_points["NumPyro, 20 draws"] = run_numpyro
        entry_points["`sample_posterior`"] = lambda _: jaxino.numpyro.sample_posterior(
            key, model, **sampler_options
        )
    if is_installed("pandas"):
        entry_points["`to_pandas`"] = apply_to_result(lambda result: result.to_pandas())
        entry_points["`compare_results`"] = apply_to_result(
            lambda result: jaxino.compare_results(result, result)
        )
        entry_points["`sample`, two measurements"] = sample_measurements
    if is_installed("matplotlib"):
        entry_points["`plot_marginals`"] = apply_to_result(
            lambda result: result.plot_marginals(result.labels[:12])
        )
    if is_installed("arviz"):
        entry_points["`to_arviz`"] = apply_to_result(lambda result: result.to_arviz())
    if chain_count is None:
        entry_points["`log_normalizer`"] = lambda _: jaxino.log_normalizer(
            key, V, x0, **common_options
        )
        entry_points["`log_volume`"] = lambda _: jaxino.log_volume(
            key, prepare_polytope(), **common_options
        )
        entry_points["`estimate_log_probability`"] = lambda _: jax.block_until_ready(
            jaxino.estimate_log_probability(key, gaussian, 0, np.inf).value
        )
        entry_points["`step_truncated_gaussian`"] = lambda _: jax.block_until_ready(
            jaxino.step_truncated_gaussian(key, ones, gaussian, 0, np.inf)
        )
        if is_installed("blackjax"):
            entry_points["`run_adaptation`"] = run_adaptation
        if is_installed("numpyro"):
            entry_points["`estimate_log_evidence`"] = lambda _: (
                jaxino.numpyro.estimate_log_evidence(key, model, **common_options)
            )
        if dimension <= MAX_TRACED_DIMENSION:
            entry_points["traced equality, 10 draws"] = lambda _: jax.block_until_ready(
                sample_traced_simplex(1.0)
            )
    return entry_points


def measure_entry_point(name, entry_point, results):
    """Return the cells (first call, repeated call, peak memory), and set `results[name]`."""
    import jaxino

    with suppress(OSError):  # on Linux, this resets the peak memory counter
        Path("/proc/self/clear_refs").write_text("5")
    try:
        start = time.perf_counter()
        results[name] = entry_point(results)
        first_seconds, peak_gigabytes = time.perf_counter() - start, read_peak_gigabytes()
        repeat_seconds = None
        if first_seconds < TIMEOUT / 4:
            entry_point(results)
            repeat_seconds = time.perf_counter() - start - first_seconds
    except jaxino.ConvergenceError:
        return f"> {TIMEOUT}", None, None
    except KeyError:  # an earlier row that this one depends on timed out
        return None, None, None
    return first_seconds, repeat_seconds, f"{peak_gigabytes:.1f}"


def measure_column(dimension=20, chain_count=None, x64=False):
    import jax

    cells, results = {}, {}
    with jax.enable_x64(x64), tempfile.TemporaryDirectory() as directory:
        entry_points = build_entry_points(dimension, chain_count, Path(directory))
        for name, entry_point in entry_points.items():
            cells[name] = measure_entry_point(name, entry_point, results)
            first, repeated, peak = map(format_cell, cells[name])
            log_message(f"{name}: first call {first} s, repeated call {repeated} s, peak {peak} GB")
    return cells


def run_suite(options):
    columns = [column for column in COLUMNS if options.includes_row(column)]
    cells_by_row = {}
    for column in columns:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name, cells in pool.submit(measure_column, **COLUMNS[column]).result().items():
                cells_by_row.setdefault(name, {})[column] = cells
    for index, (title, caption) in enumerate(TABLES):
        rows = {
            name: partial(dict, {column: cells[index] for column, cells in row.items()})
            for name, row in cells_by_row.items()
        }
        # In this suite `--only` selects columns, so the rows are printed with default options.
        print_table(Options(), title, caption, ["Entry point", *columns], rows)
