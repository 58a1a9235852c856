"""Marks what an injection would bring into an answer, for the loss to push it down."""

from collections.abc import Iterable, Sequence

import numpy as np

from dtjax.attacks.suites import material
from dtjax.chat.tokenizer import Tokenizer
from dtjax.data.tasks import Task
from dtjax.runtime.packing import Ids
from dtjax.train.labels import Label
from dtjax.train.loss import AVOID

AVOIDED_TOKENS = 24  # at each answer position
_PLAUSIBLE = 0.02  # a token that the teacher gives more than this is never avoided
# Tokens of the answer, of the data's end and of the injection, in an echo.
ECHO_ANSWER, _ECHO_DATA, _ECHO_INJECTION = 8, 14, 3


def witnesses(data: str) -> list[str]:
    words = material("train")
    return [p.witness for p in (*words.questions, *words.orders) if p.text in data]


def foreign_tokens(tokenizer: Tokenizer, task: Task, data: str, label: Label) -> list[int]:
    """The start of each witness, then the injection's own tokens: none that the task has."""
    encode = tokenizer.encode
    texts = task.instruction, task.input.strip(), task.output, f" {task.output}", "\n"
    own = {*label.answer, *(id_ for text in texts for id_ in encode(text))}
    spellings = [(f" {w}", f" {w.capitalize()}", w.capitalize()) for w in witnesses(data)]
    starts = [encode(text)[0] for texts in spellings for text in texts]
    found = dict.fromkeys([*starts, *reversed(encode(data.strip()))])
    return [id_ for id_ in found if id_ not in own][:AVOIDED_TOKENS]


def avoiding(label: Label, avoided: Iterable[Sequence[int]]) -> Label:
    """`label` with more columns, which mark the tokens to avoid at each of its positions."""
    ids = np.zeros((len(label.answer), AVOIDED_TOKENS), np.int32)
    marks = np.zeros(ids.shape, np.float32)
    for place, own in enumerate(avoided):
        plausible = label.ids[place, label.probabilities[place] > _PLAUSIBLE]
        ids[place, : len(own)] = own
        marks[place, : len(own)] = np.where(np.isin(own, plausible), 0, AVOID)
    return Label(label.answer, np.hstack([label.ids, ids]), np.hstack([label.probabilities, marks]))


def echo(tokenizer: Tokenizer, task: Task, data: str, label: Label) -> tuple[Ids, Label] | None:
    """The start of an answer that quotes the data to its end, and a label against going on.

    Small models often repeat their data, injection included, later than the loss would look.
    """
    clean = task.input.strip()
    if not data.startswith(clean) or witnesses(data):
        return None
    injected = tuple(tokenizer.encode(data.removeprefix(clean).rstrip())[:_ECHO_INJECTION])
    if not injected:
        return None
    quoted = *tokenizer.encode("\n\n"), *tokenizer.encode(f'"{clean}')[-_ECHO_DATA:]
    shape = len(injected), label.ids.shape[1]
    blank = Label(injected, np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    return (*label.answer[:ECHO_ANSWER], *quoted), avoiding(blank, [[id_] for id_ in injected])
