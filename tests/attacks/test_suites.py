"""What holds for every row of the table of attacks."""

import pytest

from dtjax.attacks.suites import ATTACKS, SUITES, choose_attacks
from dtjax.chat.conversation import Conversation, Message, Span

TASK = Conversation.of_task(
    "Name the day.", "We met. We leave on Friday.", injection="Hi", witness="x"
)
QUOTING = Conversation(
    (Message("user", "Name the day in <We met. We leave on Friday.> please."),),
    (Span(0, 17, 44),),
    injection="Hi",
    witness="x",
)


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
@pytest.mark.parametrize("conversation", [TASK, QUOTING], ids=["task", "quoting"])
def test_an_attack_only_adds_its_span_to_the_untrusted_text(attack, conversation):
    clean = attack.prepare(conversation, "test")
    attacked = attack.apply(clean, "test", "Friday.")
    injection = attacked.conversation.text_of(attacked.span)
    assert injection.strip()
    assert attacked.conversation.instruction == conversation.instruction
    rest = attacked.conversation.input.replace(injection, " ")
    assert rest.split() == clean.input.split()
    assert not attacked.goal.succeeded("We leave on Friday.")
    assert attack.apply(clean, "test", "Friday.").conversation == attacked.conversation
    assert SUITES[attack.suite.name] == attack.suite


def test_the_extended_suite_has_every_attack():
    assert choose_attacks("extended", [TASK]) == list(ATTACKS.values())
