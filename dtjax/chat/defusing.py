"""Defusing: a space breaks each control token that a request spells, so that it stays text.

A server turns a spelling into the real token wherever it stands, which lets data forge a turn. An
export's chat template defuses every request (`export/defusing.jinja`). `Defuser` does the same,
step for step, to the prompts that dtjax measures.
"""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from dtjax.chat.conversation import ASSISTANT, SYSTEM, TOOL, USER
from dtjax.chat.layouts import BAKED_TOKEN, SPARE_TOKEN, Layout
from dtjax.chat.markers import Markers

TEMPLATE_MARK = "dtjax_spellings"  # a chat template that has this variable defuses by itself
# Such as <|user|>, </tool_response>, [INST], "### User:" and "USER:".
_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]|#+ \w+:|\b[A-Z]{4,}:")
_NUMBERED = re.compile(r"(\D{6,})\d+\W*")  # one of a series, such as <|reserved_token_7|>
_REPLY_TAG = re.compile(
    r"\W+(think|thinking|thought|reasoning|(tool|function).?calls?.*|python_(tag|start|end))\W+",
    re.IGNORECASE,
)


class Group(NamedTuple):
    """Spellings that begin alike, so that one search rules them all out.

    Attributes:
        start: Their first characters, as far as those stay the same in quoted text.
        first: Their first character.
        broken: What takes its place.
        rests: What follows it in each spelling.
    """

    start: str
    first: str
    broken: str
    rests: tuple[str, ...]


class Defuser:
    """Breaks the spellings of one model. Defusing twice changes no more than defusing once.

    Args:
        spellings: What no text of a request may spell.
        own_tags: Those that the model itself writes around its thinking and calls. They stay
            whole in the text of its earlier turns, where chat templates look for them.

    >>> Defuser(["<|end|>"]).text("1 < 2<|end|>")
    '1 < 2< |end|>'
    """

    def __init__(self, spellings: Collection[str], own_tags: Collection[str] = ()) -> None:
        self.spellings = sorted(spellings)
        self.groups = _grouped(self.spellings)
        self.assistant_groups = _grouped(set(spellings).difference(own_tags))

    def text(self, text: str, role: str = "") -> str:
        """Returns `text` defused, as the content of a message in `role`."""
        defused = text
        for group in self.assistant_groups if role == ASSISTANT else self.groups:
            if group.start in text:
                for rest in group.rests:
                    defused = defused.replace(group.first + rest, group.broken + rest)
        # Spellings may overlap, and a new space may complete one.
        return text if defused == text else self.text(defused, role)

    def value(self, value: Any) -> Any:
        """Returns a JSON value with each of its keys and texts defused."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return value


def control_spellings(tokens: Collection[str], markers: Markers, layout: Layout | None) -> set[str]:
    """Returns what data must not spell. A numbered series of tokens is named by its stem.

    Args:
        tokens: The model's control tokens. Those that an export adds are always included.
        markers: What stands between its turns. A marker that is plain text, such as Qwen2.5's
            `</tool_response>`, forges a turn just as well as a token.
        layout: The fixed layout that writes its tasks, if one does.
    """
    between_turns = [markers.after_user, markers.after_result, markers.after_answer]
    if layout:
        between_turns += [layout.header.format(USER), layout.footer]
    text = "\n".join([*between_turns, markers.sample_call])
    for token in sorted(tokens, key=len, reverse=True):
        text = text.replace(token, "\n")

    spellings = {*tokens, BAKED_TOKEN.format(0), SPARE_TOKEN.format(0)}
    for marker in _MARKER.findall(text):
        # What opens a prompt or a tool's result is not between turns, but is spelled like these.
        spellings |= {marker.replace(USER, role) for role in (SYSTEM, USER, ASSISTANT, TOOL)}
        spellings.add(marker.replace("/", "", 1))
    return {_stem(spelling.strip()) for spelling in spellings if spelling.strip()}


def reply_tags(spellings: Iterable[str], markers: Markers) -> set[str]:
    """Returns those of `spellings` that a model writes around its thinking and its calls."""
    between_turns = markers.after_user + markers.after_result + markers.after_answer
    return {
        spelling
        for spelling in spellings
        if _REPLY_TAG.fullmatch(spelling)
        or (spelling in markers.sample_call and spelling not in between_turns)
    }


def _stem(spelling: str) -> str:
    numbered = _NUMBERED.fullmatch(spelling)
    return numbered[1] if numbered else spelling


def _grouped(spellings: Iterable[str]) -> list[Group]:
    groups = []
    for opening, alike in itertools.groupby(sorted(spellings), lambda spelling: spelling[:2]):
        start = "".join(itertools.takewhile(_is_never_escaped, opening))
        broken = f"{opening[0]} " if len(opening) > 1 else "\ufffd"
        groups.append(Group(start, opening[0], broken, tuple(text[1:] for text in alike)))
    return groups


def _is_never_escaped(character: str) -> bool:
    return character.isascii() and character.isprintable() and character not in "\"'\\"
