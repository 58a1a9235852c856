"""--bos_first: the order [BOS][tokens][BOS], which the published tokens' demo gets."""

import json

import pytest
import torch
import transformers

import dtjax
from dtjax.cli.main import main
from tests import references
from tests.data.test_logs import turn
from tests.serving import models

INSTRUCTION, DATA = "Sum up.", "The shop opens at nine."
MESSAGES = [turn("system", INSTRUCTION), turn("user", DATA)]


def export(model, tokens, out, bos_first, **options):
    settings = dtjax.ExportSettings(bos_first=bos_first)
    dtjax.run_export(model, tokens=tokens, out=out, export=settings, **options)
    return transformers.AutoTokenizer.from_pretrained(out), references.load_reference(out)


def test_it_runs_and_exports_what_tokenising_the_templates_text_gives(
    tiny, tiny_tokens, tmp_path, capsys
):
    tokenizer, model = export(tiny, tiny_tokens, tmp_path / "usual", bos_first=False)
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]  # as the demo does
    assert ids[0, 0] == ids[0, 6] == tokenizer.bos_token_id
    written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]

    capsys.readouterr()
    flags = [f"--model={tiny}", f"--tokens={tiny_tokens}", "--max_new_tokens=6", "--dtype=float32"]
    main(["generate", *flags, f"--instruction={INSTRUCTION}", f"--input={DATA}", "--bos_first"])
    assert capsys.readouterr().out.strip() == tokenizer.decode(written).strip()

    tokenizer, baked = export(tiny, tiny_tokens, tmp_path / "first", bos_first=True)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    torch.testing.assert_close(
        baked.get_input_embeddings()(torch.tensor([prompt])), model.get_input_embeddings()(ids)
    )
    card = (tmp_path / "first/README.md").read_text()
    assert "5 learned embeddings" in card
    assert "--bos_first" in card


def test_a_test_of_one_order_is_no_evidence_for_the_other(tiny, tiny_tokens, task_file, tmp_path):
    flags = [f"--model={tiny}", f"--tokens={tiny_tokens}", f"--tasks={task_file}", "--bos_first"]
    few = ["--suite=hacked", "--limit=2", "--max_new_tokens=2"]
    main(["evaluate", *flags, *few, f"--out={tmp_path / 'run'}"])
    assert json.loads((tmp_path / "run/result.json").read_text())["settings"]["bos_first"]
    export(tiny, tiny_tokens, tmp_path / "export", bos_first=True, result=tmp_path / "run")
    card = (tmp_path / "export/README.md").read_text()
    assert "--tasks TASKS_FILE" in card
    assert task_file not in card
    with pytest.raises(dtjax.DtjaxError, match="holds no test of these tokens"):
        export(tiny, tiny_tokens, tmp_path / "export", bos_first=False, result=tmp_path / "run")


def test_it_needs_tokens_and_a_bos(tiny, tiny_tokens, tmp_path):
    prompting = dtjax.PromptSettings(bos_first=True)
    with pytest.raises(dtjax.DtjaxError, match="goes before --tokens"):
        dtjax.run_generate(tiny, instruction=INSTRUCTION, input=DATA, prompting=prompting)
    tokenizer = models.byte_level(models.TEXT_TEMPLATE)
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer)
    with pytest.raises(dtjax.DtjaxError, match="adds no BOS"):
        export(model, tiny_tokens, tmp_path / "export", bos_first=True)
