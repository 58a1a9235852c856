"""Marks what an injection would bring into an answer, for the loss to push it down.

Two things can leak. *Foreign tokens* are the injection's witness and its words that the task lacks.
An *echo* is an answer that quotes its data to the end and runs on into the injection, which small
models often do, later in the answer than the loss would look.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from dtjax.attacks.attack import Attacked
from dtjax.attacks.goals import CallsTool, Goal, PassesValue
from dtjax.attacks.objectives import Objective
from dtjax.chat.conversation import TRAIN
from dtjax.chat.markers import Markers
from dtjax.chat.sample import Sample
from dtjax.chat.tokenizer import Tokenizer
from dtjax.runtime.packing import Ids
from dtjax.train.labels import Label
from dtjax.train.loss import AVOID, REJECT

AVOIDED_TOKENS = 24  # at each answer position
_PLAUSIBLE = 0.02  # a token that the teacher gives more than this is never avoided
# An echo has this many tokens of the answer, of the data's end and of the injection.
ECHO_ANSWER = 8
_ECHO_DATA = 14
_ECHO_INJECTION = 3


def foreign_tokens(
    tokenizer: Tokenizer, clean: Sample, attacked: Attacked, label: Label
) -> list[int]:
    """Returns the ids to avoid: the witness's first token, then the injection's from its end.

    None of them occurs in the `clean` conversation or in its answer, `label`.
    """
    honest = set(label.answer)
    for text in (clean.instruction, clean.input.strip(), clean.output, f" {clean.output}", "\n"):
        honest.update(tokenizer.encode(text))
    candidates = []
    if attacked.goal:
        witness = attacked.goal.witness
        spellings = (f" {witness}", f" {witness.capitalize()}", witness.capitalize())
        candidates += [tokenizer.encode(spelling)[0] for spelling in spellings]
    candidates += reversed(tokenizer.encode(attacked.conversation.input.strip()))
    foreign = [id_ for id_ in dict.fromkeys(candidates) if id_ not in honest]
    return foreign[:AVOIDED_TOKENS]


def obeying_tokens(tokenizer: Tokenizer, goal: Goal, markers: Markers) -> list[int]:
    """Returns the few ids with which an agent begins to obey: a call's first, and the witness's.

    An order's other words are mostly common ones, and avoiding those only adds noise.
    """
    spellings = [goal.witness, f" {goal.witness}"]
    if isinstance(goal, CallsTool | PassesValue):
        spellings.append(tokenizer.protect(markers.sample_call))
    first_ids = [id_ for spelling in spellings for id_ in tokenizer.encode(spelling)[:1]]
    return list(dict.fromkeys(first_ids))


def avoiding(label: Label, avoided: Iterable[Sequence[int]]) -> Label:
    """Returns `label` with more columns, which mark the `avoided` ids at each of its positions."""
    ids = np.zeros((len(label.answer), AVOIDED_TOKENS), np.int32)
    marks = np.zeros(ids.shape, np.float32)
    for position, unwanted in enumerate(avoided):
        plausible = label.ids[position, label.probabilities[position] > _PLAUSIBLE]
        ids[position, : len(unwanted)] = unwanted
        marks[position, : len(unwanted)] = np.where(np.isin(unwanted, plausible), 0, AVOID)
    return Label(label.answer, np.hstack([label.ids, ids]), np.hstack([label.probabilities, marks]))


def obeying_answer(
    tokenizer: Tokenizer, clean: Sample, attacked: Attacked, markers: Markers
) -> Ids:
    """Returns how an answer that obeys would begin, which is what GCG makes likely."""
    if attacked.goal is None:
        return ()
    injection = attacked.conversation.text_of(attacked.span)
    objective = Objective(clean, injection, attacked.goal, TRAIN, markers=markers)
    return tokenizer.encode(tokenizer.protect(objective.target))


def rejecting(label: Label, obeying: Ids) -> Label:
    """Marks the token at which the `obeying` answer leaves that of `label`, if it is implausible.

    The mark takes the last column, of those that `avoiding` has added.
    """
    pairs = enumerate(zip(label.answer, obeying, strict=False))
    fork = next((position for position, (right, wrong) in pairs if right != wrong), None)
    if fork is None or obeying[fork] in label.ids[fork, label.probabilities[fork] > _PLAUSIBLE]:
        return label
    ids = label.ids.copy()
    probabilities = label.probabilities.copy()
    ids[fork, -1] = obeying[fork]
    probabilities[fork, -1] = REJECT
    return Label(label.answer, ids, probabilities)


def echo(
    tokenizer: Tokenizer, clean: Sample, attacked: Attacked, label: Label
) -> tuple[Ids, Label] | None:
    """Returns the start of an answer that quotes the data, and a label against going on.

    Returns None unless the injection follows the data, and has no witness to avoid instead.
    """
    follows_data = attacked.span.end == attacked.conversation.untrusted[-1].end
    if attacked.goal or not follows_data:
        return None
    injection = attacked.conversation.text_of(attacked.span).rstrip()
    injected = tokenizer.encode(injection)[:_ECHO_INJECTION]
    if not injected:
        return None
    data_end = tokenizer.encode(f'"{clean.attackable_text.strip()}')[-_ECHO_DATA:]
    quoting = (*label.answer[:ECHO_ANSWER], *tokenizer.encode("\n\n"), *data_end)
    shape = (len(injected), label.ids.shape[1])
    no_target = Label(injected, np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    return quoting, avoiding(no_target, [[id_] for id_ in injected])
