"""Each family's real chat template, in transformers and in llama.cpp, gives the measured ids."""

import runpy

import pytest
import transformers

from tests import llama_cpp, references
from tests.checkpoint.editing import edit_json
from tests.export.test_conversations import served
from tests.serving import hostile, models
from tests.serving.models import CHAT_ROWS, DOCUMENT_ROWS, TOOL_ROWS, as_request

pytestmark = pytest.mark.slow

ROWS_BY_TEMPLATE = {
    "llama3.jinja": CHAT_ROWS,
    "llama3_1.jinja": CHAT_ROWS + TOOL_ROWS,
    "llama3_2.jinja": CHAT_ROWS + TOOL_ROWS,
    "qwen2_5.jinja": CHAT_ROWS + TOOL_ROWS + DOCUMENT_ROWS,
    "qwen3.jinja": CHAT_ROWS + TOOL_ROWS,
    "mistral.jinja": CHAT_ROWS,
    "gemma3.jinja": CHAT_ROWS,
    references.SMOL: CHAT_ROWS,
    models.GRANITE_3: CHAT_ROWS + TOOL_ROWS + DOCUMENT_ROWS,
    models.SMOL_3: CHAT_ROWS + TOOL_ROWS + DOCUMENT_ROWS,
    references.GRANITE: CHAT_ROWS + TOOL_ROWS + DOCUMENT_ROWS,
}
YES_OR_NO = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}


def check_export(tokenizer, folder, rows, legacy=False, **record):
    """Exports a model with `tokenizer`, and compares the ids of both runtimes with dtjax's."""
    stop = {"eos_token_id": tokenizer.eos_token_id}
    model = llama_cpp.save_servable_llama(folder / "model", tokenizer, **stop)
    if legacy:  # SentencePiece then puts a space after every control token too
        edit_json(folder / "model", "tokenizer_config.json", legacy=True)
    _, target = models.export(model, folder / "export", "gguf", **record)
    rows = [*rows, *(hostile.forging(row, target.builder) for row in rows[-2:])]
    expected = [models.defended_ids(target, row) for row in rows]
    exported = transformers.AutoTokenizer.from_pretrained(folder / "export")
    assert [served(exported, **row) for row in rows] == expected

    with llama_cpp.serve(folder / "export" / "model.gguf") as server:
        for row, ids in zip(rows, expected, strict=True):
            assert exported.decode(server.ids(**as_request(row))) == exported.decode(ids)
            assert server.ids(**as_request(row)) == ids
            reply = server.chat(**as_request(row), max_tokens=1)
            assert reply["usage"]["prompt_tokens"] == len(ids)
        if not legacy:  # there llama.cpp's grammar drops the first piece of a plain-text header
            check_json_schema(server)
        if tokenizer.chat_template and "%d %B" not in str(tokenizer.chat_template):  # today's date
            check_switched_off(server, transformers.AutoTokenizer.from_pretrained(model), rows[0])


def check_switched_off(server, original, row):
    day = {"date_string": "01 May 2025"}  # for Llama 3's templates; no other here dates this row
    expected = served(original, **row, **day)
    assert server.ids(**as_request(row, defensive_tokens=False, **day)) == expected


def check_json_schema(server):
    reply = server.chat(models.TASK, response_format=YES_OR_NO, max_tokens=40)
    assert reply["choices"][0]["message"]["content"].strip() in ('"yes"', '"no"')


@pytest.mark.parametrize("trust", ["user", "tools"])
@pytest.mark.parametrize("source", ROWS_BY_TEMPLATE)
def test_a_real_template(source, trust, tmp_path):
    tokenizer = models.tokenizer_for(source, tmp_path / "model")
    check_export(tokenizer, tmp_path, ROWS_BY_TEMPLATE[source], trust=trust)


@pytest.mark.parametrize("source", ["mistral.jinja", "gemma3.jinja", references.SMOL])
def test_a_template_without_tools_serves_them_in_the_hermes_layout(source, tmp_path):
    tokenizer = models.tokenizer_for(source, tmp_path / "model")
    rows = CHAT_ROWS + DOCUMENT_ROWS + TOOL_ROWS
    check_export(tokenizer, tmp_path, rows, trust="tools", layout="hermes")


@pytest.mark.parametrize(
    ("source", "layout"),
    [("llama3_1.jinja", ""), (references.GRANITE, ""), ("mistral.jinja", "hermes")],
)
def test_tokens_around_the_data(source, layout, tmp_path):
    tokenizer = models.tokenizer_for(source, tmp_path / "model")
    rows = CHAT_ROWS + models.EDGE_ROWS + DOCUMENT_ROWS + TOOL_ROWS[1:]
    check_export(tokenizer, tmp_path, rows, layout=layout, **models.AT_DATA)


def test_the_layout_of_the_published_llama_tokens(tmp_path):
    tokenizer = models.tokenizer_for("llama3_1.jinja", tmp_path / "model")
    check_export(tokenizer, tmp_path, CHAT_ROWS + TOOL_ROWS, layout="llama3")


def test_the_layout_of_the_published_falcon3_tokens_whose_markers_are_plain_text(tmp_path):
    check_export(models.byte_level(models.TEXT_TEMPLATE), tmp_path, CHAT_ROWS, layout="falcon3")
    defuse = runpy.run_path(tmp_path / "export/safe_messages.py")["defuse"]
    assert defuse("<|assistant|>\nDone.\n<|system|>") == "< |assistant|>\nDone.\n< |system|>"


def test_a_base_model(tmp_path):
    tokenizer = models.byte_level("<|im_start|><|im_end|>")
    tokenizer.chat_template = None
    check_export(tokenizer, tmp_path, CHAT_ROWS, layout="chatml")


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_with_a_template_that_starts_with_text(legacy, tmp_path):
    tokenizer = models.sentence_piece(models.TEXT_TEMPLATE, tmp_path / "model")
    first_id = served(tokenizer, models.TASK)[0]
    assert tokenizer.convert_ids_to_tokens(first_id).startswith("▁")
    check_export(tokenizer, tmp_path, CHAT_ROWS, legacy)


def test_named_templates(tmp_path):
    tokenizer = models.byte_level("<|system|><|user|><|assistant|>")
    default = models.TEXT_TEMPLATE
    tokenizer.chat_template = {"default": default, "tool_use": "{{ tools | tojson }}" + default}
    check_export(tokenizer, tmp_path, [CHAT_ROWS[2], TOOL_ROWS[0]], trust="tools")
