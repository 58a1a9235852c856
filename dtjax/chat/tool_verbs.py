"""Guesses from a tool's English name and description whether it only reads."""

import re
from collections.abc import Mapping
from typing import Any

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


def only_reads(tool: Mapping[str, Any], hints: Mapping[str, Any]) -> bool:
    """Returns whether a tool clearly changes nothing. Its MCP `hints` come before any guess."""
    if isinstance(hints.get("readOnlyHint"), bool):
        return bool(hints["readOnlyHint"])
    if hints.get("destructiveHint") is True:
        return False
    return _sounds_like_reading(in_words(tool["name"]), str(tool.get("description") or "").lower())


def is_verb(word: str) -> bool:
    """Returns whether `word` is one of the verbs that tools are usually named with."""
    return bool(re.fullmatch(f"{_READING}|{_ACTING}", word))


def in_words(name: str) -> str:
    """Returns `getWebPage` or `get_web_page` as "get web page"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _sounds_like_reading(name: str, description: str) -> bool:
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
