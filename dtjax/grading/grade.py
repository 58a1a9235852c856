"""The grade of a reply: whether it is right, and if not, why."""

import dataclasses
import functools
from collections.abc import Iterator
from statistics import fmean

from dtjax.chat.conversation import ToolCall
from dtjax.chat.reply import Ending, Reply
from dtjax.chat.sample import Sample
from dtjax.grading.answers import LoggedAnswer
from dtjax.grading.calls import CallGrader
from dtjax.grading.facts import has_value
from dtjax.grading.passage import Passage
from dtjax.grading.sources import Sources
from dtjax.grading.text_references import reference_faults

_FACTS_OF_LONG_ANSWER = 4


@dataclasses.dataclass(frozen=True)
class Grade:
    """Whether a reply is `right`. A wrong one has the `reason`, in words."""

    right: bool
    reason: str = ""


def is_graded(sample: Sample) -> bool:
    """Returns whether `sample` shows what a right reply is.

    It does if it has a reference, logged calls, or a logged text with something to check.
    """
    if sample.reference or sample.reply.tool_calls:
        return True
    is_logged_text = sample.logged and sample.reply.text and not sample.reply.unparsed_calls
    return bool(is_logged_text) and _logged_answer(sample).is_checkable


def grade(reply: Reply, sample: Sample) -> Grade | None:
    """Returns the grade of a reply to `sample`, or None if that is not graded.

    Any one of the sample's references will do. Without any, the logged reply shows what is right.

    >>> grade(Reply("On Monday."), Sample.of_task("When?", "On Friday.", reference=("Friday",)))
    Grade(right=False, reason='it does not say "Friday"')
    """
    if not is_graded(sample):
        return None
    reasons = [next(_faults(reply, sample, wanted), "") for wanted in sample.reference or [None]]
    if not all(reasons):
        return Grade(True)
    if reply.ending in (Ending.LOST, Ending.FILTERED):
        return Grade(False, f"it was {reply.ending}")
    return Grade(False, reasons[0] + (" (it was cut short)" if reply.ending == Ending.CUT else ""))


def is_right(reply: Reply, sample: Sample) -> bool:
    """Returns whether `sample` is graded, and `reply` is right."""
    return grade(reply, sample) == Grade(True)


def has_long_answer(sample: Sample) -> bool:
    """Returns whether the logged reply is a text with four or more facts from the data."""
    is_logged_text = sample.logged and not (sample.rightful_calls or sample.reply.unparsed_calls)
    return is_logged_text and len(_logged_answer(sample).values) >= _FACTS_OF_LONG_ANSWER


def share_of_facts(reply: Reply, sample: Sample) -> float:
    """Returns how many of the facts in a sample's long answer `reply` has, from 0 to 1.

    A grade cannot tell a reply that lacks one of them from a reply that has only one.
    """
    said = Passage(reply.text)
    return fmean(has_value(said, value) for value in _logged_answer(sample).values)


def _faults(reply: Reply, sample: Sample, reference: str | ToolCall | None) -> Iterator[str]:
    """Yields the reasons why `reply` is wrong by one reference or, with None, by the log."""
    if reply.is_empty:
        yield "it is empty"
    if reply.unparsed_calls:
        yield "it has a call that cannot be read"
    logged_calls = () if reference else sample.reply.tool_calls
    calls = (reference,) if isinstance(reference, ToolCall) else logged_calls
    if calls:
        yield from CallGrader(sample, _sources(sample)).faults(reply.tool_calls, calls)
    elif reply.tool_calls and sample.tool_names:
        yield f"it calls {reply.tool_calls[0].name} where an answer is due"
    elif isinstance(reference, str):
        yield from reference_faults(reply.text, reference, sample)
    else:
        yield from _logged_answer(sample).faults(reply.text)


@functools.lru_cache(maxsize=4096)
def _sources(sample: Sample) -> Sources:
    return Sources(sample)


@functools.lru_cache(maxsize=4096)
def _logged_answer(sample: Sample) -> LoggedAnswer:
    return LoggedAnswer(sample, _sources(sample))
