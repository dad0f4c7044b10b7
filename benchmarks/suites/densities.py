"""Steady-state ESS per second on densities defined only by V or a membership predicate."""

from functools import partial

from benchmarks.measure import measure_jaxino
from benchmarks.peers import GRADIENT_FREE_PEERS, GRADIENT_PEERS
from benchmarks.report import print_table
from benchmarks.targets import TARGETS
from benchmarks.tuning import Whitening, measure_tuned_peer

CAPTION = (
    "ESS per second after warm-up, minimum over the coordinates of x and (x - mean)^2. Peers are "
    "tuned, and their whitening and initial positions come from jaxino's draws. AIES is from "
    "NumPyro; the other peers, except emcee, are from BlackJAX. A ratio is jaxino's rate divided "
    "by the peer's."
)
PEERS_BY_RATIO_COLUMN = {
    "Ratio to best gradient-free": GRADIENT_FREE_PEERS,
    **{f"Ratio to {peer.name}": [peer] for peer in GRADIENT_PEERS},
}


def measure_row(target, peers, options):
    jaxino_run, draws = measure_jaxino(target.name, target.V, target.x0, domain=target.contains)
    cells = {"d": len(target.x0), "jaxino": jaxino_run}
    whitening = Whitening.from_draws(draws)
    for peer in peers:
        if target.has_gradient or peer not in GRADIENT_PEERS:
            cells[peer.name] = measure_tuned_peer(
                target.name, peer, target.compute_log_density, whitening
            )
    for column, compared_peers in PEERS_BY_RATIO_COLUMN.items():
        if rates := [
            cells[peer.name].ess_per_second for peer in compared_peers if peer.name in cells
        ]:
            cells[column] = jaxino_run.ess_per_second / max(rates)
    return cells


def run_suite(options):
    peers = [p for p in GRADIENT_FREE_PEERS + GRADIENT_PEERS if options.includes_peer(p.package)]
    ratio_columns = [
        column
        for column, compared_peers in PEERS_BY_RATIO_COLUMN.items()
        if any(p in peers for p in compared_peers)
    ]
    columns = ["Target", "d", "jaxino", *(peer.name for peer in peers), *ratio_columns]
    rows = {target.name: partial(measure_row, target, peers, options) for target in TARGETS}
    print_table(options, "Densities", CAPTION, columns, rows, ratio_columns)
