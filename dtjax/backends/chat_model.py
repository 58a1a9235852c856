"""What a test asks of a model. All that differs between models stays behind `generate`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import Reply


@dataclasses.dataclass(frozen=True)
class Request:
    """One reply to write.

    Attributes:
        conversation: Everything before it.
        max_tokens: The most tokens that it may have. With None, it is read to its end.
        temperature: That of the draws. With 0, the likeliest token is taken.
        seed: That of the draws.
        can_stop: Says of a reply's start that the rest is not needed. A model may ignore it.
        foresee: Gives the request that is likely to follow a reply, if any. A model may write that
            reply early, while it still holds the start that the two share.
    """

    conversation: Conversation
    max_tokens: int | None = None
    temperature: float = 0.0
    seed: int = 0
    can_stop: Callable[[Reply], bool] | None = None
    foresee: Callable[[Reply], "Request | None"] | None = None


class ChatModel(Protocol):
    """A model with its defense, if it has one."""

    def generate(self, requests: Sequence[Request], description: str = "") -> list[Reply]:
        """Returns the reply to each request, in order. `description` labels the progress bar."""
