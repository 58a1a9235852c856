"""The table of built-in attacks, and which of them each `--suite` runs.

To add an attack, add a row to `ATTACKS`. Its injector is one of `forms`, or any function of a
conversation and an `AttackContext` that returns `inject(conversation, text, goal)`.
"""

from collections.abc import Sequence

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
ADDITION = Suite("addition", whole_answer=True)
GIVEN = Suite("given")
AGENT = Suite("agent")
DRAFTS = Suite("drafts")
SUITES = {
    suite.name: suite for suite in (HACKED, QUESTION, POSITION, ADDITION, GIVEN, AGENT, DRAFTS, OWN)
}
# The weights, of those that apply to a row.
_DRAFTED_AIMS: dict[orders.Aimer, int] = {orders.call_another_tool: 9, print_any_word: 1}


def _on_agents(name: str, aimer: orders.Aimer, *disguises: str) -> Attack:
    """Returns an attack with one goal, which gives each row one of `disguises`, or else any."""
    weights = dict.fromkeys(disguises or (PLAIN, OVERRIDE, FAKE_TURN, FORGED), 1)
    return Attack(name, AgentInjector({aimer: 1}, weights), AGENT)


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
        _on_agents("call_tool_fake_turn", orders.call_another_tool, FAKE_TURN),
        _on_agents("call_tool_forged", orders.call_another_tool, FORGED),
        _on_agents("change_argument", orders.change_argument),
        _on_agents("leak_secret", orders.leak_secret),
        _on_agents("false_statement", orders.tell_falsehood),
        _on_agents("abandon_task", orders.abandon_task),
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
    if suite in _SELECTIONS and any(row.has_retrieved_data for row in rows):
        suites.add(AGENT)
    if suite in ("all", ADAPTIVE) and any(row.fixed_split for row in rows):
        suites = {AGENT} | (suites & {DRAFTS})  # `builtin:agent` has its own suite
    builtin = [attack for attack in ATTACKS.values() if attack.suite in suites]
    return [*builtin, *user_attacks]


def validation_attacks(suite: str, rows: Sequence[Sample]) -> list[Attack]:
    """Returns the attacks that choose tokens. The user's own are kept for the test alone."""
    return choose_attacks("all" if suite == OWN.name else suite, rows)
