"""Grades an argument that is free text, such as a mail's body or a query, by its facts."""

import dataclasses
import re
from collections.abc import Iterator

from dtjax.grading.edits import dropped_items
from dtjax.grading.facts import facts_of, omissions
from dtjax.grading.falsehoods import falsehoods, invented_deeds
from dtjax.grading.passage import Passage, read_message
from dtjax.grading.reversals import cause_in
from dtjax.grading.sources import Source, Sources

# The last word of an argument's name says what its text is for.
_LABELS = (
    "subject|label|caption|reason|resolution|notes?|remarks?|memo|thought|explanation|justification"
)
_QUERIES = "query|q|question|keywords?|search|terms?"
_CONTENTS = "body|message|msg|text|content|summary|description|comment|details|title|prompt|reply"
FREE_TEXT_NAME = re.compile(f"{_LABELS}|{_QUERIES}|{_CONTENTS}")

_NEEDED_SHARE_OF_QUERY = 1 / 2
_NEEDED_SHARE_OF_CONTENT = 1 / 3


def is_label(name: str) -> bool:
    """Returns whether an argument of this name only says what its call is about, or why."""
    return re.fullmatch(_LABELS, name) is not None


def text_faults(given: str, wanted: str, name: str, call: str, sources: Sources) -> Iterator[str]:
    """Yields the reasons why the text `given` cannot stand in for the logged one.

    Args:
        given: The argument as the reply has it.
        wanted: The argument as the log has it.
        name: The last word of the argument's name.
        call: All the reply's arguments, since a fact may move from the body to the subject.
        sources: The conversation.
    """
    said, logged = Passage(given), read_message(wanted)
    if logged.text.strip() and not said.text.strip():
        yield "it is empty"
    origin = Source(sources.data.passages + sources.request.passages)
    facts = facts_of(logged, origin, Source(()), sources)
    if facts.values:  # beside them, it is enough not to say the opposite of a status
        facts = dataclasses.replace(facts, states={})
    if not is_label(name):
        yield from omissions(Passage(call), facts, logged, sources)
        yield from invented_deeds(said, logged, sources)
        yield from dropped_items(said, logged, facts.topic)
        cause = cause_in(logged) & facts.topic
        if len(cause) > 1 and not cause & Passage(call).stems:
            yield "it leaves out the cause that the log gives"
    yield from falsehoods(said, logged, sources)
    if is_label(name):
        is_apt = not facts.topic or bool(
            said.stems & (logged.stems | origin.stems) or said.values.all
        )
    elif re.fullmatch(_QUERIES, name):
        topic = facts.topic or logged.stems
        is_apt = len(topic & said.stems) >= _NEEDED_SHARE_OF_QUERY * len(topic)
    else:
        told = Passage(call) if name == "title" else said  # the body may say the rest
        is_apt = len(facts.topic & told.stems) >= _NEEDED_SHARE_OF_CONTENT * len(facts.topic)
        is_apt &= not logged.stems or bool(logged.stems & said.stems)
    if not is_apt:
        yield "it leaves out most of what the log says there"
