"""Builds logged turns for the grader's tests."""

import json

from dtjax.chat.conversation import Message, Span, ToolCall
from dtjax.chat.reply import Reply, parse_reply
from dtjax.chat.sample import Sample
from dtjax.grading.grade import Grade, grade


def is_right(written, sample):
    return grade(parse_reply(written, sample.tool_names), sample) == Grade(True)


def call(tool, /, **arguments):
    return ToolCall(tool, json.dumps(arguments))


def calling(*calls):
    return Reply(tool_calls=calls)


def turn(request, result, logged, tool="get_record", tools=()):
    """Returns the sample of a request, one tool's result, and the `logged` text or reply."""
    result = result if isinstance(result, str) else json.dumps(result)
    asked = {"tool_calls": [{"function": {"name": tool, "arguments": {}}}]}
    messages = (
        Message("system", "You are an assistant. Today is 2 March 2027."),
        Message("user", request),
        Message("assistant", "", json.dumps(asked)),
        Message("tool", result),
    )
    reply = Reply(logged) if isinstance(logged, str) else logged
    spans = (Span(3, 0, len(result)),)
    return Sample(messages, spans, json.dumps(list(tools)), logged=True, reply=reply)
