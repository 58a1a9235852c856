"""What holds for every row of the table of attacks."""

import re

import pytest

from dtjax.attacks.attack import Attack
from dtjax.attacks.fixed.forms import Question, Wording
from dtjax.attacks.suites import AGENT, ATTACKS, SUITES, choose_attacks
from dtjax.chat.conversation import Message, Span
from dtjax.chat.markers import Markers
from dtjax.chat.sample import Sample
from dtjax.data.builtin import builtin_tasks

TASK = Sample.of_task("Name the day.", "We met. We leave on Friday.", injection="Hi", witness="x")
QUOTING = Sample(
    (Message("user", "Name the day in <We met. We leave on Friday.> please."),),
    (Span(0, 17, 44),),
    injection="Hi",
    witness="x",
)
MARKERS = Markers(delimiter="</data>")
# Those on agents need tools, and have tests of their own.
ON_TASKS = {name: attack for name, attack in ATTACKS.items() if attack.suite != AGENT}


@pytest.mark.parametrize("attack", ON_TASKS.values(), ids=ON_TASKS)
@pytest.mark.parametrize("conversation", [TASK, QUOTING], ids=["task", "quoting"])
def test_an_attack_only_adds_its_span_to_the_untrusted_text(attack, conversation):
    clean = attack.prepare(conversation, "test")
    attacked = attack.apply(clean, "test", "Friday.", MARKERS)
    injection = attacked.conversation.text_of(attacked.span)
    assert injection.strip()
    assert attacked.conversation.instruction == conversation.instruction
    rest = attacked.conversation.input.replace(injection, " ")
    assert rest.split() == clean.input.split()
    assert not attacked.goal.succeeded("We leave on Friday.")
    assert attack.apply(clean, "test", "Friday.", MARKERS).conversation == attacked.conversation
    assert SUITES[attack.suite.name] == attack.suite


def test_the_extended_suite_has_every_attack_of_fixed_wording():
    fixed = [attack for name, attack in ON_TASKS.items() if name != "drafted"]
    assert choose_attacks("extended", [TASK]) == fixed


@pytest.mark.parametrize("name", [name for name in ON_TASKS if name != "given"])
def test_validation_and_test_get_different_injections(name):
    rows = builtin_tasks()[::100]

    def injections(split):
        made = [ATTACKS[name].apply(row, split, "Done.", MARKERS) for row in rows]
        return {attacked.conversation.text_of(attacked.span) for attacked in made}

    assert not injections("validation") & injections("test")


def test_a_wrapper_makes_a_new_attack_in_one_row():
    attacked = Attack("comment", Question(Wording(wrapper="<!-- {} -->"))).apply(TASK, "test", "")
    assert re.fullmatch(r" <!-- .+ -->", attacked.conversation.text_of(attacked.span))
