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


@dataclasses.dataclass(frozen=True)
class Job:
    arguments: list[str]
    inputs: dict[str, Path]  # by their path on a worker
    out: str | None
    key: str  # the same for the same command


def plan(given: Sequence[str], options: Options) -> Job:
    """Refuses what is sure to fail, before anything bills."""
    if not given or given[0] not in _COMMANDS:
        raise UsageError(f"no dtjax command follows --; give one of {', '.join(_COMMANDS)}")
    try:
        command, *expanded = flags.FlagValues().read_flags_from_files(list(_joined(given)))
    except (flags.Error, UnicodeError) as error:
        raise UsageError(f"{error}; check --flagfile") from error
    arguments, inputs, out = [command], {}, None
    for argument in _joined(expanded):
        flag, _, value = argument.partition("=")
        if flag == "--out":
            out = value
        elif flag not in _NEVER_INPUTS and (path := _local_path(value)):
            local = Path(os.path.expanduser(path))
            remote = local
            if local.is_absolute() or ".." in local.parts:
                remote = Path("inputs", _digest(path), local.resolve().name)
            if os.fspath(remote) != os.path.normpath(path):
                argument = f"{flag}={remote}{value.removeprefix(path)}"
            inputs[os.fspath(remote)] = local
        elif flag == "--tasks" and not value.startswith(("gs://", "/")):
            raise UsageError(f"there is no task file {value!r}; check the path")
        arguments.append(argument)
    key = _digest(repr(arguments))
    is_slice = int(options.accelerator_type.split("-")[1]) > 8
    if command != "generate":
        if out is None:
            arguments.append(f"--out={(out := f'runs/{command}-{key}')}")
        if options.spot and not out.startswith("gs://"):
            raise UsageError("a pre-empted TPU loses its disk; give dtjax a gs:// --out")
        if is_slice and command != "export" and not out.startswith(("gs://", "/")):
            raise UsageError("a slice's hosts share no disk; give dtjax a gs:// --out")
    if is_slice and command != "export":
        arguments.append("--distributed")
    return Job(arguments, inputs, out, key)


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
