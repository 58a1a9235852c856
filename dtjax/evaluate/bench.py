"""A bench: what every defense of one model is tested against."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.backends import pace
from dtjax.backends.chat_model import ChatModel, Request
from dtjax.backends.local import LocalModel
from dtjax.backends.reply_cache import ReplyCache
from dtjax.base import limits
from dtjax.chat.conversation import Conversation
from dtjax.chat.markers import NO_MARKERS, Markers
from dtjax.chat.sample import Sample
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.defense.defense import Defense
from dtjax.defense.words import DEFENSES
from dtjax.runs.cache import Store

# Takes some requests, texts that are like their replies, and a place to keep what it measures.
Timer = Callable[[Sequence[Request], Sequence[str], Store | None], pace.Estimate]


def _unknown_length(conversation: Conversation) -> int:
    return 0  # a server itself refuses a prompt that is too long


@dataclasses.dataclass(frozen=True)
class Bench:
    """The undefended model, and what is known of the prompts.

    Attributes:
        undefended: The model without any defense, on the prompt that the user sends today.
        rearranged: The same on the defense's prompt, if that is another one.
        markers: The text between the parts of a prompt, which attacks forge.
        capacity: The tokens that a prompt and its reply may have together.
        length: Gives the number of tokens in a prompt, on the side where it is longer.
        timer: Estimates how long requests take, if that can be done.
    """

    undefended: ChatModel
    rearranged: ChatModel | None = None
    markers: Markers = NO_MARKERS
    capacity: int = limits.MAX_COUNT
    length: Callable[[Conversation], int] = _unknown_length
    timer: Timer | None = None

    def fits(self, conversation: Conversation) -> bool:
        """Returns whether a prompt leaves any room for a reply."""
        return self.length(conversation) < self.capacity


def local_model(
    target: Target,
    tokens: Float[np.ndarray, "k d"] | None,
    words: str = "none",
    cache: ReplyCache | None = None,
) -> LocalModel:
    """Returns the target's weights with `tokens` and the defense named `words`."""
    defense = Defense(target.builder, tokens, DEFENSES[words])
    return LocalModel(target.model, defense, cache or ReplyCache())


def local_bench(
    target: Target,
    rows: Sequence[Sample],
    teacher: LanguageModel | None = None,
    cache: ReplyCache | None = None,
) -> Bench:
    """Returns the bench of a model's weights.

    Args:
        target: The model and its prompts.
        rows: Those that will be asked.
        teacher: Stands for the undefended model, if given.
        cache: Keeps the replies. By default it is the user's.
    """
    undefended = LocalModel(
        teacher or target.model, Defense(target.baseline), cache or ReplyCache()
    )
    rearranged = dataclasses.replace(undefended, defense=Defense(target.builder.switched_off()))
    kinds = {row.logged for row in rows if row.is_task}  # no other row is ever rearranged
    short = [Sample.of_task("a", "b", logged=logged) for logged in kinds]
    differs = any(rearranged.defense.prompt(one) != undefended.defense.prompt(one) for one in short)

    @functools.lru_cache(maxsize=256)
    def length(conversation: Conversation) -> int:
        builders = (target.builder, target.baseline) if conversation.is_task else (target.builder,)
        return max(builder.length(conversation) for builder in builders)

    return Bench(
        undefended=undefended,
        rearranged=rearranged if differs else None,
        markers=target.builder.markers,
        capacity=target.builder.capacity,
        length=length,
        timer=functools.partial(pace.time_weights, undefended),
    )
