"""Seconds to an answer on large or costly targets, each sampler in a fresh process."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxino
from benchmarks import large_peers
from benchmarks.ess import estimate_min_ess
from benchmarks.fresh import pause_timer, time_in_subprocess
from benchmarks.large_targets import LARGE_TARGETS
from benchmarks.report import CORE_COUNT, log_message, print_table

TARGET_ESS, NUTS_TIMEOUT = 1000, 240
PEERS = {
    "NUTS": partial(large_peers.run_numpyro_nuts, chain_count=1, warmup_steps=1000),
    "Adjusted MCLMC": large_peers.run_adjusted_mclmc,
    "Parallel NUTS": partial(
        large_peers.run_numpyro_nuts, chain_count=CORE_COUNT, warmup_steps=300
    ),
    "Low-rank NUTS": large_peers.run_low_rank_nuts,
    "ChEES": large_peers.run_chees,
}
CAPTION = (
    f"Seconds to ESS {TARGET_ESS:,} in a fresh process, with compilation and warm-up. A peer is "
    "stopped once it is slower than an earlier one. The last column is the largest difference "
    "from NUTS among the means and the variances, in combined standard errors."
)


def prepare_jaxino(build_target, ess=TARGET_ESS):
    target, key = build_target(), jax.random.key(0)
    bounds = [(0, None)] * target.dimension
    domain = jaxino.Polytope(bounds=bounds) if target.is_nonnegative else None
    options = {"domain": domain, "ess": ess, "progress": False}
    return lambda: jaxino.sample(key, target.V, target.x0, **options).draws


def prepare_peer(build_target, name):
    """The time leaves out the estimates of ESS."""
    if name not in ("NUTS", "ChEES"):
        jax.config.update("jax_num_cpu_devices", CORE_COUNT)
    import blackjax  # noqa: F401
    import numpyro  # noqa: F401

    target = build_target()
    potential, x0, transform = target.V, jnp.asarray(target.x0), np.asarray
    if target.is_nonnegative:
        potential, x0, transform = lambda y: target.V(jnp.exp(y)) - y.sum(), jnp.log(x0), np.exp

    def run_peer():
        segments, next_check = [], 2
        for segment in PEERS[name](potential, x0):
            segments.append(transform(np.asarray(segment)))
            if len(segments) < next_check:
                continue
            with pause_timer():
                ess = estimate_min_ess(draws := np.concatenate(segments, 1))
            if ess >= TARGET_ESS:
                return draws
            next_check = len(segments) * np.clip(0.8 * TARGET_ESS / ess, 1.03, 3)

    return run_peer


def compute_largest_z(first, second):
    return float(
        np.max(abs(first.moments - second.moments) / np.hypot(first.errors, second.errors))
    )


def measure_row(name, peers):
    build_target = LARGE_TARGETS[name]
    own = time_in_subprocess(prepare_jaxino, build_target)
    cells = {"d": own.moments.shape[1], "jaxino": own.call_seconds}
    log_message(f"{name}, jaxino: {own.call_seconds:.1f} s, ESS {own.ess:,.0f}")
    best = NUTS_TIMEOUT
    for peer in peers:
        run = time_in_subprocess(prepare_peer, build_target, peer, timeout=best)
        cells[peer] = f"> {best:.0f}" if run is None else run.call_seconds
        log_message(f"{name}, {peer}: {cells[peer]}")
        best = best if run is None else min(best, run.call_seconds)
        if peer == "NUTS":
            cells["Ratio to NUTS"] = best / own.call_seconds
            cells["Largest z"] = run and compute_largest_z(own, run)
    return cells | ({"Ratio to best": best / own.call_seconds} if peers else {})


def run_suite(options):
    peers = (
        list(PEERS)
        if options.includes_peer("numpyro") and options.includes_peer("blackjax")
        else []
    )
    ratios = ["Ratio to NUTS", "Ratio to best"] if peers else []
    columns = ["Target", "d", "jaxino", *peers, *ratios, *["Largest z"] * bool(peers)]
    rows = {name: partial(measure_row, name, peers) for name in LARGE_TARGETS}
    print_table(options, "Large and costly densities", CAPTION, columns, rows, ratios)
