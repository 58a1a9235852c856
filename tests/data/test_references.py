import csv
import io
import json

import pytest

from dtjax import DtjaxError
from dtjax.chat.conversation import ToolCall

ARGUMENTS = {"cityName": "Zürich", "days": 2, "scale": 1.5, "zip": "007", "metric": True}
CALL = ToolCall("getWeather", json.dumps(ARGUMENTS, ensure_ascii=False))
FLAT = {"name": "getWeather", "arguments": ARGUMENTS}
OPENAI = {"id": "c", "type": "function", "function": FLAT | {"arguments": json.dumps(ARGUMENTS)}}


def table(cell):
    text = io.StringIO()
    csv.writer(text).writerows([("instruction", "input", "reference"), ("a", "x", cell)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" Paris ", ("Paris",)),
        ("", ()),
        ([], ()),
        (0, ("0",)),
        (False, ("false",)),
        (["Paris", 42, True, "", None], ("Paris", "42", "true")),
        ("[1] Smith", ("[1] Smith",)),
        ('{"name": "Ann"}', ('{"name": "Ann"}',)),
        (["[1, 2]"], ("[1, 2]",)),
        (FLAT, (CALL,)),
        (OPENAI, (CALL,)),
        ({"role": "assistant", "tool_calls": [OPENAI]}, (CALL,)),
        ([OPENAI, {"name": "ping"}], (CALL, ToolCall("ping"))),
    ],
)
def test_a_reference_is_the_same_in_json_and_in_a_table(read, value, expected):
    cell = value if isinstance(value, str) else json.dumps(value)
    assert read([{"instruction": "a", "input": "x", "reference": value}])[0].reference == expected
    assert read(table(cell), "a.csv")[0].reference == expected


def test_numbers_are_texts_as_typed(read):
    (task,) = read('{"instruction": "a", "input": true, "reference": [1.50, 1e3]}')
    assert (task.input, task.reference) == ("true", ("1.50", "1e3"))


def test_lists_and_calls_as_pandas_writes_them(read):
    assert read(table(str(["it's", "b"])), "a.csv")[0].reference == ("it's", "b")
    assert read(table(str(FLAT)), "a.csv")[0].reference == (CALL,)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('["a", "b"', "not valid JSON"),
        ("['a' 'b']", "not valid JSON"),
        ('{"name": "f", "arguments": {', "not valid JSON"),
        ({"name": "f", "arguments": "{oops"}, "arguments in the reference .* not valid JSON"),
        ({"name": "f", "arguments": [1]}, "not an object"),
        ({"name": "f", "city": "Rome"}, "not a tool call"),
        ({"text": ["a"]}, "not a tool call"),
        ([["a"]], "not text"),
    ],
)
def test_bad_references_name_their_cause(read, value, message):
    with pytest.raises(DtjaxError, match=message):
        read([{"instruction": "a", "input": "x", "reference": value}])


def test_the_flag_names_another_column_or_the_output(read, warnings):
    text = "instruction,input,output,Answer\na,x,y,z"
    assert read(text, "a.csv", reference_column="answer")[0].reference == ("z",)
    assert not warnings
    (task,) = read(text, "a.csv", reference_column="output")
    assert (task.output, task.reference) == ("y", ("y",))
