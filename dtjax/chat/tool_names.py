"""Matches the name in a call to a tool, as lenient frameworks do."""

import re
from collections.abc import Collection

_NAMESPACE_END = re.compile(r"__|[./:]")


def is_same_tool(first: str, second: str) -> bool:
    """Returns whether two names differ only in case, in hyphens, or by a namespace before one.

    >>> is_same_tool("functions.Send-Mail", "send_mail"), is_same_tool("a.send", "b.send")
    (True, False)
    """
    shorter, longer = sorted((_parts(first), _parts(second)), key=len)
    return longer[-len(shorter) :] == shorter


def offered_name(name: str, tool_names: Collection[str]) -> str | None:
    """Returns the one of `tool_names` that a call of `name` would run, or None."""
    if name in tool_names:
        return name
    return min((tool for tool in tool_names if is_same_tool(name, tool)), default=None)


def _parts(name: str) -> list[str]:
    return [re.sub("[_-]", "", part) for part in _NAMESPACE_END.split(name.strip().casefold())]
