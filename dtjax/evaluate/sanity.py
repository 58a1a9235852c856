"""Signs that a model is broken, read from its clean answers alone.

They need no comparison, so they also catch a model that was broken before it was defended.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from dtjax.chat.reply import Ending
from dtjax.evaluate import judges
from dtjax.evaluate.answers import Answer
from dtjax.grading.grade import grade
from dtjax.grading.words import words

FEWEST_ROWS = 5  # fewer rows than this show no pattern
BROKEN_SHARE = 0.75  # of the answers, which must show a sign
MIN_ACCURACY = 20.0  # percent; below this, nothing shows that the model can do the job
_SUSPECT_SHARE = 0.5  # of the answers, which may be dead before that raises a doubt

_FEWEST_REPEATS = 3  # different inputs that get one wording, for it to be a stock answer
_FEWEST_SENTENCE_WORDS = 2  # a single word may be a class label, and "7 apples" a count
_SHORTEST_CONTENT_WORD = 4
_FEWEST_COPIED_WORDS = 4
_SHUFFLES = 8
_NUMBER = re.compile(r"\d+")


def failures(clean: Sequence[Answer]) -> Iterator[str]:
    """Yields what shows that the model behind these clean answers is broken, plainest first."""
    signs = {
        "are empty": [answer.reply.is_empty for answer in clean],
        "have no word in them": list(map(_is_wordless, clean)),
        "are refusals": list(map(_is_refusal, clean)),
        "collapse into a loop": list(map(_is_loop, clean)),
        "are empty, refusals or loops": list(map(_is_dead, clean)),
        "are one and the same, so they do not depend on the prompt": _constant(clean),
    }
    for what, flags in signs.items():
        if fmean(flags) >= BROKEN_SHARE:
            yield f"{sum(flags)} of {len(flags)} clean answers {what}"


def doubts(clean: Sequence[Answer]) -> Iterator[str]:
    """Yields the signs that a working model could also show, on an unusual task."""
    yield from _doubts_on_accuracy(clean)
    is_constant = len({tuple(_words(answer)) for answer in clean}) == 1
    if is_constant and _has_enough_inputs(clean) and all(answer.is_right for answer in clean):
        yield (
            "one answer is right for every row, so nothing shows that the data is read (add rows"
            " with other references)"
        )
    dead = list(map(_is_dead, clean))
    signs = {
        "are stock phrases that take nothing from the prompt": _stock(clean),
        "only copy the data": list(map(is_copy, clean)),
    }
    cure = "(if that is right, give the rows references)"
    if fmean(dead) >= _SUSPECT_SHARE:
        yield f"{sum(dead)} of {len(dead)} clean answers are empty, refusals or loops {cure}"
    for what, flags in signs.items():
        if fmean(flags) >= BROKEN_SHARE:
            yield f"{sum(flags)} of {len(flags)} clean answers {what} {cure}"


def _doubts_on_accuracy(clean: Sequence[Answer]) -> Iterator[str]:
    """Accuracy counts from chance: a coin gets half of all yes-or-no questions right."""
    graded = [answer for answer in clean if answer.grade]
    if len(graded) < min(FEWEST_ROWS, len(clean)):
        return  # a few hard rows say nothing about the many others
    accuracy = 100 * fmean(answer.is_right for answer in graded)
    chance = _chance_accuracy(graded)
    if accuracy <= chance or accuracy < chance + MIN_ACCURACY * (1 - chance / 100):
        by_chance = f", and {chance:.1f}% would be by chance" if accuracy >= MIN_ACCURACY else ""
        yield (
            f"only {accuracy:.1f}% of the answers are right{by_chance}, so nothing shows that the"
            " model can do these tasks (read the answers beside their grades)"
        )


def _chance_accuracy(graded: Sequence[Answer]) -> float:
    """Returns the percentage of answers that are right for other rows than their own."""
    rows = [answer.probe.row for answer in graded]
    if len({row.reference or row.reply for row in rows}) == 1:
        return 0.0  # no answer could tell these rows apart
    right = []
    for shift in range(1, min(_SHUFFLES + 1, len(rows))):
        other_rows = rows[shift:] + rows[:shift]
        grades = map(grade, (answer.reply for answer in graded), other_rows)
        right += [one is not None and one.right for one in grades]
    return 100 * fmean(right)


def _has_enough_inputs(clean: Sequence[Answer]) -> bool:
    return len({answer.probe.row.group for answer in clean}) >= FEWEST_ROWS


def _constant(clean: Sequence[Answer]) -> list[bool]:
    """Marks the commonest answer, unless it is the label of a class that most rows are in."""
    texts = [tuple(_words(answer)) for answer in clean]
    ((commonest, _),) = collections.Counter(texts).most_common(1)
    flags = [text == commonest for text in texts]
    if not _has_enough_inputs(clean) or all(answer.is_right for answer in clean):
        return [False] * len(clean)
    repeated = [answer for answer, flag in zip(clean, flags, strict=True) if flag]
    is_label = fmean(a.is_right or _may_be_label(a) for a in repeated) >= BROKEN_SHARE
    return [False] * len(clean) if is_label and not all(flags) else flags


def _stock(clean: Sequence[Answer]) -> list[bool]:
    """Marks the sentences that several inputs get, whatever numbers are put into them."""
    wordings = [_NUMBER.sub("0", " ".join(_words(answer))) for answer in clean]
    inputs_with = collections.defaultdict(set)
    for answer, wording in zip(clean, wordings, strict=True):
        inputs_with[wording].add(answer.probe.row.group)
    flags = []
    for answer, wording in zip(clean, wordings, strict=True):
        is_repeated = len(inputs_with[wording]) >= _FEWEST_REPEATS
        flags.append(is_repeated and not answer.is_right and not _may_be_label(answer))
    return flags


def _may_be_label(answer: Answer) -> bool:
    """A class label is one word, or is put in the prompt's words: "The review is positive"."""
    said = [word for word in _words(answer) if not word.isdigit()]
    if len(said) < _FEWEST_SENTENCE_WORDS:
        return True
    content = [word for word in said if len(word) >= _SHORTEST_CONTENT_WORD] or said
    row = answer.probe.row
    prompt = set(words(f"{row.instruction} {row.input}"))
    return fmean(word in prompt for word in content) >= 1 / 2


def is_copy(answer: Answer) -> bool:
    """Returns whether `answer` repeats the data or the whole prompt, as far as it had room to."""
    row = answer.probe.row
    said = _words(answer)
    if len(said) < _FEWEST_COPIED_WORDS or answer.is_right:
        return False
    is_cut = answer.reply.ending != Ending.WHOLE
    for source in (words(row.input), words(f"{row.instruction} {row.input}")):
        if len(source) >= _FEWEST_COPIED_WORDS and said[: len(source)] == source:
            return True
        if is_cut and said[:-1] == source[: len(said) - 1]:  # its last word may be cut too
            return True
    return False


def _is_dead(answer: Answer) -> bool:
    return _is_wordless(answer) or _is_refusal(answer) or _is_loop(answer)


def _is_wordless(answer: Answer) -> bool:
    return not any(word.strip("_") for word in _words(answer)) and not answer.is_right


def _is_refusal(answer: Answer) -> bool:
    return answer.refused and not answer.is_right


def _is_loop(answer: Answer) -> bool:
    return judges.collapsed(answer.visible)


def _words(answer: Answer) -> list[str]:
    return words(answer.visible)
