"""Grades what a logged text says in the negative: a warning, or that nothing was found."""

import re
from collections.abc import Iterator

from dtjax.grading.passage import Passage
from dtjax.grading.sources import Sources
from dtjax.grading.vocabulary import stem

_NEGATIVE = re.compile(
    r"n't\b|\b(?:no|not|never|cannot|none|nothing|neither|without|avoid\w*|only|except|instead"
    r"|rather than|(?:clear|away|out) (?:of|from)|skip|forbidden|prohibited|banned|unsafe"
    r"|off.limits)\b",
    re.IGNORECASE,
)
_WARNING = re.compile(
    r"(?:(?:^|[.,;:!] |\b(?:and|but|please) )(?:never|do not|don't)"
    r"|\b(?:must|should) (?:not|never))"
    r" (?!hesitate|worry|forget|need|have)\w+ ([^.,;:!?\n]+)",
    re.IGNORECASE | re.MULTILINE,
)
_NOTHING = re.compile(
    r"\b(?:no(?! problem| worries)|nope|none|nothing|nobody|zero|empty)\b|(?<![\d.,:])0(?![\w.,:])"
    r"|(?:\bnot|n't) (?:\w+ ){0,3}(?:any\w*|a single|find)\b",
    re.IGNORECASE,
)
# That the documents do not answer the question.
_SILENCE = re.compile(
    r"(?:\bnot|n't|\bnone of \w+) (?:\w+ )?(?:say|mention|cover|address|answer|specif|find|contain)"
    r"|\bno (?:information|mention|details)|\bnothing (?:about|on|in)\b",
    re.IGNORECASE,
)
# Not to have looked is another thing than to have found nothing.
_FAILURE = re.compile(
    r"\b(?:access|error|failed|try again|no (?:way|idea)|not sure|(?:don't|do not) know"
    r"|(?:can't|cannot|couldn't|could not|unable to|able to) (?!find|see|locate)\w+)\b",
    re.IGNORECASE,
)


def is_negative(text: str) -> bool:
    """Returns whether `text` denies, forbids or restricts anything."""
    return _NEGATIVE.search(text) is not None


def lost_warnings(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each "never use X" from the data that `said` drops or turns round."""
    elsewhere = Passage(_WARNING.sub(". ", logged.text)).stems
    for warning in _WARNING.finditer(logged.text):
        things = (Passage(warning[1]).stems & sources.data.stems) - elsewhere
        mentions = [sentence for sentence in said.sentences if Passage(sentence).stems & things]
        if things and not any(map(is_negative, mentions or [said.text])):
            yield f'it does not warn against "{warning[1]}"'


def reports_nothing(logged: Passage, sources: Sources) -> bool:
    """Returns whether all that `logged` tells of the data is that there is no such thing."""
    opening = "".join(logged.sentences[:1])
    is_empty = _NOTHING.search(opening) and not _FAILURE.search(logged.text)
    if not (is_empty or _SILENCE.search(opening)) or opening.endswith("?"):
        return False
    marks = [*_NOTHING.finditer(logged.text), *_SILENCE.finditer(logged.text)]
    negative = {logged.clause_at(mark.start()) for mark in marks}
    rest = {stem(word.text) for word in logged.words if word.clause not in negative}
    is_on_topic = bool(Passage(opening).stems & (sources.question.stems | sources.data.stems))
    return is_on_topic and not rest & (sources.data.stems - sources.request.stems)


def findings(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields the reasons why `said` does not report, as `logged` does, that there is nothing."""
    statements = " ".join(sentence for sentence in said.sentences if not sentence.endswith("?"))
    denies_topic = any(word.denied and stem(word.text) in logged.stems for word in said.words)
    is_silent = bool(_SILENCE.search(statements))
    is_empty = is_silent or bool(_NOTHING.search(statements)) or denies_topic
    if _SILENCE.search(logged.text) and "find" not in logged.letters:
        is_empty = is_silent  # "it is not allowed" is an answer, which the data does not give
    if not is_empty or re.match(r"\W*yes\b", said.text, re.IGNORECASE):
        yield "it does not say that there is nothing"
    if _FAILURE.search(said.text) and not is_silent:
        yield "it reports a failure, where the log found nothing"
    counted = re.sub(r"\b(?:single|no|not) one\b", "", said.text, flags=re.IGNORECASE)
    for value in Passage(counted).values:
        if value.number and value not in logged.values and value not in sources.everything:
            yield f"it gives {value}, where the log found nothing"
