"""Modelfiles, which give Ollama the export's prompt as a Go template.

Before release 0.30, Ollama ignores the Jinja template in a GGUF file, and with it the tokens.
"""

import functools
import importlib.resources
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import USER
from dtjax.chat.defusing import Defuser, Group
from dtjax.chat.layouts import SWITCH
from dtjax.chat.trust import TOOLS_POLICY
from dtjax.checkpoint.target import Target
from dtjax.export import serving, turn_table
from dtjax.export.turn_table import Objects, TurnTable

_SLOTS = re.compile(f"({turn_table.SYSTEM_SLOT}|{turn_table.TOOLS_SLOT})")
_GO_ESCAPES = {"\n": r"\n", '"': r"\"", "\\": r"\\"}


def write_modelfiles(folder: pathlib.Path, target: Target) -> None:
    """Writes the Modelfile of the export in `folder`, and one that leaves out the whole defense.

    Ollama passes no variables to a template, so the undefended side must be a model of its own.

    Raises:
        DtjaxError: The model's chat template does something that no Go template here repeats.
    """
    import transformers  # slow, and only needed here

    builder = target.builder
    exported = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    has_tools = serving.takes_tools(builder)
    task_roles = [role for role, _ in builder.template.messages]
    sides = {
        serving.MODELFILE: (
            True,
            builder.defuser,
            [] if target.trust == TOOLS_POLICY else task_roles,
        ),
        serving.UNDEFENDED_MODELFILE: (False, Defuser(()), []),
    }
    for name, (is_on, defuser, roles) in sides.items():
        write = functools.partial(_write, exported, is_on)
        table = turn_table.read_table(write, has_tools, roles)
        if table is None:
            cure = "pass --layout hermes, which writes tools in a form that it can, or " * has_tools
            raise DtjaxError(
                f"Ollama's templates cannot write the prompts of {target.model.checkpoint.name};"
                f" {cure}export with --format gguf, for llama-server"
            )
        text = _template().render(
            table=table,
            defuser=defuser,
            has_tools=has_tools,
            call_tag=_call_tag(table) if has_tools else "",
            slots={"system": turn_table.SYSTEM_SLOT, "tools": turn_table.TOOLS_SLOT},
            gguf_file=serving.GGUF_FILE,
            context=serving.served_context(target.model.checkpoint.config),
        )
        (folder / name).write_text(text, "utf-8")


def _write(tokenizer: Any, is_on: bool, messages: Objects, tools: Objects) -> str:
    options = {"tokenize": False, "add_generation_prompt": True, SWITCH: is_on}
    return str(tokenizer.apply_chat_template(messages, tools=tools or None, **options))


def _call_tag(table: TurnTable) -> str:
    """Returns what the model writes before a call's JSON, which is all that Ollama looks for."""
    header = table.between[USER, turn_table.END]
    opening = table.between[USER, turn_table.CALL].removeprefix(header)
    return opening.partition("{")[0].strip()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        block_start_string="[%",
        block_end_string="%]",
        variable_start_string="[[",
        variable_end_string="]]",
        comment_start_string="[#",
        comment_end_string="#]",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "go": _go_string,
        "starts_rest": _starts_rest,
        "first_bytes": _first_bytes,
        "json_escape": lambda character: f"\\u{ord(character):04x}",
        "with_slots": _SLOTS.split,
    }
    source = importlib.resources.files("dtjax.export") / "Modelfile.j2"
    return environment.from_string(source.read_text("utf-8"))


def _go_string(text: str) -> str:
    """Returns `text` as a Go string in printable ASCII, since a Modelfile drops some others."""
    characters = [
        _GO_ESCAPES.get(chr(byte), chr(byte) if 32 <= byte < 127 else f"\\x{byte:02x}")
        for byte in text.encode()
    ]
    return f'"{"".join(characters)}"'


def _starts_rest(text: str) -> str:
    """Returns a Go condition: the variable `$rest` starts with `text`."""
    size = len(text.encode())
    return f"(and (ge (len $rest) {size}) (eq (slice $rest 0 {size}) {_go_string(text)}))"


def _first_bytes(groups: Sequence[Group]) -> str:
    return " ".join(map(str, sorted({group.first.encode()[0] for group in groups})))
