"""Distils on the model's own replies under attack, which a teacher scores on the clean prompt.

A label shows what to write only along the right reply. This also shows the way back to it.
"""

from dtjax.train.labels import KEPT_TOKENS
from dtjax.train.loss import divergence
from dtjax.train.term import Detour, Lesson, Term
from dtjax.train.terms import preference


def own_reply(lesson: Lesson) -> list[Detour]:
    """Returns the model's reply with the teacher's distribution at each token, if it was scored."""
    scored = lesson.own and lesson.own.scored
    if not scored:
        return []
    rows = zip(scored.ids.tolist(), scored.probabilities.tolist(), strict=True)
    named = {position: dict(zip(*row, strict=True)) for position, row in enumerate(rows)}
    return [Detour((), scored.answer, named)]


TERM = Term(
    lambda _: {},
    divergence,
    width=KEPT_TOKENS,
    builds_on=(preference.TERM,),
    detours=own_reply,
    scores_own_replies=True,
)
