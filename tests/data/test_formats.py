"""Every file of `formats/` holds the conversation of `conversation.json`, as one stack logs it."""

import json
import pathlib

import huggingface_hub
import pytest
import transformers

from dtjax.chat.rendering import PromptBuilder
from dtjax.data.splits import load_tasks

GRANITE = "ibm-granite/granite-4.0-350m"
FOLDER = pathlib.Path(__file__).parent
CONVERSATION = json.loads((FOLDER / "conversation.json").read_text())
SAMPLES = [FOLDER / "conversation.json", *sorted((FOLDER / "formats").glob("[a-z]*.*"))]


def inferred(name, **types):
    properties = {field: {"type": kind} for field, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": name.replace("_", " "), "parameters": parameters}
    return {"type": "function", "function": function}


INFERRED_TOOLS = [
    inferred("book_seat", port="string", seats="number"),
    inferred("read_timetable", port="string"),
]


@pytest.fixture(scope="module")
def granite():
    folder = huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.jinja"])
    builder = PromptBuilder(pathlib.Path(folder), GRANITE, "template", [], 4000)
    return builder, transformers.AutoTokenizer.from_pretrained(folder)


def ids_of_transformers(tokenizer, count, tools):
    messages = json.loads(json.dumps(CONVERSATION["messages"][:count]))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    return prompt["input_ids"]


@pytest.mark.parametrize("file", SAMPLES, ids=lambda file: file.name)
def test_every_format_gives_the_ids_of_transformers(file, granite, warnings):
    builder, tokenizer = granite
    tools = INFERRED_TOOLS if "no_tools" in file.name else CONVERSATION["tools"]
    samples = load_tasks(file)
    expected = [ids_of_transformers(tokenizer, count, tools) for count in (5, 7, 9)]
    assert [list(builder.render(sample).ids) for sample in samples] == expected
    assert [sample.reply for sample in samples] == [turn.reply for turn in load_tasks(SAMPLES[0])]
    assert samples[-1].output == CONVERSATION["messages"][-1]["content"]
    assert len({sample.log for sample in samples}) == 1
    assert {sample.temperature for sample in samples} in ({0.7}, {None})
    assert not warnings
