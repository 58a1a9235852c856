"""Runs each side of a comparison in a process of its own, one at a time, and measures it.

Functions are named as "module.function" within this package, so that each process imports only its
own side's libraries. A *work factory* is a function that prepares, untimed, and returns the work to
time, as a function without arguments.
"""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import gc
import importlib
import math
import multiprocessing
import os
import pathlib
import re
import sys
import tempfile
import time
from typing import Any

from dtjax.base import storage

_TURN_SECONDS = 2  # shorter work is repeated within a turn, and its fastest run counts
_MOST_RUNS_IN_A_TURN = 3


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of some work.

    Attributes:
        seconds: Its time on the clock.
        compile_seconds: How much of that JAX spent compiling.
        peak_bytes: The most resident memory that the process had during it.
        output: What the work returned.
    """

    seconds: float
    compile_seconds: float
    peak_bytes: float
    output: Any


def fastest(runs):
    """Returns the run that took the least time."""
    return min(runs, key=lambda run: run.seconds)


class Worker:
    """A new process on the CPU with empty caches, as a context manager."""

    def __init__(self):
        self._cache = tempfile.TemporaryDirectory()
        kernels = pathlib.Path(storage.cache_root(), "kernels")  # are compiled once for a machine
        kernels.mkdir(parents=True, exist_ok=True)
        pathlib.Path(self._cache.name, "kernels").symlink_to(kernels.resolve())
        self._process = concurrent.futures.ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_start,
            initargs=(self._cache.name,),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.shutdown()
        self._cache.cleanup()

    def call(self, function, *arguments):
        """Returns the result of a function, untimed."""
        return self._process.submit(_call, function, arguments).result()

    def run(self, factory, *arguments):
        """Runs the work that `factory` returns, once."""
        return self._process.submit(_measure, factory, arguments).result()

    def turn(self, factory, *arguments):
        """Like `run`, but short work is run a few times, and the fastest run is returned."""
        runs = [self.run(factory, *arguments)]
        while len(runs) < _MOST_RUNS_IN_A_TURN and sum(r.seconds for r in runs) < _TURN_SECONDS:
            runs.append(self.run(factory, *arguments))
        return fastest(runs)


def run_alone(factory, *arguments):
    """Runs some work once, in a new process."""
    with Worker() as worker:
        return worker.run(factory, *arguments)


# The rest runs in the worker's process.


def _start(cache):
    os.environ["DTJAX_CACHE"] = cache
    os.environ["JAX_PLATFORMS"] = "cpu"


def _call(function, arguments):
    module, name = function.split(".")
    return getattr(importlib.import_module(f"tests.benchmarks.{module}"), name)(*arguments)


def _measure(factory, arguments):
    work = _call(factory, arguments)
    _reset_peak_memory()
    with _CompilationTimer() as compiling:
        started = time.perf_counter()
        output = work()
        seconds = time.perf_counter() - started
    return Run(seconds, compiling.seconds, _peak_memory(), output)


class _CompilationTimer:
    """Times what JAX compiles within a `with` block, if this process uses JAX."""

    def __init__(self):
        self.seconds = 0.0
        self._jax = sys.modules.get("jax")

    def __enter__(self):
        if self._jax:
            self._jax.monitoring.register_event_duration_secs_listener(self._add_duration)
        return self

    def __exit__(self, *_):
        if self._jax:
            self._jax.monitoring.unregister_event_duration_listener(self._add_duration)

    def _add_duration(self, event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            self.seconds += seconds


def _reset_peak_memory():
    """Hands back what earlier work has freed, and has Linux start its record of the peak anew."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):  # a sandbox such as gVisor may keep no such record
        pathlib.Path("/proc/self/clear_refs").write_text("5")


def _peak_memory():
    status = pathlib.Path("/proc/self/status").read_text()
    peak = re.search(r"VmHWM:\s+(\d+)", status)
    return 1024 * int(peak[1]) if peak else math.nan
