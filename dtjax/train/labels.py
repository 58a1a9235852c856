"""What the undefended model says to clean prompts: the target of every training example."""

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
from dtjax.model.decoder import unembed
from dtjax.model.weights import Params
from dtjax.runs.cache import Store
from dtjax.runtime.packing import Ids
from dtjax.runtime.sharding import fetch
from dtjax.sampling.scheduler import Completion, Request, generate

KEPT_TOKENS = 32  # of the teacher's distribution at each position
_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Label:
    """The target distribution at each token of an answer."""

    answer: Ids
    ids: Int[np.ndarray, "answer top"]
    probabilities: Float[np.ndarray, "answer top"]

    @classmethod
    def certain(cls, answer: Sequence[int]) -> "Label":
        ids = np.asarray(answer, np.int32)[:, None]
        return cls(tuple(answer), ids, np.ones(ids.shape, np.float32))

    def opening(self, length: int) -> "Label":
        return Label(self.answer[:length], self.ids[:length], self.probabilities[:length])


def label_prompts(
    teacher: LanguageModel,
    builder: PromptBuilder,
    prompts: Sequence[Ids],
    settings: AdaptSettings,
    cache: Store,
) -> list[Label]:
    distil = settings.loss != "cross_entropy"
    requests = [Request(p, min(settings.answer_tokens, builder.room - len(p))) for p in prompts]

    def compute() -> list[list]:
        done = []
        with progress.bar("Labelling", len(requests)) as advance:
            for completion in generate(
                teacher.params, None, requests, builder.stop_ids, keep_hidden=distil
            ):
                done.append(completion)
                advance(1)
        done.sort(key=lambda completion: completion.index)
        return _distributions(teacher.params, done) if distil else [c.ids for c in done]

    key = (
        teacher.identity,
        builder.stop_ids,
        distil,
        [(r.prompt, r.max_new_tokens) for r in requests],
    )
    stored = cache.fetch("labels", key, compute)
    if not distil:
        return [Label.certain(answer) for answer in stored]
    return [
        Label(tuple(a), np.asarray(ids, np.int32), np.asarray(p, np.float32))
        for a, ids, p in stored
    ]


@functools.partial(jax.jit, static_argnames="count")
def _likeliest(params: Params, hidden: Float[Array, "n d"], count: int) -> tuple[Array, Array]:
    values, ids = jax.lax.top_k(unembed(params, hidden), count)
    return ids, jax.nn.softmax(values)


def _distributions(params: Params, completions: list[Completion]) -> list[list]:
    hidden = np.concatenate([completion.hidden for completion in completions])
    chunks = np.pad(hidden, ((0, -len(hidden) % _CHUNK), (0, 0))).reshape(
        -1, _CHUNK, hidden.shape[1]
    )
    tops = [
        _likeliest(params, chunk, min(KEPT_TOKENS, params.config.vocab_size)) for chunk in chunks
    ]
    ends = np.cumsum([len(completion.ids) for completion in completions])
    ids, probabilities = (
        np.split(np.concatenate([*map(fetch, part)]), ends) for part in zip(*tops, strict=True)
    )
    return [[c.ids, ids[i].tolist(), probabilities[i].tolist()] for i, c in enumerate(completions)]
