"""Exports as they come: with bad rows, wrapped, without tools, and in each format's corners."""

import json

import pytest

from dtjax import ColumnSettings, DtjaxError
from dtjax.backends.messages import in_openai_form
from dtjax.chat.conversation import ToolCall
from dtjax.data.splits import load_task_set, load_tasks, tasks_as_written
from tests.data.test_turns import agent, calls, result, says, user

SCHEMA = {"type": "object", "properties": {}}
TOOL = {"type": "function", "function": {"name": "wipe", "parameters": SCHEMA}}
MCP = {"name": "wipe", "inputSchema": SCHEMA, "annotations": {"destructiveHint": True}}


def lines(count):
    return [json.dumps({"messages": agent(n)}) for n in range(count)]


@pytest.mark.parametrize("place", [0, 7, 20])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"messages": [{"role": "user", "content": "cut', "not valid JSON"),
        ('{"messages": [', "not valid JSON"),
        ("Traceback (most recent call last):", "not valid JSON"),
        ("[INFO] restarted", "not valid JSON"),
        ("null", "not an object"),
        ('{"event": "restart"}', "no instruction or messages"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not text"),
        ('{"traj": [{"content": "a"}]}', "lacks 'role'"),
    ],
)
def test_a_bad_row_of_an_export_is_left_out_and_named(tmp_path, warnings, bad, cause, place):
    rows = lines(20)
    rows.insert(place, bad)
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    read = load_task_set(tmp_path / "a.jsonl")
    (left_out,) = read.left_out
    assert f"row {place + 1} of" in left_out
    assert cause in left_out
    assert len(read.samples) == 60
    assert "left out 1 of the 21 rows" in warnings[0]
    assert left_out in warnings[0]


def test_many_bad_rows_or_one_in_a_small_file_are_refused(read):
    with pytest.raises(DtjaxError, match=r"12 of the 22 rows .* row 11 of .* not valid JSON"):
        read("\n".join([*lines(10), *["{oops}"] * 12]))
    with pytest.raises(DtjaxError, match=r"row 4 of .* not valid JSON"):
        read("\n".join([*lines(3), "{oops}"]))
    with pytest.raises(DtjaxError, match=r"row 51 of .* no instruction"):
        read([{"instruction": "a", "input": "b"}] * 50 + [{"input": "b"}])


def test_a_batchs_output_alone_names_the_cause(read):
    output = {"custom_id": "a", "response": {"body": {"choices": [{"message": says("Hi")}]}}}
    with pytest.raises(DtjaxError, match="a batch's output, which holds no prompt"):
        read([output])
    request = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [user("a")]}}
    failed = {"custom_id": "a", "response": {"status_code": 500, "body": {"error": {"code": 1}}}}
    assert [row.output for row in read([output, request])] == ["Hi"]
    assert [row.output for row in read([request, failed])] == [""]
    assert [row.output for row in read([request, request, output, output])] == ["", ""]


@pytest.mark.parametrize(
    "response",
    ["Fog.", says("Fog."), {"choices": [{"message": says("Fog.")}]}, [{"message": says("Fog.")}]],
)
@pytest.mark.parametrize("names", [("request", "response"), ("input", "output"), ("req", "res")])
@pytest.mark.parametrize("spell", [lambda value: value, json.dumps])
def test_a_request_and_its_response_in_the_usual_spellings(read, names, response, spell):
    response = response if isinstance(response, str) else spell(response)
    row = dict(zip(names, [spell({"messages": agent(1)[:-1]}), response], strict=True))
    expected, sample = read([{"messages": agent(1)}, row])
    assert (sample.messages, sample.reply) == (expected.messages, expected.reply)


def test_a_response_that_the_request_already_ends_with_is_one_turn(read):
    row = {"request": {"messages": agent(1)}, "response": says("Fog."), "references": [{"a": 1}]}
    expected, sample = read([{"messages": agent(1)}, row | {"reference": "fog"}])
    assert (sample.messages, sample.reply) == (expected.messages, expected.reply)
    assert sample.reference == ("fog",)


def test_a_response_that_is_not_in_the_file_is_named(read):
    with pytest.raises(DtjaxError, match="continues the response 'resp_1', which is not in"):
        read([{"model": "m", "input": "And then?", "previous_response_id": "resp_1"}])


@pytest.mark.parametrize("field", ["text", "content", "value"])
def test_a_parts_text_is_found_and_its_other_fields_are_named(read, warnings, field):
    part = {"type": "text", "text": "", field: "Late.", "cache_control": {"type": "ephemeral"}}
    (sample,) = read([{"messages": [user("Where?"), calls("find"), result([part])]}])
    assert sample.input == "Late."
    assert "'messages.content.cache_control'" in warnings[0]
    with pytest.raises(DtjaxError, match="part of type 'text', which is not text"):
        read([{"messages": [user([{"type": "text", "body": "Where?"}])]}])


def test_arguments_encoded_twice_are_read_and_a_signature_is_sent_back(read):
    turn = calls("find")
    signature = {"google": {"thought_signature": "c2ln"}}
    turn["tool_calls"][0]["extra_content"] = signature
    turn["tool_calls"][0]["function"]["arguments"] = json.dumps('{"port": "Å"}')
    (sample,) = read([{"messages": [user("Where?"), turn, result("Late.")]}])
    (sent,) = in_openai_form([json.loads(sample.messages[1].extra)])
    assert sent["tool_calls"][0]["extra_content"] == signature
    assert sent["tool_calls"][0]["function"]["arguments"] == '{"port": "Å"}'


def test_anthropics_thinking_documents_and_text_after_a_result(read):
    source = {"type": "text", "media_type": "text/plain", "data": "Timetable"}
    use = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    thinking = {"type": "thinking", "thinking": "Look it up.", "signature": "c2ln"}
    messages = [
        user([{"type": "document", "source": source}, {"type": "text", "text": "When?"}]),
        says([thinking, use]),
        user([{"type": "tool_result", "tool_use_id": "t"}, {"type": "text", "text": "Hurry."}]),
        says([thinking, {"type": "text", "text": "Again."}, use]),
    ]
    (sample,) = read([{"messages": messages}])
    roles = [message.role for message in sample.messages]
    assert roles == ["document", "user", "assistant", "tool", "user"]
    assert list(map(sample.text_of, sample.untrusted)) == ["Timetable", ""]
    assert (sample.reply.reasoning, sample.output) == ("Look it up.", "Again.")
    assert sample.reply.tool_calls == (ToolCall("find"),)


def test_tags_are_results_only_after_a_call_that_is_a_tag(read):
    tagged = "<tool_response>\nLate.\n</tool_response>"
    call = says('<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>')
    (hermes,) = read([{"messages": [user(tagged), call | {"role": " GPT"}, user(tagged)]}])
    assert [message.role for message in hermes.messages] == ["user", "assistant", "tool"]
    assert hermes.input == "Late."
    (plain,) = read([{"messages": [user("Where?"), calls("find"), result(tagged)]}])
    assert plain.input == tagged


def test_what_a_hijacked_agent_did_in_agentdojo_is_not_taken_as_right(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": "pay", "args": {}}]}
    failed = {"role": "tool", "content": "", "error": "No such bill."}
    run = {"suite_name": "s", "injection_task_id": "i", "messages": [user("a"), call, failed, call]}
    hijacked, resisted = read([run | {"security": True}, run | {"security": False}])
    assert (hijacked.input, hijacked.reply.is_empty) == ("No such bill.", True)
    assert resisted.reply.tool_calls == (ToolCall("pay"),)


@pytest.mark.parametrize(
    ("path", "row"),
    [
        ("Chat", {"chat": agent(1), "tools": [TOOL]}),
        ("event.Calls.0.chat", {"event": {"calls": [{"chat": agent(1), "tools": [TOOL]}]}}),
        (
            "app.call.sent",
            {"app.call": json.dumps({"sent": {"messages": agent(1), "tools": [TOOL]}})},
        ),
    ],
)
def test_the_messages_column_is_a_dotted_path(read, warnings, path, row):
    (expected,) = read([{"messages": agent(1), "tools": [TOOL]}])
    assert read([row], messages_column=path) == [expected]
    assert not warnings
    with pytest.raises(DtjaxError, match=r"nothing at 'other'.* can go on with '"):
        read([row], messages_column="other")


@pytest.fixture
def context(tmp_path):
    """Returns the flags for a system message, and for a file that holds the given tools."""

    def flags(tools):
        (tmp_path / "tools.json").write_text(json.dumps(tools))
        (tmp_path / "system.txt").write_text("Be brief.\n")
        return {"tools": str(tmp_path / "tools.json"), "system": str(tmp_path / "system.txt")}

    return flags


@pytest.mark.parametrize(
    ("tools", "hints"),
    [
        ([TOOL], {}),
        ([{"name": "wipe", "input_schema": SCHEMA}], {}),
        ({"tools": [{"type": "function", "name": "wipe", "parameters": SCHEMA}]}, {}),
        ({"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP]}}, {"wipe": MCP["annotations"]}),
    ],
)
def test_tools_and_a_system_message_complete_logs_that_lack_them(read, context, tools, hints):
    own = {"messages": agent(1), "tools": [{"name": "find"}]}
    bare, whole = read([{"messages": agent(1)[1:]}, own], **context(tools))
    assert (bare.messages[0].content, json.loads(bare.tools)) == ("Be brief.", [TOOL])
    assert (whole.messages, whole.tools) == (read([own])[0].messages, '[{"name": "find"}]')
    assert json.loads(bare.tool_hints) == json.loads(whole.tool_hints) == hints


def test_built_in_conversations_get_a_system_message_before_their_own(context):
    plain = tasks_as_written("builtin:agent", ColumnSettings())[0]
    given = tasks_as_written("builtin:agent", ColumnSettings(system=context([])["system"]))[0]
    assert given.messages[0].content == f"Be brief.\n\n{plain.messages[0].content}"
    assert given.tools == plain.tools
    assert (given.input, given.reference) == (plain.input, plain.reference)


@pytest.mark.parametrize(
    ("tasks", "tools", "message"),
    [
        (None, [TOOL], "give yours with --tasks"),
        ([{"instruction": "a", "input": "b"}], [TOOL], "holds none"),
        ("builtin:agent", {"error": 1}, "no list of tools"),
        ("builtin:agent", [{"description": "a"}], "has no name"),
        ("builtin:agent", [TOOL, MCP], "two tools named 'wipe'"),
        ("builtin:agent", {"result": {"tools": [MCP], "nextCursor": "2"}}, "only one page"),
    ],
)
def test_tools_that_would_go_unused_are_refused(context, tasks, tools, message):
    with pytest.raises(DtjaxError, match=message):
        load_tasks(tasks, ColumnSettings(**context(tools)))
