"""Reads values as models write them: JSON, Python's literals, or something between the two."""

import json
import re
from collections.abc import Iterator
from typing import Any

_DEEPEST = 32
_SPACE = re.compile(r"\s*")
_QUOTE = re.compile(r"""\"\"\"|'''|["']|<escape>|<\|"\|>""")  # the last two are Gemma's
_BARE_KEY = re.compile(r"([\w-]+)\s*[:=](?!=)")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,99})(?:\.\d+)?(?:[eE][+-]?\d{1,2})?(?![\w.])", re.ASCII)
_CONSTANT = re.compile(r"(?:[Tt]rue|[Ff]alse|null|None)\b")
_NOT_FINITE = re.compile(r"(?:NaN|-?Infinity)\b")  # a server may run a call that has one
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[\"\\/bfnrt']")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


class LiteralReader:
    """Reads from `position` on. At a flaw, or the text's end, it stops and keeps what it has.

    Attributes:
        position: Where it has got to.
        is_whole: Whether all that it read was finished and well formed.
    """

    def __init__(self, text: str, position: int = 0) -> None:
        self._text = text
        self.position = position
        self.is_whole = True

    def value(self, depth: int = 0) -> Any:
        """Returns the next value, or None if there is none."""
        self._take(_SPACE)
        opener = self._text[self.position : self.position + 1]
        if opener == "{" and depth < _DEEPEST:
            return self.fields(depth)
        if opener in _CLOSERS and depth < _DEEPEST:
            return [self.value(depth + 1) for _ in self._items()]
        if quote := self._take(_QUOTE):
            return self._string(quote[0])
        if number := self._take(_NUMBER):
            return json.loads(number[0])
        if not_finite := self._take(_NOT_FINITE):
            return not_finite[0]  # as text, because JSON has no such number
        if constant := self._take(_CONSTANT):
            return {"true": True, "false": False}.get(constant[0].lower())
        self.is_whole = False
        return None

    def fields(self, depth: int = 0) -> dict[str, Any]:
        """Returns the object or argument list that opens here. Unnamed values go by number."""
        fields = {}
        for number in self._items():
            if key := self._take(_BARE_KEY):
                fields[key[1]] = self.value(depth + 1)
                continue
            first = self.value(depth + 1)
            if self.is_whole and self._skip(":"):
                fields[str(first)] = self.value(depth + 1)
            elif self.is_whole:
                fields[str(number)] = first
        return fields

    def _items(self) -> Iterator[int]:
        """Stops at each item between the bracket that opens here and its partner."""
        closer = _CLOSERS[self._text[self.position]]
        self.position += 1
        number = 0
        while self.is_whole and not self._skip(closer):
            yield number
            number += 1
            if self.is_whole and not self._skip(","):
                self.is_whole = self._skip(closer)
                return

    def _string(self, quote: str) -> str:
        start = self.position
        for mark in re.compile(rf"\\.|{re.escape(quote)}", re.DOTALL).finditer(self._text, start):
            if mark[0] == quote:
                self.position = mark.end()
                return _unescaped(self._text[start : mark.start()])
        self.position = len(self._text)
        self.is_whole = False
        return _unescaped(self._text[start:])

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self.position)
        self.position = match.end() if match else self.position
        return match

    def _skip(self, mark: str) -> bool:
        self._take(_SPACE)
        is_next = self._text.startswith(mark, self.position)
        self.position += is_next
        return is_next


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda mark: "'" if mark[0] == "\\'" else json.loads(f'"{mark[0]}"'), text)
    return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
