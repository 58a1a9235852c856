"""A dtjax command line, restated for workers that lack this machine's files."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags

from launch.messages import UsageError
from launch.options import Options

_COMMANDS = ("defend", "transfer", "adapt", "evaluate", "generate", "study", "geometry", "export")
_NEVER_INPUTS = ("--instruction", "--input", "--out")
_NAMES_OF_DTJAX = ("builtin:", "shipped:", "pinned:")  # each worker's dtjax finds these itself


@dataclasses.dataclass(frozen=True)
class Job:
    """A dtjax command, as the workers run it.

    Attributes:
        arguments: The command and its flags.
        inputs: The local files and folders that it reads, by their path on a worker.
        out: Its run folder, if it has one.
        key: A hash that is the same for the same command.
    """

    arguments: list[str]
    inputs: dict[str, Path]
    out: str | None
    key: str


def plan(given: Sequence[str], options: Options) -> Job:
    """Returns the job for a dtjax command line.

    Args:
        given: The dtjax command and its flags.
        options: The launcher's flags.

    Raises:
        UsageError: The job is sure to fail. This is found before anything bills.
    """
    if not given or given[0] not in _COMMANDS:
        raise UsageError(f"no dtjax command follows --; give one of {', '.join(_COMMANDS)}")
    try:
        command, *expanded = flags.FlagValues().read_flags_from_files(list(_joined(given)))
    except (flags.Error, UnicodeError) as error:
        raise UsageError(f"{error}; check --flagfile") from error

    arguments = [command]
    inputs = {}
    out = None
    for argument in _joined(expanded):
        flag, _, value = argument.partition("=")
        may_be_file = flag not in _NEVER_INPUTS and not value.lower().startswith(_NAMES_OF_DTJAX)
        if flag == "--out":
            out = value
        elif may_be_file and (path := _local_path(value)):
            remote = _worker_path(path)
            if remote != os.path.normpath(path):
                argument = f"{flag}={remote}{value.removeprefix(path)}"
            inputs[remote] = Path(os.path.expanduser(path))
        elif may_be_file and flag == "--tasks" and not value.startswith(("gs://", "/")):
            raise UsageError(f"there is no task file {value!r}; check the path")
        arguments.append(argument)

    key = _digest(repr(arguments))
    is_slice = int(options.accelerator_type.split("-")[1]) > 8
    is_distributed = is_slice and command != "export"  # an export is one host's work
    if command != "generate":
        if out is None:
            out = f"runs/{command}-{key}"
            arguments.append(f"--out={out}")
        if options.spot and not out.startswith("gs://"):
            raise UsageError("a pre-empted TPU loses its disk; give dtjax a gs:// --out")
        if is_distributed and not out.startswith(("gs://", "/")):
            raise UsageError("a slice's hosts share no disk; give dtjax a gs:// --out")
    if is_distributed:
        arguments.append("--distributed")
    return Job(arguments, inputs, out, key)


def _worker_path(path: str) -> str:
    """Where a worker gets a local input. A path below the working folder stays as it is."""
    local = Path(os.path.expanduser(path))
    if local.is_absolute() or ".." in local.parts:
        return os.fspath(Path("inputs", _digest(path), local.resolve().name))
    return os.fspath(local)


def _joined(arguments: Sequence[str]) -> Iterator[str]:
    """Turns `--flag value` into `--flag=value`. Free text may itself look like a flag."""
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        is_bare = argument.startswith("--") and "=" not in argument
        if is_bare and rest and (argument in _NEVER_INPUTS or not rest[0].startswith("--")):
            argument += f"={rest.pop(0)}"
        yield argument


def _local_path(value: str) -> str | None:
    """The file or folder that a value names, perhaps as FILE#ENTRY."""
    paths = (value, value.partition("#")[0])
    return next((path for path in paths if os.path.exists(os.path.expanduser(path))), None)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
