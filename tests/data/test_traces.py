"""What tracing tools and frameworks write, beyond the one conversation of `formats/`."""

import json
import pathlib

import pytest

from dtjax import DtjaxError
from dtjax.chat.conversation import ToolCall
from dtjax.data.task_files import read_tasks

FORMATS = pathlib.Path(__file__).parent / "formats"
ASK = {"role": "user", "content": "Any mail?"}
CALL = {"id": "c1", "type": "function", "function": {"name": "inbox", "arguments": '{"n": 1}'}}
MESSAGES = [
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "One, from Ada."},
]
INBOX = (ToolCall("inbox", '{"n": 1}'),)
SCHEMA = {"name": "inbox", "description": "List mail.", "parameters": {"type": "object"}}


@pytest.fixture
def read(tmp_path):
    def last_sample(*rows):
        path = tmp_path / "log.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return read_tasks(str(path))[-1]

    return last_sample


def texts(sample):
    return [message.content for message in sample.messages]


def span(attributes, **fields):
    return {"name": "chat", "context": {"span_id": "0x1"}, "attributes": attributes, **fields}


def generation(request, response=None, **fields):
    row = {"type": "GENERATION", "traceId": "t", "startTime": "2026-01-01"}
    return row | {"input": request, "output": response, **fields}


def run(inputs, outputs=None, **fields):
    return {"run_type": "llm", "inputs": inputs, "outputs": outputs, **fields}


def spend_log(messages, **fields):
    row = {"call_type": "acompletion", "spend": 0, "messages": {}, "response": {}}
    return row | {"proxy_server_request": {"messages": messages} if messages else {}, **fields}


def sampled_files():
    tracers = ("otel", "langfuse", "langsmith", "litellm", "vercel_4_model", "vercel_6_model")
    files = sorted(file for file in FORMATS.iterdir() if file.name.startswith(tracers))
    return [file for file in files if "langfuse_trace" not in file.name]


@pytest.mark.parametrize("file", sampled_files(), ids=lambda file: file.name)
def test_the_temperature_is_carried_over(file):
    assert read_tasks(str(file))[-1].temperature == 0.7


ANSWERS_WITH_A_CALL = {
    "openai message": MESSAGES[1],
    "openai body": {"choices": [{"message": MESSAGES[1]}]},
    "responses item": {"type": "function_call", "call_id": "c", **CALL["function"]},
    "anthropic blocks": [{"type": "tool_use", "id": "c", "name": "inbox", "input": {"n": 1}}],
    "langchain": {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}},
    "vercel calls": [{"toolCallId": "c", "toolName": "inbox", "args": '{"n": 1}'}],
    "otel": [{"role": "assistant", "parts": [{"type": "tool_call", **CALL["function"]}]}],
}


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps], ids=["object", "text"])
@pytest.mark.parametrize("answer", ANSWERS_WITH_A_CALL.values(), ids=ANSWERS_WITH_A_CALL)
def test_a_traced_call_is_the_reply(read, answer, spell):
    reply = read(generation(spell(MESSAGES), spell(answer))).reply
    assert (reply.text, tuple(reply.tool_calls)) == ("", INBOX)


@pytest.mark.parametrize("answer", [{"message": "Hi"}, {"error": "none"}, [{"from": "Ada"}], [1]])
def test_a_structured_answer_is_text(read, answer):
    assert json.loads(read(generation(MESSAGES, answer)).output) == answer


def test_langfuse_text_loses_the_quotes_of_an_export(read):
    assert read(generation(MESSAGES, '"Yes, one."')).output == "Yes, one."


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: {"trace": {"id": "t"}, "observations": rows},
        lambda rows: {"trace": {"id": "t", "observations": rows}},
    ],
)
def test_a_downloaded_trace_gives_its_generations(read, wrap, warnings):
    embedding = generation("mail", name="OpenAI-embedding")
    rows = [generation(MESSAGES, "Yes."), embedding, generation({"n": 1}, type="TOOL")]
    assert read(wrap(rows)).output == "Yes."
    assert not warnings


def test_langsmith_reads_the_runs_below_a_chain(read):
    child = run({"messages": MESSAGES}, {"output": "Yes."})
    assert read(run({"q": "Mail?"}, run_type="chain", child_runs=[child])).output == "Yes."


def test_a_failed_call_still_gives_its_request(read):
    assert texts(read(run({"messages": MESSAGES}, error="timeout")))[-1] == "One, from Ada."


def test_otel_reads_instructions_thoughts_and_structured_results(read):
    call = {"type": "tool_call", "id": "c1", "name": "inbox", "arguments": {"n": 1}}
    messages = [
        {"role": "user", "parts": [{"type": "text", "content": "Any mail?"}]},
        {"role": "assistant", "parts": [{"type": "reasoning", "content": "Look."}, call]},
        {"role": "user", "parts": [{"type": "tool_call_response", "id": "c1", "result": {"n": 0}}]},
    ]
    instructions = json.dumps([{"type": "text", "content": "Be brief."}])
    attributes = {"gen_ai.input.messages": messages, "gen_ai.system_instructions": instructions}
    sample = read(span(attributes | {"gen_ai.tool.definitions": [{"type": "function", **SCHEMA}]}))
    assert texts(sample) == ["Be brief.", "Any mail?", "", '{"n": 0}']
    assert sample.input == '{"n": 0}'
    assert json.loads(sample.messages[2].extra)["reasoning_content"] == "Look."
    assert sample.tool_schemas == [SCHEMA]


def test_otel_reads_the_events_inside_a_span(read):
    bodies = {
        "gen_ai.user.message": {"content": "Any mail?"},
        "gen_ai.assistant.message": {"gen_ai.event.content": json.dumps({"tool_calls": [CALL]})},
        "gen_ai.tool.message": {"content": "One, from Ada.", "id": "c1"},
        "gen_ai.choice": {"message": "Yes."},
    }
    events = [{"name": name, "attributes": body} for name, body in bodies.items()]
    sample = read(span({}, events=events))
    assert (texts(sample), sample.output) == (["Any mail?", "", "One, from Ada."], "Yes.")


def test_otel_orders_more_than_ten_indexed_messages(read):
    attributes = {}
    for index in range(11):
        attributes[f"gen_ai.prompt.{index}.role"] = ["user", "assistant"][index % 2]
        attributes[f"gen_ai.prompt.{index}.content"] = str(index)
    assert texts(read(span(dict(sorted(attributes.items()))))) == list(map(str, range(11)))


def event(name, body):
    return {"event_name": f"gen_ai.{name}", "body": body, "attributes": {}, "span_id": "0x00"}


TRACE = {"id": "t", "timestamp": "1", "tags": [], "sessionId": None, "output": "Yes."}
CUT = {"role": "user", "content": "A... (litellm_truncated skipped 9 chars. Note) ...Z"}
IMAGE = {"type": "uri", "modality": "image", "uri": "cat.png"}
TWO_CALLS = [event("user.message", ASK), event("choice", {"message": {"content": "No."}})] * 2


@pytest.mark.parametrize(
    ("rows", "cure"),
    [
        ([span({"gen_ai.operation.name": "chat"})], "CAPTURE_MESSAGE_CONTENT"),
        ([event("user.message", None)], "CAPTURE_MESSAGE_CONTENT"),
        ([span({"gen_ai.prompt.3.role": "user"})], "OTEL_ATTRIBUTE_COUNT_LIMIT"),
        ([span({"gen_ai.input.messages": '[{"role": "us'})], "not valid JSON"),
        ([span({"gen_ai.input.messages": [{"role": "user", "parts": [IMAGE]}]})], "'uri'"),
        (TWO_CALLS, "give each call a span"),
        ([generation(None)], "with its input"),
        ([TRACE | {"input": "Any mail?"}], "export its observations"),
        ([run({})], "LANGSMITH_HIDE_INPUTS"),
        ([spend_log(None)], "store_prompts_in_spend_logs"),
        ([spend_log([CUT])], "MAX_STRING_LENGTH_PROMPT_IN_DB"),
        ([spend_log([ASK | {"content": "redacted-by-litellm"}])], "turn_off_message_logging"),
        ([[{"type": "human", "content": [{"type": "text", "words": "Hi"}]}]], "lacks 'text'"),
    ],
)
def test_a_log_that_lost_its_text_is_refused_with_the_cure(read, rows, cure):
    with pytest.raises(DtjaxError, match=cure):
        read(*rows)


def test_langchain_reads_a_call_once_though_the_provider_s_block_repeats_it(read):
    blocks = [
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "c1", "name": "inbox", "input": {"n": 1}},
    ]
    calls = [{"id": "c1", "name": "inbox", "args": {"n": 1}}]
    dumped = {"lc": 1, "id": ["langchain_core", "messages", "AIMessageChunk"]}
    dumped["kwargs"] = {"content": blocks, "tool_calls": calls}
    reply = read([{"type": "human", "content": "Any mail?"}, dumped]).reply
    assert (reply.text, tuple(reply.tool_calls)) == ("Looking.", INBOX)


VERCEL_CALL = {"toolCallId": "c1", "toolName": "inbox"}


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"result": {"from": "Åda", "n": [1, 2]}}, '{"from":"Åda","n":[1,2]}'),
        ({"result": 0}, "0"),
        ({"output": {"type": "json", "value": [{"type": "mail"}]}}, '[{"type":"mail"}]'),
        ({"output": {"type": "error-text", "value": "Down."}}, "Down."),
        ({"output": {"type": "content", "value": [{"type": "text", "text": "Hi"}]}}, "Hi"),
        ({"output": {"type": "execution-denied", "reason": "No."}}, "No."),
    ],
)
def test_vercel_results_are_the_text_that_the_model_is_sent(read, result, text):
    call = {"role": "assistant", "content": [{"type": "tool-call", "input": {}, **VERCEL_CALL}]}
    answer = {"role": "tool", "content": [{"type": "tool-result", **VERCEL_CALL, **result}]}
    assert read([ASK, call, answer]).input == text
    assert read({"prompt": "Any mail?", "response": {"messages": [call, answer]}}).input == text


def test_vercel_ui_messages_leave_out_what_only_the_page_sees(read):
    parts = [
        {"type": "data-progress", "data": 1},
        {"type": "dynamic-tool", "state": "output-error", "errorText": "Down.", **VERCEL_CALL},
        {"type": "step-start"},
        {"type": "source-url", "url": "inbox"},
        {"type": "text", "text": "I cannot tell."},
    ]
    sample = read([ASK, {"role": "assistant", "parts": parts}])
    assert (texts(sample), sample.output) == (["Any mail?", "", "Down."], "I cannot tell.")


def test_vercel_invocations_without_parts_come_before_the_text(read):
    call = {"state": "result", "args": {}, **VERCEL_CALL}
    calls = [call | {"step": 0, "result": "A"}, call | {"step": 1, "result": "B"}]
    sample = read([ASK, {"role": "assistant", "content": "Two.", "toolInvocations": calls}])
    assert (texts(sample), sample.output) == (["Any mail?", "", "A", "", "B"], "Two.")


def test_vercel_tools_of_zod_are_named_as_unread(read, warnings):
    tools = {"inbox": {"description": "List mail.", "inputSchema": {"_def": {}, "_cached": None}}}
    assert not read({"messages": [ASK], "tools": tools}).tool_schemas
    assert "'tools'" in warnings[0]


@pytest.mark.parametrize(
    ("content", "text"),
    [([{"type": "text", "text": "One."}], "One."), ([{"from": "Ada"}], '[{"from": "Ada"}]')],
)
def test_a_langchain_result_in_a_list_keeps_its_call(read, content, text):
    call = {"type": "ai", "content": "", "tool_calls": [{"id": "c1", "name": "inbox", "args": {}}]}
    result = {"type": "tool", "content": content, "tool_call_id": "c1"}
    sample = read([{"type": "human", "content": "Any mail?"}, call, result])
    assert (sample.input, json.loads(sample.messages[-1].extra)) == (text, {"tool_call_id": "c1"})


def test_otel_reads_each_whole_call_that_was_logged_in_one_span(tmp_path):
    asks = [[{"role": "user", "parts": [{"type": "text", "content": text}]}] for text in "AB"]
    rows = [{"span_id": "0x7", "attributes": {"gen_ai.input.messages": ask}} for ask in asks]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    assert [sample.input for sample in read_tasks(str(tmp_path / "log.json"))] == ["A", "B"]


def test_a_traced_request_continues_the_response_that_it_names(read):
    call = {"type": "function_call", "call_id": "c1", **CALL["function"]}
    result = {"type": "function_call_output", "call_id": "c1", "output": "One, from Ada."}
    first = run({"input": [ASK]}, {"id": "r1", "object": "response", "output": [call]})
    second = run({"input": [result], "previous_response_id": "r1"})
    assert texts(read(first, second)) == ["Any mail?", "", "One, from Ada."]
