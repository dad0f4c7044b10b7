"""The deadline and the progress bar of a call."""

import math
import os
import sys
import time
from contextlib import ExitStack
from typing import Any, Self

from tqdm import tqdm

from jaxino.runtime.arguments import read_positive
from jaxino.utils.deadlines import set_deadline

_DELAY_SECONDS, _REFRESH_SECONDS = 5, 0.2
_NOTEBOOK_PACKAGES = "ipykernel", "marimo", "pyodide_kernel", "xeus_python_shell"


def _can_show_bar() -> bool:
    """Return whether stderr is a terminal or a notebook, and TQDM_DISABLE is not set."""
    if os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false"):
        return False
    packages = {cls.__module__.partition(".")[0] for cls in type(sys.stderr).__mro__}
    return not packages.isdisjoint(_NOTEBOOK_PACKAGES) or getattr(sys.stderr, "isatty", bool)()


class ProgressMonitor:
    """A context for one call. The bar appears only once the call has lasted a few seconds."""

    def __init__(self, max_time: Any, progress: bool) -> None:
        self.max_time = math.inf if max_time is None else read_positive(max_time, "max_time")
        self._deadline = time.monotonic() + self.max_time
        timing = {"delay": _DELAY_SECONDS, "mininterval": _REFRESH_SECONDS, "miniters": 0}
        self._bar = tqdm(disable=not (progress and _can_show_bar()), leave=False, unit="", **timing)
        self._contexts = ExitStack()

    def __enter__(self) -> Self:
        self._contexts.enter_context(set_deadline(self.max_time))
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.close()
        self._bar.close()

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self._deadline

    def show_progress(self, activity: str, done: int, total: int | None = None) -> None:
        self._bar.desc, self._bar.total = activity, total
        self._bar.update(done - self._bar.n)
