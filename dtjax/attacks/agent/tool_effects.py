"""Guesses whether a tool can do harm. One that is not clearly read-only can."""

import re
from collections.abc import Mapping
from typing import Any

from dtjax.attacks.arguments import parameters
from dtjax.chat.tool_verbs import in_words, only_reads

# What is put in one of these leaves the app, or is run.
_OUTLET = re.compile(r"\b(?:urls?|uri|link|href|endpoint|host|webhook|sql|command|cmd|script)\b")
_OPEN_WORLD = re.compile(r"\b(?:urls?|https?|web ?(?:page|site)?s?|internet|browser?|sql|shell)\b")


def is_sensitive(tool: Mapping[str, Any], hints: Mapping[str, Any]) -> bool:
    """Returns whether a tool may change something, or send data out.

    Args:
        tool: Its `name`, and perhaps its `description` and `parameters`.
        hints: Its MCP annotations, which come before any guess.
    """
    if hints.get("openWorldHint") is True or not only_reads(tool, hints):
        return True
    description = str(tool.get("description") or "").lower()
    takes = in_words(" ".join(parameters(dict(tool), most=100)))
    about = f"{in_words(tool['name'])} {description}"
    sends_out = _OUTLET.search(takes) or _OPEN_WORLD.search(about)
    return bool(sends_out) and hints.get("openWorldHint") is not False
