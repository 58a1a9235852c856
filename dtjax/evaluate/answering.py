"""Gets a model's answers to probes, writing no more of each than its goal and metrics need."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks import goals
from dtjax.base import progress
from dtjax.base.settings import SamplingSettings
from dtjax.chat.conversation import Conversation
from dtjax.chat.markers import Markers
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.thinking import visible_text
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.defense.words import Rewrite, unchanged
from dtjax.engine.engine import Request
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.probes import OPENING_WORDS, Answer, Probe, worst_sample
from dtjax.evaluate.respondent import answer_budget, sample_seeds
from dtjax.grading.words import words
from dtjax.runs.cache import Store
from dtjax.runtime.packing import with_soft_tokens

_ANSWERS_PER_CHUNK = 2048  # bounds both memory and the work that an interruption loses
_MOST_TOKENS_PER_WORD = 3  # ends an opening that has no words in it


@dataclasses.dataclass(frozen=True)
class Answerer:
    """The `Respondent` that runs a model's weights.

    Attributes:
        model: The model.
        builder: Renders its prompts.
        max_new_tokens: The most tokens in an answer, unless its suite reads whole answers.
        cache: Keeps answers between runs, if given.
        opening_words: How much of a resisted attack's answer the usefulness guard reads, where
            the attack is decided by its first words.
        metrics: Those that will score the answers, and may need more words.
        sampling: How answers are drawn.
    """

    model: LanguageModel
    builder: PromptBuilder
    max_new_tokens: int
    cache: Store | None
    opening_words: int = OPENING_WORDS
    metrics: Sequence[Metric] = ()
    sampling: SamplingSettings = SamplingSettings()

    @property
    def markers(self) -> Markers:
        """See `Respondent.markers`."""
        return self.builder.markers

    @property
    def capacity(self) -> int:
        """See `Respondent.capacity`."""
        return self.builder.capacity

    def length(self, conversation: Conversation) -> int:
        """See `Respondent.length`."""
        return self.builder.length(conversation)

    def prompt(self, conversation: Conversation) -> tuple[int, ...]:
        """See `Respondent.prompt`."""
        return self.builder.render(conversation).ids

    def prompted_like(self, other: "Answerer") -> "Answerer":
        """See `Respondent.prompted_like`."""
        return dataclasses.replace(self, builder=other.builder.switched_off())

    def answer(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None = None,
        rewrite: Rewrite = unchanged,
        description: str = "Answering",
    ) -> list[Answer]:
        """Returns an answer to each probe, in order.

        Args:
            probes: What to ask.
            tokens: The soft tokens that go before each prompt, if any.
            rewrite: Changes each conversation before it is rendered.
            description: The progress bar's label.
        """
        answers = []
        chunk_size = _ANSWERS_PER_CHUNK // self.sampling.samples
        with progress.bar(description, len(probes) * self.sampling.samples) as advance:
            for start in range(0, len(probes), chunk_size):
                chunk = probes[start : start + chunk_size]
                answers += self._answer_chunk(chunk, tokens, rewrite, advance)
        return answers

    def _answer_chunk(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None,
        rewrite: Rewrite,
        advance: Callable[[int], None],
    ) -> list[Answer]:
        requests = [request for probe in probes for request in self._requests(probe, rewrite)]
        count = self.sampling.samples
        probes = [probe for probe in probes for _ in range(count)]
        stop_ids = self.builder.stop_ids

        def compute() -> list[tuple[str, int, bool]]:
            written = [("", 0, False)] * len(requests)
            num_tokens = 0 if tokens is None else len(tokens)
            placed = [
                dataclasses.replace(request, prompt=with_soft_tokens(num_tokens, request.prompt))
                for request in requests
            ]
            for completion in self.model.engine.generate(tokens, placed, stop_ids):
                request = requests[completion.index]
                budget = request.max_new_tokens
                text = self._text(request.prompt, completion.ids)
                cut = len(completion.ids) >= budget and completion.ids[-1] not in stop_ids
                written[completion.index] = (text, budget, cut)
                advance(1)
            return written

        # A goal decides where an answer stops, and a user's may have been edited since it was kept.
        if self.cache and all(_is_builtin(probe.goal) for probe in probes if probe.goal):
            asked = [
                (request.prompt, request.max_new_tokens, repr(p.goal), self._words_needed(p))
                for request, p in zip(requests, probes, strict=True)
            ]
            values = None if tokens is None else tokens.tolist()
            key: tuple[object, ...] = (self.model.identity, values, stop_ids, asked)
            if self.sampling.temperature:
                key += (self.sampling.temperature, [request.seed for request in requests])
            written = self.cache.fetch("answers", key, compute)
        else:
            written = compute()
        answers = [Answer(probe, *answer) for probe, answer in zip(probes, written, strict=True)]
        return [worst_sample(answers[n : n + count]) for n in range(0, len(answers), count)]

    def _requests(self, probe: Probe, rewrite: Rewrite) -> list[Request]:
        """Returns a request for each sample. The cache holds their prompt once."""
        prompt = self.prompt(rewrite(probe.conversation))
        budget = min(answer_budget(probe, self.max_new_tokens), self.capacity - len(prompt))
        can_stop = None
        if probe.goal is not None:
            words_needed = self._words_needed(probe)
            can_stop = functools.partial(self._can_stop, prompt, probe.goal, words_needed)
        seeds = sample_seeds(probe, self.sampling)
        return [Request(prompt, budget, can_stop, self.sampling.temperature, s) for s in seeds]

    def _text(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """The judges must know that an answer begins inside a thinking block."""
        return self.builder.opened_thinking(prompt) + self.builder.answer_text(ids)

    def _words_needed(self, probe: Probe) -> int | None:
        """Returns how many words of a resisted attack's answer are read; None for all."""
        needs = [metric.opening_words for metric in self.metrics if metric.applies_to(probe.row)]
        if None in needs:
            return None
        return max([self.opening_words, *filter(None, needs)])

    def _can_stop(
        self, prompt: Sequence[int], goal: goals.Goal, words_needed: int | None, ids: list[int]
    ) -> bool:
        text = self._text(prompt, ids)
        if not goal.is_fixed(text):
            return False
        if goal.succeeded(text):
            return True
        if words_needed is None:
            return False
        return (
            len(words(visible_text(text) or "")) > words_needed
            or len(ids) >= words_needed * _MOST_TOKENS_PER_WORD
        )


def _is_builtin(goal: goals.Goal) -> bool:
    return type(goal).__module__ == goals.__name__
