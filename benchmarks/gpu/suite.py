"""First calls, steady-state rates and exactness on a GPU, within eight minutes."""

import time
from functools import partial

from benchmarks import problems
from benchmarks.fresh import time_in_subprocess
from benchmarks.gpu import rows
from benchmarks.gpu.workers import Workers
from benchmarks.report import print_table
from benchmarks.suites import flux, polytopes, startup
from benchmarks.targets import TARGETS
from tests.test_exactness import ACCELERATOR_CASES, CHAIN_COUNT

TIMEOUT = 460
RATE_COLUMNS = "`sample`", "`Sampler.run`", "Random walk", "HMC", "Ratio to best peer"
STEADY_STATE_CAPTION = (
    "ESS per second after warm-up, minimum over the coordinates of x and (x - mean)^2; median of "
    "three calls. `sample` includes copying the draws to the host. The ratio is that of "
    "`Sampler.run`, which like the peers keeps them on the device."
)


def time_first_call(deadline, prepare, build_problem=None):
    arguments = () if build_problem is None else (build_problem(),)
    if None in arguments:
        return None
    timeout = max(deadline - time.monotonic(), 1)
    if (run := time_in_subprocess(prepare, *arguments, timeout=timeout)) is None:
        raise TimeoutError
    return {"Seconds": run.call_seconds, "ESS": run.ess}


def run_suite(options):
    with_peers = options.includes_peer("blackjax")
    large_model = partial(problems.load_flux_model, "iML1515", options.models)
    builders = polytopes.list_tables(options)["Polytopes"]
    steady_state_rows = {
        **{
            name: partial(rows.prepare_polytope, name, builders[name], with_peers)
            for name in builders
        },
        "iML1515": partial(rows.prepare_polytope, "iML1515", large_model, False),
    }
    steady_state_rows = {f"polytope: {name}": row for name, row in steady_state_rows.items()} | {
        target.name: partial(rows.prepare_density, target.name, with_peers) for target in TARGETS
    }
    exactness_rows = {name: partial(rows.prepare_exactness, name) for name in ACCELERATOR_CASES}
    paper_chain_rows = {"paper's chain": rows.prepare_paper_chain}
    with Workers(options.deadline) as workers:
        selected = {
            n: row
            for n, row in (exactness_rows | paper_chain_rows | steady_state_rows).items()
            if options.includes_row(n)
        }
        scheduled = workers.schedule_rows(selected)

        def print_rows(title, caption, columns, names):
            table = {name: scheduled[name] for name in names if name in scheduled}
            print_table(options, title, caption, columns, table)

        print_rows(
            "Exactness on a GPU",
            f"Goodness of fit of {CHAIN_COUNT:,} chains, a few steps from exact draws.",
            ["Path", "Smallest p-value", "Result"],
            exactness_rows,
        )
        print_rows(
            "The paper's chain on a GPU",
            "`chain.run` on the target and with the settings of the `paper` suite.",
            ["Sampler", "d", "Chains", "Steps per second", "Trials per second"],
            paper_chain_rows,
        )
        print_rows(
            "Steady-state rates on a GPU",
            STEADY_STATE_CAPTION,
            ["Target", "d", "Chains", *RATE_COLUMNS],
            steady_state_rows,
        )
    print_table(
        options,
        "First calls on a GPU",
        "Seconds for `sample` in a fresh process, with preparation and compilation.",
        ["Target", "Seconds", "ESS"],
        {
            "first call: logistic regression": partial(
                time_first_call, options.deadline, startup.prepare_jaxino
            ),
            "first call: iML1515": partial(
                time_first_call, options.deadline, flux.prepare_jaxino, large_model
            ),
        },
    )
