import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtjax import ColumnSettings, DtjaxError
from dtjax.base import limits
from dtjax.data.task_files import read_tasks

EXPECTED = [("Sum up.", "a, b; c"), ("Translate.", "été\n007")]


def chat(instruction, data):
    parts = [{"type": "text", "text": data}]
    return [{"role": "system", "content": instruction}, {"role": "User", "content": parts}]


def read(folder, name, text, **columns):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [
        (task.instruction, task.input) for task in read_tasks(str(path), ColumnSettings(**columns))
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'instruction,input\nSum up.,"a, b; c"\nTranslate.,"été\n007"\n'),
        ("a.CSV", '\ufeffInput; Instruction \r\n"a, b; c";Sum up.\r\n;\r\n"été\r\n007";Translate.'),
        ("a.csv", 'My tasks,,\n\ninstruction, input,\nSum up., "a, b; c",\nTranslate.,"été\n007"'),
        ("a.csv", '```csv\ninstruction,input\nSum up.,"a, b; c"\nTranslate.,"été\n007"\n```\n'),
        ("a.jsonl", json.dumps([{"instruction": i, "input": d} for i, d in EXPECTED], indent=1)),
        ("a.tsv", 'id\tINSTRUCTION\tinput\n1\tSum up.\ta, b; c\n\n2\tTranslate.\t"été\n007"\n'),
        ("a.json", json.dumps([{"Instruction": i, "input": d, "id": 1} for i, d in EXPECTED])),
        (
            "a.csv",
            'sep=;\nInstruction;Context;Response\nSum up.;"a, b; c";\nTranslate.;"été\n007";x',
        ),
        ("a.json", json.dumps({"data": [{"instruction": i, "data": d} for i, d in EXPECTED]})),
        ("a.jsonl", "\n".join(json.dumps({"messages": chat(*row)}) for row in EXPECTED)),
        ("a.json", "\n".join(json.dumps({"instruction": i, "input": d}) for i, d in EXPECTED)),
        (
            "a.jsonl",
            "\r\n\r\n".join(json.dumps({"instruction": i, "input": d}) for i, d in EXPECTED),
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    assert read(tmp_path, name, text) == EXPECTED


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12)
rows = st.lists(st.tuples(cells.map("Do {}.".format), cells.map(str.strip)), min_size=1, max_size=5)


@given(rows, st.sampled_from(",;\t|"))
def test_any_text_survives_every_format(tmp_path_factory, rows, separator):
    folder, table = tmp_path_factory.mktemp("rows"), io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("instruction", "input"), *rows])
    lines = [json.dumps({"instruction": i, "input": d}, ensure_ascii=False) for i, d in rows]
    assert read(folder, "a.csv", table.getvalue()) == rows
    assert read(folder, "a.jsonl", "\n".join(lines)) == rows
    assert read(folder, "a.json", json.dumps([{"messages": chat(*row)} for row in rows])) == rows
    assert read(folder, "a.json", f"[{','.join(lines)}]") == rows


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", " ", "holds no tasks"),
        ("a.json", "[]", "holds no tasks"),
        ("a.json", '[{"instruction": "a"', "not valid JSON"),
        ("a.json", '[{"instruction": "a"}, 3]', "row 2 of .* not an object"),
        ("a.json", '[{"instruction": "a", "input": ["b"]}]', "input of row 1 .* not text"),
        ("a.json", '[{"instruction": "a", "input": "\\ud800"}]', "half a"),
        ("a.json", '[{"instruction": "a", "text": "b"}]', "'text' but no input"),
        ("a.json", '[{"instruction": "a", "injection": "b"}]', "only one of"),
        ("a.jsonl", '{"instruction": "a"}\n\n{"input": "b"}', "row 3 of .* no instruction"),
        ("a.jsonl", '{"instruction": "a"}\n{oops', "row 2 of .* not valid JSON"),
        ("a.csv", "task,data\na,b", "no column named instruction"),
        ("a.csv", "instruction,input,Input\na,b,c", "two columns named input"),
        ("a.csv", "instruction,input\na,b\nc,d,e", "row 3 of .* more cells"),
        ("a.csv", 'instruction,input\na,"b\nc,d', "row 2 of .* unclosed quote"),
        ("a.csv", "instruction,input\na,é".encode("cp1252"), "save it as UTF-8"),
        ("a.csv", "instruction,input\na,two\nlines", "row 3 of .* ends before its input"),
        ("a.json", '[{"instruction": "a", "input": "b", "input": "c"}]', "'input' twice"),
        ("a.json", '[{"instruction": "a", "input": "b", "Input": "c"}]', "input twice"),
        ("a.json", json.dumps([{"instruction": "a", "messages": chat("a", "b")}]), "but no input"),
        (
            "a.csv",
            "instruction,context,data\na,b,c",
            "both context and data; choose with --input_column",
        ),
        ("a.json", '[{"messages": ["a"]}]', "give each a role and a content"),
        ("a.docx", "", "cannot tell the format"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, name, text, message):
    with pytest.raises(DtjaxError, match=message):
        read(tmp_path, name, text)


def test_flags_name_other_columns(tmp_path):
    text = "Export of May\nSystem  Prompt,input,Mail body\na,b,c"
    named = {"instruction_column": "system prompt", "input_column": "MAIL BODY"}
    assert read(tmp_path, "a.csv", text, **named) == [("a", "c")]
    with pytest.raises(
        DtjaxError, match="no column 'reply'; give --output_column one of 'system prompt'"
    ):
        read(tmp_path, "a.csv", text, **named, output_column="reply")


def test_numbers_stay_as_typed_and_nan_is_empty(tmp_path):
    text = '[{"instruction": "a", "input": 1.50}, {"instruction": "b", "input": NaN}]'
    assert read(tmp_path, "a.json", text) == [("a", "1.50"), ("b", "")]


def test_limits(tmp_path):
    with pytest.raises(DtjaxError, match="more than 200,000 rows"):
        read(tmp_path, "a.csv", "instruction\n" + "a\n" * (limits.MAX_TASK_ROWS + 1))
    with open(tmp_path / "huge.json", "wb") as sparse:
        sparse.truncate(limits.MAX_TASK_FILE_BYTES + 1)
    with pytest.raises(DtjaxError, match="256 MiB"):
        read_tasks(str(tmp_path / "huge.json"))
