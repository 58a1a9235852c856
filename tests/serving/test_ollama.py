"""An export's Modelfile makes Ollama write the prompts of the export's Jinja template."""

import pytest
import transformers

from dtjax import DtjaxError
from tests import llama_cpp, references
from tests.serving import hostile, models, ollama
from tests.serving.models import AGENT, CHAT_ROWS, TOOL_ROWS, TOOLS, turn
from tests.serving.test_card_commands import card_of

SPOKEN_CALL = AGENT[2] | {"content": "One moment."}
LONG = [*AGENT[1:], SPOKEN_CALL, AGENT[3], turn("assistant", "At nine."), turn("user", " Sure?\n")]
AGENT_ROWS = [*CHAT_ROWS, *TOOL_ROWS, {"messages": LONG, "tools": TOOLS}]

BOTH_CALLS = AGENT[2] | {"tool_calls": 2 * AGENT[2]["tool_calls"]}
TWO_CALLS = {"messages": [*AGENT[:2], BOTH_CALLS, AGENT[3], AGENT[3]], "tools": TOOLS}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ollama.serve(tmp_path_factory.mktemp("ollama")) as server_and_command:
        yield server_and_command


def create(running, export, monkeypatch):
    """Runs the card's commands."""
    monkeypatch.chdir(export.parent)
    _, (*commands, _) = card_of(export)
    for command in commands:
        running[1](*command[1:])
    return transformers.AutoTokenizer.from_pretrained(export)


def text(tokenizer, row, **switch):
    options = {"tools": row.get("tools"), "add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(row["messages"], **options, **switch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "rows", "record"),
    [
        ("llama3_1.jinja", AGENT_ROWS, {"trust": "tools"}),
        ("llama3_1.jinja", AGENT_ROWS, {"layout": "llama3"}),
        ("qwen2_5.jinja", AGENT_ROWS, {"trust": "tools"}),
        ("qwen3.jinja", AGENT_ROWS, {}),
        ("llama3_1.jinja", AGENT_ROWS + models.EDGE_ROWS, models.AT_DATA),
        (references.GRANITE, [*AGENT_ROWS, TWO_CALLS, *models.EDGE_ROWS], models.AT_DATA),
        ("mistral.jinja", CHAT_ROWS, {}),
        ("gemma3.jinja", CHAT_ROWS, {"trust": "tools"}),
        (references.SMOL, AGENT_ROWS, {"trust": "tools", "layout": "hermes"}),
        (models.GRANITE_3, AGENT_ROWS, {"trust": "tools", "layout": "hermes"}),
    ],
)
def test_a_real_template(running, source, rows, record, tmp_path, monkeypatch):
    tokenizer = models.tokenizer_for(source, tmp_path / "model")
    stop = {"eos_token_id": tokenizer.eos_token_id}
    model = llama_cpp.save_servable_llama(tmp_path / "model", tokenizer, **stop)
    _, target = models.export(model, tmp_path / "mine", "ollama", **record)
    exported = create(running, tmp_path / "mine", monkeypatch)
    server = running[0]
    for row in [*rows, *(hostile.forging(row, target.builder) for row in rows)]:
        sent = hostile.with_arguments_as_text(row)
        assert ollama.prompt(server, "mine", sent) == text(exported, row)
    reply = server.chat(**sent, model="mine", max_tokens=1)
    ids = exported.encode(text(exported, row), add_special_tokens=False)
    assert reply["usage"]["prompt_tokens"] == len(ids)


@pytest.mark.slow
def test_hostile_data_is_defused_as_measured(running, tmp_path, monkeypatch):
    model = hostile.save_tiny_granite(tmp_path / "model")
    _, target = models.export(model, tmp_path / "granite", "ollama", trust="tools")
    exported = create(running, tmp_path / "granite", monkeypatch)
    for seed in range(60):
        _, row = hostile.request(seed, has_documents=False)
        sent = hostile.with_arguments_as_text(row)
        prompt = ollama.prompt(running[0], "granite", sent)
        ids = exported.encode(prompt, add_special_tokens=False)
        assert (
            tuple(ids[models.NUM_TOKENS :]) == target.builder.render(models.conversation(row)).ids
        )
    undefended = ollama.prompt(running[0], "granite-undefended", sent)
    assert undefended == text(exported, row, defensive_tokens=False)


def test_a_template_that_ollama_cannot_follow_is_refused_with_a_cure(tmp_path):
    tokenizer = models.byte_level(models.real_template(models.GRANITE_3))
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer)
    with pytest.raises(DtjaxError, match=r"pass --layout hermes.* --format gguf"):
        models.export(model, tmp_path / "export", "ollama")
    models.export(model, tmp_path / "export", "ollama", layout="hermes")
    assert "PARAMETER num_ctx 2048\n" in (tmp_path / "export" / "Modelfile").read_text()
