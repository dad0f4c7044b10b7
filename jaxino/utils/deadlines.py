"""The deadline of the current call, for host code that is not passed its `ProgressMonitor`."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass

from jaxino.errors import ConvergenceError

# A small problem is always prepared, so that its timeout error can carry the chains' positions.
_MIN_SECONDS = 2.0


@dataclass
class _Deadline:
    max_time: float
    end_time: float


_DEADLINE: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def set_deadline(max_time: float) -> Iterator[None]:
    deadline = _Deadline(max_time, time.monotonic() + max(max_time, _MIN_SECONDS))
    token = _DEADLINE.set(deadline)
    try:
        yield
    finally:
        deadline.end_time = -math.inf  # Stops an abandoned thread at its next check.
        _DEADLINE.reset(token)


def check_deadline() -> float:
    """Return the remaining seconds, or raise `ConvergenceError` if there are none."""
    if (deadline := _DEADLINE.get()) is None:
        return math.inf
    if (remaining := deadline.end_time - time.monotonic()) <= 0:
        raise ConvergenceError(
            f"max_time of {deadline.max_time:g} s ran out while the polytope was being prepared. "
            "Allow more time."
        )
    return remaining


def run_until_deadline[Value](function: Callable[[], Value]) -> Value:
    """Call `function`, and raise at the deadline even if it is inside a long LAPACK call."""
    if check_deadline() == math.inf:
        return function()
    executor = ThreadPoolExecutor(1)
    future = executor.submit(copy_context().run, function)
    executor.shutdown(wait=False)
    while not future.done():
        wait([future], min(check_deadline(), 1.0))
    return future.result()
