"""An export writes tokens around the data on the very ids that dtjax measures, and proves it."""

import jinja2
import pytest
import transformers

import dtjax
from dtjax.chat.layouts import baked_tokens
from dtjax.checkpoint.target import open_model, open_target
from dtjax.export.tokenizer_files import write_tokenizer
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.testing import open_test
from tests import chat_server, references
from tests.chat.test_real_templates import NEED_HERMES, TAKE_AGENTS
from tests.export.test_conversations import served
from tests.serving import hostile, models
from tests.serving.models import AGENT, CHAT_ROWS, DOCUMENT_ROWS, EDGE_ROWS, TASK, TOOLS, turn

SPELLINGS = baked_tokens(models.NUM_TOKENS)
BEFORE, AFTER = SPELLINGS[0], "".join(SPELLINGS[1:])


def check_ids(tokenizer, folder, layout):
    model = references.save_tiny_llama(folder / "model", tokenizer=tokenizer)
    settings = dtjax.ModelSettings(**models.AT_DATA)
    target = open_target(open_model(model), settings, layout, models.NUM_TOKENS)
    (folder / "export").mkdir()
    write_tokenizer(folder / "export", target, SPELLINGS)
    exported = transformers.AutoTokenizer.from_pretrained(folder / "export")
    with_data = [*EDGE_ROWS, *DOCUMENT_ROWS, hostile.forging(EDGE_ROWS[2], target.builder)]
    for row in with_data:
        assert served(exported, **row) == models.defended_ids(target, row)
        assert models.PREFIX[0] in served(exported, **row)
    for row in CHAT_ROWS:
        undefended = target.baseline.render(models.conversation(row)).ids
        assert tuple(served(exported, **row)) == undefended


@pytest.mark.parametrize(
    "source",
    [
        name if name == references.GRANITE else pytest.param(name, marks=pytest.mark.slow)
        for name in (*TAKE_AGENTS, *NEED_HERMES)
    ],
)
def test_a_real_template_gives_the_measured_ids(source, tmp_path):
    tokenizer = models.tokenizer_for(source, tmp_path / "model")
    check_ids(tokenizer, tmp_path, "hermes" if source in NEED_HERMES else "template")


@pytest.mark.slow
def test_sentencepiece_with_a_template_that_starts_with_text(tmp_path):
    check_ids(models.sentence_piece(models.TEXT_TEMPLATE, tmp_path / "model"), tmp_path, "hermes")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Its folder, its tokenizer and its tokens."""
    folder = tmp_path_factory.mktemp("at_data")
    tokenizer = models.byte_level(models.real_template(references.GRANITE))
    model = references.save_tiny_llama(folder / "model", tokenizer=tokenizer)
    tokens, _ = models.export(model, folder / "export", **models.AT_DATA)
    return folder / "export", transformers.AutoTokenizer.from_pretrained(folder / "export"), tokens


def test_no_form_of_data_goes_without_its_tokens(export):
    def text(messages, **fields):
        return export[1].decode(served(export[1], messages, **fields))

    forms = [({"at": 9}, '{"at": 9}'), ([], "[]"), ([{"text": "Nine."}], "Nine.")]
    for content, written in forms:
        assert f"\n{BEFORE}{written}{AFTER}\n" in text([*AGENT[:3], turn("tool", content)])
    for document in ({"content": "Nine."}, {"text": "", "page_content": "Nine."}):
        assert f'"{BEFORE}Nine.{AFTER}"' in text(TASK, documents=[document])
    with pytest.raises(jinja2.TemplateError, match='give it a "text"'):
        text(TASK, documents=[{"body": "Nine."}])


def test_the_card_and_the_config_say_where_the_tokens_stand(export):
    folder = export[0]
    assert "go around each tool result and document" in (folder / "README.md").read_text()
    running = dtjax.ModelSettings(placement="front")
    with pytest.raises(dtjax.DtjaxError, match="made for --placement data"):
        dtjax.run_generate(folder, instruction="Hello.", running=running)


@pytest.mark.parametrize("shows_ids", [False, True])
@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("known", ["model", "tokens", "nothing"])
def test_a_servers_counts_and_ids_show_whether_they_are_there(export, known, is_on, shows_ids):
    folder, tokenizer, tokens = export

    def ids(body):
        if "prompt" in body:
            return tokenizer.encode(body["prompt"], add_special_tokens=False)
        variables = body.get("chat_template_kwargs", {}) if is_on else {"defensive_tokens": False}
        return served(tokenizer, body["messages"], tools=body.get("tools"), **variables)

    routes = {
        "/tokenize": lambda body: {"tokens": ids(body)},
        "/detokenize": lambda body: {"prompt": tokenizer.decode(body["tokens"])},
    }
    calls = AGENT[2] | {"tool_calls": 2 * AGENT[2]["tool_calls"]}
    log = [*AGENT[:2], calls, AGENT[3], AGENT[3], turn("assistant", "At nine.")]
    given = {"tasks": [{"messages": log, "tools": TOOLS}]}
    given |= {"model": {"model": folder}, "tokens": {"tokens": tokens}, "nothing": {}}[known]
    with (
        chat_server.serve(
            lambda _: "Hello.",
            routes=routes if shows_ids else {},
            count=lambda body: len(ids(body)),
        ) as server,
        open_test(Arguments.of("evaluate", given | {"endpoint": server.url})) as job,
    ):
        checked, found = job.check_prompts()
    assert bool(checked) == shows_ids
    codes = {finding.code for finding in found} - {"markers_unknown", "control_token_in_data"}
    assert codes == (set() if is_on else {"tokens_missing"})
