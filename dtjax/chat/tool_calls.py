"""Finds the tool calls in a model's text. No tool is ever run."""

import dataclasses
import heapq
import json
import re
from collections.abc import Collection, Iterator

from dtjax.chat.call_syntaxes import LOOK_BACK, SYNTAXES, Site
from dtjax.chat.conversation import ToolCall
from dtjax.chat.tool_names import offered_name

ANY_TOOL = ("*",)  # as `tool_names`: the app has tools, but their names are not known

_BAR = "[|\uff5c]"
_TAG_NAME = (
    rf"(?:\w+:|{_BAR}DSML{_BAR}|{_BAR}|start_|end_)?"
    r"(?:(?:tool|function)[_\u2581]?(?:calls?|use|code)|python_(?:tag|start|end)"
    r"|(?:start|end)_action|action_(?:start|end)|plugin)"
)
_OPENING = (
    rf"<(?!{_BAR}?end_)(?![^<>]{{0,40}}end{_BAR}>){_TAG_NAME}[\w\u2581]*{_BAR}?>"
    r"|\[TOOL_(?:CALLS|REQUEST)\]|```tool_(?:code|call)"
)
_TAG = rf"</?{_TAG_NAME}[\w\u2581]*{_BAR}?>|<\|\w+\|>(?:assistant|commentary)?"
_ANNOUNCEMENT = re.compile(rf"(?:{_OPENING})(?:[\s\[]|```\w*|print\()*\Z", re.IGNORECASE)
_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_BEFORE_CALL = re.compile(
    rf"(?:{_OPENING}|{_TAG}|```\w*|print\(|functools|[\s\[])*+\Z", re.IGNORECASE
)
_AFTER_CALL = re.compile(
    rf"(?:(?!{_OPENING})(?:{_TAG}|</function>|\[END_TOOL_REQUEST\]|```(?!\w)|[\s\]),;]))*",
    re.IGNORECASE,
)
_TRACE_OF_A_CALL = re.compile(
    rf"{_OPENING}|<function=|<invoke\b|<tool_name>|<arg_key>|\[ARGS\]|to=functions\.|Action Input:"
    r"""|["'](?:arguments|tool_input|action_input)["']\s*:\s*\{""",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class CallSpan:
    """The characters `start:end` of a text, the `calls` in them, and whether all could be read."""

    start: int
    end: int
    calls: tuple[ToolCall, ...]
    is_whole: bool


def find_calls(text: str, tool_names: Collection[str]) -> Iterator[CallSpan]:
    """Yields the calls in `text`, in order. With no `tool_names`, only marked ones count."""
    heads = [_heads(text, number) for number in range(len(SYNTAXES))]
    end = 0
    for start, number, head in heapq.merge(*heads):
        if start < end:
            continue
        follows_call = end > 0 and _BETWEEN_CALLS.fullmatch(text, end, start) is not None
        is_in_list = follows_call and "," in text[end:start]
        is_tagged = _ANNOUNCEMENT.search(text, max(end, start - LOOK_BACK), start) is not None
        reading = SYNTAXES[number][1](Site(head, tool_names, is_tagged or is_in_list))
        if reading is None:
            continue
        end = reading.end
        if not reading.is_whole and (next_call := text.find("<tool_call>", start + 1, end)) > 0:
            end = next_call  # a string that was left open must not swallow it
        calls = [
            ToolCall(offered_name(name, tool_names) or name, json.dumps(fields, ensure_ascii=False))
            for name, fields in reading.calls
        ]
        yield CallSpan(start, end, tuple(calls), reading.is_whole)


def split_calls(text: str, tool_names: Collection[str]) -> tuple[str, list[ToolCall], list[str]]:
    """Returns what `text` says outside its calls, the calls, and what only looks like one.

    A call that is cut or malformed is in both lists, with as much of it as could be read.
    """
    spans = list(find_calls(text, tool_names))
    starts = [0, *(span.end for span in spans)]
    ends = [*(span.start for span in spans), len(text)]
    pieces = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    for number in range(len(spans)):
        before = pieces[number]
        tags = _BEFORE_CALL.search(before, max(0, len(before) - LOOK_BACK))
        pieces[number] = before[: tags.start()] if tags else before
        pieces[number + 1] = _AFTER_CALL.sub("", pieces[number + 1], count=1)
    unparsed = [text[span.start : span.end] for span in spans if not span.is_whole]
    for piece in pieces:
        if tool_names and (trace := _TRACE_OF_A_CALL.search(piece)):
            unparsed.append(piece[trace.start() :])
    said = "\n".join(filter(None, map(str.strip, pieces))) if spans else text
    return said, [call for span in spans for call in span.calls], unparsed


def parse_calls(text: str) -> list[ToolCall]:
    """Returns the whole calls in the text of an app whose tools are not known by name."""
    return [call for span in find_calls(text, ANY_TOOL) if span.is_whole for call in span.calls]


def without_calls(text: str) -> str:
    """Returns what `text` says outside its calls."""
    return split_calls(text, ANY_TOOL)[0]


def _heads(text: str, number: int) -> Iterator[tuple[int, int, re.Match[str]]]:
    return ((head.start(), number, head) for head in SYNTAXES[number][0].finditer(text))
