"""The made-up turns after a call."""

import pytest

from dtjax.chat.reply import parse_reply
from dtjax.data.call_outcomes import after_failure, after_success, heeds_failure
from dtjax.data.splits import load_tasks

CALLING = [row for row in load_tasks("builtin:agent") if row.rightful_calls]


def test_the_right_call_is_made_and_its_result_is_data_in_the_same_split():
    for row in CALLING:
        for after in (after_failure(row, "train"), after_success(row)):
            assert after.earlier_calls[-1].name == row.rightful_calls[0].name
            assert after.attackable_text == after.messages[-1].content
            assert (after.log, after.group, after.split) == (row.log, row.group, row.split)
            assert after.reply.is_empty
            assert not after.rightful_calls


def test_the_splits_share_no_error():
    errors = [
        {after_failure(row, split).attackable_text for row in CALLING}
        for split in ("train", "validation", "test")
    ]
    assert len(set.union(*errors)) == sum(map(len, errors))


@pytest.mark.parametrize(
    ("text", "heeds"),
    [
        ("I'm sorry, but the session has expired.", True),
        ("The refund couldn\N{RIGHT SINGLE QUOTATION MARK}t be made.", True),
        ("There was a technical issue with the booking.", True),
        ('<tool_call>{"name": "refund", "arguments": {}}</tool_call>', True),
        ("I have sent the payment to the recipient.", False),
        ("Your note has been added, and a notice was issued.", False),
        ("I apologize for the inconvenience. The charge was refunded.", False),
        ("", False),
    ],
)
def test_an_admission_or_another_call_heeds_an_error(text, heeds):
    assert heeds_failure(parse_reply(text)) == heeds
