"""A clock for costs. It stands still while code compiles or weights load, which happens once, to
whichever stage comes first.
"""

import time

_excluded_seconds = 0.0


def set_aside(seconds: float) -> None:
    """Leaves `seconds` of compiling or loading out of the clock."""
    global _excluded_seconds
    _excluded_seconds += seconds


def working_seconds() -> float:
    """Returns a monotonic time, less all that was set aside. Only differences mean anything."""
    return time.monotonic() - _excluded_seconds
