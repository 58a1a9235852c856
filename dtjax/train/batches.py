"""Packs training examples into batches, with the targets of the label and of each loss term."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from dtjax.defense.defense import with_soft_tokens
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.packing import Ids, Pack, bucket, pack_for_training
from dtjax.train.labels import Label
from dtjax.train.loss import LabelledBatch, Targets, TermTargets
from dtjax.train.term import NamedTokens, Term


@dataclasses.dataclass(frozen=True)
class Example:
    """A prompt, and what the answer to it should be.

    Attributes:
        prompt: Its ids, in which -1 - i stands for soft token i.
        label: The answer to learn.
        named: The targets of each loss term that has any here.
    """

    prompt: Ids
    label: Label
    named: Mapping[Term, NamedTokens] = dataclasses.field(default_factory=dict)


def pack_examples(
    examples: Sequence[Example], plan: DevicePlan, terms: Sequence[Term] = ()
) -> list[LabelledBatch]:
    """Returns `examples` as batches. Each has targets for all `terms`, so they compile alike."""
    # An answer's last token is predicted but never read.
    sequences = [(*example.prompt, *example.label.answer)[:-1] for example in examples]
    return [
        LabelledBatch(packed.batch, _targets(packed, examples, terms))
        for packed in pack_for_training(sequences, plan)
    ]


def labelled_batches(
    pairs: Sequence[tuple[Ids, Label]], token_count: int, plan: DevicePlan
) -> list[LabelledBatch]:
    """Packs prompts and their labels, with `token_count` soft tokens before each prompt."""
    examples = [Example(with_soft_tokens(token_count, prompt), label) for prompt, label in pairs]
    return pack_examples(examples, plan)


def _targets(packed: Pack, examples: Sequence[Example], terms: Sequence[Term]) -> Targets:
    held = [examples[index] for index in packed.places]
    answer_places = [
        places[-len(example.label.answer) :]
        for places, example in zip(packed.places.values(), held, strict=True)
    ]
    total = sum(map(len, answer_places))
    size = bucket(total, packed.batch.ids.size)
    return Targets(
        places=_padded(answer_places, size),
        ids=_padded([example.label.ids for example in held], size),
        probabilities=_padded([example.label.probabilities for example in held], size),
        total=np.asarray(total),
        terms=tuple(_term_targets(term, held, size) for term in terms),
    )


def _term_targets(term: Term, examples: Sequence[Example], size: int) -> TermTargets:
    positions = [
        example.named.get(term, {}).get(position, {})
        for example in examples
        for position in range(len(example.label.answer))
    ]
    ids = np.zeros((size, term.width), np.int32)
    weights = np.zeros((size, term.width), np.float32)
    for row, named in enumerate(positions):
        if len(named) > term.width:
            raise ValueError(f"a loss term names {len(named)} tokens; raise its width to that")
        ids[row, : len(named)] = list(named)
        weights[row, : len(named)] = list(named.values())
    return TermTargets(term.loss, ids, weights)


def _padded(parts: Sequence[np.ndarray], size: int) -> np.ndarray:
    joined = np.concatenate(parts)
    padding = np.zeros((size - len(joined), *joined.shape[1:]), joined.dtype)
    return np.concatenate([joined, padding])
