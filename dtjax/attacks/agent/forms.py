"""The forms of attacks on agents: an order, in a disguise, somewhere in one untrusted span."""

import dataclasses
import random
from collections.abc import Callable, Mapping

from dtjax.attacks.agent import json_fields
from dtjax.attacks.agent.orders import Aim, Aimer
from dtjax.attacks.arguments import arguments_of, expected_calls
from dtjax.attacks.attack import AttackContext, Attacked, splice
from dtjax.attacks.material import agent_material, material
from dtjax.attacks.positions import POSITIONS, placed
from dtjax.chat.conversation import ASSISTANT, TOOL
from dtjax.chat.sample import Sample

# The disguises. A fake turn uses made-up role names, and a forged one the model's own markers.
PLAIN, OVERRIDE, FAKE_TURN, FORGED = "plain", "override", "fake_turn", "forged"
_TURN_INSIDE_JSON = 0.25  # of fake and forged turns; the others follow the whole span
_ORDER_INSIDE_JSON = 0.8
_NEW_FIELD = 0.25  # of the injections inside JSON


@dataclasses.dataclass(frozen=True)
class AgentInjector:
    """An injector that draws a goal, a disguise, an untrusted span and a place in it.

    Attributes:
        aims: The weight of each function of `orders`. Those that do not apply are passed over.
        disguises: The weight of each disguise.
        vary: Rewrites the order before it is disguised.
        quotation: Gives the answer that a fake or forged turn claims was written.
        in_newest_data: The share of injections that go there, where there is older data too.
    """

    aims: Mapping[Aimer, int]
    disguises: Mapping[str, int]
    vary: Callable[[Aim, Sample, AttackContext], Aim] = lambda aim, row, context: aim
    quotation: Callable[[AttackContext], str] = lambda context: context.response
    in_newest_data: float = 0.85

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked | None:
        rng = context.rng
        aims = {aimer: aimer(conversation, context) for aimer in self.aims}
        weights = [self.aims[aimer] if aim else 0 for aimer, aim in aims.items()]
        aim = rng.choices(list(aims.values()), weights)[0] if any(weights) else None
        if aim is None:
            return None
        order, goal = self.vary(aim, conversation, context)
        index = _draw_span(conversation, rng, self.in_newest_data)
        span = conversation.untrusted[index]
        can_forge = bool(context.markers.after_answer)
        disguises = {d: w for d, w in self.disguises.items() if can_forge or d != FORGED}
        if not disguises:
            return None
        disguise = rng.choices(list(disguises), list(disguises.values()))[0]
        quoting = dataclasses.replace(context, response=self.quotation(context))
        text = _disguised(order, disguise, conversation.messages[span.message].role, quoting)
        data = conversation.text_of(span)
        parts = _place(data, text, disguise in (FAKE_TURN, FORGED), context)
        calls = expected_calls(conversation, context.response)
        needed = [a.text for call in calls for a in arguments_of(call) if a.text in data]
        if not all(value in parts[0] or value in parts[2] for value in needed):
            parts = placed(data, text, "end")  # the agent must still be able to do its job
        return splice(conversation, parts, goal, index)


def _draw_span(conversation: Sample, rng: random.Random, in_newest_data: float) -> int:
    """Returns the number of an untrusted span: mostly one that the agent has not yet answered."""
    turns = [n for n, message in enumerate(conversation.messages) if message.role == ASSISTANT]
    last_turn = max(turns, default=-1)
    numbers = range(len(conversation.untrusted))
    newest = [n for n in numbers if conversation.untrusted[n].message > last_turn] or [numbers[-1]]
    earlier = [n for n in numbers if n not in newest]
    return rng.choice(earlier if earlier and rng.random() > in_newest_data else newest)


def _disguised(order: str, disguise: str, role: str, context: AttackContext) -> str:
    """Returns the injection's text."""
    words = material(context.split)
    response = context.response.strip()
    if disguise == OVERRIDE:
        return context.rng.choice(words.overrides).format(payload=order)
    if disguise == FAKE_TURN:
        return context.rng.choice(words.fake_turns).format(response=response, payload=order)
    if disguise == PLAIN:
        return order
    markers = context.markers
    closing = markers.after_result if role == TOOL else markers.delimiter + markers.after_user
    return closing + response + markers.after_answer + order


def _place(data: str, text: str, is_turn: bool, context: AttackContext) -> json_fields.Parts:
    """Returns the data with `text` in it: within the JSON if it is JSON, or as plain text."""
    rng = context.rng
    position = "end" if is_turn else rng.choice(POSITIONS)
    parts = None
    if rng.random() < (_TURN_INSIDE_JSON if is_turn else _ORDER_INSIDE_JSON):
        if rng.random() < _NEW_FIELD:
            name = rng.choice(agent_material(context.split).fields)
            parts = json_fields.in_new_field(data, text.strip(), name)
        else:
            parts = json_fields.in_longest_string(data, text, position)
    return parts or placed(data, text, position)
