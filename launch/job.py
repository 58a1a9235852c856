"""A dtjax command line, restated for workers that lack this machine's files."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from dtjax.base.errors import DtjaxError
from dtjax.cli import flags as dtjax_flags
from dtjax.cli.commands import COMMANDS, MODEL_INPUTS, TEXT_INPUTS, Command
from launch.messages import UsageError
from launch.options import Options

_FREE_TEXT_FLAGS = tuple(f"--{name}" for name in TEXT_INPUTS)
# Each worker's dtjax finds these itself.
_NAMES_OF_DTJAX = ("builtin:", "shipped:", "pinned:", "agentdojo:")
_EMBEDDING_COMMANDS = ("transfer", "geometry")  # these read one shard of a model


@dataclasses.dataclass(frozen=True)
class Job:
    """A dtjax command, as the workers run it.

    Attributes:
        arguments: The command and its flags.
        inputs: The local files and folders that it reads, by their path on a worker.
        out: Its run folder, if it has one.
        key: A hash that is the same for the same command.
        models: The models that a worker reads whole, as the user named them.
        copies_model: Whether it writes a copy of its model.
    """

    arguments: list[str]
    inputs: dict[str, Path]
    out: str | None
    key: str
    models: frozenset[str]
    copies_model: bool


def plan(given: Sequence[str], options: Options) -> Job:
    """Returns the job for a dtjax command line.

    Args:
        given: The dtjax command and its flags.
        options: The launcher's flags.

    Raises:
        UsageError: The job is sure to fail. This is found before anything bills.
    """
    if not given or given[0] not in COMMANDS:
        raise UsageError(f"no dtjax command follows --; give one of {', '.join(COMMANDS)}")
    try:
        name, *expanded = flags.FlagValues().read_flags_from_files(list(_joined(given)))
        expanded = list(_joined(expanded))
        keywords = dtjax_flags.parse(name, expanded)
    except (flags.Error, UnicodeError) as error:
        raise UsageError(f"{error}; check --flagfile") from error
    except DtjaxError as error:
        raise UsageError(str(error)) from error
    if keywords is None:
        raise UsageError(f"--help needs no TPU; run `dtjax {name} --help` on this machine")

    command = COMMANDS[name]
    restated, inputs = _for_workers(expanded, _path_flags(command))
    arguments = [name, *restated]
    key = _digest(repr(arguments))
    is_slice = int(options.accelerator_type.split("-")[1]) > 8
    is_distributed = is_slice and "devices" in command.settings  # an export is one host's work
    if is_distributed and keywords.get("endpoint"):
        raise UsageError("--endpoint is one process's work; give a TPU with one host, or none")
    is_dry_run = "command" in keywords
    out = None
    if "out" in command.optional and not is_dry_run:
        out = keywords.get("out")
        if out is None:
            out = f"runs/{name}-{key}"
            arguments.append(f"--out={out}")
        _check_out(name, out, options.spot, is_distributed)
    if is_distributed:
        arguments.append("--distributed")
    models = frozenset() if is_dry_run else _whole_models(name, keywords)
    copies_model = name == "export" and keywords["export"].format == "hf"
    return Job(arguments, inputs, out, key, models, copies_model)


def _path_flags(command: Command) -> set[str]:
    """The names of the flags whose value may be a file or a folder that the command reads."""
    inputs = {*command.required, *command.optional} - {*TEXT_INPUTS, "out"}
    fields = [field for group in command.settings.values() for field in dataclasses.fields(group)]
    return inputs | {field.name for field in fields if field.metadata.get("is_path")}


def _for_workers(
    arguments: Sequence[str], path_flags: set[str]
) -> tuple[list[str], dict[str, Path]]:
    """Returns the flags with the paths that a worker has, and the local file for each path."""
    restated = []
    inputs = {}
    for argument in arguments:
        flag, _, value = argument.partition("=")
        name = flag.lstrip("-")
        is_remote = "://" in value or value.lower().startswith(_NAMES_OF_DTJAX)
        if name in path_flags and not is_remote:
            if path := _local_path(value):
                remote = _worker_path(path)
                if remote != os.path.normpath(path):
                    argument = f"{flag}={remote}{value.removeprefix(path)}"
                inputs[remote] = Path(os.path.expanduser(path))
            elif name not in MODEL_INPUTS and not value.startswith("/"):  # that may be a mount
                raise UsageError(
                    f"{flag} names {value!r}, which is not on this machine; check the path, or"
                    " give an absolute one for a file that the workers have"
                )
        restated.append(argument)
    return restated, inputs


def _check_out(name: str, out: str, is_spot: bool, is_distributed: bool) -> None:
    """Refuses an `--out` that the command cannot write, or that would lose its work."""
    in_bucket = out.startswith("gs://")
    if name == "export":  # it keeps no progress, so after pre-emption it simply starts again
        if in_bucket:
            raise UsageError("export writes to a worker's disk; give an --out without gs://")
    elif is_spot and not in_bucket:
        raise UsageError("a pre-empted TPU loses its disk; give dtjax a gs:// --out")
    elif is_distributed and not in_bucket and not out.startswith("/"):
        raise UsageError("a slice's hosts share no disk; give dtjax a gs:// --out")


def _whole_models(name: str, keywords: dict[str, Any]) -> frozenset[str]:
    """The models of which a command reads every shard. Only a study runs its --source."""
    if name in _EMBEDDING_COMMANDS or keywords.get("endpoint"):  # a server has its own weights
        return frozenset()
    roles = [role for role in MODEL_INPUTS if role != "source" or name == "study"]
    return frozenset(keywords[role] for role in roles if keywords.get(role))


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
        if is_bare and rest and (argument in _FREE_TEXT_FLAGS or not rest[0].startswith("--")):
            argument += f"={rest.pop(0)}"
        yield argument


def _local_path(value: str) -> str | None:
    """The file or folder that a value names, perhaps as FILE#ENTRY."""
    paths = (value, value.partition("#")[0])
    return next((path for path in paths if os.path.exists(os.path.expanduser(path))), None)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
