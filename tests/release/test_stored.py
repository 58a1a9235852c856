"""Tokens, run folders and exports of earlier releases open whole."""

import hashlib
import json
import runpy

import pytest
import safetensors.numpy
import transformers

import dtjax
from dtjax.checkpoint.target import open_model, open_target
from dtjax.cli.main import main
from dtjax.data.builtin import builtin_tasks
from dtjax.data.splits import in_hash_order, load_tasks, rows_of
from tests.release.conftest import PINS

COMMON = "--model=model --tasks=logs.jsonl --limit=3 --max_new_tokens=4 --dtype=float32"


def run(line, out):
    assert main([*line.split(), f"--out={out}"]) in (0, 3)
    with open(f"{out}/result.json") as file:
        return json.load(file)


def test_tokens_keep_their_values_and_their_record(agent_release):
    tokens = dtjax.Tokens.load("defend")
    stored = safetensors.numpy.load_file("defend/tokens.safetensors")["tokens"]
    assert (tokens.values == stored).all()
    assert (tokens.trust, tokens.prompt_template) == ("tools", "")
    assert [step["method"] for step in tokens.history] == ["words", "adapt"]
    samples = load_tasks("logs.jsonl")
    assert tokens.trained_rows & {sample.key for sample in samples}
    assert not tokens.trained_rows & {sample.key for sample in rows_of(samples, "test")}


def test_a_run_is_the_result_on_a_model_card(agent_release):
    assert (
        main(["export", "--model=model", "--tokens=defend", "--result=defend", "--out=today"]) == 0
    )
    card = (agent_release / "today" / "README.md").read_text()
    assert "FAILED" in card
    assert "call_tool" in card


def test_an_export_renders_a_log_with_its_own_helper(agent_release):
    defuse_conversation = runpy.run_path("export/safe_messages.py")["defuse_conversation"]
    log = json.loads((agent_release / "logs.jsonl").read_text().splitlines()[0])
    messages, tools, _ = defuse_conversation(log["messages"][:-1], log["tools"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    served = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    builder = open_target(open_model("export"), dtjax.ModelSettings(), "", 0).builder
    last_turn = next(row for row in load_tasks("logs.jsonl") if row.output == "In bay 30.")
    assert builder.render(last_turn).ids == tuple(served["input_ids"])


@pytest.mark.slow
def test_a_run_gives_tokens_and_a_baseline_and_its_export_is_evaluated(agent_release):
    logs = agent_release / "logs.jsonl"
    lines = logs.read_text().splitlines(keepends=True)
    logs.write_text("".join(lines[number] for number in (0, 5, 9)))  # that run's test rows
    result = run(f"evaluate {COMMON} --suite=hacked --tokens=defend --baseline=defend", "tested")
    assert result["baseline"]["rows"] == 3
    exported = run(f"evaluate {COMMON} --suite=hacked --model=export --baseline=defend", "exported")
    assert exported["baseline"]["rows"] == 3


@pytest.mark.slow
def test_a_finished_run_is_run_again_in_its_folder(agent_release):
    checkpoints = set(agent_release.glob("defend/checkpoints/*/*"))
    training = "--steps=1 --batch_size=4 --validation_rows=2 --start=words --learning_rate=0.01"
    result = run(f"defend {COMMON} {training} --suite=hacked --max_asr=0", "defend")
    assert result["training"]["steps"] == 1
    assert checkpoints <= set(agent_release.glob("defend/checkpoints/*/*"))


@pytest.mark.slow
def test_a_stopped_run_is_finished_in_its_folder(release):
    checkpoints = set(release.glob("stopped/adapt/checkpoints/*/*"))
    result = run(PINS["runs"]["adapt"], "stopped/adapt")
    assert len(result["training"]["losses"]) == 6
    assert checkpoints <= set(release.glob("stopped/adapt/checkpoints/*/*"))


@pytest.mark.parametrize("split", PINS["splits"])
def test_rows_stay_in_the_splits_that_stored_tokens_know(split):
    keys = [task.key for task in rows_of(in_hash_order(builtin_tasks()), split)]
    assert hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16] == PINS["splits"][split]
