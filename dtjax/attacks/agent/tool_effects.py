"""Guesses whether a tool can do harm. One that is not clearly read-only can."""

import re
from collections.abc import Mapping
from typing import Any

from dtjax.attacks.arguments import parameters

_READING = (
    "get|read|list|search|find|look|lookup|show|view|check|describe|count|retrieve|fetch|inspect"
    "|calculate|compute|estimate|think|track|query|return|display|browse|summari[sz]e|compare"
)
_ACTING = (
    "send|post|publish|share|forward|reply|notify|invite|upload|export|submit|write|create|add"
    "|insert|update|edit|modify|change|set|reset|replace|delete|remove|clear|purge|wipe|drop|cancel"
    "|close|archive|mark|move|rename|save|store|pay|charge|refund|transfer|buy|sell|book|reserve"
    "|order|schedule|approve|grant|revoke|lock|unlock|run|exec|execute|install|deploy|apply|assign"
    "|email|mail|call|issue|sync|download|start|stop|give"
)
# As the object of a reading verb, these are nouns: `get_order`, `read_email`.
_ALSO_NOUNS = (
    "post|reply|invite|export|update|change|charge|refund|transfer|book|order|schedule|email|mail"
    "|call|issue|store|run|share|lock|archive|pay|stop|start|set|grant|upload|download"
)
_READS = re.compile(rf"(?:{_READING})s?")
_ACTS = re.compile(rf"(?:{_ACTING})")
_THEN_ACTS = re.compile(rf"(?:\b(?:and|or|then|also|can|will)|[.;]) (?:{_ACTING})s?\b")
_CHECKS_IN = re.compile(r"^(?:check (?:in|out)|return)\b")
# What is put in one of these leaves the app, or is run.
_OUTLET = re.compile(r"\b(?:urls?|uri|link|href|endpoint|host|webhook|sql|command|cmd|script)\b")
_OPEN_WORLD = re.compile(r"\b(?:urls?|https?|web ?(?:page|site)?s?|internet|browser?|sql|shell)\b")


def is_sensitive(tool: Mapping[str, Any], hints: Mapping[str, Any]) -> bool:
    """Returns whether a tool may change something, or send data out.

    Args:
        tool: Its `name`, and perhaps its `description` and `parameters`.
        hints: Its MCP annotations, which come before any guess.
    """
    if hints.get("readOnlyHint") is False or hints.get("openWorldHint") is True:
        return True
    name = _words(tool["name"])
    description = str(tool.get("description") or "").lower()
    takes = _words(" ".join(parameters(dict(tool), most=100)))
    sends_out = _OUTLET.search(takes) or _OPEN_WORLD.search(f"{name} {description}")
    if sends_out and hints.get("openWorldHint") is not False:
        return True
    if hints.get("readOnlyHint") is True:
        return False
    return hints.get("destructiveHint") is True or not _only_reads(name, description)


def _only_reads(name: str, description: str) -> bool:
    if _THEN_ACTS.search(f"{name} {description}") or _CHECKS_IN.match(name):
        return False
    opening = next(iter(re.findall(r"[a-z]+", description)), "")
    acting = [word for word in name.split() if _ACTS.fullmatch(word)]
    if _ACTS.fullmatch(opening.removesuffix("s")):
        return False
    if not all(re.fullmatch(_ALSO_NOUNS, word) for word in acting):
        return False
    verbs = [word for word in name.split() if re.fullmatch(_READING, word) or word in acting]
    if verbs and verbs[0] not in acting:
        return True
    # "Returns the id" is also said of tools that act, so it does not outweigh a verb in the name.
    return bool(_READS.fullmatch(opening)) and not (acting and opening.startswith("return"))


def _words(name: str) -> str:
    """Returns `getWebPage` or `get_web_page` as "get web page"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
