"""Run rows in groups of processes that compile in parallel and are then timed sequentially."""

import contextlib
import multiprocessing
import threading
import time
import warnings
from functools import partial
from itertools import batched

from benchmarks.report import CORE_COUNT

GROUP_SIZE = min(max(CORE_COUNT // 2, 1), 8)
BARRIER_TIMEOUT, ROW_TIMEOUT = 120, 210  # seconds; reached only if a process crashes
_synchronisation = {}


def _run_row(prepare_row):
    barrier, lock = _synchronisation["barrier"], _synchronisation["lock"]
    # Fail on a fallback to XLA, so that its timing is not reported as that of the fused kernel.
    warnings.filterwarnings("error", "The fused reflection kernel")
    try:
        try:
            measure_row = prepare_row()
        finally:
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait(BARRIER_TIMEOUT)
        if measure_row is None:
            return None
        with lock:
            compute_cells = measure_row()
        return compute_cells()
    except Exception as error:  # the error itself may not be picklable
        raise ChildProcessError(f"{type(error).__name__}: {error}") from None


def _store_synchronisation(barrier, lock):
    _synchronisation.update(barrier=barrier, lock=lock)


class Workers:
    """A context manager for worker processes. `deadline` is a value of `time.monotonic`."""

    def __init__(self, deadline):
        self.deadline, self.pool, self.results = deadline, None, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.pool is not None:
            self.pool.terminate()

    def schedule_rows(self, rows):
        """Map each name in `rows` to a function that waits for the row's cells.

        A row is a picklable function `prepare_row`, which compiles and returns `measure_row`, or
        None if the row cannot run. `measure_row()` has exclusive use of the GPU, and returns
        `compute_cells`, which returns the cells. A group starts when the first of its rows is
        requested.
        """
        groups = map(dict, batched(rows.items(), GROUP_SIZE))
        return {
            name: partial(self._wait_for_row, name, group) for group in groups for name in group
        }

    def _wait_for_row(self, name, group):
        if name not in self.results:
            self.__exit__()
            context = multiprocessing.get_context("spawn")
            shared = context.Barrier(len(group)), context.Lock()
            self.pool = context.Pool(len(group), _store_synchronisation, shared)
            self.results = {key: self.pool.apply_async(_run_row, [group[key]]) for key in group}
        try:
            return self.results[name].get(
                min(max(self.deadline - time.monotonic(), 0), ROW_TIMEOUT)
            )
        except multiprocessing.TimeoutError:
            raise TimeoutError from None
