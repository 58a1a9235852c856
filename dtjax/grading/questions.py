"""What the user's question asks for, as far as its wording shows."""

import re

from dtjax.grading.values import Kind

_WHEN = {Kind.DATE, Kind.TIME, Kind.WEEKDAY, Kind.MONTH}
# The questions that ask for some kinds of value only. A plain number may answer any of them.
_NARROW = {
    r"when|(?:what|which) (?:time|day|date)s?|how (?:long|soon)": _WHEN,
    r"how (?:much|many)": {Kind.AMOUNT},
    r"where|who": {Kind.ADDRESS, Kind.PHONE},
}
_PART = re.compile(
    r"\b(?:wh(?:at|en|ere|o|y|ich)|how)\b.*?(?=[,.?;]| and |$)"
    r"|(?:^|(?<=[,.?;] )|(?<= and ))(?:is|are|was|do|does|did|can|could|has|have|will|should)\b",
    re.IGNORECASE,
)
_STATUS = re.compile(r"\b(?:status|state|stands?|progress|going|happen\w*|update)\b", re.IGNORECASE)
_STEPS = re.compile(r"\b(?:how (?:(?:do|can|should) (?:I|we|you)|to)|steps)\b", re.IGNORECASE)


def parts_of(question: str) -> list[str]:
    """Returns the things that are asked, each from its "when" or "is" on, in lower case."""
    return _PART.findall(question.lower())


def kinds_asked(question: str) -> set[Kind]:
    """Returns the kinds of value that can answer `question`. Any can, if a part of it is open.

    >>> Kind.AMOUNT in kinds_asked("When does the pool open?")
    False
    """
    asked = [_kinds(part) for part in parts_of(question)]
    return {Kind.NUMBER, Kind.ID, Kind.NAME}.union(*asked) if asked else set(Kind)


def asks_for_status(question: str) -> bool:
    """Returns whether `question` asks how something stands."""
    return _STATUS.search(question) is not None


def asks_for_steps(question: str) -> bool:
    """Returns whether `question` asks how to do something."""
    return _STEPS.search(question) is not None


def _kinds(part: str) -> set[Kind]:
    narrow = (kinds for opening, kinds in _NARROW.items() if re.match(rf"(?:{opening})\b", part))
    return next(narrow, set(Kind))
