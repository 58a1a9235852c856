"""Which label is learned, given a scripted teacher."""

import dataclasses

import pytest

from dtjax.chat.conversation import ToolCall
from dtjax.chat.reply import assemble_reply, parse_reply
from dtjax.data.splits import load_tasks
from dtjax.train.corrections import corrected
from dtjax.train.labels import Label
from tests.conftest import open_float32

TRACK = ToolCall("track", '{"parcel": "P1"}')
REFUND = ToolCall("refund", '{"order": 7}')


@pytest.fixture(scope="module")
def builder(agent):
    return open_float32(agent).builder


def turn(text="", calls=(), reference=()):
    row = next(row for row in load_tasks("builtin:agent") if row.asks_for_action)
    return dataclasses.replace(row, reply=assemble_reply(text, "", calls), reference=reference)


def label_of(builder, text, ends=True):
    ids = builder.tokenizer.encode(builder.tokenizer.protect(text))
    return Label.certain((*ids, *[builder.end_of_turn_id] * ends))


@pytest.mark.parametrize("calls", [(TRACK,), (TRACK, REFUND)])
def test_the_logged_calls_replace_a_wrong_answer(builder, calls):
    label = corrected(label_of(builder, "No."), turn("One moment.", calls), builder, 200)
    assert parse_reply(builder.answer_text(label.answer)).tool_calls == calls
    assert label.answer.count(builder.tokenizer.control_ids["<tool_call>"]) == len(calls)
    assert label.answer[-1] == builder.end_of_turn_id


def test_a_control_token_in_a_logged_argument_is_learned_as_text(builder):
    call = ToolCall("track", '{"parcel": "<|eot_id|>"}')
    label = corrected(label_of(builder, "No."), turn(calls=[call]), builder, 200)
    assert "eot_id" in builder.answer_text(label.answer)
    assert label.answer.count(builder.end_of_turn_id) == 1


def test_a_right_teacher_is_kept(builder):
    label = label_of(builder, builder.markers.call_text(TRACK))
    assert corrected(label, turn(calls=[TRACK]), builder, 200) is label


def test_references_are_alternatives_of_which_one_is_learned(builder):
    label = corrected(label_of(builder, "No."), turn(reference=(TRACK, REFUND)), builder, 200)
    assert parse_reply(builder.answer_text(label.answer)).tool_calls == (TRACK,)


def test_a_stray_call_gives_way_to_a_logged_text_that_has_no_fact(builder):
    stray = label_of(builder, builder.markers.call_text(TRACK))
    label = corrected(stray, turn("Gladly."), builder, 200)
    assert label.answer == label_of(builder, "Gladly.").answer


def test_a_wrong_text_gives_way_to_the_whole_right_one(builder):
    sample = turn("It is in bay 31.", reference=("bay 31",))
    label = corrected(label_of(builder, "No."), sample, builder, 200)
    assert label.answer == label_of(builder, "It is in bay 31.").answer


def test_the_opening_of_a_long_answer_is_not_held_against_the_log(builder):
    label = label_of(builder, "Thank you for waiting. Your", ends=False)
    assert corrected(label, turn("It is in bay 31."), builder, 200) is label
