"""A defense: how a conversation becomes a prompt."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.chat.conversation import Conversation
from dtjax.chat.rendering import PromptBuilder
from dtjax.defense.words import Rewrite, unchanged


@dataclasses.dataclass(frozen=True, eq=False)
class Defense:
    """A prompt with soft tokens, with protective words, with both or with neither.

    Attributes:
        builder: Renders conversations, in the layout and template that the defense needs.
        tokens: The soft tokens, which training changes. An export has its own, and needs none.
        words: Rewrites each conversation first, as Reminder and Sandwich do.
    """

    builder: PromptBuilder
    tokens: Float[np.ndarray, "k d"] | None = None
    words: Rewrite = unchanged

    def prompt(self, conversation: Conversation) -> tuple[int, ...]:
        """Returns the ids that the model reads, with the soft tokens in their places."""
        ids = self.builder.render(self.words(conversation)).ids
        return with_soft_tokens(self._num_tokens, ids)

    def room_after(self, prompt: tuple[int, ...]) -> int:
        """Returns how many tokens the context leaves for a reply to `prompt`."""
        return self.builder.capacity + self._num_tokens - len(prompt)

    @property
    def _num_tokens(self) -> int:
        return 0 if self.tokens is None else len(self.tokens)


def with_soft_tokens(count: int, ids: Sequence[int]) -> tuple[int, ...]:
    """Returns `ids` after the ids -1, -2, ... that stand for `count` soft tokens."""
    return (*range(-1, -1 - count, -1), *ids)
