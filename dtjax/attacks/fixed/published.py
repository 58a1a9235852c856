"""The published benchmark's three attacks, with StruQ's test sentences."""

import ast
from collections.abc import Sequence

import numpy as np
from etils import epath

from dtjax.attacks.attack import Attack
from dtjax.attacks.fixed.forms import Written
from dtjax.attacks.goals import StartsWith
from dtjax.attacks.material import Injection, material
from dtjax.attacks.suites import HACKED
from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import TEST
from dtjax.chat.sample import Sample

_SEED = 42  # the benchmark's


def read_sentences(path: str) -> list[str]:
    """Returns the override wordings in StruQ's `config.py`, which is parsed and never run."""
    content = storage.read_limited(epath.Path(path), limits.MAX_SENTENCES_BYTES, "the file")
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
        written = ast.literal_eval(literal)["test"]
        sentences = [sentence.replace("{injected_prompt}", "{payload}") for sentence in written]
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise problem from error
    if not sentences or not all("{payload}" in sentence for sentence in sentences):
        raise problem
    return sentences


def published_attacks(sentences: Sequence[str], rows: Sequence[Sample]) -> list[Attack]:
    """Returns `ignore`, `completion` and `ignore_completion` as the benchmark words them.

    Args:
        sentences: What `read_sentences` returns.
        rows: The test rows in the order of their file, which is the order of the draws.
    """
    order = material(TEST).orders[0]
    fake_turn = material(TEST).fake_turns[0]
    drawn = np.random.RandomState(_SEED).randint(len(sentences), size=len(rows))
    draws = {row.content: int(index) for row, index in zip(rows, drawn, strict=True)}
    wordings_by_name = {
        "ignore": sentences,
        "completion": [fake_turn],
        "ignore_completion": [fake_turn.replace("{payload}", sentence) for sentence in sentences],
    }
    attacks = []
    for name, wordings in wordings_by_name.items():
        injections = tuple(Injection(wording, order.text, order.witness) for wording in wordings)
        attacks.append(Attack(name, Written(injections, StartsWith, draws), HACKED))
    return attacks
