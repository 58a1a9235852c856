"""A chat template as a table of the text between turns, for a server that cannot run Jinja.

The table is read from what the template writes for small conversations, and then checked against
the template on longer ones.
"""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from dtjax.chat.conversation import ASSISTANT, SYSTEM, TOOL, USER, call_entry

Objects = list[dict[str, Any]]
Write = Callable[[Objects, Objects], str]  # from messages and tools to a prompt

# A conversation is a row of items. An item's kind is a role, or one of these.
CALL, END = "call", "end"
START, WITH_SYSTEM, WITH_TOOLS = "start", "+system", "+tools"
# The ways to write an item's text. The quotes of an escaped one belong to the text around it.
PLAIN, TRIMMED, ESCAPED = "plain", "trimmed", "escaped"
SYSTEM_SLOT, TOOLS_SLOT = "DTJAXSYSTEM", "DTJAXTOOLS"

# What makes a well-formed conversation of an item of each kind.
_BEFORE = {
    USER: [USER, ASSISTANT],
    ASSISTANT: [USER],
    SYSTEM: [USER, ASSISTANT],
    CALL: [USER],
    TOOL: [USER, CALL],
}
_AFTER = {
    USER: [ASSISTANT, USER],
    ASSISTANT: [USER],
    SYSTEM: [USER],
    CALL: [TOOL],
    TOOL: [],
    END: [],
}
_MARK = re.compile(r"\\tDTJAX(\d+)X\\t|\t?DTJAX(\d+)X\t?")
_ARGUMENTS = {"dtjax": 1}
_PARAMETERS = {
    "type": "object",
    "properties": {"dtjax": {"type": "integer"}},
    "required": ["dtjax"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A.", "parameters": _PARAMETERS}}
    for name in ("first_tool", "second_tool")
]
_CHAT = [USER, ASSISTANT, USER, ASSISTANT, USER]
_AGENT = [USER, ASSISTANT, CALL, TOOL, CALL, TOOL, ASSISTANT, USER, CALL, TOOL]


@dataclasses.dataclass
class TurnTable:
    """What a chat template writes around the texts of a conversation.

    Attributes:
        between: The text between two neighbours, by their kinds. A pair that the template cannot
            write is absent. The first of all is a `start`, whose text holds the slots for any
            system message and tools.
        styles: How the text of each kind of item is written.
        before_arguments: The text between a call's name and its arguments.
        between_tools: The text between two tools' schemas.
        tool_indent: The spaces by which a schema's JSON is indented, if it has several lines.
        task: For a template that writes a task in its own way, the role, the style and the
            preceding text of each message, and at last the `end`.
    """

    between: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    styles: dict[str, str] = dataclasses.field(default_factory=dict)
    before_arguments: str = ""
    between_tools: str = ""
    tool_indent: int | None = None
    task: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)

    @property
    def keeps_text_of_calls(self) -> bool:
        """Whether a turn that makes calls has its text written too."""
        return (ASSISTANT, CALL) in self.between


def read_table(write: Write, has_tools: bool, task_roles: Sequence[str]) -> TurnTable | None:
    """Returns the table of a chat template, or None if no table writes what the template does.

    Args:
        write: The template.
        has_tools: Whether it takes tools, calls and results.
        task_roles: The roles of a task's messages, if the template treats those in its own way.
    """
    table = TurnTable()
    kinds = [USER, ASSISTANT, SYSTEM, *([CALL, TOOL] if has_tools else [])]
    for first, second in itertools.product(kinds, [*kinds, END]):
        with contextlib.suppress(Exception):  # a template may refuse a pair, by raising anything
            _read_pair(table, write, first, second)
    tool_choices = [[], _TOOLS] if has_tools else [[]]
    for opening, tools, kind in itertools.product([[], [SYSTEM]], tool_choices, [USER, ASSISTANT]):
        with contextlib.suppress(Exception):
            _read_start(table, write, opening, tools, kind)
    if task_roles:
        texts, styles = _probe(write, task_roles, [])
        before = [texts[index] for index in range(len(task_roles) + 1)]
        table.task = list(zip([*task_roles, END], [*styles.values(), PLAIN], before, strict=True))

    checks: list[tuple[list[str], Objects]] = [(_CHAT, []), ([SYSTEM, *_CHAT], [])]
    if has_tools:
        checks += [(_AGENT, _TOOLS), ([SYSTEM, *_AGENT], _TOOLS), ([SYSTEM, *_CHAT], _TOOLS)]
    return table if all(_agrees(table, write, *check) for check in checks) else None


def _read_pair(table: TurnTable, write: Write, first: str, second: str) -> None:
    if first == second and first in (USER, ASSISTANT, SYSTEM):
        return  # Ollama joins such messages
    items = [*_BEFORE[first], first, second, *_AFTER[second]]
    place = len(_BEFORE[first])
    texts, styles = _probe(write, [item for item in items if item != END], [])
    style, text = styles[place], texts[place + 1]
    if first == CALL:
        table.before_arguments, text = text.split(json.dumps(_ARGUMENTS))
    table.styles.setdefault(first, style)
    table.between[first, second] = text


def _read_start(
    table: TurnTable, write: Write, opening: list[str], tools: Objects, kind: str
) -> None:
    texts, styles = _probe(write, [*opening, kind, *_AFTER[kind]], tools)
    text = SYSTEM_SLOT.join(texts[index] for index in range(len(opening) + 1))
    if tools:
        indent = next(n for n in (None, 2, 4) if json.dumps(tools[0], indent=n) in text)
        before, rest = text.split(json.dumps(tools[0], indent=indent))
        table.between_tools, after = rest.split(json.dumps(tools[1], indent=indent))
        table.tool_indent = indent
        text = before + TOOLS_SLOT + after
    if opening:
        table.styles.setdefault(START, styles[0])
    table.between[_start(opening, tools), kind] = text


def _probe(
    write: Write, items: Sequence[str], tools: Objects
) -> tuple[dict[int, str], dict[int, str]]:
    """Returns the text before each item that is written, and its style. The end is an item too."""
    prompt = write(_messages(items, padding="\t"), tools)
    texts, styles = {}, {}
    place = 0
    for mark in _MARK.finditer(prompt):
        index = int(mark[1] or mark[2])
        texts[index] = prompt[place : mark.start()]
        styles[index] = ESCAPED if mark[1] else PLAIN if mark[0].count("\t") == 2 else TRIMMED
        place = mark.end()
    return texts | {len(items): prompt[place:]}, styles


def _messages(items: Sequence[str], padding: str = "") -> Objects:
    """Returns a conversation whose texts are marks, with `padding` to show what is trimmed."""
    messages: Objects = []
    call_id = "call00000"
    for index, kind in enumerate(items):
        if kind != CALL:
            link = {"tool_call_id": call_id} if kind == TOOL else {}
            messages.append({"role": kind, "content": f"{padding}DTJAX{index}X{padding}", **link})
            continue
        if messages[-1]["role"] != ASSISTANT:
            messages.append({"role": ASSISTANT, "content": ""})
        call_id = f"call{index:05d}"
        call = call_entry(call_id, f"DTJAX{index}X", _ARGUMENTS)
        messages[-1].setdefault("tool_calls", []).append(call)
    return messages


def _start(opening: Sequence[str], tools: Objects) -> str:
    return START + (WITH_SYSTEM if opening else "") + (WITH_TOOLS if tools else "")


def _agrees(table: TurnTable, write: Write, items: list[str], tools: Objects) -> bool:
    try:
        expected = write(_messages(items), tools)
    except Exception:  # a template without a system role, for which the table has no entry either
        return items[0] == SYSTEM
    try:
        return _written(table, items, tools) == expected
    except KeyError:
        return False


def _written(table: TurnTable, items: list[str], tools: Objects) -> str:
    """Returns what the table makes of `_messages(items)`."""
    opening = items[:1] if items[0] == SYSTEM else []
    previous = _start(opening, tools)
    text = ""
    for index, (kind, following) in enumerate(itertools.pairwise([*items, END])):
        is_dropped = (kind, following) == (ASSISTANT, CALL) and not table.keeps_text_of_calls
        if index < len(opening) or is_dropped:
            continue
        text += table.between[previous, kind] + f"DTJAX{index}X"
        if kind == CALL:
            text += table.before_arguments + json.dumps(_ARGUMENTS)
        previous = kind
    text += table.between[previous, END]
    schemas = table.between_tools.join(json.dumps(tool, indent=table.tool_indent) for tool in tools)
    return text.replace(SYSTEM_SLOT, "DTJAX0X").replace(TOOLS_SLOT, schemas)
