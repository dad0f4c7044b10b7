"""Steady-state ESS per second on polytopes, against hopsy."""

from functools import partial

import jaxino
from benchmarks import problems
from benchmarks.hopsy_peer import measure_hopsy
from benchmarks.measure import compute_max_z_score, measure_jaxino
from benchmarks.report import print_table

CAPTION = (
    "ESS per second excluding set-up, minimum over the coordinates of x and (x - mean)^2. hopsy "
    "runs one chain per core in its best configuration, which the last four columns give. The "
    "z-score is the largest difference between the two samplers' means, in combined standard "
    "errors."
)


def measure_row(name, build_problem, options):
    if (problem := build_problem()) is None:
        return None
    domain = jaxino.Polytope(**problem.constraints)
    jaxino_run = measure_jaxino(name, problem.build_potential(), domain=domain)[0]
    cells = {"d": int(domain.dimension), "jaxino": jaxino_run}
    if options.includes_peer("hopsy"):
        hopsy_run, config = measure_hopsy(name, problem)
        cells["hopsy"], cells["Ratio"] = (
            hopsy_run,
            jaxino_run.ess_per_second / hopsy_run.ess_per_second,
        )
        cells["Largest z-score"] = compute_max_z_score(jaxino_run, hopsy_run)
        cells["Proposal"], cells["Thinning"] = config.proposal_name, config.thinning
        cells["Rounded"] = "yes" if config.is_rounded else "no"
        cells["Step size"] = config.hyperparameters.get("stepsize")
    return cells


def list_tables(options):
    def build_flux_row(name):
        return {name: partial(problems.load_flux_model, name, options.models)}

    return {
        "Polytopes": {
            **build_flux_row("e_coli_core"),
            "simplex": problems.build_simplex,
            "ordered set": problems.build_ordered_set,
            "200 random facets": problems.build_random_facets,
            **build_flux_row("iLJ478"),
            "Birkhoff 10": problems.build_birkhoff,
            "rotated cube": problems.build_rotated_cube,
            **build_flux_row("iAB_RBC_283"),
            "Gaussian, AR(1) 0.7, x >= 0": problems.build_gaussian_orthant,
        },
        "Sparse, axis-aligned polytopes": {
            "sparse packing": problems.build_sparse_packing,
            "box with budgets": problems.build_budgeted_box,
        },
    }


def run_suite(options):
    columns = ["Problem", "d", "jaxino"]
    if options.includes_peer("hopsy"):
        columns += [
            "hopsy",
            "Ratio",
            "Largest z-score",
            "Proposal",
            "Rounded",
            "Step size",
            "Thinning",
        ]
    for title, builders in list_tables(options).items():
        rows = {
            name: partial(measure_row, name, build_problem, options)
            for name, build_problem in builders.items()
        }
        print_table(options, title, CAPTION, columns, rows, ratio_columns=["Ratio"])
