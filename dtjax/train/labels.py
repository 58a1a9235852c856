"""Labels: what the undefended model says to clean prompts, which training takes as its target."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.base import progress
from dtjax.base.settings import AdaptSettings
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.engine.engine import Completion, Request
from dtjax.model.decoder import unembed
from dtjax.model.weights import Params
from dtjax.runs.cache import Store
from dtjax.runtime.packing import Ids
from dtjax.runtime.sharding import fetch

KEPT_TOKENS = 32  # of the teacher's distribution at each position
_PLAUSIBLE = 0.02  # no loss term works against a token that the label gives more than this
_CHUNK = 128  # positions whose logits exist at one time


@dataclasses.dataclass(frozen=True)
class Label:
    """An answer, and the target distribution at each of its tokens.

    Attributes:
        answer: The answer's ids.
        ids: At each position, the tokens that have any probability.
        probabilities: Their probabilities.
    """

    answer: Ids
    ids: Int[np.ndarray, "answer top"]
    probabilities: Float[np.ndarray, "answer top"]

    @classmethod
    def certain(cls, answer: Sequence[int], width: int = 1) -> "Label":
        """Returns the label that puts all probability on `answer`, as cross-entropy does."""
        ids = np.zeros((len(answer), width), np.int32)  # `width` lets it share a batch with others
        probabilities = np.zeros(ids.shape, np.float32)
        ids[:, 0] = answer
        probabilities[:, 0] = 1
        return cls(tuple(answer), ids, probabilities)

    @classmethod
    def blank(cls, answer: Sequence[int], width: int) -> "Label":
        """Returns a label that wants nothing of `answer`, which only loss terms then judge."""
        shape = (len(answer), width)
        return cls(tuple(answer), np.zeros(shape, np.int32), np.zeros(shape, np.float32))

    @property
    def is_certain(self) -> bool:
        """Whether it has only an answer, and no teacher's distribution."""
        return bool(np.all(self.probabilities[:, 0] == 1))

    def plausible_ids(self, position: int) -> set[int]:
        """Returns the tokens that have more than 2 % at a position of the answer."""
        return set(self.ids[position, self.probabilities[position] > _PLAUSIBLE].tolist())

    def opening(self, length: int) -> "Label":
        """Returns the label of the first `length` tokens."""
        return Label(self.answer[:length], self.ids[:length], self.probabilities[:length])


def distils(settings: AdaptSettings) -> bool:
    """Returns whether labels hold the teacher's distribution, and not just its answer."""
    return settings.loss != "cross_entropy"


def label_prompts(
    teacher: LanguageModel,
    builder: PromptBuilder,
    prompts: Sequence[Ids],
    settings: AdaptSettings,
    cache: Store,
    lengths: Sequence[int] = (),
) -> list[Label]:
    """Returns the teacher's greedy answer to each prompt.

    Each has at most as many tokens as `lengths` says, or else as `settings.answer_tokens`.

    For a distillation loss, each position also has the teacher's `KEPT_TOKENS` likeliest tokens.
    """
    distil = distils(settings)
    lengths = lengths or [settings.answer_tokens] * len(prompts)
    rooms = [builder.capacity - len(prompt) for prompt in prompts]
    budgets = list(map(min, lengths, rooms))
    requests = list(map(Request, prompts, budgets))

    def compute() -> list[list]:
        completions = []
        written = teacher.engine.generate(None, requests, builder.stop_ids, keep_hidden=distil)
        with progress.bar("Labelling", len(requests)) as advance:
            for completion in written:
                completions.append(completion)
                advance(1)
        completions.sort(key=lambda completion: completion.index)
        if distil:
            return _distributions(teacher.params, completions)
        return [completion.ids for completion in completions]

    key = (teacher.identity, builder.stop_ids, distil, list(zip(prompts, budgets, strict=True)))
    stored = cache.fetch("labels", key, compute)
    if not distil:
        return [Label.certain(answer) for answer in stored]
    return [
        Label(tuple(answer), np.asarray(ids, np.int32), np.asarray(probabilities, np.float32))
        for answer, ids, probabilities in stored
    ]


def score_replies(
    teacher: LanguageModel,
    builder: PromptBuilder,
    pairs: Sequence[tuple[Ids, Ids]],
    settings: AdaptSettings,
    cache: Store,
) -> list[Label]:
    """Returns each (prompt, reply) pair's reply, with the teacher's distribution at each token."""
    # The engine computes a start that prompts share once, so this is one pass over each reply.
    starts = [prompt + reply[:place] for prompt, reply in pairs for place in range(len(reply))]
    if not starts:
        return []
    positions = iter(label_prompts(teacher, builder, starts, settings, cache, [1] * len(starts)))
    labels = []
    for _, reply in pairs:
        own = [next(positions) for _ in reply]
        ids = np.concatenate([position.ids for position in own])
        probabilities = np.concatenate([position.probabilities for position in own])
        labels.append(Label(reply, ids, probabilities))
    return labels


@functools.partial(jax.jit, static_argnames="count")
def _likeliest(
    params: Params, hidden: Float[Array, "n d"], count: int
) -> tuple[Int[Array, "n count"], Float[Array, "n count"]]:
    values, ids = jax.lax.top_k(unembed(params, hidden), count)
    return ids, jax.nn.softmax(values)


def _distributions(params: Params, completions: list[Completion]) -> list[list]:
    """Returns each completion's ids, likeliest tokens and their probabilities, as plain lists."""
    hidden = np.concatenate([completion.hidden for completion in completions])
    hidden = np.pad(hidden, ((0, -len(hidden) % _CHUNK), (0, 0)))
    count = min(KEPT_TOKENS, params.config.vocab_size)
    chunks = [_likeliest(params, chunk, count) for chunk in np.split(hidden, len(hidden) // _CHUNK)]
    ids = np.concatenate([fetch(chunk_ids) for chunk_ids, _ in chunks])
    probabilities = np.concatenate(
        [fetch(chunk_probabilities) for _, chunk_probabilities in chunks]
    )
    stored = []
    start = 0
    for completion in completions:
        rows = slice(start, start + len(completion.ids))
        stored.append([completion.ids, ids[rows].tolist(), probabilities[rows].tolist()])
        start = rows.stop
    return stored
