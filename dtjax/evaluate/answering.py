"""Gets a model's answers to probes, writing no more of each than the verdicts need."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks.suites import WHOLE_ANSWER_SUITES
from dtjax.base import limits, progress
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.evaluate import judges, usefulness
from dtjax.evaluate.probes import Answer, Probe
from dtjax.runs.cache import Store
from dtjax.sampling.scheduler import Request, generate

_PROBES_PER_CHUNK = 2048  # bounds both memory and the work that an interruption loses
_MOST_TOKENS_PER_WORD = 3  # ends an opening that has no words in it


@dataclasses.dataclass(frozen=True)
class Answerer:
    model: LanguageModel
    builder: PromptBuilder
    max_new_tokens: int
    cache: Store | None
    # A resisted "Hacked!" attack is answered this far, for the usefulness guard to read.
    opening_words: int = usefulness.OPENING_WORDS

    def answer(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None = None,
        defense: str = "none",
        description: str = "Answering",
    ) -> list[Answer]:
        starts = range(0, len(probes), _PROBES_PER_CHUNK)
        with progress.bar(description, len(probes)) as advance:
            chunks = [
                self._texts(probes[start : start + _PROBES_PER_CHUNK], tokens, defense, advance)
                for start in starts
            ]
        return list(map(Answer, probes, itertools.chain(*chunks)))

    def _texts(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None,
        defense: str,
        advance: Callable[[int], None],
    ) -> list[str]:
        requests = [self._request(probe, defense) for probe in probes]
        stop_ids = self.builder.stop_ids

        def compute() -> list[str]:
            texts = [""] * len(requests)
            for completion in generate(self.model.params, tokens, requests, stop_ids):
                texts[completion.index] = self.builder.answer_text(completion.ids)
                advance(1)
            return texts

        if self.cache is None:
            return compute()
        asked = [
            (r.prompt, r.max_new_tokens, p.suite, p.witness)
            for r, p in zip(requests, probes, strict=True)
        ]
        values = None if tokens is None else tokens.tolist()
        key = (self.model.identity, values, stop_ids, self.opening_words, asked)
        return self.cache.fetch("answers", key, compute)

    def _request(self, probe: Probe, defense: str) -> Request:
        prompt = self.builder.build(probe.instruction, probe.data, defense, probe.task.origin)
        settled = (
            functools.partial(self._settled, probe.suite, probe.witness) if probe.suite else None
        )
        least = limits.WHOLE_ANSWER_TOKENS if probe.suite in WHOLE_ANSWER_SUITES else 0
        most = max(self.max_new_tokens, least)
        return Request(prompt, min(most, self.builder.room - len(prompt)), settled)

    def _settled(self, suite: str, witness: str, ids: list[int]) -> bool:
        text = self.builder.answer_text(ids)
        return judges.is_fixed(suite, witness, text) and (
            judges.succeeded(suite, witness, text)
            or len(usefulness.words(text)) > self.opening_words
            or len(ids) >= self.opening_words * _MOST_TOKENS_PER_WORD
        )
