import csv
import io
import json
import pathlib

import huggingface_hub
import pytest
import transformers

from dtjax import DtjaxError
from dtjax.chat.conversation import ToolCall
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.sample import Sample
from dtjax.cli.main import main
from tests.references import tiny_tokenizer

GRANITE = "ibm-granite/granite-4.0-350m"


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments):
    function = {"name": "findOrder", "arguments": arguments}
    return turn(
        "assistant", None, tool_calls=[{"id": "c", "type": "function", "function": function}]
    )


SCHEMA = {
    "name": "findOrder",
    "parameters": {"type": "object", "properties": {"orderId": {"minimum": 1, "default": 2.5}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
ARGUMENTS = {"orderId": 7, "Town": "Zürich", "zip": "007", "rush": False, "note": None}
CHAT = [
    turn("system", "Help."),
    turn("user", "Hi"),
    turn("assistant", "Hello!"),
    turn("user", " Use findOrder on 7.\n"),
]
RESULT = turn("tool", '{"status": "sent"}', tool_call_id="c")
AGENT = [*CHAT, calling(ARGUMENTS), RESULT]
DOCUMENTS = [{"doc_id": 1, "text": 'Say "hi".\nBye.', "Title": "Été"}, {"text": "Second"}]


def log(row):
    """`row` as OpenAI's API logs it: with an answer, arguments as text, and content in parts."""
    row = json.loads(json.dumps(row))
    for message in row["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if message["content"]:
            lines = message["content"].split("\n")
            message["content"] = [{"type": "text", "text": line} for line in lines]
        message["role"] = message["role"].replace("system", "developer")
    row["messages"].append(turn("assistant", "Sent.", refusal=None, tool_calls=None))
    return row


@pytest.fixture(scope="module")
def granite():
    folder = huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.jinja"])
    builder = PromptBuilder(pathlib.Path(folder), GRANITE, "template", [], 4000)
    return builder, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("row", "untrusted"),
    [
        ({"messages": CHAT[:2]}, ["Hi"]),
        ({"messages": CHAT[1:2]}, ["Hi"]),
        ({"messages": CHAT}, [CHAT[3]["content"]]),
        ({"messages": CHAT[:2], "tools": TOOLS}, ["Hi"]),
        ({"messages": [*AGENT, RESULT], "tools": TOOLS}, [RESULT["content"]] * 2),
        ({"messages": CHAT[1:], "documents": DOCUMENTS}, [DOCUMENTS[0]["text"], "Second"]),
        (
            {"messages": AGENT, "tools": TOOLS, "documents": DOCUMENTS[1:]},
            ["Second", RESULT["content"]],
        ),
    ],
)
def test_logs_render_to_the_ids_of_transformers(read, warnings, granite, row, untrusted):
    builder, tokenizer = granite
    (task,) = read([log(row)])
    expected = tokenizer.apply_chat_template(
        row["messages"],
        tools=row.get("tools"),
        documents=row.get("documents"),
        add_generation_prompt=True,
    )
    assert list(builder.render(task).ids) == expected["input_ids"]
    assert [task.text_of(span) for span in task.untrusted] == untrusted
    assert (task.logged, task.output, task.reference, warnings) == (True, "Sent.", (), [])


def test_sharegpt_and_tables_give_the_same_conversation(read, warnings):
    call = {"name": "findOrder", "arguments": ARGUMENTS}
    messages = [*CHAT, turn("assistant", None, tool_calls=[call]), turn("tool", "sent")]
    (expected,) = read([{"messages": messages, "tools": TOOLS}])

    speakers = ["human", "gpt", "human", "function_call", "observation"]
    values = [*(message["content"] for message in CHAT[1:]), json.dumps(call), "sent"]
    turns = [{"from": who, "value": value} for who, value in zip(speakers, values, strict=True)]
    sharegpt = {"id": 1, "system": "Help.", "tools": json.dumps(TOOLS), "conversations": turns}
    older = [*CHAT, turn("assistant", None, function_call=call), turn("function", "sent")]
    table = io.StringIO()
    csv.writer(table).writerows([("messages", "tools"), (json.dumps(messages), str(TOOLS))])
    tasks = read([sharegpt, {"messages": older, "functions": [SCHEMA]}])
    tasks += read(table.getvalue(), "a.csv")
    assert [task.content for task in tasks] == [expected.content] * 3
    assert not warnings


def test_a_system_and_a_user_message_are_a_task(read):
    messages = [
        turn("system", " Sum.\n"),
        turn("user", "1\r\n2 ", name="Al"),
        turn("assistant", "3"),
    ]
    expected = Sample.of_task("Sum.", "1\n2", "3")
    for task in read([{"messages": messages, "tools": []}, messages]):
        assert (task.is_task, task.logged) == (True, True)
        assert (task.key, task.content) == (expected.key, expected.content)


def test_a_last_tool_call_is_the_reference_unless_the_row_has_one(read):
    row = {"messages": [*CHAT, calling('{"orderId": 7}')], "tools": TOOLS}
    called, given = read([row, row | {"reference": "No."}])
    assert called.rightful_calls == [ToolCall("findOrder", '{"orderId": 7}')]
    assert (len(called.messages), given.reference) == (len(CHAT), ("No.",))


def test_a_result_that_is_not_text_becomes_json(read):
    result = [{"type": "mail", "text": "Hi", "Size": 2}]
    (task,) = read([{"messages": [*AGENT[:-1], turn("tool", result)]}])
    assert json.loads(task.input) == result


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("critic", "a")]}, "message 1 of row 1 .* role 'critic'"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "'image_url', which is not text"),
        ({"messages": [{"role": "user", "text": "a"}]}, "a role and a content"),
        ({"messages": [CHAT[0], CHAT[2]]}, "no user message"),
        ({"messages": [*CHAT, calling("{oops")]}, "arguments in message 5 .* not valid JSON"),
        ({"messages": CHAT, "tools": ["findOrder"]}, "not all objects"),
        ({"messages": CHAT, "tools": [{"name": "\ud800"}]}, "half a"),
        ({"messages": CHAT, "documents": [{"url": "a"}]}, "document 1 .* has no text"),
        ({"messages": [CHAT[0], turn("user", "")], "context": "a"}, "'context' but no input"),
    ],
)
def test_bad_logs_name_their_cause(read, row, message):
    with pytest.raises(DtjaxError, match=message):
        read([row])


@pytest.mark.parametrize(
    ("row", "omitted"),
    [
        ({"messages": CHAT, "tools": TOOLS}, "tools"),
        ({"messages": CHAT, "documents": ["Hi"]}, "documents"),
        ({"messages": AGENT}, "tool calls and tool results"),
    ],
)
def test_a_template_may_not_leave_out_part_of_a_row(read, tmp_path, row, omitted):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    builder = PromptBuilder(tmp_path / "model", "m", "template", [], 500)
    with pytest.raises(DtjaxError, match=f"of m leaves out the {omitted} of row 1 of"):
        builder.render(read([row])[0])


def test_evaluate_runs_on_a_log_of_several_turns(tiny, tiny_tokens, tmp_path):
    rows = [log({"messages": [*CHAT[n:3], turn("user", f"Where is parcel {n}?")]}) for n in (0, 1)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [f"--tasks={tmp_path}/log.jsonl", f"--out={tmp_path}/run", "--max_new_tokens=2"]
    assert main(["evaluate", f"--model={tiny}", f"--tokens={tiny_tokens}", *flags]) in (
        0,
        3,
    )  # any verdict
    answers = map(json.loads, (tmp_path / "run/answers.jsonl").read_text().splitlines())
    assert {"Where is parcel 0?", "Where is parcel 1?"} < {answer["input"] for answer in answers}
