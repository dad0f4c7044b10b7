"""Benchmark options and Markdown output."""

import contextlib
import math
import os
import platform
import re
import statistics
import sys
import time
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from subprocess import CalledProcessError

PACKAGES = ("jax", "blackjax", "numpyro", "emcee", "hopsy", "PolyRound")
CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def is_installed(package):
    return util.find_spec(package) is not None


@dataclass(frozen=True)
class Options:
    only: tuple = ()
    peers: bool = True
    models: Path | None = None
    posteriors: Path | None = None
    deadline: float = math.inf

    def includes_row(self, name):
        return not self.only or any(part.lower() in name.lower() for part in self.only)

    def includes_peer(self, package):
        return self.peers and is_installed(package)


def log_message(message):
    """Print `message` to stderr, so that stdout contains only the Markdown for the docs."""
    print(f"  {message}", file=sys.stderr, flush=True)


def describe_machine():
    import jax

    import jaxino

    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    hardware = f"{CORE_COUNT} CPU cores ({processor})"
    if jax.default_backend() != "cpu":
        hardware = f"{jax.devices()[0].device_kind}, {hardware}"
    versions = [f"Python {platform.python_version()}", f"jaxino {jaxino.__version__}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"Measured on {hardware}; {', '.join(versions)}; {jax.numpy.zeros(()).dtype}."


def format_cell(value):
    """Format a float to three significant figures, None as "-", and other values unrounded."""
    if value is None:
        return "-"
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:.{1 if rounded >= 10 else 2}f}"


def print_table(options, title, caption, columns, rows, ratio_columns=()):
    """Compute and print a table, one row at a time.

    `rows` maps each row name to a function that returns a dict of cells by column, or None if the
    row's model is unavailable. The first of `columns` holds the row names. A final row gives the
    geometric mean of each of `ratio_columns`.
    """
    from jaxino.errors import JaxinoError

    def print_row(name, cells):
        line = " | ".join([name, *(format_cell(cells.get(column)) for column in columns[1:])])
        print(f"| {line} |", flush=True)

    rows = {
        name: compute_cells for name, compute_cells in rows.items() if options.includes_row(name)
    }
    if not rows:
        return
    print(f"\n### {title}\n\n{caption}\n\n| {' | '.join(columns)} |")
    print("|---|" + "---:|" * (len(columns) - 1), flush=True)
    completed_rows, skipped = [], []
    for name, compute_cells in rows.items():
        if time.monotonic() > options.deadline:
            skipped.append(f"{name} (deadline exceeded)")
            continue
        try:
            cells = compute_cells()
        except (JaxinoError, CalledProcessError, ChildProcessError, TimeoutError) as error:
            log_message(f"{name}: {error}")
            skipped.append(f"{name} (failed with {type(error).__name__})")
            continue
        if cells is None:
            skipped.append(f"{name} (requires cobra or --models)")
            continue
        print_row(name, cells)
        completed_rows.append(cells)
    means = {
        column: statistics.geometric_mean(values)
        for column in ratio_columns
        if len(values := [cells[column] for cells in completed_rows if column in cells]) > 1
    }
    if means:
        print_row("Geometric mean", means)
    if skipped:
        print(f"\nSkipped: {'; '.join(skipped)}.", flush=True)
