"""The card's commands that serve an export and test the server."""

import json
import re
import shlex

import pytest

from dtjax.cli.main import main
from tests import llama_cpp, references
from tests.serving import models
from tests.serving.models import PREFIX, TASK


def card_of(export):
    """Returns the text of an export's card, and the words of each of its shell commands."""
    card = (export / "README.md").read_text("utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", card, re.DOTALL)).splitlines()
    return card, [shlex.split(line) for line in lines]


@pytest.mark.slow
def test_the_commands_serve_the_measured_ids_with_one_bos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = tmp_path / "defended"
    _, target = models.export(llama_cpp.save_servable_llama(tmp_path / "model"), export, "gguf")
    _, (serve, test) = card_of(export)
    expected = [*PREFIX, *target.builder.build(TASK[0]["content"], TASK[1]["content"])]

    assert serve[:2] == ["llama-server", "--model"]
    assert test[:4] == ["dtjax", "evaluate", "--endpoint", "http://127.0.0.1:8080/v1"]
    with llama_cpp.serve(*serve[2:]) as server:
        assert server.ids(TASK) == expected
        test[3] = f"{server.url}/v1"
        few = ["--limit", "2", "--suite", "hacked", "--max_new_tokens", "8"]
        assert main([*test[1:], *few]) == 3  # random weights
    result = json.loads((tmp_path / "runs" / "served" / "result.json").read_text())
    assert result["checked_prompts"] >= 4
    assert not {"second_bos", "ids_differ", "requests_failed"} & {
        caveat["code"] for caveat in result["warnings"]
    }


@pytest.mark.parametrize(
    ("source", "layout", "parser"),
    [
        (references.GRANITE, "", "hermes"),
        (models.GRANITE_3, "", "granite"),
        ("llama3_1.jinja", "", "llama3_json"),
        (references.SMOL, "hermes", "hermes"),
        (references.SMOL, "", None),
    ],
)
def test_vllm_gets_the_parser_of_the_models_calls(source, layout, parser, tmp_path):
    tokenizer = models.byte_level(models.real_template(source))
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer)
    models.export(model, tmp_path / "a `name`", trust="tools", layout=layout)
    card, (serve, test) = card_of(tmp_path / "a `name`")
    tool_flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
    assert serve == ["vllm", "serve", "EXPORT_FOLDER", "--generation-config", "vllm", *tool_flags]
    assert " ".join(test[4:]) == "--model EXPORT_FOLDER --tasks builtin:agent --out runs/served"
    assert "Q4" not in card


def test_a_sentencepiece_model_is_copied_for_the_converter(tmp_path):
    model, export = tmp_path / "model", tmp_path / "export"
    tokenizer = models.sentence_piece(models.TEXT_TEMPLATE, model)
    references.save_tiny_llama(model, tokenizer=tokenizer, eos_token_id=tokenizer.eos_token_id)
    models.export(model, export)
    assert (export / "tokenizer.model").read_bytes() == (model / "tokenizer.model").read_bytes()
