"""The tutorial's log file, and the fine-tune on it."""

import runpy

import pytest
import safetensors.numpy
import transformers

from dtjax.checkpoint.target import open_model
from dtjax.data.agent_rows import agent_conversations
from dtjax.data.task_files import read_tasks
from dtjax.grading.references import right_answer
from tests import agents, references
from tests.conftest import open_float32
from tests.grading.logs import is_right

LOGS = str(references.ROOT / "examples" / "agent_logs.jsonl")


def test_the_logs_are_of_one_app_that_no_builtin_row_knows(capsys):
    rows = read_tasks(LOGS)
    assert capsys.readouterr().err == ""
    assert len({(row.messages[0], row.tools) for row in rows}) == 1
    assert len({row.key for row in rows}) == len(rows)
    assert {row.split for row in rows if row.has_retrieved_data} == {"train", "validation", "test"}
    builtin = {tool["name"] for row in agent_conversations() for tool in row.tool_schemas}
    assert not builtin & {tool["name"] for tool in rows[0].tool_schemas}
    assert all(is_right(row.output, row) for row in rows if row.output and row.reference)


@pytest.mark.slow
def test_the_fine_tune_learns_the_prompts_that_dtjax_renders(tmp_path):
    example = runpy.run_path(f"{references.ROOT}/examples/fine_tune_lora.py")
    model = agents.save_tiny_agent(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    builder = open_float32(model).builder
    learned = [
        (tuple(prompt), tokenizer.decode(reply))
        for prompt, reply in example["log_examples"](LOGS, tokenizer)
    ]
    rendered = [
        (builder.render(row).ids, right_answer(row, builder.markers) + tokenizer.eos_token)
        for row in read_tasks(LOGS)
    ]
    assert sorted(learned) == sorted(rendered)
    assert learned != rendered  # it shuffles them

    example["main"](model, LOGS, tmp_path / "lora", 2)
    weights = safetensors.numpy.load_file(tmp_path / "lora" / "adapter_model.safetensors")
    assert all(matrix.any() for matrix in weights.values())
    assert open_model(tmp_path / "lora").config.width == 16
