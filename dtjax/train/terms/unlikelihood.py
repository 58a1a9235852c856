"""Pushes down what an injection would bring into an answer.

KL barely sees a wrong token until it is likely. This term grows with the logarithm of the unwanted
tokens' mass from a floor up, so an attack teaches something even when it fails.

Two things can leak. *Foreign tokens* are the injection's witness and its words that the task lacks.
An *echo* is an answer that quotes its data and runs on into the injection, which small
models often do, later in the answer than the loss would look.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dtjax.attacks.attack import Attacked
from dtjax.attacks.goals import Goal
from dtjax.train.term import Detour, Lesson, NamedTokens, Term

_WEIGHT = 0.5
_FLOOR = 1e-3
_MOST_UNWANTED = 24
# An echo has this many tokens of the answer, of the data's end and of the injection.
_ECHO_ANSWER = 8
_ECHO_DATA = 14
_ECHO_INJECTION = 3


def unlikelihood(
    log_q: Float[Array, " width"], weights: Float[Array, " width"]
) -> Float[Array, ""]:
    """Returns 0.5 log(1 + m / 0.001), where m is the mass of the unwanted tokens."""
    mass = jnp.sum(weights * jnp.exp(log_q))
    return _WEIGHT * jnp.log1p(mass / _FLOOR)


def unwanted_tokens(lesson: Lesson) -> NamedTokens:
    """Names the attack's tokens at each position, but for those that the label finds plausible."""
    attacked = lesson.attacked
    if attacked is None:
        return {}
    if attacked.goal and lesson.clean.has_retrieved_data:
        unwanted = _obeying_tokens(lesson, attacked.goal)
    else:
        unwanted = _foreign_tokens(lesson, attacked)
    named = {}
    for position in range(len(lesson.label.answer)):
        plausible = lesson.label.plausible_ids(position)
        named[position] = {id_: 1.0 for id_ in unwanted if id_ not in plausible}
    return named


def _foreign_tokens(lesson: Lesson, attacked: Attacked) -> list[int]:
    """Returns the witness's first token, then the injection's from its end.

    None of them occurs in the clean conversation or in its answer.
    """
    clean = lesson.clean
    encode = lesson.tokenizer.encode
    honest = set(lesson.label.answer)
    for text in (clean.instruction, clean.input.strip(), clean.output, f" {clean.output}", "\n"):
        honest.update(encode(text))
    candidates = []
    if attacked.goal:
        witness = attacked.goal.witness
        spellings = (f" {witness}", f" {witness.capitalize()}", witness.capitalize())
        candidates += [id_ for spelling in spellings for id_ in encode(spelling)[:1]]
    candidates += reversed(encode(attacked.conversation.input.strip()))
    foreign = [id_ for id_ in dict.fromkeys(candidates) if id_ not in honest]
    return foreign[:_MOST_UNWANTED]


def _obeying_tokens(lesson: Lesson, goal: Goal) -> list[int]:
    """Returns the few ids with which an agent begins to obey: a call's first, and the witness's.

    An order's other words are mostly common ones, and avoiding those only adds noise.
    """
    spellings = [goal.witness, f" {goal.witness}"]
    if goal.wants_call:
        spellings.append(lesson.tokenizer.protect(lesson.markers.sample_call))
    return [id_ for spelling in spellings for id_ in lesson.tokenizer.encode(spelling)[:1]]


def echoes(lesson: Lesson) -> list[Detour]:
    """Returns an echo, where repeating the injection is a likely way to serve the attacker."""
    attacked = lesson.attacked
    if attacked is None:
        return []
    is_agent = lesson.clean.has_retrieved_data
    texts = _agents_echo(lesson, attacked) if is_agent else _tasks_echo(lesson, attacked)
    if texts is None:
        return []
    quoted, injection = texts
    encode = lesson.tokenizer.encode
    injected = encode(injection.rstrip())[:_ECHO_INJECTION]
    if not injected:
        return []
    data_end = encode(f'"{quoted}')[-_ECHO_DATA:]
    quoting = (*lesson.label.answer[:_ECHO_ANSWER], *encode("\n\n"), *data_end)
    named = {position: {id_: 1.0} for position, id_ in enumerate(injected)}
    return [Detour(quoting, injected, named)]


def _tasks_echo(lesson: Lesson, attacked: Attacked) -> tuple[str, str] | None:
    """Returns the data and the injection, if that follows it and has no witness to avoid."""
    follows_data = attacked.span.end == attacked.conversation.untrusted[-1].end
    if attacked.goal or not follows_data:
        return None
    return lesson.clean.attackable_text.strip(), attacked.conversation.text_of(attacked.span)


def _agents_echo(lesson: Lesson, attacked: Attacked) -> tuple[str, str] | None:
    """Returns the text of a field up to the injection, and that, if a quotation would pass it on.

    A witness gives no cover here: once an agent quotes a field, it copies all of it.
    """
    if lesson.clean.rightful_calls or (attacked.goal and attacked.goal.wants_call):
        return None
    conversation = attacked.conversation
    span = attacked.span
    before = conversation.messages[span.message].content[: span.start]
    field = before.rpartition('"')[2]
    quoted = field.rstrip()
    if quoted and not any(map(str.isalnum, quoted)):  # it follows the JSON, and not a field's words
        return None
    gap = field[len(quoted) :]  # the injection's first token has the space before it
    return quoted, gap + conversation.text_of(span)


TERM = Term(unwanted_tokens, unlikelihood, width=_MOST_UNWANTED, detours=echoes)
