"""Nothing at the other end of standard output or error gives a traceback or ends a run."""

import os
import subprocess
import sys

import pytest

# Stands in for a command: it reports progress, writes a file, prints an answer and misses its goal.
PROGRAM = """
import ctypes, sys
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.cli import main

def command(*_):
    progress.note("Loading 轮船")
    with open(sys.argv[1], "w") as file:
        with progress.bar("Training", 1) as advance:
            advance(1)
        ctypes.CDLL(None).write(2, b"a log", 5)  # as XLA does, past sys.stderr
        file.write("finished")
    if sys.argv[2:]:
        raise DtjaxError("a mistake; its cure")
    print("轮船 é")
    return main.MISSED

main._run = command
sys.exit(main.main([]))
"""


@pytest.fixture
def run(tmp_path):
    def run(redirection="", *arguments, **options):
        line = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", PROGRAM]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        done = subprocess.run([*line, tmp_path / "result", *arguments], **streams | options)
        assert (tmp_path / "result").read_text() == "finished"
        assert b"Traceback" not in (done.stderr or b"")
        assert b"Exception ignored" not in (done.stderr or b"")
        return done

    return run


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_pipe_with_no_reader_changes_no_status(run, stream):
    reading, writing = os.pipe()
    os.close(reading)
    assert run(**{stream: writing}).returncode == 3
    assert run("", "fail", **{stream: writing}).returncode == 2
    os.close(writing)


@pytest.mark.parametrize("redirection", [">&-", "2>&-", ">&- 2>&-", "2>/dev/full"])
def test_a_closed_or_full_stream_changes_no_status(run, redirection):
    assert run(redirection).returncode == 3
    failed = run(redirection, "fail")
    assert (failed.returncode, failed.stdout) == (2, b"")


def test_an_answer_that_a_full_disk_loses_is_an_error(run):
    done = run(">/dev/full")
    assert done.returncode == 2
    assert b"cannot write to standard output" in done.stderr


def test_characters_that_the_encoding_lacks_are_escaped(run):
    done = run(env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.stdout.decode("cp1252") == "\\u8f6e\\u8239 é\n"
