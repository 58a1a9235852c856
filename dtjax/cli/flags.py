"""absl flags, made from the settings' fields, and turned back into a workflow's arguments."""

import dataclasses
import difflib
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from dtjax.base.errors import DtjaxError
from dtjax.cli.commands import COMMANDS, INPUTS

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
_DRY_RUN_KEYWORDS = ("model", "source", "running", "training", "sweep", "study", "devices")


class _AnchorsParser(flags.ArgumentParser):
    def parse(self, argument: str) -> int | None:
        if argument.lower() == "all":
            return None
        if not argument.isdecimal():
            raise ValueError("give 'all' or a whole number")
        return int(argument)


class _ListParser(flags.ArgumentParser):
    def __init__(self, item: type) -> None:
        super().__init__()
        self._item = item

    def parse(self, argument: str | tuple[Any, ...]) -> tuple[Any, ...]:
        if isinstance(argument, tuple):
            return argument
        return tuple(map(self._item, argument.lower().replace(",", " ").split()))


def define_flags(name: str) -> flags.FlagValues:
    command, values = COMMANDS[name], flags.FlagValues()
    for given in (*command.required, *command.optional):
        text = INPUTS[given] + (" Required." if given in command.required else "")
        flags.DEFINE_string(given, None, text, flag_values=values)
    for kind in command.settings.values():
        for field in dataclasses.fields(kind):
            if field.name not in command.unused:
                _define_setting(field, values)
    if "devices" in command.settings:
        about = "Only compile, from the model's config, and say whether it fits in memory."
        flags.DEFINE_boolean("dry_run", False, about, flag_values=values)
        about = "With --dry_run: a TPU slice to compile for, such as v5litepod-8."
        flags.DEFINE_string("topology", None, about, flag_values=values)
    flags.DEFINE_boolean("help", False, "Show this text.", flag_values=values, short_name="h")
    return values


def _define_setting(field: dataclasses.Field[Any], values: flags.FlagValues) -> None:
    about = (field.name, field.default, field.metadata["help"])
    if field.name == "anchors":
        flags.DEFINE(_AnchorsParser(), *about, flag_values=values)
    elif item := field.metadata.get("item"):
        flags.DEFINE(_ListParser(item), *about, flag_values=values)
    elif choices := field.metadata.get("choices"):
        flags.DEFINE(flags.EnumParser(choices, case_sensitive=False), *about, flag_values=values)
    else:
        kind, *_ = typing.get_args(field.type) or (field.type,)
        _DEFINERS[kind](*about, flag_values=values)


def flag_help(name: str) -> str:
    values, lines = define_flags(name), []
    for flag in (values[key] for key in values if len(key) > 1):
        choices = "|".join(getattr(flag.parser, "enum_values", ()))
        shown = (
            ",".join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default
        )
        default = "" if shown in (None, "") or flag.boolean else f" Default: {shown}."
        lines += [
            f"  --{flag.name} {choices}".rstrip(),
            flags.text_wrap(flag.help + default, 100, " " * 6),
        ]
    return "\n".join([*lines, "  --flagfile", "      A file of more flags, one on each line."])


def _joined(arguments: Sequence[str]) -> Iterator[str]:
    """Binds text to its flag, or absl would read a value that starts with --flagfile as one."""
    rest = iter(arguments)
    for argument in rest:
        text = next(rest, None) if argument in ("--instruction", "--input") else None
        yield argument if text is None else f"{argument}={text}"


def parse(name: str, arguments: Sequence[str]) -> dict[str, Any] | None:
    """The workflow's keywords (with a `command` for a dry run), or None if help was asked for."""
    command, values = COMMANDS[name], define_flags(name)
    cure = f"see `dtjax {name} --help`"
    try:
        _, *stray = values(["dtjax", *_joined(arguments)])
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), 1)
        cure = f"did you mean --{close[0]}?" if close else cure
        raise DtjaxError(f"{name} has no flag --{error.flagname}; {cure}") from error
    except (flags.Error, UnicodeError) as error:
        raise DtjaxError(f"{error}; {cure}") from error
    if values.help:
        return None
    if stray:
        raise DtjaxError(f"{stray[0]!r} belongs to no flag; quote text that has spaces, or {cure}")
    given = values.flag_values_dict()
    if missing := [f"--{flag}" for flag in command.required if given[flag] is None]:
        raise DtjaxError(f"{name} needs {' and '.join(missing)}; {cure}")
    named = {
        key: given[key] for key in (*command.required, *command.optional) if given[key] is not None
    }
    if empty := [key for key, text in named.items() if not text and key != "input"]:
        raise DtjaxError(f"--{empty[0]} is empty; give it a value")
    if given.get("topology") and not given["dry_run"]:
        raise DtjaxError("--topology only names a slice to compile for; add --dry_run")
    keywords = named | {
        keyword: kind(
            **{f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given}
        )
        for keyword, kind in command.settings.items()
    }
    if not given.get("dry_run"):
        return keywords
    kept = {key: value for key, value in keywords.items() if key in _DRY_RUN_KEYWORDS}
    return kept | {"command": name, "topology": given["topology"]}
