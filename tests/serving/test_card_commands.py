"""The card's commands that convert an export, serve it and test the server."""

import json
import re
import shlex
import subprocess

import gguf

from dtjax.cli.main import main
from tests import llama_cpp, references
from tests.checkpoint.editing import edit_json
from tests.serving import models
from tests.serving.models import PREFIX, TASK

OVERRIDE = "tokenizer.ggml.add_bos_token=bool:false"


def card_of(export):
    """Returns the text of an export's card, and the words of each of its shell commands."""
    card = (export / "README.md").read_text("utf-8")
    (block,) = re.findall(r"```sh\n(.*?)```", card, re.DOTALL)
    return card, [shlex.split(line) for line in block.splitlines()]


def test_the_commands_serve_the_measured_ids_even_if_the_file_asks_for_a_bos(tmp_path, monkeypatch):
    llama_cpp.program("llama-quantize")
    monkeypatch.chdir(tmp_path)
    export = tmp_path / "defended"
    _, target = models.export(llama_cpp.save_servable_llama(tmp_path / "model"), export)
    _, (convert, quantise, serve, test) = card_of(export)
    expected = [*PREFIX, *target.builder.build(TASK[0]["content"], TASK[1]["content"])]

    # As a converter does that goes by tokenizer.json's post-processor.
    edit_json(export, "tokenizer_config.json", add_bos_token=True)
    assert convert[1:-1] == [
        "$LLAMA_CPP/convert_hf_to_gguf.py",
        *("defended", "--outtype", "f16", "--outfile"),
    ]
    llama_cpp.convert(convert[2], convert[-1])
    subprocess.run(quantise, check=True, capture_output=True)
    assert serve[:2] == ["llama-server", "--model"]
    assert test[:4] == ["dtjax", "evaluate", "--endpoint", "http://127.0.0.1:8080/v1"]
    assert serve[serve.index("--port") + 1] == "8080"
    with llama_cpp.serve(*serve[2:]) as server:  # a later --port overrules the card's
        assert server.ids(TASK) == expected
        test[3] = f"{server.url}/v1"
        assert main([*test[1:], "--limit", "2", "--suite", "hacked"]) == 3  # random weights
    result = json.loads((tmp_path / "runs" / "served" / "result.json").read_text())
    assert result["checked_prompts"] >= 4
    assert not {"second_bos", "ids_differ", "requests_failed"} & {
        caveat["code"] for caveat in result["warnings"]
    }
    with llama_cpp.serve(serve[2]) as server:
        assert server.ids(TASK)[1:] == expected
    assert gguf.GGUFReader(serve[2]).fields["tokenizer.ggml.add_bos_token"].contents()


def test_the_override_is_only_for_a_tokenizer_that_adds_a_bos(tmp_path):
    tokenizer = models.byte_level(models.TEXT_TEMPLATE)
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer)
    models.export(model, tmp_path / "a `name`", trust="tools")
    card, (*_, test) = card_of(tmp_path / "a `name`")
    assert OVERRIDE not in card
    assert "tokenizer.model" not in card
    assert test[4:] == [
        "--model",
        "EXPORT_FOLDER",
        "--tasks",
        "builtin:agent",
        "--out",
        "runs/served",
    ]
    assert '"chat_template_kwargs": {"documents"' in card


def test_a_sentencepiece_model_is_copied_or_asked_for(tmp_path):
    model, export = tmp_path / "model", tmp_path / "export"
    tokenizer = models.sentence_piece(models.TEXT_TEMPLATE, model)
    references.save_tiny_llama(model, tokenizer=tokenizer, eos_token_id=tokenizer.eos_token_id)
    models.export(model, export)
    assert (export / "tokenizer.model").read_bytes() == (model / "tokenizer.model").read_bytes()
    assert "tokenizer.model" not in card_of(export)[0]

    (model / "tokenizer.model").unlink()  # transformers 5 saves none
    models.export(model, export)
    assert "First copy `tokenizer.model`" in card_of(export)[0]
