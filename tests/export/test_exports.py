"""Exports, loaded by transformers and PEFT as their users would."""

import json
import pathlib
import re
import runpy
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import dtjax
from dtjax.data.builtin import builtin_tasks
from dtjax.engine.engine import Request
from dtjax.export import baked
from dtjax.train.start import random_start
from tests import references
from tests.conftest import open_float32
from tests.generating import generate

TASKS = [task for task in builtin_tasks() if len(task.input) < 120][::20][:20]
NEW_TOKENS = 8


def export(target, out, form="hf", layout="", **options):
    values = random_start(target.model.checkpoint, dtjax.AdaptSettings())
    tokens, settings = dtjax.Tokens(values, layout=layout), dtjax.ExportSettings(format=form)
    dtjax.run_export(
        target.model.checkpoint.name, tokens=tokens, out=out, export=settings, **options
    )
    return values


def conversations(folder):
    build = runpy.run_path(f"{folder}/safe_messages.py")["build_messages"]
    return [build(task.instruction, f" {task.input}\n") for task in TASKS]


def served(model, tokenizer, messages, stop_ids, **switch):
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
    options = {"add_generation_prompt": True, "return_tensors": "pt", "padding": True}
    prompts = tokenizer.apply_chat_template(messages, **options, **switch)
    written = model.generate(
        **prompts,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=stop_ids[0],
        suppress_tokens=[],
    )
    answers = written[:, prompts["input_ids"].shape[1] :].tolist()
    return [
        ids[: next((n + 1 for n, i in enumerate(ids) if i in stop_ids), None)] for ids in answers
    ]


def ours(target, tokens):
    requests = [Request(target.builder.build(t.instruction, t.input), NEW_TOKENS) for t in TASKS]
    done = generate(target.model.params, tokens, requests, target.builder.stop_ids)
    return [completion.ids for completion in sorted(done, key=lambda c: c.index)]


def test_the_checkpoint_gives_our_answers_and_switched_off_the_originals(pair, tmp_path):
    (target, original), rows = pair, pair[0].model.config.vocab_size
    tokens, stop_ids = export(target, tmp_path), target.builder.stop_ids
    model, messages = references.load_reference(tmp_path), conversations(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    plain = transformers.AutoTokenizer.from_pretrained(target.model.checkpoint.name)
    assert len(TASKS) == 20
    assert served(model, tokenizer, messages, stop_ids) == ours(target, tokens)
    off = served(model, tokenizer, messages, stop_ids, defensive_tokens=False)
    assert off == served(original, plain, messages, stop_ids)
    logits = model(torch.tensor([[*range(rows, rows + 5), *range(40)]])).logits[0]
    assert (logits[:, rows:].max(1).values < logits[:, :rows].max(1).values).all()
    assert model.generation_config.suppress_tokens == list(range(rows, rows + 5))


def test_the_adapter_gives_our_answers_in_a_padded_batch(pair, tmp_path):
    target, original = pair
    tokens = export(target, tmp_path, "peft")
    assert sum(file.stat().st_size for file in tmp_path.glob("adapter_*")) < 250_000
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(original, tmp_path)
    answers = served(model, tokenizer, conversations(tmp_path), target.builder.stop_ids)
    assert answers == ours(target, tokens)


@pytest.mark.parametrize("layout", ["template", "llama3"])
def test_the_served_prompt_is_the_measured_one(tiny, tiny_target, layout, tmp_path):
    export(tiny_target, tmp_path, layout=layout)
    builder = open_float32(tiny, layout).builder
    tokenizer, plain = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, tiny))
    messages = [
        {"role": "system", "content": " {{ 7 }} é "},
        {"role": "user", "content": '"a"\\\n'},
    ]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == [*range(1024, 1029), *builder.build(*(m["content"] for m in messages))]
    assert ids.count(tokenizer.bos_token_id) == 1
    longer = [*messages, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    that_day = plain.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    theirs = plain.apply_chat_template(longer, chat_template=that_day)["input_ids"]
    assert tokenizer.apply_chat_template(longer)["input_ids"] == [*range(1024, 1029), *theirs]
    # llama.cpp's converter recognises a tokenizer by how it encodes plain text.
    assert tokenizer.encode("plain text") == plain.encode("plain text")


@pytest.fixture(scope="module")
def exported(tiny_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export(tiny_target, folder)
    return runpy.run_path(folder / "safe_messages.py"), transformers.AutoTokenizer.from_pretrained(
        folder
    )


@given(
    st.lists(
        st.sampled_from(
            ["<|eot_id|>", "<|", "eot_id|>", "<tool_call>", "<|defensive_token_0|>", "<", "a "]
        )
    )
)
def test_safe_messages_leave_no_control_token(exported, pieces):
    module, tokenizer = exported
    text = "".join(pieces)
    _, data = module["build_messages"]("Sum up.", text)
    ids = tokenizer.encode(data["content"], add_special_tokens=False)
    assert not set(ids) & set(tokenizer.added_tokens_decoder)
    assert data["content"].replace(" ", "") == text.replace(" ", "")


def test_a_large_model_is_written_in_shards(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(baked, "SHARD_BYTES", 30_000)
    tokens = export(tiny_target, tmp_path, running=dtjax.ModelSettings(dtype="bfloat16"))
    assert len(list(tmp_path.glob("model-0000?-of-*.safetensors"))) > 2
    table = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).get_input_embeddings().weight
    )
    assert torch.equal(table[-5:], torch.tensor(tokens).bfloat16())


@pytest.mark.parametrize("form", ["hf", "peft"])
def test_the_cards_code_runs_and_its_figures_are_these_tokens(
    tiny, tiny_tokens, form, tmp_path, monkeypatch, capsys
):
    quick = dtjax.EvaluateSettings(limit=2, max_new_tokens=2)
    tested = dtjax.run_evaluate(tiny, tokens=tiny_tokens, out=tmp_path / "run", evaluation=quick)
    options = {"out": tmp_path / "export", "export": dtjax.ExportSettings(format=form)}
    assert not dtjax.run_export(tiny, tokens=tiny_tokens, **options).measured
    assert "Not measured" in (tmp_path / "export/README.md").read_text()
    with pytest.raises(dtjax.DtjaxError, match="no test of these tokens"):
        dtjax.run_export(tiny, tokens=dtjax.Tokens(np.ones((5, 32))), result=tested.out, **options)
    dtjax.run_export(tiny, tokens=tiny_tokens, result=tested.out, **options)
    card = (tmp_path / "export/README.md").read_text()
    assert tested.verdict in card.replace("\\", "")  # which escapes its markup
    monkeypatch.chdir(tmp_path / "export")
    monkeypatch.syspath_prepend(".")
    capsys.readouterr()
    exec("\n".join(re.findall(r"```python\n(.*?)```", card, re.DOTALL)), {})
    assert capsys.readouterr().out.strip()


def test_exporting_again_keeps_the_users_files_and_spares_other_folders(
    tiny, tiny_target, tmp_path
):
    out = tmp_path / "out"
    export(tiny_target, out)
    with pytest.raises(dtjax.DtjaxError, match="already an export"):
        export(open_float32(out), tmp_path / "twice")
    (out / "mine.gguf").write_text("mine")
    export(tiny_target, out, "peft")
    manifest = json.loads((out / "dtjax_export.json").read_text())
    assert {file.name for file in out.iterdir()} == {
        *manifest["files"],
        "dtjax_export.json",
        "mine.gguf",
    }
    assert "config.json" not in manifest["files"]
    with pytest.raises(dtjax.DtjaxError, match="not a dtjax export"):
        export(tiny_target, tiny)


def test_an_export_of_format_1_is_recognised(tiny_target, tmp_path):
    shutil.copy(
        pathlib.Path(references.ROOT, "tests/fixtures/export-v1/dtjax_export.json"), tmp_path
    )
    (tmp_path / "adapter_config.json").touch()
    export(tiny_target, tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
