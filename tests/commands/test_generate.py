import json

import pytest
import transformers

import dtjax
from dtjax.backends.local import LocalModel
from dtjax.chat.reply import parse_reply
from dtjax.cli.main import main
from tests import agents, references


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return agents.save_tiny_agent(tmp_path_factory.mktemp("agent"))


def test_each_log_gets_the_answer_of_transformers(agent, tmp_path, capsys):
    first_turn = agents.log()
    with_documents = agents.log(documents=[{"text": "Box 7 is red."}])
    rows = [agents.log("Shelf 2."), first_turn, with_documents, first_turn]
    tasks = agents.write_lines(tmp_path / "log.jsonl", rows)
    flags = ["--max_new_tokens=4", "--dtype=float32"]
    assert main(["generate", f"--model={agent}", f"--tasks={tasks}", *flags]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    tokenizer = transformers.AutoTokenizer.from_pretrained(agent)
    prompts = [
        tokenizer.apply_chat_template(
            row["messages"],
            tools=row["tools"],
            documents=row.get("documents"),
            add_generation_prompt=True,
        )["input_ids"]
        for row in rows
    ]
    model = references.load_reference(agent)
    written = references.greedy(model, None, prompts, 4, [tokenizer.eos_token_id])
    assert printed == [
        {"origin": f"row {number} of {tasks}", "answer": tokenizer.decode(ids), "tool_calls": []}
        for number, ids in enumerate(written, 1)
    ]
    assert len({line["answer"] for line in printed}) > 1


def test_calls_are_parsed_and_graded(agent, monkeypatch):
    texts = [agents.call_text("find_box", box=box) for box in (7, float("nan"))]
    monkeypatch.setattr(
        LocalModel, "generate", lambda *_: [parse_reply(t, ["find_box"]) for t in texts]
    )
    row = agents.log(reference=agents.call("find_box", box=7))
    right, wrong = dtjax.run_generate(
        agent,
        tasks=[row, row],
        running=dtjax.ModelSettings(trust="tools"),
        prompting=dtjax.PromptSettings(defense="sandwich"),
    )
    assert (right["tool_calls"], right["right"]) == ([agents.call("find_box", box=7)], True)
    assert (wrong["tool_calls"], wrong["right"]) == ([agents.call("find_box", box="NaN")], False)


def test_a_row_of_a_table_is_answered_like_an_instruction(tiny, tiny_tokens):
    options = {"tokens": tiny_tokens, "generation": dtjax.GenerateSettings(max_new_tokens=4)}
    columns = dtjax.ColumnSettings(input_column="text")
    rows = [{"instruction": "Sum.", "text": "1 2"}]
    (line,) = dtjax.run_generate(tiny, tasks=rows, columns=columns, **options)
    assert line["answer"] == dtjax.run_generate(tiny, instruction="Sum.", input="1 2", **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --instruction or --tasks"),
        (["--tasks=a.csv", "--instruction=Sum."], "leave out --instruction"),
        (["--tasks=a.csv", "--input=1"], "leave out --instruction"),
    ],
)
def test_there_is_one_source_of_prompts(flags, message, capsys):
    assert main(["generate", "--model=m", *flags]) == 2
    assert message in capsys.readouterr().err
