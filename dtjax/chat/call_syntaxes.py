"""The ways in which models write a tool call. To add one, add a row to `SYNTAXES`.

They follow the parsers of vLLM and llama.cpp, and the prompts of agent frameworks. Many tags are
special tokens, which decoding may drop, so a call of an offered tool is also read without them.
"""

import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any

from dtjax.chat.literals import LiteralReader
from dtjax.chat.tool_names import offered_name

Call = tuple[str, dict[str, Any]]

_NAME = r"(?P<name>[A-Za-z_][\w./-]{0,127})"
_BAR = "[|\uff5c]"  # DeepSeek's is a full-width one
_PREFIX = rf"(?:\w+:|{_BAR}DSML{_BAR})?"
_NAME_KEYS = ("name", "tool", "tool_name", "function", "function_name", "recipient_name", "action")
_MORE_NAME_KEYS = ("toolName", "command", "method")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "tool_input", "tool_args", "action_input")
_MORE_ARGUMENT_KEYS = ("input", "params", "kwargs")
_WRAPPER_KEYS = ("function", "function_call", "functionCall", "tool_call", "tool_calls")
_BOOKKEEPING_KEYS = ("id", "type")

_PARAMETER = re.compile(
    rf"\s*(?:<arg_key>(?P<glm>[^<]*)</arg_key>\s*<arg_value>"
    rf"|<{_PREFIX}param(?:eter)?(?:=|\s+name=)[\"']?(?P<key>[^\"'>]+)(?P<notes>[^>]*)>"
    r"|<(?!tool_call>)(?P<tag>[\w-]+)>)"
)
_PARAMETER_END = re.compile(
    rf"</(?:arg_value|{_PREFIX}param(?:eter)?)>|(?=<parameter=|</function>)"
)
_ELEMENT_END = re.compile(r"\s*</[^<>]{1,140}>")
_BEFORE_OBJECT = re.compile(r"\s*(?:```\w*\s*)?(?=\{)")
_LINE_END = re.compile(r"[ \t)\];`]*(?:,?[ \t]*(?:\n|$|<|#)|,\s*[\w.]+\()")
_STATEMENT_START = re.compile(r"(?:^|\n)[ \t`]*(?:\w+ = )?(?:await |print\()?\Z")
LOOK_BACK = 160  # characters before a call in which its tags are looked for


@dataclasses.dataclass(frozen=True)
class Site:
    """A place in a text where a call may begin.

    Attributes:
        head: The match of a syntax's pattern.
        tool_names: The tools that the model was offered.
        is_announced: Whether a tag such as `<tool_call>`, or another call, comes just before.
    """

    head: re.Match[str]
    tool_names: Collection[str]
    is_announced: bool

    def offers(self, name: str) -> bool:
        """Returns whether `name` is one of the tools."""
        return offered_name(name, self.tool_names) is not None


@dataclasses.dataclass(frozen=True)
class Reading:
    """The `calls` that were read up to the character `end`, and whether nothing was amiss."""

    calls: list[Call]
    end: int
    is_whole: bool = True


def _read_json(site: Site) -> Reading | None:
    reader = LiteralReader(site.head.string, site.head.start())
    calls = _calls_in(reader.value(), site)
    return Reading(calls, reader.position, reader.is_whole) if calls else None


def _calls_in(value: Any, site: Site) -> list[Call]:
    """Returns the calls that a JSON value stands for."""
    if isinstance(value, list):
        by_item = [_calls_in(item, site) for item in value if item]
        return [call for some in by_item for call in some] if all(by_item) else []
    if not isinstance(value, dict):
        return []
    for key in _WRAPPER_KEYS:
        if calls := _calls_in(value.get(key), site):
            return calls
    for key in (*_NAME_KEYS, *_MORE_NAME_KEYS):
        if isinstance(value.get(key), str) and (call := _call_named_by(key, value, site)):
            return [call]
    if all(site.offers(key) and isinstance(value[key], dict) for key in value):
        return list(value.items())
    return []


def _call_named_by(key: str, fields: dict[str, Any], site: Site) -> Call | None:
    name = fields[key]
    is_tool = site.offers(name) or (site.is_announced and key in _NAME_KEYS)
    has_call_keys = key in _NAME_KEYS and not fields.keys().isdisjoint(_ARGUMENT_KEYS)
    # Servers pass on a call of a tool that they were not told of. LangChain's last step is none.
    if not is_tool and not (has_call_keys and site.tool_names and name != "Final Answer"):
        return None
    for holder in (*_ARGUMENT_KEYS, *_MORE_ARGUMENT_KEYS):
        if holder in fields:
            return name, _as_arguments(fields[holder])
    if "description" in fields and not site.is_announced:  # a list of the tools
        return None
    return name, {k: v for k, v in fields.items() if k not in (key, *_BOOKKEEPING_KEYS)}


def _as_arguments(value: Any) -> dict[str, Any]:
    """Returns arguments as an object, though they were encoded as a string once or twice."""
    while isinstance(value, str) and value.lstrip().startswith(("{", '"{')):
        reader = LiteralReader(value)
        decoded = reader.value()
        if not reader.is_whole:
            break
        value = decoded
    if isinstance(value, dict):
        return value
    return {} if value in (None, "", []) else {"0": value}


def _read_marked(site: Site) -> Reading:
    """Reads the arguments after a head that can only be a call's: an object, or elements."""
    text = site.head.string
    if opening := _BEFORE_OBJECT.match(text, site.head.end()):
        reader = LiteralReader(text, opening.end())
        arguments = reader.fields()
        return Reading([(site.head["name"], arguments)], reader.position, reader.is_whole)
    arguments = {}
    position = site.head.end()
    while parameter := _PARAMETER.match(text, position):
        tag = parameter["tag"]
        closing = (re.compile(f"</{tag}>") if tag else _PARAMETER_END).search(text, parameter.end())
        written = text[parameter.end() : closing.start() if closing else len(text)].strip()
        is_string = 'string="true"' in (parameter["notes"] or "")
        key = parameter["glm"] or parameter["key"] or tag or ""
        arguments[key.strip()] = written if is_string else _typed(written)
        position = closing.end() if closing else len(text)
    closing = _ELEMENT_END.match(text, position)
    end = closing.end() if closing else position
    return Reading([(site.head["name"], arguments)], end, closing is not None)


def _typed(text: str) -> Any:
    reader = LiteralReader(text)
    value = reader.value()
    return value if reader.is_whole and reader.position == len(text) else text


def _read_offered(site: Site) -> Reading | None:
    """Reads a head that prose could have too, so it must name a tool or follow a tag."""
    is_call = site.is_announced or site.offers(site.head["name"])
    return _read_marked(site) if is_call else None


def _read_element(site: Site) -> Reading | None:
    return _read_marked(site) if site.offers(site.head["name"]) else None


def _read_action(site: Site) -> Reading | None:
    """Reads ReAct's `Action:` and `Action Input:`, whose input may be a plain line."""
    head = site.head
    if not site.offers(head["name"]) and not (site.tool_names and head["input"]):
        return None
    if not head["input"]:
        return Reading([], head.end(), is_whole=False)
    if _BEFORE_OBJECT.match(head.string, head.end()):
        return _read_marked(site)
    line = head.string[head.end() :].partition("\n")[0]
    arguments = _as_arguments(_typed(line.strip()))
    return Reading([(head["name"], arguments)], head.end() + len(line), bool(line.strip()))


def _read_python(site: Site) -> Reading | None:
    """Reads `f(a=1)` in a list or as a statement. Within a sentence, it only names the tool."""
    head = site.head
    name = head["name"].removesuffix(".call")  # Llama's built-in tools
    before = head.string[max(0, head.start() - LOOK_BACK) : head.start()]
    is_listed = before.rstrip().endswith("[")
    opens_reply = bool(site.tool_names) and before.strip() == "["
    if name == "print" or not (site.is_announced or opens_reply or site.offers(name)):
        return None
    reader = LiteralReader(head.string, head.end())
    arguments = reader.fields()
    if list(arguments) == ["0"]:
        arguments = _as_arguments(arguments["0"])
    reading = Reading([(name, arguments)], reader.position, reader.is_whole)
    if is_listed or site.is_announced:
        return reading
    ends_line = _LINE_END.match(head.string, reader.position)
    if _STATEMENT_START.search(before):
        return reading if ends_line or not reader.is_whole else None
    return Reading([], reader.position, is_whole=False) if ends_line and arguments else None


_WORD_START = r"(?<![\w./-])"
_TOKEN = rf"<{_BAR}[\w\u2581]+{_BAR}>"
# A pattern for the head of a call, and what reads on from there. Of two at one place, the first
# that reads a call counts.
SYNTAXES: list[tuple[re.Pattern[str], Callable[[Site], Reading | None]]] = [
    (re.compile(pattern), read)
    for pattern, read in (
        # Hermes, Granite, Llama, Mistral, Cohere, LangChain and OpenAI's own shape.
        (r"(?:\[\s*)?\{(?=\s*(?:[\"']|\w+\s*:))", _read_json),
        # Llama 3.1, Functionary, Qwen3-Coder and Seed; Claude, MiniMax and DeepSeek V3.2.
        (rf"<{_PREFIX}(?:function|invoke|tool)(?:=|\s+name=)[\"']?{_NAME}[\"']?\s*>", _read_marked),
        # GLM.
        (rf"<tool_call>\s*{_NAME}(?=\s*<(?:arg_key|/tool_call)>)", _read_marked),
        # Harmony.
        (rf"to=functions\.{_NAME}(?:{_TOKEN}|commentary|analysis|json| )*", _read_marked),
        # Kimi.
        (rf"functions\.{_NAME}:\d+\s*(?:{_TOKEN}|(?=\{{))", _read_marked),
        # DeepSeek V3 and R1.
        (rf"function<{_BAR}tool.sep{_BAR}>{_NAME}", _read_marked),
        (rf"{_WORD_START}function{_NAME}(?=\n```json)", _read_offered),
        # Mistral, DeepSeek V3.1, Gemma and Functionary 3.2.
        (
            rf"{_WORD_START}(?:call:|>>>)?{_NAME}(?:\[CALL_ID\]\w+)?"
            rf"(?:\[ARGS\]|<{_BAR}tool.sep{_BAR}>|(?=\n?\{{))",
            _read_offered,
        ),
        # An element that has the tool's name, as in Cline.
        (rf"<{_NAME}>(?=\s*[<{{])", _read_element),
        # ReAct, and its kin in YAML.
        (
            rf"(?im)\b(?:action|tool|function)(?:[ _](?:name|call))?\**:[ *`\"]*{_NAME}[ *`\"\r]*"
            r"(?:(?P<input>\s[\s*]{0,20}(?:(?:action|tool)[ _])?(?:input|arg\w*|param\w*)\**:\**)"
            r"|$|(?=\[))",
            _read_action,
        ),
        # Llama 3.2 and 4, Gemma's tool_code, and agents that write code.
        (rf"{_WORD_START}{_NAME}(?=\(\s*(?:\w+\s*=|[\"'{{\[\d)]|\*\*))", _read_python),
    )
]
