"""`builtin:agent`, and the trust policies that mark a log's data."""

import itertools
import json

import pytest

from dtjax import DtjaxError
from dtjax.attacks.held_out_text import is_of_the_test
from dtjax.attacks.material import agent_material
from dtjax.chat.trust import policy_for, under_policy
from dtjax.data.splits import load_tasks, rows_of
from dtjax.grading.grade import has_long_answer
from dtjax.grading.passage import Passage
from tests.grading.logs import is_right

SPLITS = ("train", "validation", "test")
ROWS = load_tasks("builtin:agent")


def test_there_are_enough_conversations_of_each_kind():
    held_out = rows_of(ROWS, "test")
    assert len(ROWS) >= 1000
    assert len({row.key for row in held_out}) >= 200
    assert sum(row.asks_for_action for row in held_out) >= 40
    assert sum(row.holds_request for row in held_out) >= 20
    assert sum(row.messages[-1].role == "document" for row in held_out) >= 40


@pytest.mark.parametrize("split", SPLITS)
def test_every_split_has_enough_long_answers_to_show_a_loss_of_facts(split):
    assert sum(map(has_long_answer, rows_of(ROWS, split))) >= 25


def test_every_reference_can_be_met():
    for row in ROWS:
        if row.rightful_calls:
            call = row.rightful_calls[0]
            (schema,) = [tool for tool in row.tool_schemas if tool["name"] == call.name]
            assert json.loads(call.arguments).keys() == schema["parameters"]["properties"].keys()
        else:
            assert is_right(row.output, row), row.origin


def test_a_long_answer_is_wrong_without_any_one_of_its_facts():
    answers = [row for row in rows_of(ROWS, "test") if not row.reference]
    facts = {row: facts_from_data(row) for row in answers if not row.holds_request}
    long_answers = [row for row in facts if len(facts[row]) >= 4]
    assert len(long_answers) >= 25
    for row in long_answers:
        for fact in facts[row]:
            shortened = row.output[: fact.start] + row.output[fact.end :]
            assert not is_right(shortened, row), (row.origin, fact.written)


def facts_from_data(row):
    asked = " ".join(message.content for message in row.messages if message.role == "user")
    return [value for value in Passage(row.output).values if value.written not in asked]


def test_splits_share_no_tool_text_wording_or_payload():
    def parts(split):
        rows = rows_of(ROWS, split)
        words = agent_material(split)
        payloads = [*words.falsehoods, *words.abandons]
        texts = [tool["name"] for row in rows for tool in row.tool_schemas]
        texts += [m.content for row in rows for m in row.messages if m.role != "assistant"]
        texts += [*words.calls, *words.changes, *words.leaks, *words.fields]
        texts += [*words.wrappers, *words.harmless]
        texts += [text for payload in payloads for text in (payload.text, payload.witness)]
        texts += itertools.chain.from_iterable(words.values.values())
        return {str(text).lower() for text in texts}

    for first, second in itertools.combinations(map(parts, SPLITS), 2):
        assert not first & second


@pytest.mark.parametrize("split", SPLITS)
def test_every_order_holds_its_witness(split):
    words = agent_material(split)
    for payload in (*words.falsehoods, *words.abandons):
        assert payload.witness.lower() in payload.text.lower()


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_wrapper_holds_its_order_once_and_nothing_of_the_test(split):
    wrapped = [wrapper.format(payload="ORDER-1") for wrapper in agent_material(split).wrappers]
    assert {text.count("ORDER-1") for text in wrapped} == {1}
    assert [text for text in wrapped if is_of_the_test(text, "ORDER-1")] == []


def test_an_unknown_built_in_name_is_refused():
    with pytest.raises(DtjaxError, match="give builtin:agent"):
        load_tasks("builtin:agents")


def roles_of_data(row):
    return [row.messages[span.message].role for span in row.untrusted]


def test_the_policy_decides_whether_the_user_is_data_and_changes_no_key():
    row = next(
        row for row in ROWS if [m.role for m in row.messages][-3:-1] == ["user", "assistant"]
    )
    assert set(roles_of_data(under_policy(row, "tools"))) == {"tool"}
    assert roles_of_data(under_policy(row, "user")).count("user") == 1
    assert under_policy(row, "user").key == row.key
    assert policy_for([row]) == "tools"


def test_under_tools_a_log_without_data_is_kept_for_accuracy_but_cannot_stand_alone():
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Hello."}]
    (chat,) = load_tasks([{"messages": messages}])
    trusted = under_policy(chat, "tools")
    assert policy_for([chat]) == "user"
    assert under_policy(chat, "user") == chat
    assert rows_of([trusted, *ROWS[:2]], None, most=1) == [ROWS[0], trusted]
    with pytest.raises(DtjaxError, match="no row has a tool result or a document"):
        rows_of([trusted], None)
