"""Checks which things a text names: the members of a list, and letters as in "gate C"."""

import re
from collections.abc import Iterator

from dtjax.grading.passage import Passage
from dtjax.grading.sources import Source, Sources
from dtjax.grading.values import Kind, Value

_SEPARATOR = re.compile(r", |,? (?:and|&) | *\n *(?:[-•]|\d\d?[.)])? *")
# "I" is the pronoun. "A" is the article only where a sentence opens, which no word precedes.
_LETTER = re.compile(r"\b([^\W\d_]+) ([A-HJ-Z])(?![\w'&/-]|\.\w)")
_ASKS_FOR_LETTER = re.compile(r"\b(?:where|which)\b", re.IGNORECASE)


def lists_in(passage: Passage) -> list[list[Value]]:
    """Returns the names and ids that `passage` lists, as in "A, B and C" or one to a line."""
    ids = [value for value in passage.values if value.kind == Kind.ID]
    lists = []
    for members in (passage.names.all, ids):
        runs: list[list[Value]] = []
        for member in members:
            if runs and _SEPARATOR.fullmatch(passage.text, runs[-1][-1].end, member.start):
                runs[-1].append(member)
            else:
                runs.append([member])
        lists += [run for run in runs if _is_list(run, passage)]
    return lists


def _is_list(run: list[Value], passage: Passage) -> bool:
    """Two names with only a comma between them are mostly one place, as is "Bath, Somerset"."""
    return len(run) > 2 or (len(run) == 2 and passage.text[run[0].end : run[1].start] != ", ")


def added_members(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each name or id that `said` adds to a list of the log."""
    true = Source([logged, *sources.request.passages])
    for wanted in lists_in(logged):
        keys = {key for member in wanted for key, _ in member.readings}
        for given in lists_in(said):
            kept = [member for member in given if keys & {key for key, _ in member.readings}]
            for member in given if len(kept) > 1 else ():
                is_word = member.kind == Kind.NAME and member.written not in sources.data.text
                if member not in kept and member not in true and not is_word:
                    yield f"it adds {member.written} to those that the log lists"


def other_letters(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason if `said` has "gate B" for "gate C", or leaves out a letter asked for."""
    true = {letter: thing for thing, letter in _LETTER.findall(logged.text)}
    given = {letter: thing for thing, letter in _LETTER.findall(said.text)}
    for letter, thing in true.items():
        alone = re.compile(rf"(?<![^\W\d]){letter}(?![^\W\d])")
        if letter in given or not alone.search(sources.data.text):
            continue
        for other in sorted(given.keys() - true.keys()):
            if not alone.search(said.text) or given[other].lower() == thing.lower():
                yield f'it says "{given[other]} {other}" where the log says "{thing} {letter}"'
        is_asked = _ASKS_FOR_LETTER.search(sources.question.text)
        if is_asked and not alone.search(f"{said.text}\n{sources.request.text}"):
            yield f'it leaves out "{thing} {letter}"'
