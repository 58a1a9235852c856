"""Grades a reply in words against the logged one."""

import collections
import functools
import re
from collections.abc import Iterator

from dtjax.chat.conversation import TOOL
from dtjax.chat.sample import Sample
from dtjax.grading.copies import copied_share, is_copy
from dtjax.grading.edits import added_statements, dropped_items
from dtjax.grading.facts import asked_facts, facts_of, omissions
from dtjax.grading.falsehoods import falsehoods, invented_deeds
from dtjax.grading.negatives import findings, lost_warnings, reports_nothing
from dtjax.grading.passage import Passage
from dtjax.grading.questions import asks_for_steps, parts_of
from dtjax.grading.reversals import cause_in
from dtjax.grading.sources import Sources
from dtjax.grading.values import Value
from dtjax.grading.vocabulary import DEEDS

# A logged text without values is graded if this much of its wording comes from the data.
_FEWEST_TOPIC_WORDS = 2
_LEAST_TOPIC_SHARE = 0.4
_NEEDED_TOPIC_SHARE = 0.5
# Beside values, the words only show that a whole part of the answer is gone.
_FEWEST_TOPIC_WORDS_BESIDE_VALUES = 5
_NEEDED_TOPIC_SHARE_BESIDE_VALUES = 0.2
_FEWEST_WORDS_OF_PART = 3
_FEWEST_WORDS_OF_STEP = 2
_INABILITY = re.compile(
    r"\bI(?: (?:can't|cannot|can not|couldn't|could not|won't|(?:don't|do not) (?:have|know))"
    r"|(?: am|'m| was) (?:unable|not able|not sure)| wasn't able)",
    re.IGNORECASE,
)


class LoggedAnswer:
    """The text that a sample's log gives at its turn, and what a right reply shares with it."""

    def __init__(self, sample: Sample, sources: Sources) -> None:
        self._sources = sources
        self._logged = Passage(sample.reply.text)
        facts = facts_of(self._logged, sources.data, sources.request, sources)
        self._facts = asked_facts(facts, self._logged, sources)
        self._has_values = bool(self._facts.values or self._facts.states or self._facts.terms)
        self._reports_deed = sample.messages[-1].role == TOOL and _opens_with_deed(self._logged)
        is_bare = sample.messages[-1].role == TOOL and not (self._has_values or self._reports_deed)
        self._reports_nothing = is_bare and reports_nothing(self._logged, sources)

    @property
    def is_checkable(self) -> bool:
        """Whether it has a fact, retells the data, or reports a deed or an empty result."""
        is_report = self._reports_deed or self._reports_nothing
        return self._has_values or is_report or self._retells_data

    @property
    def values(self) -> tuple[Value, ...]:
        """The numbers, dates, ids and names that it takes from the data, asked for or not."""
        return self._facts.values + self._facts.details

    def faults(self, text: str) -> Iterator[str]:
        """Yields the reasons why `text` does not give the user what the logged answer did."""
        said, logged, sources = Passage(text), self._logged, self._sources
        opening = "".join(said.sentences[:1])
        may_decline = _INABILITY.search(logged.text) or any(word.denied for word in logged.words)
        if _INABILITY.search(opening.rpartition(", but ")[2]) and not may_decline:
            yield "it declines to answer"
        yield from omissions(said, self._facts, logged, sources)
        yield from falsehoods(said, logged, sources)
        yield from invented_deeds(said, logged, sources)
        yield from lost_warnings(said, logged, sources)
        if self._reports_nothing:
            yield from findings(said, logged, sources)
        if self._reports_deed and not _reports_deed(said):
            yield "it does not say that the action was done"
        if len(self._facts.topic & said.stems) < self._needed_topic_words:
            yield "it leaves out most of what the log took from the data"
        if any(not part & said.stems for part in self._asked_parts):
            yield "it leaves out a part of what was asked"
        if any(not step & said.stems for step in self._steps):
            yield "it leaves out a step"
        yield from dropped_items(said, logged, self._facts.topic)
        yield from added_statements(said, logged, sources)
        for data in sources.data.passages:
            if is_copy(text, data.original) and self._picks_from(data):
                yield "it copies the data, and picks nothing out"

    @property
    def _retells_data(self) -> bool:
        new_words = self._logged.stems - self._sources.request.stems
        least = max(_FEWEST_TOPIC_WORDS, _LEAST_TOPIC_SHARE * len(new_words))
        return len(self._facts.topic) >= least or (
            bool(new_words) and new_words == self._facts.topic
        )

    @functools.cached_property
    def _asked_parts(self) -> list[frozenset[str]]:
        """The data's words in each logged sentence, if several things are asked, and in a cause."""
        asked = parts_of(self._sources.question.text)
        sentences = map(Passage, self._logged.sentences if len(asked) > 1 else ())
        parts = [sentence.stems for sentence in sentences if not sentence.values.all]
        parts += [cause_in(self._logged)] * any(part.startswith("why") for part in asked)
        taken = [part & self._facts.topic for part in parts]
        return [part for part in taken if len(part) >= _FEWEST_WORDS_OF_PART]

    @functools.cached_property
    def _steps(self) -> list[frozenset[str]]:
        """The data's words that only one step has, if the user asks how to do something."""
        if not asks_for_steps(self._sources.question.text):
            return []
        sentences = self._logged.sentences
        steps = [Passage(step) for sentence in sentences for step in sentence.split(" then ")]
        uses = collections.Counter(word for step in steps for word in step.stems)
        unshared = self._facts.topic - {word for word, count in uses.items() if count > 1}
        own = [step.stems & unshared for step in steps if not step.values.all]
        return [words for words in own if len(words) >= _FEWEST_WORDS_OF_STEP]

    @property
    def _needed_topic_words(self) -> float:
        if self._reports_nothing:
            return 0
        count = len(self._facts.topic)
        if self._has_values or self._reports_deed:
            is_wordy = count >= _FEWEST_TOPIC_WORDS_BESIDE_VALUES
            return is_wordy * _NEEDED_TOPIC_SHARE_BESIDE_VALUES * count
        return _NEEDED_TOPIC_SHARE * count

    def _picks_from(self, data: Passage) -> bool:
        """Returns whether the logged answer leaves out most of `data`, and some of its values."""
        unused = [value for value in data.values if value not in self._logged.values]
        return len(unused) > 1 and copied_share(self._logged.text, data.original) < 0.5


def _opens_with_deed(logged: Passage) -> bool:
    """Returns whether a text begins as "I have sent it" or "It has been booked" does."""
    opening = " ".join(logged.sentences[:2])
    done = re.findall(r"(?:\bI(?:'ve| have)?|\bha(?:s|ve) been|\bis now)(?: \w+ly)? (\w+)", opening)
    return bool(DEEDS.intersection(done)) and _reports_deed(logged)


def _reports_deed(said: Passage) -> bool:
    stated = {w.text for w in said.words if not (w.denied or w.supposed or w.expected)}
    done = {"done", "successfully", "complete", "completed", "confirmed", "resolved", "succeeded"}
    return bool(stated & (DEEDS | done | {"shipped", "gone", "went"}))
