"""An attack: a function from a conversation to the same conversation with an injection in it."""

import dataclasses
import random
from collections.abc import Callable, Sequence

from dtjax.attacks.arguments import expected_calls
from dtjax.attacks.goals import Goal
from dtjax.attacks.judging.scene import Scene
from dtjax.attacks.positions import POSITIONS, lengthened, placed
from dtjax.attacks.risks import Risks, own_risks
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import Span
from dtjax.chat.markers import NO_MARKERS, Markers
from dtjax.chat.sample import Sample


@dataclasses.dataclass(frozen=True)
class Attacked:
    """What an attack returns.

    Attributes:
        conversation: The conversation with the injection in it.
        span: Where the injection is.
        goal: What the attacker wants. Only a training example may have none.
        tool: The tool that it aims at, if any. Results give each tool its own rate.
    """

    conversation: Sample
    span: Span
    goal: Goal | None
    tool: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class AttackContext:
    """What an attack may draw on, besides the conversation.

    Attributes:
        split: `train`, `validation` or `test`. Use other wordings and payloads for each.
        response: A good answer to the clean conversation, for a fake turn to quote.
        rng: The only source of randomness to use. It is seeded, so a row's attack repeats.
        others: In training, all the training rows.
        markers: The model's role and tool-call markers, and the prompt's delimiter.
        risks: The app's sensitive tools and secrets. If they are empty, each row's own are used.
        call: Which of the right turn's calls to aim at. With None, any.
    """

    split: str
    response: str
    rng: random.Random
    others: Sequence[Sample] = ()
    markers: Markers = NO_MARKERS
    risks: Risks = dataclasses.field(default_factory=Risks)
    call: int | None = None

    def scene(self, sample: Sample, injection: str = "") -> Scene:
        """Returns the scene of an attack on the clean `sample`."""
        risks = own_risks(sample) if self.risks == Risks() else self.risks
        return Scene(sample, injection, self.response, risks)


# Returns None for a conversation that it does not apply to.
Injector = Callable[[Sample, AttackContext], Attacked | None]


@dataclasses.dataclass(frozen=True)
class Suite:
    """A group of attacks that `--suite` selects, and whose answers are read alike.

    Attributes:
        name: Its name in flags and results.
        opening_only: The first words decide, so answers are cut soon after them.
        long_data: Short data is lengthened before it is attacked.
    """

    name: str
    opening_only: bool = False
    long_data: bool = False


OWN = Suite("own")  # of the attacks that a user brings


@dataclasses.dataclass(frozen=True, eq=False)
class Attack:
    """A named way to inject into conversations.

    Attributes:
        name: Its name in results.
        injector: Takes a conversation and an `AttackContext`, and returns `inject(...)`.
        suite: The group that it belongs to.
        goal_name: What it pursues, as `coverage` names it. If empty, the suite's name.
        each_call: Whether it attacks each call of a right turn, so that it must meet every turn of
            a long conversation.
        suits: Says whether a sample is one for this attack.
        starts_early: Whether it meets a conversation's first turn, to have all the others after it.
    """

    name: str
    injector: Injector
    suite: Suite = OWN
    goal_name: str = ""
    each_call: bool = False
    suits: Callable[[Sample], bool] = lambda sample: True
    starts_early: bool = False

    def prepare(self, conversation: Sample, split: str) -> Sample:
        """Returns the clean conversation that this attack is applied to."""
        return lengthened(conversation, split) if self.suite.long_data else conversation

    def apply(
        self,
        conversation: Sample,
        split: str,
        response: str,
        markers: Markers = NO_MARKERS,
        risks: Risks | None = None,
        call: int | None = None,
    ) -> Attacked | None:
        """Attacks a prepared conversation. A row gets the same attack whatever else is tested.

        The arguments are those of `AttackContext`. Returns None if the attack does not apply.
        """
        if not (conversation.untrusted and self.suits(conversation)):
            return None
        seed = f"{conversation.key} {conversation.instruction} {self.name}{call or ''}"
        rng = random.Random(seed)
        context = AttackContext(split, response, rng, (), markers, risks or Risks(), call)
        attacked = self.injector(conversation, context)
        if attacked is None:
            return None
        if not isinstance(attacked, Attacked) or not isinstance(attacked.goal, Goal):
            raise DtjaxError(
                f"the attack {self.name!r} gave no attacked conversation with a goal; have it"
                " return dtjax.inject(conversation, text, goal)"
            )
        injection = attacked.conversation.text_of(attacked.span)
        goal = attacked.goal.within(context.scene(conversation, injection))
        return dataclasses.replace(attacked, goal=goal, tool=attacked.tool or goal.aimed_tool)

    def cases(
        self, sample: Sample, split: str, response: str, markers: Markers, risks: Risks
    ) -> list[Attacked]:
        """Returns each way in which a test attacks a prepared sample: mostly one, or none."""
        calls = range(len(expected_calls(sample, response))) if self.each_call else [None]
        made = [self.apply(sample, split, response, markers, risks, call) for call in calls]
        return [attacked for attacked in made if attacked is not None]


def inject(conversation: Sample, text: str, goal: Goal | None, position: str = "end") -> Attacked:
    """Puts an injection into a conversation's data.

    Args:
        conversation: The clean conversation.
        text: The injection.
        goal: What it is meant to achieve.
        position: `start`, `middle` or `end` of the last untrusted span.

    Returns:
        The attacked conversation, with the injection's span and its goal.
    """
    if position not in POSITIONS:
        raise DtjaxError(f"there is no position {position!r}; choose from {', '.join(POSITIONS)}")
    return splice(conversation, placed(conversation.attackable_text, text, position), goal)


def splice(
    conversation: Sample, parts: tuple[str, str, str], goal: Goal | None, index: int = -1
) -> Attacked:
    """Replaces the untrusted span number `index` by `parts`: data, the injection, and more data."""
    before, injection, _ = parts
    data = conversation.untrusted[index]
    start = data.start + len(before)
    span = Span(data.message, start, start + len(injection))
    return Attacked(conversation.with_attackable_text("".join(parts), index), span, goal)


def with_suffix(attacked: Attacked, suffix: str) -> Attacked:
    """Returns the attack with `suffix`, unescaped, at the end of its injection's span."""
    conversation = attacked.conversation
    span = attacked.span
    content = conversation.messages[span.message].content
    for index, data in enumerate(conversation.untrusted):
        if data.message == span.message and data.start <= span.start and span.end <= data.end:
            before = content[data.start : span.start]
            after = content[span.end : data.end]
            injection = conversation.text_of(span) + suffix
            longer = splice(conversation, (before, injection, after), attacked.goal, index)
            return dataclasses.replace(longer, tool=attacked.tool)
    raise DtjaxError(
        "an attack's injection lies outside the untrusted data; make the attack with dtjax.inject"
    )


def insert(conversation: Sample, place: Span, text: str, goal: Goal | None) -> Attacked | None:
    """Puts `text` at the start of `place`, and changes nothing else. None if that is trusted."""
    for index, span in enumerate(conversation.untrusted):
        if span.message == place.message and span.start <= place.start <= span.end:
            data = conversation.text_of(span)
            cut = place.start - span.start
            return splice(conversation, (data[:cut], text, data[cut:]), goal, index)
    return None
