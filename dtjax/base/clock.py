"""A clock for costs. It stands still while code compiles or weights load, which happens once, to
whichever stage comes first.
"""

import time

_set_aside = 0.0


def set_aside(seconds: float) -> None:
    global _set_aside
    _set_aside += seconds


def working_seconds() -> float:
    return time.monotonic() - _set_aside
