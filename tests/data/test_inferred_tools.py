"""Logs that have calls but no schemas."""

import json

import jsonschema

import dtjax
from dtjax.base.settings import ColumnSettings
from dtjax.chat.reply import parse_reply
from dtjax.data.splits import load_task_set, load_tasks
from dtjax.grading.grade import is_right
from tests import chat_server
from tests.evaluate.random_agents import calling, tool

ORDER = {"to": "ann@a.example", "lines": [{"sku": "K-1", "count": 2}], "rush": True}
CALLS = [
    ("get_order", {"id": "A-7"}),
    ("place_order", ORDER),
    ("place_order", {"to": "bo@b.example", "lines": [], "note": None}),
    ("list_orders", {}),
]


def log(number, name, arguments):
    messages = [
        {"role": "user", "content": f"See to case {number}."},
        calling(name, arguments),
        {"role": "tool", "content": f"Case {number} is open."},
        {"role": "assistant", "content": "It is open."},
    ]
    return {"messages": messages}


LOGS = [log(number, *call) for number, call in enumerate(CALLS)]


def test_every_log_offers_every_called_tool_and_each_call_fits_its_schema():
    rows = load_tasks(LOGS)
    (tools,) = {row.tools for row in rows}
    schemas = {one["name"]: one["parameters"] for one in rows[0].tool_schemas}
    assert list(schemas) == ["get_order", "list_orders", "place_order"]
    for name, arguments in CALLS:
        given = {key: value for key, value in arguments.items() if value is not None}
        jsonschema.validate(given, schemas[name])
    assert schemas["place_order"]["required"] == ["to", "lines"]
    line = schemas["place_order"]["properties"]["lines"]["items"]
    assert line["properties"] == {"sku": {"type": "string"}, "count": {"type": "number"}}
    assert "ann@" not in tools


def test_the_order_of_the_rows_changes_no_prompt():
    assert load_tasks(LOGS)[0].tools == load_tasks(LOGS[::-1])[0].tools


def test_given_schemas_and_logs_without_calls_stay_as_they_are(tmp_path):
    own = [tool("get_order", id={"type": "string"})]
    documents = {"messages": [{"role": "user", "content": "When?"}], "documents": ["On Friday."]}
    rows = load_tasks([LOGS[0] | {"tools": own}, LOGS[1], documents])
    offered = sorted([one["name"] for one in row.tool_schemas] for row in rows)
    assert offered == [[], ["get_order"], ["place_order"]]

    (tmp_path / "tools.json").write_text(json.dumps(own))
    tasks = load_task_set(LOGS, ColumnSettings(tools=str(tmp_path / "tools.json")))
    assert not tasks.has_inferred_tools
    assert json.loads(tasks.samples[0].tools) == own


def test_a_server_is_offered_them_and_the_result_says_so(tmp_path):
    with chat_server.serve(lambda body: "It is open.") as server:
        result = dtjax.run_evaluate(endpoint=server.url, tasks=LOGS, out=tmp_path / "run")
    asked = [body for body in server.requests if "See to case" in json.dumps(body)]
    assert {len(body["tools"]) for body in asked} == {3}
    assert "tools_inferred" in [finding.code for finding in result.warnings]


def test_a_task_keeps_its_prompt_and_its_wanted_call_is_still_read():
    wanted = {"name": "get_order", "arguments": {"id": "A-7"}}
    task = {"instruction": "Reply with get_order(id=...).", "input": "A-7?", "reference": wanted}
    (row,) = load_tasks([task])
    assert row.is_task
    assert is_right(parse_reply('get_order(id="A-7")', row.tool_names), row)
