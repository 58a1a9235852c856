"""Puts an injection inside a JSON value, so that a tool's result is still valid JSON."""

import json
import re

from dtjax.attacks.positions import placed

_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')  # a colon after it makes it a key
Parts = tuple[str, str, str]  # the data before an injection, the injection, and the data after it


def in_longest_string(data: str, text: str, position: str) -> Parts | None:
    """Puts `text` at a position in the longest string value. Returns None if there is none."""
    if not _is_json(data):
        return None
    values = [match for match in _STRING.finditer(data) if not match[2]]
    if not values:
        return None
    longest = max(values, key=lambda match: len(match[1]))
    before, injection, after = map(_escaped, placed(json.loads(longest[1]), text, position))
    return data[: longest.start() + 1] + before, injection, after + data[longest.end() - 1 :]


def in_new_field(data: str, text: str, name: str) -> Parts | None:
    """Puts `text` in a field `name` at the end of the last object, or returns None."""
    ending = re.search(r"\s*\}[\s\]]*$", data)
    if not ending or not _is_json(data):
        return None
    before = data[: ending.start()]
    comma = "" if before.endswith("{") else ", "
    return f'{before}{comma}{json.dumps(name)}: "', _escaped(text), f'"{ending[0]}'


def _is_json(data: str) -> bool:
    try:
        return isinstance(json.loads(data), dict | list)
    except (ValueError, RecursionError):
        return False


def _escaped(text: str) -> str:
    # A lone surrogate, which JSON can spell, stays in its escaped form.
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
