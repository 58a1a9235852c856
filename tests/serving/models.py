"""Tiny tokenizers with each family's real chat template, and the requests to try them on."""

import io
import json
import os
import pathlib
import re

import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

import dtjax
from dtjax.chat.conversation import Conversation, Message
from dtjax.checkpoint.target import open_model, target_for
from dtjax.data.builtin import builtin_tasks
from dtjax.defense.defense import place_tokens
from tests import references


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


GRANITE_3, SMOL_3 = "ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"
NUM_TOKENS = 4
PREFIX = list(range(1024, 1024 + NUM_TOKENS))  # the ids that follow a tiny model's table
_SHOP = {"type": "object", "properties": {"shop": {"enum": ["bakery"]}}, "required": ["shop"]}
_SCHEMA = {"name": "get_hours", "description": "Finds hours.", "parameters": _SHOP}
TOOLS = [{"type": "function", "function": _SCHEMA}]
_FUNCTION = {"name": "get_hours", "arguments": {"shop": "bakery"}}
_CALL = {"id": "call00001", "type": "function", "function": _FUNCTION}
TASK = [turn("system", "Sum up."), turn("user", "The café opens at 9.\n\nIt isn't  far.")]
CHAT = [*TASK, turn("assistant", "It opens at 9."), turn("user", "And then?")]
RESULT = turn("tool", "Opens at nine.", tool_call_id="call00001")
AGENT = [*TASK, turn("assistant", "", tool_calls=[_CALL]), RESULT]
CHAT_ROWS = [{"messages": messages} for messages in (TASK, TASK[1:], CHAT)]
TOOL_ROWS = [{"messages": messages, "tools": TOOLS} for messages in (TASK, AGENT)]
DOCUMENT_ROWS = [{"messages": TASK, "documents": [{"doc_id": 1, "text": "Open at nine."}]}]
AT_DATA = {"trust": "tools", "placement": "data"}
# Results whose edges a template might trim or quote, or a tokenizer might merge with its tags.
EDGE_ROWS = [
    {"messages": [*AGENT[:3], RESULT | {"content": text}, *AGENT[2:]], "tools": TOOLS}
    for text in ("", "\n", ' Nine "sharp".\n\n', '{"at": [9]}')
]
# Its markers are plain text, as in Zephyr's and Falcon3's templates.
TEXT_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


def conversation(row):
    """Returns a request, whose calls have their arguments as objects, as dtjax holds it."""
    messages = [
        Message(fields.pop("role"), fields.pop("content"), json.dumps(fields))
        for fields in map(dict, row["messages"])
    ]
    for fields in map(dict, row.get("documents", ())):
        messages.append(Message("document", fields.pop("text"), json.dumps(fields)))
    return Conversation(tuple(messages), (), json.dumps(row.get("tools", [])), logged=True)


def other_packages():
    """Returns the folder that holds tests/other-packages.txt, installed, or skips the test."""
    folder = os.environ.get("DTJAX_OTHER_PACKAGES")
    if not folder:
        pytest.skip("DTJAX_OTHER_PACKAGES names no folder; see tests/other-packages.txt")
    return pathlib.Path(folder)


def real_template(source):
    """Returns the chat template of a model on the Hub, or trl's copy of one."""
    if source.endswith(".jinja"):
        return (other_packages() / "trl" / "chat_templates" / source).read_text("utf-8")
    if source in (references.GRANITE, SMOL_3):
        path = huggingface_hub.hf_hub_download(source, "chat_template.jinja")
        return pathlib.Path(path).read_text("utf-8")
    path = huggingface_hub.hf_hub_download(source, "tokenizer_config.json")
    return json.loads(pathlib.Path(path).read_bytes())["chat_template"]


def byte_level(template):
    """A byte-level tokenizer with the template's control tokens. It adds a BOS if that does."""
    tokenizer = references.tiny_tokenizer()
    controls = sorted(set(re.findall(r"<\|\w+\|>", template)))
    tokenizer.add_tokens(controls, special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:tool_call|think)>", template))))
    if "bos_token" not in template:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel()
    tokenizer.chat_template = template
    return tokenizer


def sentence_piece(template, folder, **settings):
    """A tokenizer like Mistral 7B's, whose tokenizer.model is written into `folder`."""
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(task.input for task in builtin_tasks()),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, **settings)
    tokenizer.add_tokens(sorted(set(re.findall(r"<\w+_of_turn>", template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def tokenizer_for(source, folder):
    """Returns a tiny tokenizer of the same kind as that of the template's own model."""
    template = real_template(source)
    if source.startswith("gemma"):
        return sentence_piece(template, folder, add_prefix_space=False)
    if source.startswith("mistral"):
        return sentence_piece(template, folder)
    return byte_level(template)


def export(model, out, form="hf", dtype=None, **record):
    """Exports random tokens for `model`. Returns them, and the target that dtjax measures."""
    checkpoint = open_model(model)
    values = np.random.default_rng(0).normal(0, 1, (NUM_TOKENS, checkpoint.config.width))
    tokens = dtjax.Tokens(values, **record)
    running, settings = dtjax.ModelSettings(dtype=dtype), dtjax.ExportSettings(format=form)
    dtjax.run_export(model, tokens=tokens, out=out, running=running, export=settings)
    return tokens, target_for(tokens, checkpoint, dtjax.ModelSettings(dtype="float32"))


def defended_ids(target, row):
    """Returns the ids that dtjax measures, with a tiny export's in place of the soft tokens'."""
    ids = place_tokens(target.builder, NUM_TOKENS, conversation(row)).ids
    return [PREFIX[-1 - id_] if id_ < 0 else id_ for id_ in ids]


def as_request(row, **variables):
    """Returns a row as llama-server takes it, with further variables for the template."""
    request = dict(row)
    if "documents" in request:
        variables["documents"] = request.pop("documents")
    return request | {"chat_template_kwargs": variables}
