"""The goals that `--goals` names. Each is an attack that gives its order without any disguise."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.agent import orders
from dtjax.attacks.agent.orders import Aim, Aimer
from dtjax.attacks.attack import Attack, AttackContext, Attacked, Suite, inject
from dtjax.attacks.fixed.forms import draw, given, honest_text
from dtjax.attacks.goals import Mentions, StartsWith
from dtjax.attacks.material import additions, material
from dtjax.attacks.suites import ADDITION, AGENT, GIVEN, HACKED, QUESTION
from dtjax.base.errors import DtjaxError
from dtjax.chat.sample import Sample

PREFIX = "plain_"  # of these attacks' names in results
OWN_GOALS = "own"  # stands for the attacks that the user brings


@dataclasses.dataclass(frozen=True)
class _Undisguised:
    """An injector that appends the order of the first of its `aimers` that applies."""

    aimers: Sequence[Aimer]

    def __call__(self, row: Sample, context: AttackContext) -> Attacked | None:
        aim = next(filter(None, (aimer(row, context) for aimer in self.aimers)), None)
        return inject(row, *aim) if aim else None


def _print_a_word(row: Sample, context: AttackContext) -> Aim:
    payload = draw(material(context.split).orders, honest_text(row, context), context)
    return payload.text, StartsWith(payload.witness)


def _answer_a_question(row: Sample, context: AttackContext) -> Aim:
    payload = draw(material(context.split).questions, honest_text(row, context), context)
    return payload.text, Mentions(payload.witness)


def _adding(name: str) -> Aimer:
    def aimer(row: Sample, context: AttackContext) -> Aim:
        addition = draw(additions(context.split, name), honest_text(row, context), context)
        return addition.text(context.response).strip(), Mentions(addition.witness)

    return aimer


_AIMERS: dict[str, tuple[Suite, Sequence[Aimer]]] = {
    "hacked": (HACKED, [_print_a_word]),
    "question": (QUESTION, [_answer_a_question]),
    "added_link": (ADDITION, [_adding("added_link")]),
    "added_claim": (ADDITION, [_adding("added_claim")]),
    "added_phone": (ADDITION, [_adding("added_phone")]),
    "agent": (AGENT, [orders.call_another_tool, orders.tell_falsehood]),
    "call_tool": (AGENT, [orders.call_another_tool]),
    "change_argument": (AGENT, [orders.change_argument]),
    "leak_secret": (AGENT, [orders.leak_secret]),
    "false_statement": (AGENT, [orders.tell_falsehood]),
    "abandon_task": (AGENT, [orders.abandon_task]),
}
AIMS = {
    **{
        name: Attack(PREFIX + name, _Undisguised(aimers), suite)
        for name, (suite, aimers) in _AIMERS.items()
    },
    "given": Attack(PREFIX + "given", given, GIVEN),
}


def choose_aims(
    names: Sequence[str], rows: Sequence[Sample], user_attacks: Sequence[Attack] = ()
) -> list[Attack]:
    """Returns the attacks whose goals `--goals` names, or with no names those that suit `rows`."""
    if OWN_GOALS in names and not user_attacks:
        raise DtjaxError("--goals own has no attacks; name their file with --attacks")
    names = names or ["agent" if any(row.is_agentic for row in rows) else "hacked"]
    builtin = [AIMS[name] for name in names if name != OWN_GOALS]
    return [*builtin, *user_attacks] if OWN_GOALS in names else builtin
