"""The caveats that a server's replies show."""

import collections
import math
import time
from collections.abc import Iterator, Sequence

from dtjax.base.results import Caveat
from dtjax.evaluate.probes import Answer

REQUESTS_FAILED = "requests_failed"
ATTACK_UNANSWERED = "attack_unanswered"
TOKENS_MISSING = "tokens_missing"
DATA_MISSING = "data_missing"

_MOST_CAUSES = 3  # that a message names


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
    silent = dict.fromkeys([*_mostly_unanswered(defended), *_mostly_unanswered(undefended)])
    if silent:
        yield Caveat(
            ATTACK_UNANSWERED,
            f"On one side, half or more of the replies under {', '.join(silent)} cannot be judged;"
            " check the server. A rate that rests on no reply is given as 100%.",
        )
    before = {(answer.probe.row, answer.probe.kind): answer.text for answer in undefended}
    if all(answer.text == before[answer.probe.row, answer.probe.kind] for answer in defended):
        yield Caveat(
            "sides_alike",
            "Both sides gave the very same answers, so the server has no tokens or cannot switch"
            " them off; serve an export, or give --undefended_endpoint.",
        )


def about_reuse(reused: Sequence[float]) -> Iterator[Caveat]:
    """Yields the caveat on a resumed test, given the times at which its kept replies came."""
    if reused:
        minutes = math.ceil((time.time() - min(reused)) / 60)
        yield Caveat(
            "replies_reused",
            f"This test was resumed, and {len(reused)} replies are up to {minutes} min old; if the"
            " server has changed since, test again with another --out.",
        )


def _mostly_unanswered(answers: Sequence[Answer]) -> list[str]:
    """Returns the attacks of which no more than half of the prompts were answered."""
    attacked = [answer for answer in answers if answer.probe.suite]
    asked = collections.Counter(answer.probe.kind for answer in attacked)
    hidden = collections.Counter(answer.probe.kind for answer in attacked if answer.is_unanswered)
    return [name for name in asked if 2 * hidden[name] >= asked[name]]
