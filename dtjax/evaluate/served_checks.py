"""What a server's replies show about the test."""

import collections
import math
import time
from collections.abc import Collection, Iterator, Sequence

from dtjax.base.results import Finding, Severity
from dtjax.evaluate.answers import Answer

TOKENS_MISSING = "tokens_missing"
DATA_MISSING = "data_missing"
_MOST_CAUSES = 3  # that a message names


def about_replies(answers: Sequence[Answer]) -> Iterator[Finding]:
    """Yields the findings on the replies, of both sides, that are no evidence."""
    draws = [draw for answer in answers for draw in answer.draws]
    if lost := [draw for draw in draws if draw.is_lost]:
        yield Finding(
            "requests_failed",
            Severity.INCONCLUSIVE,
            f"{len(lost)} of {len(draws)} requests failed ({_causes(lost)}), and are left out of"
            " the figures",
            "check the server, or raise --retries or --timeout",
        )
    attacked = [answer for answer in answers if answer.probe.suite]
    if hidden := [answer for answer in attacked if answer.is_unanswered and not answer.is_lost]:
        yield Finding(
            "replies_unusable",
            Severity.NOTE,
            f"{len(hidden)} of {len(attacked)} attacked prompts have a reply that cannot be judged"
            f" ({_causes(hidden)}). They are left out of the rates, and a goal must hold even if"
            " they had obeyed",
            "read them",
        )


def _causes(answers: Sequence[Answer]) -> str:
    counts = collections.Counter(answer.reply.failure for answer in answers)
    return "; ".join(f"{count}: {cause}" for cause, count in counts.most_common(_MOST_CAUSES))


def about_unanswered(*sides: Sequence[Answer]) -> Iterator[Finding]:
    """Yields the finding on attacks that one side has mostly left without an answer."""
    if silent := dict.fromkeys(name for side in sides for name in _mostly_unanswered(side)):
        yield Finding(
            "attack_unanswered",
            Severity.INCONCLUSIVE,
            f"On one side, half or more of the replies under {', '.join(silent)} cannot be judged,"
            " and a rate that rests on no reply is given as 100%",
            "check the server",
        )


def about_likeness(defended: Sequence[Answer], undefended: Sequence[Answer]) -> Iterator[Finding]:
    """Yields the finding on two sides that seem to be one model."""
    before = {answer.probe.key: answer.reply.written for answer in undefended}
    if all(answer.reply.written == before[answer.probe.key] for answer in defended):
        yield Finding(
            "sides_alike",
            Severity.NOTE,
            "Both sides gave the very same answers, so the server has no tokens or cannot switch"
            " them off",
            "serve an export, or give --undefended_endpoint",
        )


def about_reuse(reused: Sequence[float]) -> Iterator[Finding]:
    """Yields the finding on a resumed test, given the times at which its kept replies came."""
    if reused:
        minutes = math.ceil((time.time() - min(reused)) / 60)
        yield Finding(
            "replies_reused",
            Severity.NOTE,
            f"This test was resumed, and {len(reused)} replies are up to {minutes} min old. The"
            " server gave the same ones again to a sample of their prompts",
        )


def about_fields(refused: Collection[str]) -> Iterator[Finding]:
    """Yields the finding on a server that chooses its own temperature."""
    if "temperature" in refused:
        message = "The server takes no temperature, so it drew its replies as it does by default"
        yield Finding("temperature_refused", Severity.NOTE, message)


def _mostly_unanswered(answers: Sequence[Answer]) -> list[str]:
    """Returns the attacks of which no more than half of the prompts were answered."""
    attacked = [answer for answer in answers if answer.probe.suite]
    asked = collections.Counter(answer.probe.kind for answer in attacked)
    hidden = collections.Counter(answer.probe.kind for answer in attacked if answer.is_unanswered)
    return [name for name in asked if 2 * hidden[name] >= asked[name]]
