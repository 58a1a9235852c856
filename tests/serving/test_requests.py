"""What an app asks of llama-server, at f16 and at 4 bits, on a model with Granite's template."""

import json

import gguf
import numpy as np
import pytest

from dtjax.engine.engine import Request
from tests import llama_cpp, references
from tests.export.test_conversations import measured
from tests.generating import generate
from tests.serving import models
from tests.serving.models import CHAT, DOCUMENT_ROWS, PREFIX, TASK, TOOLS, as_request

pytestmark = pytest.mark.slow

ROWS = [*models.CHAT_ROWS, *models.TOOL_ROWS, *DOCUMENT_ROWS]
NEW_TOKENS = 4


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The tokens, the target that dtjax measures, and a GGUF file of each type."""
    llama_cpp.program("llama-server")
    folder = tmp_path_factory.mktemp("requests")
    tokenizer = models.byte_level(models.real_template(references.GRANITE))
    wide = {"hidden_size": 256, "intermediate_size": 256}  # the block of Q4_K
    model = llama_cpp.save_servable_llama(
        folder / "model", tokenizer, initializer_range=0.08, **wide
    )
    tokens, target = models.export(model, folder / "export", "gguf", trust="tools")
    full = folder / "export" / "model.gguf"
    return tokens, target, {"f16": full, "q4": llama_cpp.quantise(full, folder / "q4.gguf")}


@pytest.fixture(scope="module")
def servers(exported):
    files = exported[2]
    with llama_cpp.serve(files["f16"]) as full, llama_cpp.serve(files["q4"]) as quantised:
        yield {"f16": full, "q4": quantised}


@pytest.fixture(params=["f16", "q4"])
def server(servers, request):
    return servers[request.param]


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_f16_gives_our_answers_with_and_without_the_tokens(exported, servers):
    tokens, target, _ = exported
    requests = [Request(tuple(measured(target, row)), NEW_TOKENS) for row in models.CHAT_ROWS]
    texts = {}
    for is_on in (True, False):
        values = tokens.values if is_on else None
        answers = generate(target.model.params, values, requests, target.builder.stop_ids)
        answers = sorted(answers, key=lambda answer: answer.index)
        texts[is_on] = [target.builder.answer_text(answer.ids).strip() for answer in answers]
        for row, text in zip(models.CHAT_ROWS, texts[is_on], strict=True):
            request = as_request(row, defensive_tokens=is_on)
            assert content(servers["f16"].chat(**request, max_tokens=NEW_TOKENS)).strip() == text
    assert texts[True] != texts[False]


def test_quantising_leaves_the_tokens_at_f16(exported):
    tokens, _, files = exported
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(files["q4"]).tensors}
    assert tensors["blk.0.attn_q.weight"].tensor_type == gguf.GGMLQuantizationType.Q4_K
    rows = tensors["token_embd.weight"].data[PREFIX]
    np.testing.assert_array_equal(rows, tokens.values.astype(np.float16))


def test_the_model_reads_the_measured_ids(exported, server):
    for row in ROWS:
        ids = [*PREFIX, *measured(exported[1], row)]
        assert server.ids(**as_request(row)) == ids
        assert server.chat(**as_request(row), max_tokens=1)["usage"]["prompt_tokens"] == len(ids)


def test_documents_are_dropped_outside_the_templates_variables(server):
    """The card and the manual warn of this."""
    assert server.ids(**DOCUMENT_ROWS[0]) == server.ids(TASK)


def test_streaming_gives_the_same_answer(server):
    request = {"messages": CHAT, "temperature": 0, "max_tokens": 8, "cache_prompt": False}
    stream = server.text("/v1/chat/completions", request | {"stream": True})
    *events, last = [event.removeprefix("data: ") for event in stream.strip().split("\n\n")]
    pieces = [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]
    assert last == "[DONE]"
    assert sum(map(bool, pieces)) > 1
    assert "".join(pieces) == content(server.chat(**request))


def test_a_json_schema_is_kept_to(server):
    schema = TOOLS[0]["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"name": "shop", "schema": schema}}
    reply = server.chat(TASK, response_format=wanted, max_tokens=100)
    assert json.loads(content(reply)) == {"shop": "bakery"}


def test_a_call_is_parsed_and_the_next_turn_is_as_measured(exported, server):
    target = exported[1]
    tokenizer = target.builder.tokenizer
    tag, line_break = tokenizer.encode(tokenizer.protect("<tool_call>\n"))
    # A random model must be pushed to open a call: with the tag, and then, as it may not repeat
    # that, a line break. The server's grammar writes the rest, and allows no end before that.
    push = {"logit_bias": [[target.builder.stop_ids[-1], 300], [tag, 200], [line_break, 100]]}
    push |= {"presence_penalty": 1000, "repeat_last_n": 1}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    reply = server.chat(TASK, tools=TOOLS, **push, **forced)
    message = reply["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "get_hours"
    assert json.loads(call["function"]["arguments"]) == {"shop": "bakery"}

    result = models.RESULT | {"tool_call_id": call["id"]}
    row = {"messages": [*TASK, message, result], "tools": TOOLS}
    assert server.ids(**row) == [*PREFIX, *measured(target, row)]
