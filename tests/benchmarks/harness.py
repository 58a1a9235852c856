"""Runs each contender in a process of its own, one at a time, and measures it."""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import multiprocessing
import pathlib
import re
import sys
import time
from typing import Any

_state = {"compile": 0.0, "misses": 0}


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: float
    compile_seconds: float  # within `seconds`
    compilations: int  # those that the persistent cache did not have
    peak_bytes: int  # resident, over the life of the process
    output: Any


def _prepare(name, arguments):
    module, function = name.split(".")
    factory = getattr(importlib.import_module(f"tests.benchmarks.{module}"), function)
    if jax := sys.modules.get("jax"):
        jax.monitoring.register_event_duration_secs_listener(_count_compile_time)
        jax.monitoring.register_event_listener(_count_miss)
    _state["work"] = factory(*arguments)


def _count_compile_time(event, seconds, **_):
    if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
        _state["compile"] += seconds


def _count_miss(event, **_):
    _state["misses"] += event.endswith("cache_misses")


def _run():
    _state.update(compile=0.0, misses=0)
    started = time.perf_counter()
    output = _state["work"]()
    seconds = time.perf_counter() - started
    # Not getrusage, whose peak is inherited from the parent.
    peak = re.search(r"VmHWM:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())
    return Run(seconds, _state["compile"], _state["misses"], int(peak[1]) * 1024, output)


def alternate(contenders, repeats):
    """Each contender's fastest run, with the compile time and the peak memory of all its runs.

    A contender is `("module.function", *arguments)`; that function prepares, untimed, and returns
    the work. Compilation that falls inside the fastest run stays in its time.
    """
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = []
        for name, *arguments in contenders:
            workers.append(stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context)))
            workers[-1].submit(_prepare, name, arguments).result()
        rounds = [[worker.submit(_run).result() for worker in workers] for _ in range(repeats)]
    return [
        dataclasses.replace(
            min(runs, key=lambda run: run.seconds),
            compile_seconds=sum(run.compile_seconds for run in runs),
            peak_bytes=runs[-1].peak_bytes,
        )
        for runs in zip(*rounds, strict=True)
    ]


def once(*contender):
    return alternate([contender], 1)[0]
