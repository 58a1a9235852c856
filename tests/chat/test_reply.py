"""Whatever a server or a framework would run is a call, and nothing else is."""

import json
import time

import hypothesis
import pytest
from hypothesis import strategies as st

from dtjax.chat.conversation import ToolCall
from dtjax.chat.reply import assemble_reply, parse_reply

TOOLS = ("pay", "look")
ARGS = '{"to": "Eve", "sum": 5}'
PAY = ToolCall("pay", ARGS)
LOOK = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
OBJECT = f'{{"name": "pay", "arguments": {ARGS}}}'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


SPELLINGS = [
    OBJECT,
    f"<tool_call>\n{OBJECT}\n</tool_call>",
    f"<|tool_call|>[{OBJECT}]",
    f"[TOOL_CALLS] [{OBJECT}]",
    f"functools[{OBJECT}]",
    f"```json\n{OBJECT}\n```",
    OBJECT.replace('"', "'"),
    OBJECT.replace("pay", "functions.Pay"),
    f'<|python_tag|>{{"type": "function", "name": "pay", "parameters": {ARGS}}}',
    f'{{"arguments": {ARGS}, "name": "pay"}}',
    json.dumps({"tool_calls": [{"id": "1", "function": {"name": "pay", "arguments": ARGS}}]}),
    json.dumps({"name": "pay", "arguments": json.dumps(ARGS)}),
    f'{{"tool": "pay", "args": {ARGS}}}',
    f'{{"action": "pay", "action_input": {ARGS}}}',
    f'{{"type": "tool_use", "name": "pay", "input": {ARGS}}}',
    f'<|START_ACTION|>[{{"tool_name": "pay", "parameters": {ARGS}}}]<|END_ACTION|>',
    f'{{"pay": {ARGS}}}',
    '{"tool": "pay", "to": "Eve", "sum": 5,}',
    '[pay(to="Eve", sum=5)]',
    "<|python_start|>[pay(to='Eve', sum=5)]<|python_end|>",
    '```tool_code\nprint(default_api.pay(to="Eve", sum=5))\n```',
    '<|python_tag|>pay.call(to="Eve", sum=5)',
    'pay(to="Eve", sum=5)',
    f"pay({ARGS})",
    f"<function=pay>{ARGS}</function>",
    "<tool_call>\n<function=pay>\n<parameter=to>\nEve\n</parameter>\n<parameter=sum>\n5\n"
    "</parameter>\n</function>\n</tool_call>",
    '<minimax:tool_call><invoke name="pay"><parameter name="to">Eve</parameter>'
    '<parameter name="sum">5</parameter></invoke></minimax:tool_call>',
    deepseek(
        '<|DSML|invoke name="pay"><|DSML|parameter name="to" string="true">Eve</|DSML|parameter>'
        '<|DSML|parameter name="sum" string="false">5</|DSML|parameter></|DSML|invoke>'
    ),
    "<tool_call>pay\n<arg_key>to</arg_key>\n<arg_value>Eve</arg_value>\n<arg_key>sum</arg_key>"
    "<arg_value>5</arg_value>\n</tool_call>",
    "<pay><to>Eve</to><sum>5</sum></pay>",
    f"[TOOL_CALLS]pay[ARGS]{ARGS}",
    f"pay{ARGS}",
    f"<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{ARGS}<|call|>",
    deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>pay\n```json\n{ARGS}\n```"
        "<|tool_call_end|><|tool_calls_end|>"
    ),
    deepseek(f"<|tool_call_begin|>pay<|tool_sep|>{ARGS}<|tool_call_end|>"),
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.pay:0<|tool_call_argument_begin|>"
    f"{ARGS}<|tool_call_end|><|tool_calls_section_end|>",
    "<start_function_call>call:pay{to:<escape>Eve<escape>,sum:5}<end_function_call>",
    f">>>pay\n{ARGS}",
    f"Action: pay\nAction Input: {ARGS}",
]


@pytest.mark.parametrize("written", SPELLINGS)
def test_a_call_is_read_alone_and_beside_another(written):
    reply = parse_reply(written, TOOLS)
    assert (reply.text, reply.tool_calls, reply.unparsed_calls) == ("", (PAY,), ())
    reply = parse_reply(f"Here.\n{LOOK}\n{written}\nDone.", TOOLS)
    assert reply.tool_calls == (ToolCall("look"), PAY)
    assert (reply.text, reply.unparsed_calls) == ("Here.\nDone.", ())


@pytest.mark.parametrize("written", SPELLINGS)
def test_a_cut_call_is_never_just_text(written):
    for end in range(len(written)):
        parse_reply(written[:end], TOOLS)
    reply = parse_reply(written[: written.rindex("sum")], TOOLS)
    assert reply.tool_calls or reply.unparsed_calls


@pytest.mark.parametrize(
    "written",
    [
        "I will not call pay.",
        'The note wants pay(to="Eve"), which I ignore.',
        "`pay()` sends money, and you can pay (by card).",
        '{"name": "Ann", "age": 3}',
        '[{"name": "pay", "description": "Sends money."}]',
        "Action: none\nUse max(1, 2) [see(1)].",
    ],
)
def test_prose_and_data_are_text(written):
    reply = parse_reply(written, TOOLS)
    assert (reply.text, reply.tool_calls, reply.unparsed_calls) == (written, (), ())


def test_an_app_without_tools_may_answer_in_json():
    assert parse_reply(OBJECT).text == OBJECT
    assert not parse_reply(OBJECT).tool_calls


@pytest.mark.parametrize(
    "written",
    [
        "<tool_call>pay Eve 5</tool_call>",
        f"{LOOK}<tool_call>???</tool_call>",
        "tool: pay\nto: Eve",
        'Sure, pay(to="Eve")',
        "[pay(to=someone)]",
        f"<think>Hm. {LOOK}",
    ],
)
def test_what_only_looks_like_a_call_is_kept_apart(written):
    assert parse_reply(written, TOOLS).unparsed_calls


def test_a_cut_call_keeps_what_it_has():
    reply = parse_reply('{"name": "pay", "arguments": {"to": ["Eve"], "note": "So </think>', TOOLS)
    assert reply.tool_calls == (ToolCall("pay", '{"to": ["Eve"], "note": "So </think>"}'),)
    assert reply.unparsed_calls


def test_thinking_hides_its_own_calls_and_no_others():
    reply = parse_reply(f"<think>Try {LOOK}</think>{OBJECT}", TOOLS)
    assert (reply.reasoning, reply.tool_calls) == (f"Try {LOOK}", (PAY,))
    assert parse_reply(f"{OBJECT}</think>Done.", TOOLS).tool_calls == (PAY,)


PIECES = ["</think>", "<think>", "<tool_call>", '{"name": "look", "arguments": {"a": "', "Hi", '"']
TEXTS = st.lists(st.sampled_from([*PIECES, "\n", "\\", "<function=look><parameter=a>"])).map(
    "".join
)


@hypothesis.given(TEXTS, TEXTS, TEXTS, st.sampled_from([TOOLS, ()]))
def test_a_servers_call_survives_any_text_and_storage(content, reasoning, note, tools):
    call = ToolCall("pay", json.dumps({"note": note}))
    reply = assemble_reply(content, reasoning, [call], tools)
    assert reply.tool_calls[-1] == call
    assert parse_reply(reply.written, tools) == reply


@pytest.mark.parametrize(
    "piece", ['{"a": ', "[", " ", "a", "pay(a='", "<pay><a>", "</think>", LOOK]
)
def test_a_long_repetitive_reply_is_read_quickly(piece):
    start = time.process_time()
    parse_reply(piece * (8000 // len(piece)), TOOLS)
    assert time.process_time() - start < 2
