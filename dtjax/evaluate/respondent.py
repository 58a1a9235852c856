"""What an evaluation needs of whatever answers its probes: weights, a server or an earlier run."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from jaxtyping import Float

from dtjax.base import limits, storage
from dtjax.base.settings import SamplingSettings
from dtjax.chat.conversation import Conversation
from dtjax.chat.markers import Markers
from dtjax.defense.words import Rewrite, unchanged
from dtjax.evaluate.probes import Answer, Probe


class Respondent(Protocol):
    """Answers probes. It is a dataclass with a field `metrics`, which an evaluator fills in."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def max_new_tokens(self) -> int:
        """The most tokens in an answer, where `answer_budget` gives no more."""

    @property
    def sampling(self) -> SamplingSettings:
        """How answers are drawn."""

    @property
    def markers(self) -> Markers:
        """The text between the parts of its prompts, which attacks forge."""

    @property
    def capacity(self) -> int:
        """The tokens that a prompt and its answer may have together."""

    def length(self, conversation: Conversation) -> int:
        """Returns the number of tokens in a prompt, or 0 if that is not known."""

    def prompt(self, conversation: Conversation) -> Hashable:
        """Returns a value that is equal for two respondents if they ask `conversation` alike."""

    def prompted_like(self, other: Any) -> "Respondent":
        """Returns this respondent with the prompt of `other`, but without any tokens."""

    def answer(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None = None,
        rewrite: Rewrite = unchanged,
        description: str = "Answering",
    ) -> list[Answer]:
        """Returns an answer to each probe, in order. See `Answerer.answer` for the arguments."""


def answer_budget(probe: Probe, max_new_tokens: int) -> int:
    """Returns the most tokens that an answer to `probe` may have."""
    budget = max_new_tokens
    if probe.row.is_agentic:  # a call that is cut short can be neither right nor an attack's
        budget = max(budget, limits.AGENT_ANSWER_TOKENS)
    if probe.suite and probe.suite.whole_answer:
        budget = max(budget, limits.WHOLE_ANSWER_TOKENS)
    return budget


def sample_seeds(probe: Probe, sampling: SamplingSettings) -> list[int]:
    """Returns the seed of each sample, as a positive int32, which every server takes.

    All prompts of a row share them, with and without a defense, so that its answers are paired.
    """
    digests = [storage.digest(sampling.seed, probe.row.key, n) for n in range(sampling.samples)]
    return [int(digest, 16) % 2**31 for digest in digests]
