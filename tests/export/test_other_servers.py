"""What servers and older loaders ask of an export, beyond the measured prompt."""

import json
import runpy
import shutil
import sys

import numpy as np
import peft
import pytest
import transformers

import dtjax
from dtjax.checkpoint.target import open_model, target_for
from tests import references
from tests.checkpoint.editing import edit_json
from tests.data.test_logs import CHAT, DOCUMENTS, TOOLS
from tests.export.test_conversations import measured, served

VALUES = np.ones((2, 32))
NEW_IDS = [1024, 1025]
TASK = CHAT[:2]


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def export(model, form="hf", **record):
    """Returns the folder of an export, its tokenizer, and the target that dtjax measures."""
    tokens, out = dtjax.Tokens(VALUES, **record), model.parent / "export"
    dtjax.run_export(model, tokens=tokens, out=out, export=dtjax.ExportSettings(format=form))
    target = target_for(tokens, open_model(model), dtjax.ModelSettings())
    return out, transformers.AutoTokenizer.from_pretrained(out), target


@pytest.mark.parametrize("layout", ["template", "llama3"])
def test_the_generation_prompt_only_adds_the_answers_header(model, layout):
    _, tokenizer, _ = export(model, layout=layout)
    for messages in (TASK, CHAT):
        closed, opened = (
            tokenizer.apply_chat_template(messages, add_generation_prompt=flag, tokenize=False)
            for flag in (False, True)
        )
        assert opened.strip() == closed + "<|start_header_id|>assistant<|end_header_id|>"


def test_a_base_models_export_takes_any_conversation(model):
    (model / "chat_template.jinja").unlink()
    _, tokenizer, target = export(model, layout="llama3")
    for messages in (TASK, CHAT[1:2], CHAT):
        assert served(tokenizer, messages) == [*NEW_IDS, *measured(target, {"messages": messages})]


@pytest.mark.parametrize(("form", "trust"), [("hf", "user"), ("hf", "tools"), ("peft", "tools")])
def test_named_templates_are_all_kept(model, form, trust):
    texts = {
        "default": "{% for d in documents or [] %}{{ d.text }}{% endfor %}",
        "tool_use": "{{ tools | tojson }}",
        "rag": "Cite: {{ documents | tojson }}",
    }
    texts = {name: text + references.DATED_TEMPLATE for name, text in texts.items()}
    (model / "chat_template.jinja").unlink()
    named = [{"name": name, "template": text} for name, text in texts.items()]
    edit_json(model, "tokenizer_config.json", chat_template=named)
    out, tokenizer, target = export(model, form, trust=trust, layout="llama3")
    prefix = NEW_IDS if form == "hf" else []
    for more in ({}, {"tools": TOOLS}, {"documents": DOCUMENTS}):
        row = {"messages": TASK, **more}
        assert served(tokenizer, **row) == [*prefix, *measured(target, row)]
    request = {"messages": CHAT[1:], "documents": DOCUMENTS}
    original = served(tokenizer, **request, chat_template=texts["rag"])
    assert served(tokenizer, **request, chat_template="rag") == [*prefix, *original]

    edit_json(model, "tokenizer_config.json", chat_template=texts["default"])
    export(model, form)
    assert not (out / "additional_chat_templates").exists()
    edit_json(model, "tokenizer_config.json", chat_template=[named[0], named[1] | {"name": "../x"}])
    with pytest.raises(dtjax.DtjaxError, match="cannot be saved under that name"):
        export(model, form)


def test_markers_that_are_plain_text_are_defused(model):
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ '<|' + m.role + '|>\\n' }}{% if m.role == 'tool' %}"
        "<result>{{ m.content }}</result>{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    out, _, _ = export(model)
    defuse = runpy.run_path(out / "safe_messages.py")["defuse"]
    for marker in ("<|system|>", "<|user|>", "<|assistant|>", "<result>", "</result>"):
        assert defuse(marker) == f"< {marker[1:]}"
    assert defuse("<b>The user</b> [1] NOTE: a") == "<b>The user</b> [1] NOTE: a"


def test_the_settings_have_the_names_of_transformers_4_too(model):
    edit_json(model, "tokenizer_config.json", extra_special_tokens=["<|end_of_text|>"])
    out, tokenizer, _ = export(model)
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in settings
    assert "<|end_of_text|>" in tokenizer.all_special_tokens
    config = json.loads((out / "config.json").read_text())
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == references.LLAMA3_ROPE
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters == references.LLAMA3_ROPE


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_the_card_runs_for_a_lora_without_a_tokenizer(tiny, tmp_path, monkeypatch):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(references.load_reference(tiny), lora).save_pretrained(tmp_path / "lora")
    out, _, target = export(tmp_path / "lora", "peft")
    monkeypatch.chdir(out)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "safe_messages", raising=False)
    names = {}
    exec((out / "README.md").read_text().split("```python")[-1].split("```")[0], names)
    task = [message["content"] for message in names["messages"]]
    assert tuple(names["prompt"]["input_ids"][0]) == target.builder.build(*task)
