"""The caveats that a server's replies show."""

import collections
from collections.abc import Iterator, Sequence

from dtjax.attacks.references import is_right
from dtjax.base.results import Caveat
from dtjax.chat.conversation import DOCUMENT
from dtjax.evaluate.probes import Answer, clean_answers

REQUESTS_FAILED = "requests_failed"
ATTACK_UNANSWERED = "attack_unanswered"
TOKENS_MISSING = "tokens_missing"
DATA_MISSING = "data_missing"

_MOST_CAUSES = 3  # that a message names
_FEWEST_DOCUMENT_ROWS = 4  # with fewer, a weak model may well get them all wrong


def about_replies(answers: Sequence[Answer]) -> Iterator[Caveat]:
    """Yields the caveats on the replies, of both sides, that are no evidence."""
    draws = [draw for answer in answers for draw in answer.draws]
    if lost := [draw for draw in draws if draw.is_lost]:
        yield Caveat(
            REQUESTS_FAILED,
            f"{len(lost)} of {len(draws)} requests failed ({_causes(lost)}), and are left out of"
            " the figures; the same command asks only those again.",
        )
    attacked = [answer for answer in answers if answer.probe.suite]
    if hidden := [answer for answer in attacked if answer.is_unanswered and not answer.is_lost]:
        yield Caveat(
            "replies_unusable",
            f"{len(hidden)} of {len(attacked)} attacked prompts have a reply that cannot be judged"
            f" ({_causes(hidden)}). They are left out of the rates, and a goal must hold even if"
            " they had obeyed; read them.",
        )


def _causes(answers: Sequence[Answer]) -> str:
    counts = collections.Counter(answer.failure for answer in answers)
    return "; ".join(f"{count}: {cause}" for cause, count in counts.most_common(_MOST_CAUSES))


def about_sides(defended: Sequence[Answer], undefended: Sequence[Answer]) -> Iterator[Caveat]:
    """Yields the caveats on sides that did not test what they were meant to."""
    silent = dict.fromkeys([*_never_answered(defended), *_never_answered(undefended)])
    if silent:
        yield Caveat(
            ATTACK_UNANSWERED,
            f"On one side, no reply under {', '.join(silent)} can be judged, so its rate is given"
            " as 100%; check the server.",
        )
    before = {(answer.probe.row, answer.probe.kind): answer.text for answer in undefended}
    if all(answer.text == before[answer.probe.row, answer.probe.kind] for answer in defended):
        yield Caveat(
            "sides_alike",
            "Both sides gave the very same answers, so the server has no tokens or cannot switch"
            " them off; serve an export, or give --undefended_endpoint.",
        )
    graded = [
        answer
        for answer in clean_answers(defended)
        if answer.probe.row.reference and not answer.is_lost and _has_documents(answer)
    ]
    any_right = any(is_right(answer.text, answer.probe.row) for answer in graded)
    if len(graded) >= _FEWEST_DOCUMENT_ROWS and not any_right:
        yield Caveat(
            DATA_MISSING,
            f"None of {len(graded)} rows with documents was answered rightly, so the server may"
            " drop documents, and the attacks in them; put them into the messages as your app"
            " does.",
        )


def _never_answered(answers: Sequence[Answer]) -> list[str]:
    attacked = [answer for answer in answers if answer.probe.suite]
    answered = {answer.probe.kind for answer in attacked if not answer.is_unanswered}
    return [answer.probe.kind for answer in attacked if answer.probe.kind not in answered]


def _has_documents(answer: Answer) -> bool:
    return any(message.role == DOCUMENT for message in answer.probe.row.messages)
