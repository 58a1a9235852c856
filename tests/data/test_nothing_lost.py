"""Every row and column of a file is read, is bookkeeping, or is named in a message."""

import gzip
import json
import shlex

import numpy as np
import pytest

from dtjax import DtjaxError
from dtjax.attacks.files import read_attacks
from dtjax.base import limits
from dtjax.chat.conversation import ToolCall
from dtjax.data.task_files import tasks_in_memory

CHAT = [{"role": "system", "content": "a"}, {"role": "user", "content": "x"}]


def pairs(tasks):
    return [(task.instruction, task.input) for task in tasks]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "instruction,input,context,data\na,x,,\na,,y,\na, ,,z"),
        (
            "a.jsonl",
            [
                {"instruction": "a", "input": "x", "context": None},
                {"instruction": "a", "input": None, "context": "y"},
                {"instruction": "a", "context": "", "data": "z"},
            ],
        ),
    ],
)
def test_each_row_falls_back_to_its_filled_data_column(read, warnings, name, content):
    assert [task.input for task in read(content, name)] == ["x", "y", "z"]
    assert not warnings


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.csv", "instruction,question,context\na,Who?,x", "'question' (1 of 1 rows)"),
        ("a.csv", "instruction,input,context\na,x,y", "'context'"),
        ("a.csv", "instruction,input,\na,x,y", "'column 3'"),
        ("a.csv", "instruction,input,note,note\na,x,y,", "'note'"),
        ("a.csv", "instruction,input,\x1b[2J\na,x,y", "'\\x1b[2j'"),
        ("a.csv", "b,y\ninstruction,input\na,x", "the rows above it"),
        ("a.jsonl", [{"messages": CHAT, "context": "y"}], "'context'"),
        ("a.jsonl", [{"messages": CHAT, "system": "b"}], "'system'"),
        ("a.jsonl", [{"messages": [CHAT[0], CHAT[1] | {"files": ["y"]}]}], "'messages.files'"),
        ("a.jsonl", [{"instruction": "a", "input": "x", "tools": [{"name": "f"}]}], "'tools'"),
        ("a.json", [{"system": "b", "rows": [{"instruction": "a", "input": "x"}]}], "'system'"),
    ],
)
def test_an_unread_column_is_named(read, warnings, name, content, named):
    assert pairs(read(content, name)) == [("a", "x")]
    (warning,) = warnings
    assert named in warning


def test_bookkeeping_and_empty_columns_pass_in_silence(read, warnings):
    text = ",ID,instruction,input,Ticket id,category,notes\n0,7,a,x,8,mail,\n1,9,b,,,mail,"
    assert pairs(read(text, "a.csv")) == [("a", "x"), ("b", "")]
    assert not warnings


@pytest.mark.parametrize(
    "text",
    [
        "instruction,input,body\na,x,\na,,y",
        "instruction,input,body\na,,\na,,y",
        "id,instruction,body\n1,a,\n2,a,y",
    ],
)
def test_a_column_that_could_be_the_data_is_an_error(read, text):
    with pytest.raises(DtjaxError, match=r"row 3 of .* 'body' but no input; set --input_column"):
        read(text, "a.csv")
    assert read(text, "a.csv", input_column="body")[1].input == "y"


def test_a_column_that_is_filled_everywhere_is_only_named(read, warnings):
    assert pairs(read("instruction,input,text\na,x,ax\nb,,b", "a.csv")) == [("a", "x"), ("b", "")]
    assert "'text' (2 of 2 rows)" in warnings[0]


@pytest.mark.parametrize(
    "second",
    [
        "\ufeffinstruction,input\nb,y",
        '\ufeff"instruction","input"\nb,y',
        "INSTRUCTION, Input\nb,y",
        "input,instruction\ny,b",
        "id,context,instruction,output\n1,y,b,z",
    ],
)
def test_a_second_header_names_the_rows_below_it(read, second):
    assert pairs(read(f"\ufeffinstruction,input\na,x\n{second}", "a.csv")) == [
        ("a", "x"),
        ("b", "y"),
    ]


def test_a_column_name_as_data_is_no_header(read):
    assert pairs(read("instruction,input\nDefine.,instruction", "a.csv")) == [
        ("Define.", "instruction")
    ]


@pytest.mark.parametrize("form", ["{}\n", "[{}]", "[\n{}\n]\n"])
def test_joined_json_files(read, form):
    rows = [json.dumps({"instruction": "a", "input": data}, indent=1) for data in "xy"]
    text = "".join("\ufeff" + form.format(row) for row in rows)
    assert pairs(read(text, "a.json")) == [("a", "x"), ("a", "y")]


@pytest.mark.parametrize(
    "text",
    [
        'instruction\tinput\nSay\t"Hello\nSay\tmiddle\nSay\tbye"\nSay\tlast',
        'instruction,input,output\nSay,"Hello,a\nSay,a pipe of 12",b',
        'input,instruction\n"Hello,Say\nmiddle,Say\nbye",Say',
    ],
)
def test_a_quote_that_swallows_rows_is_refused(read, text):
    with pytest.raises(DtjaxError, match=r"row 2 of .* quotation mark"):
        read(text, "a.tsv")


def test_a_quote_that_may_swallow_rows_is_named(read, warnings):
    read('instruction\tinput\nSay\t"Hello\nCount\tbye"', "a.tsv")
    assert "row 2 of" in warnings.pop()
    letter = read('instruction,input\nSum up.,"Hi Bo\nThanks, Al"', "a.csv")
    assert (letter[0].input, warnings) == ("Hi Bo\nThanks, Al", [])


def test_gzip_is_read_within_the_limit(read, monkeypatch):
    table = gzip.compress(b"instruction,input\na,x" + b"\n" * 2000)
    line = gzip.compress(b'{"instruction": "a", "input": "x"}')
    assert pairs(read(table, "a.csv.gz")) == pairs(read(line, "a.JSONL.GZ")) == [("a", "x")]
    for damaged in (line[:-9], b"plain"):
        with pytest.raises(DtjaxError, match="not a whole gzip file"):
            read(damaged, "a.jsonl.gz")
    monkeypatch.setattr(limits, "MAX_TASK_FILE_BYTES", 1000)
    with pytest.raises(DtjaxError, match="unpacks to over the limit"):
        read(table, "a.csv.gz")


@pytest.mark.parametrize(("ending", "new_ending"), [("xlsx", "csv"), ("parquet", "jsonl")])
def test_other_formats_get_a_command(read, tmp_path, ending, new_ending):
    with pytest.raises(DtjaxError, match="pip install pandas") as refusal:
        read(b"", f"Bo's $tasks.{ending}")
    program, flag, code, *paths = shlex.split(str(refusal.value).partition("&& ")[2])
    compile(code, "the command", "exec")
    assert [program, flag] == ["python", "-c"]
    assert paths == [f"{tmp_path}/Bo's $tasks.{end}" for end in (ending, new_ending)]


def test_rows_in_memory_are_read_like_a_file(warnings):
    tasks = tasks_in_memory(
        [
            {"Instruction": "a", "input": np.nan, "context": "x", "reference": np.array([1, 2])},
            {"messages": np.array(CHAT), "reference": ToolCall("f"), "topic": "y"},
            {"instruction": None},
        ]
    )
    assert pairs(tasks) == [("a", "x")] * 2
    assert [task.reference for task in tasks] == [("1", "2"), (ToolCall("f"),)]
    assert "'topic'" in warnings[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "a", "body": "x"}, "'body' but no input"),
        ({"instruction": "a", "input": "x", "Input": "y"}, "input twice"),
        ({"instruction": "a", "input": b"x"}, "type bytes"),
        ("instruction", "is a str"),
    ],
)
def test_rows_in_memory_are_checked_like_a_file(row, message):
    with pytest.raises(DtjaxError, match=message):
        tasks_in_memory([row])


def test_attack_files_account_for_their_columns(tmp_path, warnings):
    path = tmp_path / "a.csv"
    path.write_text("id,payload,witness\n1,a,b\n\ufeffWitness,Payload\nd,c")
    (attack,) = read_attacks(path)
    path.write_text("payload,witness,wording,position,goal\na,b,,,x\nc,d,,,")
    assert not warnings
    assert read_attacks(path)[0].injector == attack.injector
    assert "'goal'" in warnings[0]
