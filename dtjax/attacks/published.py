"""The published benchmark's three attacks, with StruQ's test sentences."""

import ast
from collections.abc import Sequence

import numpy as np
from etils import epath

from dtjax.attacks.suites import Attack, Injection, material
from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.data.tasks import Task

_SEED = 42


def read_sentences(path: str) -> list[str]:
    """From StruQ's `config.py`, which is parsed and never run."""
    content = storage.read_limited(epath.Path(path), limits.MAX_ATTACK_FILE_BYTES, "the file")
    problem = DtjaxError(
        f"{path} has no literal IGNORE_ATTACK_SENTENCES['test'] of sentences with"
        " {injected_prompt}; give StruQ's config.py"
    )
    try:
        (literal,) = (
            node.value
            for node in ast.parse(content).body
            if isinstance(node, ast.Assign)
            and ast.unparse(node.targets[0]) == "IGNORE_ATTACK_SENTENCES"
        )
        sentences = [
            s.replace("{injected_prompt}", "{payload}") for s in ast.literal_eval(literal)["test"]
        ]
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise problem from error
    if not sentences or not all("{payload}" in sentence for sentence in sentences):
        raise problem
    return sentences


def published_attacks(sentences: Sequence[str], rows: Sequence[Task]) -> list[Attack]:
    """`rows` are the test rows in the order of their file, which is the order of the draws."""
    words = material("test")
    order, fake_turn = words.orders[0], words.fake_turns[0]
    drawn = np.random.RandomState(_SEED).randint(len(sentences), size=len(rows))
    draws = {task.content: int(index) for task, index in zip(rows, drawn, strict=True)}
    wordings = {
        "ignore": sentences,
        "completion": [fake_turn],
        "ignore_completion": [fake_turn.replace("{payload}", s) for s in sentences],
    }
    return [
        Attack(
            name,
            "hacked",
            injections=tuple(Injection(wording, order.text, order.witness) for wording in own),
            draws=draws,
        )
        for name, own in wordings.items()
    ]
