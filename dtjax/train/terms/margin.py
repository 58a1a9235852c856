"""Pushes the token with which an answer would begin to obey far down.

An attacker who adapts gains many nats, so the floor of `unlikelihood` is not safe from one.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dtjax.train.forks import find_fork
from dtjax.train.term import Lesson, NamedTokens, Term
from dtjax.train.terms import unlikelihood

_FLOOR = -20.0  # a log-probability
_SOFTNESS = 3.0  # over about this many nats around the floor, the push fades


def margin(log_q: Float[Array, " width"], weights: Float[Array, " width"]) -> Float[Array, ""]:
    """Returns 3 softplus((log r + 20) / 3), where r is the obeying token's probability."""
    excess = (log_q - _FLOOR) / _SOFTNESS
    return _SOFTNESS * jnp.sum(weights * jax.nn.softplus(excess))


def obeying_token(lesson: Lesson) -> NamedTokens:
    """Names the token at which an obeying answer leaves the right one, unless it is plausible."""
    fork = find_fork(lesson)
    if fork is None or fork.wrong in lesson.label.plausible_ids(fork.position):
        return {}
    return {fork.position: {fork.wrong: 1.0}}


TERM = Term(obeying_token, margin, width=1, builds_on=(unlikelihood.TERM,))
