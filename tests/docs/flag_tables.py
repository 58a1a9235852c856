"""Writes the commands and flags of docs/reference.md, from the settings and the command table.

python -m tests.docs.flag_tables
"""

import dataclasses
import pathlib

from dtjax.cli import flags
from dtjax.cli.commands import COMMANDS, INPUTS

REFERENCE = pathlib.Path(__file__).parents[2] / "docs" / "reference.md"
START = "<!-- Written by `python -m tests.docs.flag_tables`. -->\n"
END = "<!-- End of the written part. -->\n"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines).replace("| --- ", "|---")


def quoted(words):
    return ", ".join(f"`{word}`" for word in words)


def commands():
    rows = []
    for name, command in COMMANDS.items():
        inputs = [f"**{key}**" for key in command.required] + list(command.optional)
        rows.append([f"`{name}`", command.summary, ", ".join(inputs)])
    return table(["command", "what it does", "inputs (**required**)"], rows)


def inputs():
    meanings = dict(INPUTS)
    defined = flags.define_flags("defend")
    meanings |= {name: defined[name].help for name in ("dry_run", "topology")}
    rows = [[f"`--{name}`", meaning] for name, meaning in meanings.items()]
    return "### Inputs\n\n" + table(["flag", "meaning"], rows)


def meaning_of(field):
    meaning = field.metadata["help"]
    if choices := field.metadata.get("choices"):
        meaning += f" Values: {quoted(choices)}."
    default = field.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    if default not in (None, "") and default is not False:
        meaning += f" Default: {default}."
    return meaning


def settings(settings_class):
    fields = dataclasses.fields(settings_class)
    takers = []
    for name, command in COMMANDS.items():
        if settings_class in command.settings.values():
            unused = [field.name for field in fields if field.name in command.unused]
            takers.append(f"`{name}` (without {', '.join(unused)})" if unused else f"`{name}`")
    rows = [[f"`--{field.name}`", meaning_of(field)] for field in fields]
    heading = f"### `{settings_class.__name__}`\n\nFor {', '.join(takers)}.\n\n"
    return heading + table(["flag", "meaning"], rows)


def current_reference():
    """Returns the reference, with the part between its two marks written anew."""
    classes = dict.fromkeys(
        settings_class
        for command in COMMANDS.values()
        for settings_class in command.settings.values()
    )
    written = "\n".join(["", commands(), inputs(), *map(settings, classes), ""])
    before, _, rest = REFERENCE.read_text("utf-8").partition(START)
    _, _, after = rest.partition(END)
    return before + START + written + END + after


if __name__ == "__main__":
    REFERENCE.write_text(current_reference(), "utf-8")
