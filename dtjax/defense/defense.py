"""A defense: how a conversation becomes a prompt."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.chat.conversation import Conversation, Span
from dtjax.chat.rendering import PromptBuilder, Rendered
from dtjax.defense.words import Rewrite, unchanged


@dataclasses.dataclass(frozen=True, eq=False)
class Defense:
    """A prompt with soft tokens, with protective words, with both or with neither.

    Attributes:
        builder: Renders conversations, in the layout, template and placement of the defense.
        tokens: The soft tokens, which training changes. An export has its own, and needs none.
        words: Rewrites each conversation first, as Reminder and Sandwich do.
    """

    builder: PromptBuilder
    tokens: Float[np.ndarray, "k d"] | None = None
    words: Rewrite = unchanged

    def prompt(self, conversation: Conversation) -> tuple[int, ...]:
        """Returns the ids that the model reads, with the soft tokens in their places."""
        return place_tokens(self.builder, self.num_tokens, self.words(conversation)).ids

    def room_after(self, prompt: tuple[int, ...]) -> int:
        """Returns how many tokens the context leaves for a reply to `prompt`."""
        in_front = 0 if self.builder.num_at_data else self.num_tokens
        return self.builder.capacity + in_front - len(prompt)

    @property
    def num_tokens(self) -> int:
        """How many soft tokens there are."""
        return 0 if self.tokens is None else len(self.tokens)


def place_tokens(
    builder: PromptBuilder,
    count: int,
    conversation: Conversation,
    spans: Sequence[Span] | None = None,
) -> Rendered:
    """Returns a prompt with `count` soft tokens. Training, tests and attacks all place them here.

    The other arguments and the result are those of `PromptBuilder.render`.
    """
    if count and builder.num_at_data:
        return builder.render(conversation, spans, with_tokens=True)
    plain = builder.render(conversation, spans)
    moved = [slice(span.start + count, span.stop + count) for span in plain.spans]
    return Rendered(with_soft_tokens(count, plain.ids), tuple(moved))


def with_soft_tokens(count: int, ids: Sequence[int]) -> tuple[int, ...]:
    """Returns `ids` after the ids -1, -2, ... that stand for `count` soft tokens."""
    return (*range(-1, -1 - count, -1), *ids)
