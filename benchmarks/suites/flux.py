"""Seconds from a raw metabolic model to flux samples, against PolyRound and hopsy."""

import importlib
from functools import partial

import numpy as np
from scipy import stats

from benchmarks.fresh import time_in_subprocess
from benchmarks.hopsy_peer import measure_hopsy, run_polyround
from benchmarks.problems import load_flux_model
from benchmarks.report import format_cell, print_table

TARGET_ESS = 1000
TIMEOUT_FACTOR = 10
PEER_MODELS = "iLJ478", "iAB_RBC_283"
MODELS = *PEER_MODELS, "iJO1366", "iML1515", "yeast-GEM", "Recon2.v04", "Recon3DModel_301"
MODELS += ("eciML1515_batch",)
CAPTION = (
    f"Seconds from the model's arrays to ESS {TARGET_ESS:,} on every flux, in a fresh process, "
    "including compilation and excluding imports. The peer's time is PolyRound plus sampling at "
    "hopsy's best steady-state rate, and excludes tuning and burn-in. PolyRound times out at "
    f"{TIMEOUT_FACTOR} times jaxino's time; > marks the resulting lower bounds. The balance "
    "error is relative to the sum of a row's absolute terms. The p-value is of the gauge test."
)


def check_draws(problem, dimension, draws):
    """For uniform draws, the gauge about any interior point, to the power d, is uniform."""
    S, b, (lower, upper) = (
        problem.constraints["A_eq"],
        problem.constraints["b_eq"],
        problem.constraints["bounds"].T,
    )
    centre, is_free = draws[: len(draws) // 2].mean((0, 1)), np.ptp(draws, (0, 1)) > 0
    errors, gauges = [], []
    for index, chain in enumerate(draws):
        assert (chain >= lower).all() and (chain <= upper).all()
        errors.append(np.max(abs(S @ chain.T - b[:, None]) / (abs(S) @ abs(chain.T) + 1e-300)))
        if index >= len(draws) // 2:
            changes, limits = chain - centre, np.where(chain > centre, upper, lower) - centre
            gauges.append((changes[::2, is_free] / limits[::2, is_free]).max(1))
    p_value = stats.kstest(np.concatenate(gauges) ** dimension, "uniform").pvalue
    return {"d": dimension, "Balance error": f"{max(errors):.0e}", "p-value": float(p_value)}


def prepare_jaxino(problem):
    import jax

    import jaxino

    importlib.import_module("scipy.optimize")  # jaxino imports it lazily; exclude that time
    key = jax.random.key(0)

    domain = None

    def sample_fluxes():
        nonlocal domain
        domain = jaxino.Polytope(**problem.constraints)
        return jaxino.sample(key, domain=domain, ess=TARGET_ESS, progress=False).draws

    sample_fluxes.check_draws = lambda draws: check_draws(problem, domain.dimension, draws)
    return sample_fluxes


def prepare_polyround(problem):
    importlib.import_module("PolyRound.api")
    return partial(run_polyround, problem)


def measure_row(name, options):
    if (problem := load_flux_model(name, options.models)) is None:
        return None
    jaxino_run = time_in_subprocess(prepare_jaxino, problem)
    cells = {
        "Fluxes": len(problem.constraints["bounds"]),
        "jaxino": jaxino_run.call_seconds,
        "ESS": jaxino_run.ess,
        "Peak GB": jaxino_run.peak_gigabytes,
    } | jaxino_run.checks
    if name not in PEER_MODELS or not options.includes_peer("hopsy"):
        return cells
    timeout = TIMEOUT_FACTOR * jaxino_run.call_seconds
    polyround_run = time_in_subprocess(prepare_polyround, problem, timeout=timeout)
    if polyround_run is None:
        return cells | {
            "PolyRound + hopsy": f"> {format_cell(timeout)}",
            "Ratio": f"> {TIMEOUT_FACTOR}",
        }
    seconds = (
        polyround_run.call_seconds + TARGET_ESS / measure_hopsy(name, problem)[0].ess_per_second
    )
    return cells | {
        "PolyRound + hopsy": seconds,
        "PolyRound alone": polyround_run.call_seconds,
        "PolyRound's peak GB": polyround_run.peak_gigabytes,
        "Ratio": seconds / jaxino_run.call_seconds,
    }


def run_suite(options):
    columns = ["Model", "Fluxes", "d", "jaxino", "ESS", "Peak GB", "Balance error", "p-value"]
    if options.includes_peer("hopsy"):
        columns += ["PolyRound + hopsy", "PolyRound alone", "PolyRound's peak GB", "Ratio"]
    rows = {name: partial(measure_row, name, options) for name in MODELS}
    print_table(options, "Flux models", CAPTION, columns, rows)
