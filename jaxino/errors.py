"""What jaxino raises when it cannot give a correct result, and what traced code returns."""

import enum
from collections.abc import Sequence
from typing import Any


class Status(enum.IntEnum):
    """How traced code reports what host code would raise."""

    OK = 0
    UNSETTLED = 1
    BAD_START = 2
    IMPROPER = 3
    NOT_LOGCONCAVE = 4
    IMPRECISE = 5


class JaxinoError(Exception):
    """Base of every error that jaxino raises on purpose. `result` holds any work so far."""

    result: Any = None


class InputError(JaxinoError, ValueError):
    """An argument is malformed, or the start lies outside the domain."""


class InfeasibleError(JaxinoError):
    """No point satisfies the constraints. `rows` labels some that cannot hold together."""

    def __init__(self, message: str, rows: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.rows = tuple(rows)


class ImproperError(JaxinoError):
    """The density has infinite mass. It does not decay along `direction`."""

    def __init__(self, message: str, direction: Any = None) -> None:
        super().__init__(message)
        self.direction = direction


class ConvergenceError(JaxinoError):
    """Time or budget ran out. `result` holds the unverified work so far, if there is any."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class WriteError(JaxinoError, OSError):
    """A file could not be written. `errno` is that of the operating system's error."""

    def __reduce__(self) -> tuple:
        return type(self), self.args, vars(self) | {"errno": self.errno}


class NotLogconcaveError(JaxinoError):
    """The potential or its domain was seen not to be convex."""


class PrecisionError(JaxinoError):
    """Floating-point numbers are too coarse for the target."""
