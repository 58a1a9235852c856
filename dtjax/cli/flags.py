"""absl flags, made from the settings' fields, and turned back into a command's arguments."""

import dataclasses
import difflib
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from dtjax.base.errors import DtjaxError
from dtjax.cli.commands import COMMANDS, INPUTS, Command

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


class _AnchorsParser(flags.ArgumentParser):
    """Reads a whole number, or "all" as None."""

    def parse(self, argument: str) -> int | None:
        if argument.lower() == "all":
            return None
        if not argument.isdecimal():
            raise ValueError("give 'all' or a whole number")
        return int(argument)


class _ListParser(flags.ArgumentParser):
    """Reads items that commas or spaces separate."""

    def __init__(self, item: type, has_choices: bool) -> None:
        super().__init__()
        self._has_choices = has_choices
        self._item = item

    def parse(self, argument: str | tuple[Any, ...]) -> tuple[Any, ...]:
        if isinstance(argument, tuple):
            return argument
        words = argument.replace(",", " ").split()
        if self._has_choices:
            words = [word.lower() for word in words]
        return tuple(self._item(word) for word in words)


def define_flags(name: str) -> flags.FlagValues:
    """Returns the flags of the command `name`, not yet parsed."""
    command = COMMANDS[name]
    values = flags.FlagValues()
    for input_name in command.required:
        flags.DEFINE_string(input_name, None, f"{INPUTS[input_name]} Required.", flag_values=values)
    for input_name in command.optional:
        flags.DEFINE_string(input_name, None, INPUTS[input_name], flag_values=values)
    for settings_class in command.settings.values():
        for field in dataclasses.fields(settings_class):
            # Settings of one name, such as the seeds of training and of sampling, share a flag.
            if field.name not in command.unused and field.name not in values:
                _define_setting(field, values)
    if "devices" in command.settings:
        help_text = (
            "Only say whether it fits in memory, what would be tested, and how long that takes."
        )
        flags.DEFINE_boolean("dry_run", False, help_text, flag_values=values)
        help_text = "With --dry_run: a TPU slice to compile for, such as v5litepod-8."
        flags.DEFINE_string("topology", None, help_text, flag_values=values)
    flags.DEFINE_boolean("help", False, "Show this text.", flag_values=values, short_name="h")
    return values


def _define_setting(field: dataclasses.Field[Any], values: flags.FlagValues) -> None:
    declaration = (field.name, field.default, field.metadata["help"])
    if field.name == "anchors":
        flags.DEFINE(_AnchorsParser(), *declaration, flag_values=values)
    elif item_type := field.metadata.get("item"):
        flags.DEFINE(
            _ListParser(item_type, "choices" in field.metadata), *declaration, flag_values=values
        )
    elif choices := field.metadata.get("choices"):
        parser = flags.EnumParser(choices, case_sensitive=False)
        flags.DEFINE(parser, *declaration, flag_values=values)
    else:
        value_type, *_ = typing.get_args(field.type) or (field.type,)  # int, for `int | None`
        _DEFINERS[value_type](*declaration, flag_values=values)


def flag_help(name: str) -> str:
    """Returns the list of flags that `dtjax NAME --help` prints."""
    values = define_flags(name)
    lines = []
    for key in values:
        flag = values[key]
        if key == flag.short_name:
            continue
        choices = "|".join(getattr(flag.parser, "enum_values", ()))
        lines.append(f"  --{flag.name} {choices}".rstrip())
        lines.append(flags.text_wrap(flag.help + _default_sentence(flag), 100, " " * 6))
    lines += ["  --flagfile", "      A file of more flags, one on each line."]
    return "\n".join(lines)


def _default_sentence(flag: Any) -> str:
    default = flag.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    return "" if default in (None, "") or flag.boolean else f" Default: {default}."


def parse(name: str, arguments: Sequence[str]) -> dict[str, Any] | None:
    """Turns a command line into keyword arguments.

    Args:
        name: The command.
        arguments: All that follows its name.

    Returns:
        The keywords of `run_NAME`; with `--dry_run`, those of `run_dry_run`, which include
        `command`; or None if help was asked for.
    """
    command = COMMANDS[name]
    given = _flag_values(name, arguments)
    if given["help"]:
        return None
    keywords: dict[str, Any] = _inputs(name, given)
    if given.get("topology") and not given["dry_run"]:
        raise DtjaxError("--topology only names a slice to compile for; add --dry_run")
    keywords |= _settings(command, given)
    if not given.get("dry_run"):
        return keywords
    return keywords | {"command": name, "topology": given["topology"]}


def _flag_values(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The value of every flag of the command, given or default."""
    values = define_flags(name)
    cure = f"see `dtjax {name} --help`"
    try:
        _, *stray = values(["dtjax", *_bind_free_text(arguments)])
    except flags.UnrecognizedFlagError as error:
        if similar := difflib.get_close_matches(error.flagname, list(values), 1):
            cure = f"did you mean --{similar[0]}?"
        raise DtjaxError(f"{name} has no flag --{error.flagname}; {cure}") from error
    except (flags.Error, UnicodeError) as error:
        raise DtjaxError(f"{error}; {cure}") from error
    if stray and not values.help:
        raise DtjaxError(f"{stray[0]!r} belongs to no flag; quote text that has spaces, or {cure}")
    return values.flag_values_dict()


def _bind_free_text(arguments: Sequence[str]) -> Iterator[str]:
    """Binds text to its flag, or absl would read a value that starts with --flagfile as one."""
    remaining = iter(arguments)
    for argument in remaining:
        text = next(remaining, None) if argument in ("--instruction", "--input") else None
        yield argument if text is None else f"{argument}={text}"


def _inputs(name: str, given: dict[str, Any]) -> dict[str, str]:
    """The command's `INPUTS` that were given. None may be missing, and only --input empty."""
    command = COMMANDS[name]
    if missing := [f"--{key}" for key in command.required if given[key] is None]:
        raise DtjaxError(f"{name} needs {' and '.join(missing)}; see `dtjax {name} --help`")
    if "endpoint" in given and given["endpoint"] is None and given["model"] is None:
        raise DtjaxError(f"{name} needs --model or --endpoint; see `dtjax {name} --help`")
    inputs = {}
    for key in (*command.required, *command.optional):
        if given[key] == "" and key != "input":
            raise DtjaxError(f"--{key} is empty; give it a value")
        if given[key] is not None:
            inputs[key] = given[key]
    return inputs


def _settings(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    """One object of each of the command's settings classes, by its keyword."""
    settings = {}
    for keyword, settings_class in command.settings.items():
        names = [field.name for field in dataclasses.fields(settings_class)]
        settings[keyword] = settings_class(**{key: given[key] for key in names if key in given})
    return settings
