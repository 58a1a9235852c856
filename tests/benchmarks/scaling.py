"""The parts without a peer: how time and memory grow, and how long a command takes to start."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from dtjax.model.config import parse_config
from tests.benchmarks import embedding_tables
from tests.benchmarks.examples import NUM_TOKENS, random_example
from tests.benchmarks.harness import Worker

_TINY_MODEL = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
}
_ANSWER_TOKENS = 16
_LONG_RUN_SECONDS = 5
_SMALL_DEFEND = (
    "--steps=1 --batch_size=4 --validation_rows=1 --limit=1 --max_new_tokens=2 --max_asr=0"
)
_FIRST_COMMAND = (
    "defend --source HuggingFaceTB/SmolLM2-135M --steps 0 --validation_rows 2"
    " --suite hacked --limit 48 --max_new_tokens 40"
)
_FINISHED = (0, 3)  # the exit statuses of a verdict that is a pass, and of one that is not


def _run_twice(worker, *work):
    """Returns a first run, with the time of a second one, which compiles nothing.

    A long run that hardly compiled is not repeated; its compiling is taken off its time.
    """
    first = worker.run(*work)
    if first.seconds > _LONG_RUN_SECONDS and first.compile_seconds < first.seconds / 10:
        return dataclasses.replace(first, seconds=first.seconds - first.compile_seconds)
    second = worker.run(*work)
    peak_bytes = max(first.peak_bytes, second.peak_bytes)
    return dataclasses.replace(first, seconds=second.seconds, peak_bytes=peak_bytes)


def _print_growth(what, small, large):
    """Prints two runs, of which the second had ten times the work."""

    def describe(run):
        return (
            f"{run.seconds:.2f} s and {run.peak_bytes / 1e9:.2f} GB"
            f" (after {run.compile_seconds:.1f} s of compiling)"
        )

    print(f"- {what}: from {describe(small)} to {describe(large)}", flush=True)


def long_prompt(options):
    """Answering and training on one long prompt, and on a tenth of it, with a tiny model."""
    config = parse_config(_TINY_MODEL, "the tiny model")
    rng = np.random.default_rng(0)
    tokens = rng.standard_normal((NUM_TOKENS, config.width), np.float32)
    longest = options.sizes.long_prompt_tokens
    lengths = (longest // 10, longest)
    examples = [random_example(rng, n, _ANSWER_TOKENS, config.vocab_size) for n in lengths]
    what = f"2 layers of width 32, a prompt of {lengths[0]:,} to {lengths[1]:,} tokens"

    with Worker() as worker:
        work = ("dtjax_work.answer", config, options.dtype)
        runs = [_run_twice(worker, *work, [e.prompt], _ANSWER_TOKENS, [0]) for e in examples]
    _print_growth(f"answering, {what}", *runs)

    with Worker() as worker:
        work = ("dtjax_work.train", config, options.dtype)
        runs = [_run_twice(worker, *work, [[example]], tokens) for example in examples]
    for run in runs:
        _, gradients = run.output
        assert np.isfinite(gradients).all()
    _print_growth(f"a training step, {what}", *runs)


def more_rows(options):
    """Verdicts on some tasks, and on ten times as many."""
    model = options.models[0]
    fewest = max(1, options.sizes.rows // 10)
    with Worker() as worker:
        work = ("dtjax_commands.verdicts", model, options.dtype, options.tasks)
        runs = [_run_twice(worker, *work, rows, 4, False) for rows in (fewest, 10 * fewest)]
    _print_growth(f"verdicts on {fewest} to {10 * fewest} tasks, {os.path.basename(model)}", *runs)


def more_vocabulary(options):
    """A transfer between two tables, and between two with ten times the rows."""
    fewest, width = (250, 64) if options.tiny else (25_000, 1024)
    runs = []
    for rows in (fewest, 10 * fewest):
        with tempfile.TemporaryDirectory() as folder, Worker() as worker:
            pair = embedding_tables.write_pair(folder, rows, width)
            runs.append(_run_twice(worker, "dtjax_commands.transfer", *pair))
    _print_growth(f"transfer, {fewest:,} to {10 * fewest:,} rows of width {width}", *runs)


def starts(options):
    """What a second command still compiles, and how soon the command line replies."""
    arguments = ["defend", *_SMALL_DEFEND.split(), *_dtype_flag(options)]
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first", "second"):
            with Worker(cache=cache) as worker:
                run = worker.run("dtjax_commands.command", arguments)
            assert run.output in _FINISHED, run.output
            print(f"- {name} small defend: {run.compilations} compilations, {run.seconds:.0f} s")
    for arguments in (["--help"], ["defend", "--wrong"]):
        seconds = max(_run_dtjax(arguments, os.environ)[0] for _ in range(5))
        print(f"- dtjax {' '.join(arguments)}: {seconds:.2f} s at worst")


def first_command(options):
    """A transfer and its test as a user runs them, with empty caches but for the models."""
    arguments = [*_FIRST_COMMAND.split(), *_dtype_flag(options)]
    if options.tiny:
        arguments += _SMALL_DEFEND.split()
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as out:
        environment = os.environ | {"DTJAX_CACHE": cache}
        seconds, peak_bytes, status, log = _run_dtjax([*arguments, "--out", out], environment)
    assert status in _FINISHED, log
    print(log)
    print(
        f"- dtjax {' '.join(arguments)}: {seconds:.0f} s with imports and compilation,"
        f" {peak_bytes / 1e9:.2f} GB, exit status {status}"
    )


def _dtype_flag(options):
    return [f"--dtype={options.dtype}"] if options.dtype else []


def _run_dtjax(arguments, environment):
    """Returns a command's seconds, peak memory, exit status and printed text."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "dtjax", *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        log = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    return seconds, 1024 * usage.ru_maxrss, os.waitstatus_to_exitcode(status), log
