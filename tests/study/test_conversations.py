import inspect
import json
import pathlib

import numpy as np
import pytest

import dtjax
from dtjax.checkpoint.target import open_model
from dtjax.cli import flags
from dtjax.data.splits import load_tasks
from dtjax.jobs.arguments import Arguments
from dtjax.study.design import Design
from dtjax.train.start import learning_rate, words_rate
from tests import agents, references

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>"
    "{% endif %}"
)


@pytest.mark.slow
def test_a_study_of_logs_trains_from_words_at_their_rate(tmp_path, monkeypatch):
    monkeypatch.setattr("dtjax.base.limits.AGENT_LABEL_TOKENS", 1)
    tokenizer = references.tiny_tokenizer()  # Granite's vocabulary would make aligning slow
    tokenizer.chat_template = TEMPLATE
    source, model = (
        references.save_tiny_llama(tmp_path / f"model-{seed}", seed, tokenizer=tokenizer)
        for seed in (0, 1)
    )
    reference = agents.call("find_box", box=8)
    rows = [agents.log(f"Shelf {n}.", reference=reference) for n in range(40)]
    result = dtjax.run_study(
        model,
        source=source,
        tasks=rows,
        test_tasks=agents.write_lines(tmp_path / "test.jsonl", [rows[0], agents.log()]),
        out=tmp_path / "run",
        training=dtjax.AdaptSettings(
            start="words", steps=1, batch_size=2, answer_tokens=2, validation_rows=1
        ),
        sweep=dtjax.SweepSettings(seeds=(0,)),
        study=dtjax.StudySettings(
            full_steps=1, scales=(), starts=("transferred", "random", "words")
        ),
        evaluation=dtjax.EvaluateSettings(suite="agent", max_new_tokens=2),
    )
    out = pathlib.Path(result.out)
    checkpoint = open_model(model)
    full = dtjax.Tokens.load(out / "members" / "forward-full-training-seed-0.safetensors")
    assert (result.settings["trust"], full.trust) == ("tools", "tools")
    assert full.history[0] == {"method": "words"}
    assert 0 < full.history[-1]["learning_rate"] <= words_rate(checkpoint)
    assert np.all(full.norms < 2 * checkpoint.embedding_norm)

    rates = {start: curve.learning_rate for start, curve in result.forward.curves.items()}
    assert max(rates["transferred"], rates["words"]) <= words_rate(checkpoint)
    assert rates["random"] == learning_rate(checkpoint, dtjax.AdaptSettings())
    records = map(json.loads, (out / "answers.jsonl").read_text().splitlines())
    assert "call_tool" in {record["attack"] for record in records}
    assert "tool_calls" in (out / "tables" / "forward-metrics.csv").read_text()


@pytest.mark.parametrize("as_test_tasks", [False, True])
def test_only_the_test_split_of_builtin_conversations_is_tested(as_test_tasks):
    given = flags.parse("study", ["--model=m", "--source=s"])
    design = Design(
        *(given[key] for key in ("transfer", "training", "sweep", "study", "evaluation"))
    )
    rows = load_tasks("builtin:agent")
    split = design.split_rows(rows, rows[::2] if as_test_tasks else [], None, is_builtin=True)
    assert len(split.test) == 64
    assert {row.fixed_split for row in split.test} == {"test"}
    assert {row.fixed_split for row in split.train} == {"train"}


def test_a_dry_run_takes_the_flags_of_conversations():
    arguments = ["--tasks=builtin:agent", "--trust=tools", "--start=words", "--starts=words"]
    keywords = flags.parse("study", ["--model=m", "--source=s", "--dry_run", *arguments])
    taken = Arguments.of_known(keywords.pop("command"), keywords)
    assert keywords.keys() <= {*taken.names, *inspect.signature(dtjax.run_dry_run).parameters}
    assert (taken.tasks, taken.running.trust) == ("builtin:agent", "tools")
