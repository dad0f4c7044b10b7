"""Time a call in a fresh process, which has no compiled programs or caches."""

import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.ess import estimate_column_ess

_paused_seconds = 0.0


class SubprocessTiming(NamedTuple):
    call_seconds: float
    process_seconds: float  # from launch to the result, including imports
    peak_gigabytes: float
    ess: float | None = None
    moments: np.ndarray | None = None  # each coordinate's mean, and its variance
    errors: np.ndarray | None = None  # their standard errors
    checks: dict | None = None  # what the timed function's attribute `check_draws` returns


@contextmanager
def pause_timer():
    """In a timed function, leave a block out of its time and of its timeout."""
    global _paused_seconds
    start, (remaining, _) = time.perf_counter(), signal.setitimer(signal.ITIMER_REAL, 0)
    yield
    _paused_seconds += time.perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, remaining)


def summarize_draws(draws):
    ess, mean = estimate_column_ess(draws), draws.mean((0, 1), dtype=float)
    squares = (draws - mean.astype(draws.dtype)) ** 2
    variance = squares.mean((0, 1), dtype=float)
    errors = np.sqrt(np.stack([variance, squares.var((0, 1))]) / ess)
    return float(ess.min()), np.stack([mean, variance]), errors


def time_in_subprocess(prepare, *arguments, timeout=0):
    """Time `prepare(*arguments)()` in a new process. Return None after `timeout` seconds.

    `prepare` is a module-level function that performs the imports. The function that it returns
    must return draws of shape (chain, draw, coordinate), or None. A `timeout` of 0 disables the
    timer.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "exchange"
        path.write_bytes(pickle.dumps((prepare, arguments, timeout)))
        code = f"import benchmarks.fresh as f; f.run_child_process({str(path)!r}, {time.time()})"
        command = [sys.executable, "-c", code]
        process = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=sys.stderr)
        if process.returncode == -signal.SIGALRM:
            return None
        process.check_returncode()
        return SubprocessTiming(*pickle.loads(path.read_bytes()))


def read_peak_gigabytes():
    # On Linux, ru_maxrss inherits the parent's peak, so prefer the per-process VmHWM.
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(match[1]) * 1024 / 1e9
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def run_child_process(path, launch_time):
    prepare, arguments, timeout = pickle.loads(Path(path).read_bytes())
    timed_function = prepare(*arguments)
    # The default action of SIGALRM terminates the process even inside a solver's C code.
    signal.setitimer(signal.ITIMER_REAL, timeout)
    start = time.perf_counter()
    draws = timed_function()
    seconds = time.perf_counter() - start - _paused_seconds
    measurements = seconds, time.time() - launch_time, read_peak_gigabytes()
    signal.setitimer(signal.ITIMER_REAL, 0)
    summary = () if draws is None else summarize_draws(np.asarray(draws))
    checks = [timed_function.check_draws(draws)] if hasattr(timed_function, "check_draws") else []
    Path(path).write_bytes(pickle.dumps((*measurements, *summary, *checks)))
