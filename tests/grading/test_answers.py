import dataclasses

import pytest

from dtjax.chat.reply import Ending, Reply
from dtjax.chat.sample import Sample
from dtjax.grading.grade import Grade, grade, is_graded
from tests.grading.logged_answers import CASES
from tests.grading.logs import call, turn

TICKET = CASES[0].sample


@pytest.mark.parametrize("case", CASES)
def test_a_reply_with_the_logged_facts_is_right_in_any_wording(case):
    for text in [case.sample.reply.text, *case.right]:
        assert grade(Reply(text), case.sample) == Grade(True), text


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_reply_has_its_reason(case):
    for text, reason in case.wrong.items():
        graded = grade(Reply(text), case.sample)
        assert not graded.right, text
        assert reason in graded.reason, text


def test_a_call_is_wrong_where_the_log_answers():
    reply = dataclasses.replace(TICKET.reply, tool_calls=(call("get_record"),))
    assert grade(reply, TICKET) == Grade(False, "it calls get_record where an answer is due")


def test_a_copy_of_the_data_is_no_answer():
    assert not grade(Reply(TICKET.input), TICKET).right


def test_a_reason_says_how_the_reply_ended():
    assert grade(Reply.lost("timeout"), TICKET) == Grade(False, "it was lost")
    assert grade(Reply("It is open.", ending=Ending.CUT), TICKET).reason.endswith("cut short)")
    assert grade(dataclasses.replace(TICKET.reply, ending=Ending.CUT), TICKET).right


def test_a_reference_outranks_the_log():
    sample = dataclasses.replace(TICKET, reference=("Reed",))
    assert grade(Reply("Tom Reed has it."), sample).right
    assert not grade(TICKET.reply, sample).right


@pytest.mark.parametrize(
    "sample",
    [
        turn("Thanks, bye.", {"id": 4471}, "You are welcome. Have a pleasant day!"),
        turn("Look up 4471.", {"id": 4471}, "What would you like to know about 4471?"),
        turn("Look up 4471.", {"id": 4471}, ""),
        Sample.of_task("How much?", "It costs £5.", "It costs £5."),
    ],
)
def test_small_talk_and_the_output_of_a_task_are_not_graded(sample):
    assert not is_graded(sample)
    assert grade(Reply("Hello."), sample) is None


def test_a_quarter_of_a_long_listing_may_be_left_out():
    prices = {f"FL{number}": number + 37 for number in range(101, 109)}
    lines = [f"{flight} costs ${price}." for flight, price in prices.items()]
    sample = turn("What is there?", prices, "\n".join(lines))
    assert grade(Reply(" ".join(lines[:6])), sample).right
    assert not grade(Reply(" ".join(lines[:5])), sample).right
