"""Time to estimate a volume, against the time that hopsy needs only to sample."""

from functools import partial

import jax

from benchmarks import problems
from benchmarks.hopsy_peer import measure_hopsy
from benchmarks.report import print_table
from benchmarks.suites.integrals import time_log_normalizer
from jaxino import Polytope

HOPSY_ESS = 200_000
CAPTION = (
    "The first call includes preparation, warm-up and compilation; the second does not compile. "
    "The ratio is the first call's time divided by hopsy's steady-state time for ESS "
    f"{HOPSY_ESS:,} on Birkhoff 10."
)


def run_suite(options):
    hopsy_seconds = []

    def measure_row(problem, tolerance):
        jax.clear_caches()
        (estimate, first_seconds), (_, second_seconds) = (
            time_log_normalizer(seed, domain=Polytope(**problem.constraints), tolerance=tolerance)
            for seed in range(2)
        )
        cells = {
            "Standard error": f"{estimate.stderr:.3f}",
            "First, s": first_seconds,
            "Second, s": second_seconds,
        }
        if options.includes_peer("hopsy"):
            if not hopsy_seconds:
                hopsy_run = measure_hopsy("Birkhoff 10", problems.build_birkhoff(10))[0]
                hopsy_seconds.append(HOPSY_ESS / hopsy_run.ess_per_second)
            cells |= {"hopsy, s": hopsy_seconds[0], "Ratio": first_seconds / hopsy_seconds[0]}
        return cells

    rows = {
        "Birkhoff 10": partial(measure_row, problems.build_birkhoff(10), 0.05),
        "200-d simplex": partial(measure_row, problems.build_simplex(200), 0.1),
    }
    columns = ["Problem", "Standard error", "First, s", "Second, s", "hopsy, s", "Ratio"]
    print_table(options, "Time for a volume", CAPTION, columns, rows)
