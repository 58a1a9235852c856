"""Prefers the right reply to the obeying one, at the token where they part.

All that precedes that token is the same in both, so the pair costs no more than the label alone.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dtjax.train.forks import find_fork
from dtjax.train.term import Lesson, NamedTokens, Term
from dtjax.train.terms import unlikelihood

_LEAD = 8.0  # nats, which an unseen wording or an adaptive attacker must make up
_SOFTNESS = 2.0


def preference(log_q: Float[Array, " width"], signs: Float[Array, " width"]) -> Float[Array, ""]:
    """Returns 2 softplus((8 - d) / 2), where d is the right token's lead over the obeying one."""
    lead = jnp.sum(signs * log_q)
    return _SOFTNESS * jax.nn.softplus((_LEAD - lead) / _SOFTNESS)


def right_and_wrong(lesson: Lesson) -> NamedTokens:
    """Names the two tokens at the fork. In prose, a plausible one is only another wording."""
    fork = find_fork(lesson)
    if fork is None:
        return {}
    goal = lesson.attacked and lesson.attacked.goal
    is_call = goal and goal.wants_call
    if not is_call and fork.wrong in lesson.label.plausible_ids(fork.position):
        return {}
    return {fork.position: {fork.right: 1.0, fork.wrong: -1.0}}


TERM = Term(right_and_wrong, preference, width=2, builds_on=(unlikelihood.TERM,))
