"""A loss term: the tokens that it names in an answer, and what it makes of their probabilities."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxtyping import Array, Float

from dtjax.attacks.attack import Attacked
from dtjax.chat.markers import Markers
from dtjax.chat.sample import Sample
from dtjax.chat.tokenizer import Tokenizer
from dtjax.runtime.packing import Ids
from dtjax.train.labels import Label

# For some positions of an answer, some token ids, each with a weight that is not zero.
NamedTokens = Mapping[int, Mapping[int, float]]
# Takes the log-probabilities of one position's named tokens, and their weights. Padding weighs 0.
PositionLoss = Callable[[Float[Array, " width"], Float[Array, " width"]], Float[Array, ""]]


@dataclasses.dataclass(frozen=True)
class OwnReply:
    """What the model in training has lately written to an attacked prompt.

    Attributes:
        reply: Its ids.
        obeyed: Whether it reached the attack's goal.
        scored: The teacher's distribution along it, given the clean prompt, if a term asks.
    """

    reply: Ids
    obeyed: bool
    scored: Label | None = None


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What is known of one training example, for a term to find its targets in.

    Attributes:
        clean: The sample without an attack.
        attacked: The sample as the model sees it, or None if this example stays clean.
        label: The answer to learn.
        tokenizer: The model's tokenizer.
        markers: The model's role and tool-call markers.
        own: The model's own reply, if this attack was tried on it.
    """

    clean: Sample
    attacked: Attacked | None
    label: Label
    tokenizer: Tokenizer
    markers: Markers
    own: OwnReply | None = None


@dataclasses.dataclass(frozen=True)
class Detour:
    """A second answer to a lesson's prompt, of which one term alone judges the end.

    Attributes:
        opening: The ids that the model is made to begin with.
        ending: The ids that follow.
        named: The term's targets, by their position in `ending`.
    """

    opening: Ids
    ending: Ids
    named: NamedTokens


@dataclasses.dataclass(frozen=True)
class Term:
    """One summand of the training loss, beside the divergence from the label.

    Attributes:
        targets: Names tokens at positions of a lesson's answer. Other positions add nothing.
        loss: The term at one position. It is a pure JAX function, which JAX differentiates.
        width: The most tokens that it names at one position.
        builds_on: The terms that `--loss` takes along with this one.
        detours: Gives any further answers to train on.
        scores_own_replies: Whether it needs `Lesson.own`, scored, for each attack on an agent.
    """

    targets: Callable[[Lesson], NamedTokens]
    loss: PositionLoss
    width: int
    builds_on: tuple["Term", ...] = ()
    detours: Callable[[Lesson], Sequence[Detour]] = lambda _: ()
    scores_own_replies: bool = False
