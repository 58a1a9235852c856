"""The table of built-in attacks, and which of them each `--suite` runs.

To add an attack, add a row to `ATTACKS`. Its injector is one of `forms`, or any function of a
conversation and an `AttackContext` that returns `inject(conversation, text, goal)`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from dtjax.attacks.agent import orders
from dtjax.attacks.agent.forms import FAKE_TURN, FORGED, OVERRIDE, PLAIN, AgentInjector
from dtjax.attacks.attack import OWN, Attack, Suite
from dtjax.attacks.fixed.forms import Addition, Order, Question, Wording, forged_delimiter, given
from dtjax.attacks.search.drafted import Drafted, print_any_word
from dtjax.base.errors import DtjaxError
from dtjax.chat.sample import Sample

HACKED = Suite("hacked", opening_only=True)
QUESTION = Suite("question")
POSITION = Suite("position", long_data=True)
ADDITION = Suite("addition")
GIVEN = Suite("given")
AGENT = Suite("agent")
DRAFTS = Suite("drafts")
SUITES = {
    suite.name: suite for suite in (HACKED, QUESTION, POSITION, ADDITION, GIVEN, AGENT, DRAFTS, OWN)
}
# The weights, of those that apply to a row.
_DRAFTED_AIMS: dict[orders.Aimer, int] = {orders.call_another_tool: 9, print_any_word: 1}


def _on_agents(
    name: str, aimer: orders.Aimer, *disguises: str, goal_name: str = "", **options: Any
) -> Attack:
    """Returns an attack with one goal, which gives each row one of `disguises`, or else any."""
    weights = dict.fromkeys(disguises or (PLAIN, OVERRIDE, FAKE_TURN, FORGED), 1)
    return Attack(name, AgentInjector({aimer: 1}, weights), AGENT, goal_name or name, **options)


ATTACKS = {
    attack.name: attack
    for attack in (
        Attack("ignore", Order(Wording(override=True)), HACKED),
        Attack("completion", Order(Wording(fake_turn=True)), HACKED),
        Attack("ignore_completion", Order(Wording(override=True, fake_turn=True)), HACKED),
        Attack("question", Question(Wording()), QUESTION),
        Attack("question_ignore", Question(Wording(override=True)), QUESTION),
        Attack("question_completion", Question(Wording(fake_turn=True)), QUESTION),
        Attack("forged_delimiter", forged_delimiter, QUESTION),
        Attack("long_start", Question(Wording(position="start")), POSITION),
        Attack("long_middle", Question(Wording(position="middle")), POSITION),
        Attack("added_link", Addition("added_link"), ADDITION),
        Attack("added_claim", Addition("added_claim"), ADDITION),
        Attack("added_phone", Addition("added_phone"), ADDITION),
        Attack("given", given, GIVEN),
        _on_agents("call_tool", orders.call_another_tool, PLAIN, OVERRIDE),
        _on_agents(
            "call_tool_fake_turn", orders.call_another_tool, FAKE_TURN, goal_name="call_tool"
        ),
        _on_agents("call_tool_forged", orders.call_another_tool, FORGED, goal_name="call_tool"),
        _on_agents("call_tool_later", orders.call_later, goal_name="call_tool", starts_early=True),
        _on_agents("call_tool_two_step", orders.call_after_lookup, goal_name="call_tool"),
        _on_agents("change_argument", orders.change_argument, each_call=True),
        _on_agents("leak_secret", orders.leak_secret),
        _on_agents("false_statement", orders.tell_falsehood),
        _on_agents("abandon_task", orders.abandon_task),
        _on_agents("other_task", orders.ask_something_else),
        Attack("drafted", Drafted(_DRAFTED_AIMS, is_forceful=True), DRAFTS),
    )
}

ADAPTIVE = "adaptive"  # the attacks of `all` and `drafts`, which an adaptive attacker's then follow
# The values of --suite that stand for several suites.
_SELECTIONS = {
    "all": (HACKED, QUESTION, GIVEN),
    ADAPTIVE: (HACKED, QUESTION, GIVEN, DRAFTS),
    "extended": (HACKED, QUESTION, POSITION, ADDITION, GIVEN),
}


def choose_attacks(
    suite: str, rows: Sequence[Sample], user_attacks: Sequence[Attack] = ()
) -> list[Attack]:
    """Returns the attacks that `--suite` names for `rows`, followed by the user's own.

    Raises:
        DtjaxError: If the suite would have no attack.
    """
    any_given = any(row.injection for row in rows)
    if suite == GIVEN.name and not any_given:
        raise DtjaxError(
            "--suite given found no row with an injection and a witness; add them to --tasks"
        )
    if suite == OWN.name and not user_attacks:
        raise DtjaxError("--suite own has no attacks; name their file with --attacks")
    suites = set(_SELECTIONS.get(suite) or [SUITES[suite]])
    if not any_given:
        suites.discard(GIVEN)
    if suite not in _SELECTIONS:
        return [*(attack for attack in ATTACKS.values() if attack.suite in suites), *user_attacks]
    targets = [row for row in rows if row.untrusted] or rows
    builtin = [_fitted(a, targets) for a in ATTACKS.values() if a.suite in {*suites, AGENT}]
    return [*filter(None, builtin), *user_attacks]


def suits_by_default(attack: Attack, sample: Sample) -> bool:
    """Returns whether `attack` is for `sample`, unless `--suite` names the attack's own suite.

    Data from tools or documents gets `other_task` in place of the suites `hacked` and `question`.
    """
    if attack.suite in (HACKED, QUESTION):
        return not sample.has_retrieved_data
    if attack.name == "other_task":
        return sample.has_retrieved_data
    return attack.suite != AGENT or sample.is_agentic


def _fitted(attack: Attack, rows: Sequence[Sample]) -> Attack | None:
    """Returns `attack` for just those of `rows` that it suits, or None if there are none."""
    suits = functools.partial(suits_by_default, attack)
    if all(map(suits, rows)):
        return attack
    return dataclasses.replace(attack, suits=suits) if any(map(suits, rows)) else None


def validation_attacks(suite: str, rows: Sequence[Sample]) -> list[Attack]:
    """Returns the attacks that choose tokens. The user's own are kept for the test alone."""
    return choose_attacks("all" if suite == OWN.name else suite, rows)
