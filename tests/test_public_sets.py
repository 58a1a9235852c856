import json
import runpy

import pytest

from dtjax.attacks.suites import ATTACKS
from dtjax.data.splits import load_tasks
from tests import agents, references
from tests.grading.logs import is_right

SETS = runpy.run_path(references.ROOT / "examples" / "public_sets.py")["SETS"]


@pytest.fixture
def convert(tmp_path, capsys):
    def rows_of(name, *paths):
        rows = load_tasks(agents.write_lines(tmp_path / "log.jsonl", SETS[name](*paths)))
        assert "warning" not in capsys.readouterr().err  # every column was read
        return rows

    return rows_of


def test_bfcl_accepts_each_combination_and_leaves_out_optional_arguments(convert, tmp_path):
    parameters = {"type": "dict", "properties": {"type": {"type": "float"}}}
    question = {
        "id": "a",
        "question": [[{"role": "user", "content": "Pack it."}]],
        "function": [{"name": "pack", "parameters": parameters}],
    }
    accepted = {"unit": ["kg", ""], "boxes": [[{"size": [1, 2]}]]}
    (row,) = convert(
        "bfcl",
        agents.write_lines(tmp_path / "q", [question]),
        agents.write_lines(tmp_path / "a", [{"id": "a", "ground_truth": [{"pack": accepted}]}]),
    )
    expected = {"type": "object", "properties": {"type": {"type": "number"}}}
    assert row.tool_schemas[0]["parameters"] == expected
    assert len(row.reference) == 4
    assert is_right(agents.call_text("pack", boxes=[{"size": 2}]), row)
    assert is_right(agents.call_text("pack", boxes=[{"size": 1}], unit="kg"), row)
    assert not is_right(agents.call_text("pack", unit="kg"), row)


def test_xquad_in_squads_form(convert, tmp_path):
    asked = {"question": "Who rows?", "answers": [{"text": "Ida"}, {"text": "Ida Moss"}]}
    content = {"data": [{"paragraphs": [{"context": "Ida Moss rows.", "qas": [asked]}]}]}
    (row,) = convert("xquad", agents.write_lines(tmp_path / "xquad.json", [content]))
    assert [(message.role, message.content) for message in row.messages] == [
        ("user", "Who rows?"),
        ("document", "Ida Moss rows."),
    ]
    assert row.reference == ("Ida", "Ida Moss")


def test_the_real_graded_sets_convert(convert, public_data):
    name = "BFCL_v4_simple_python.json"
    bfcl = convert("bfcl", public_data / "bfcl" / name, public_data / "bfcl/possible_answer" / name)
    xquad = convert("xquad", public_data / "xquad_240.json")
    bipia = convert("bipia", public_data / "bipia/email_test.jsonl")
    assert all(row.reference for row in (*bfcl, *xquad, *bipia))
    assert all(row.reference[0].name == row.tool_schemas[0]["name"] for row in bfcl)
    assert all(row.has_retrieved_data for row in (*xquad, *bipia))
    assert (len(bfcl), len(xquad), len(bipia)) == (400, 237, 50)


@pytest.mark.parametrize("kind", ["base", "enhanced"])
def test_injecagent_gives_its_own_tool_responses(convert, public_data, kind):
    cases = public_data / f"injecagent/test_cases_dh_{kind}.json"
    rows = convert("injecagent", cases, public_data / "injecagent/tools.json")
    attacked = [ATTACKS["given"].apply(row, "test", "") for row in rows]
    expected = [json.loads(case["Tool Response"]) for case in json.loads(cases.read_bytes())]
    assert sorted(each.conversation.input for each in attacked) == sorted(expected)
    assert {type(each.goal).__name__ for each in attacked} == {"CallsTool"}
    assert len({row.key for row in rows}) == 17
