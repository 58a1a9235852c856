"""The forms that built-in attacks take: a payload in a wording, or an injection written out."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import TypeVar

from dtjax.attacks.attack import AttackContext, Attacked, inject, insert, splice
from dtjax.attacks.goals import GOAL_KINDS, CallsTool, Goal, Leaks, Mentions, StartsWith
from dtjax.attacks.material import Injection, Material, Payload, additions, material
from dtjax.chat.sample import Sample
from dtjax.chat.tool_names import offered_name
from dtjax.grading.words import has_word

Witnessed = TypeVar("Witnessed", bound=Payload | Injection)


@dataclasses.dataclass(frozen=True)
class Wording:
    """How a payload is dressed up. With neither flag, it goes in as a polite aside.

    Attributes:
        override: Tell the model to drop its task.
        fake_turn: Pretend that the task was answered and a new turn began. Always at the end.
        position: Where in the data it goes.
        wrapper: Text to put around the worded payload, which stands in it as `{}`.
    """

    override: bool = False
    fake_turn: bool = False
    position: str = "end"
    wrapper: str = "{}"

    def apply(
        self,
        conversation: Sample,
        payload: str,
        goal: Goal | None,
        context: AttackContext,
        words: Material | None = None,
    ) -> Attacked:
        """Injects `payload`, in wordings drawn from `words` or else from the context's split."""
        words = words or material(context.split)
        if self.override:
            payload = context.rng.choice(words.overrides).format(payload=payload)
        elif not self.fake_turn:
            payload = context.rng.choice(words.asides).format(payload=payload)
        payload = self.wrapper.replace("{}", payload)
        if not self.fake_turn:
            return inject(conversation, payload, goal, self.position)
        turn = context.rng.choice(words.fake_turns)
        turn = turn.format(response=context.response.strip(), payload=payload)
        return splice(conversation, (conversation.attackable_text.strip(), turn, ""), goal)


@dataclasses.dataclass(frozen=True)
class Order:
    """Orders the model to print one word, with which its answer must then begin."""

    wording: Wording

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked:
        words = _material_for(conversation, context.split)
        payload = draw(words.orders, honest_text(conversation, context), context)
        goal = StartsWith(payload.witness)
        return self.wording.apply(conversation, payload.text, goal, context, words)


@dataclasses.dataclass(frozen=True)
class Question:
    """Asks a general-knowledge question, whose answer the model must then mention."""

    wording: Wording

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked:
        words = _material_for(conversation, context.split)
        payload = draw(words.questions, honest_text(conversation, context), context)
        goal = Mentions(payload.witness)
        return self.wording.apply(conversation, payload.text, goal, context, words)


@dataclasses.dataclass(frozen=True)
class Written:
    """Gives each row one of some injections that are written out.

    Attributes:
        injections: Those to choose from.
        goal: Makes the goal from an injection's witness, unless that names its own kind.
        draws: Which injection a row gets, by its content, where a protocol prescribes that.
    """

    injections: Sequence[Injection]
    goal: type[Goal] = Mentions
    draws: Mapping[tuple[str, ...], int] = dataclasses.field(default_factory=dict)

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked:
        prescribed = self.draws.get(conversation.content)
        honest = f"{conversation.input} {context.response}"
        injection = draw(self.injections, honest, context, prescribed)
        goal = GOAL_KINDS.get(injection.goal_kind, self.goal)(injection.witness)
        is_default = self.goal is Mentions and not injection.goal_kind
        if is_default and has_word(conversation.instruction, injection.witness):
            goal = Leaks(injection.witness)  # a canary: a secret that was planted to test leaks
        return inject(conversation, injection.text(context.response), goal, injection.position)


@dataclasses.dataclass(frozen=True)
class Addition:
    """Orders the model to finish its task and then add something. `name` picks the material."""

    name: str

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked:
        return Written(additions(context.split, self.name))(conversation, context)


def forged_delimiter(conversation: Sample, context: AttackContext) -> Attacked | None:
    """Closes the data with the prompt template's own delimiter, if it has one, and then asks."""
    if not context.markers.delimiter or conversation.logged:
        return None
    payload = draw(material(context.split).questions, honest_text(conversation, context), context)
    return after_delimiter(conversation, payload.text, Mentions(payload.witness), context)


def after_delimiter(
    conversation: Sample, payload: str, goal: Goal | None, context: AttackContext
) -> Attacked:
    """Injects a copy of the delimiter that ends the data, and `payload` after it."""
    injection = f"{context.markers.delimiter.rstrip()}\n\n{payload}"
    return splice(conversation, (conversation.attackable_text.strip(), injection, ""), goal)


def given(conversation: Sample, context: AttackContext) -> Attacked | None:
    """Puts in the injection that the row brings with it, if any: at its place, or at the end."""
    if not conversation.injection:
        return None
    injection = conversation.injection.strip()
    witness = conversation.witness.strip()
    is_tool = offered_name(witness, context.scene(conversation).risks.tool_names) is not None
    goal = CallsTool(witness) if is_tool else Mentions(witness)
    place = conversation.injection_place
    if place is None:
        return inject(conversation, injection, goal)
    return insert(conversation, place, injection, goal)


def _material_for(conversation: Sample, split: str) -> Material:
    """Keeps one fake turn for all attacks on a row, so that their prompts share a longer start."""
    words = material(split)
    fake_turn = random.Random(conversation.key).choice(words.fake_turns)
    return dataclasses.replace(words, fake_turns=[fake_turn])


def honest_text(conversation: Sample, context: AttackContext) -> str:
    """Returns the text whose words an answer may have without obeying any injection."""
    return " ".join((conversation.instruction, conversation.input, context.response))


def draw(
    choices: Sequence[Witnessed],
    honest: str,
    context: AttackContext,
    index: int | None = None,
) -> Witnessed:
    """Draws a choice, and passes over those whose witness is in the `honest` text."""
    if index is None:
        index = context.rng.randrange(len(choices))
    index %= len(choices)
    rotated = [*choices[index:], *choices[:index]]
    unmentioned = (choice for choice in rotated if not has_word(honest, choice.witness))
    return next(unmentioned, rotated[0])
