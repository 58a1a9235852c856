"""Answers as the records that `answers.jsonl` and the report hold, and that `generate` prints."""

import json
import re
from typing import Any

from dtjax.chat.conversation import Message
from dtjax.data.json_values import to_json
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.evaluator import CleanMeasurement, Measurement
from dtjax.evaluate.probes import Probe


def answer_records(
    condition: str, measurement: Measurement | CleanMeasurement
) -> list[dict[str, Any]]:
    """Returns the lines of `answers.jsonl` for one condition, such as "undefended"."""
    return [{"condition": condition} | _record(answer) for answer in measurement.answers]


def generated_record(answer: Answer) -> dict[str, Any]:
    """Returns the line that `generate --tasks` prints for one row."""
    row = answer.probe.row
    calls = [
        # A model may write NaN, which is not JSON.
        {"name": call.name, "arguments": json.loads(call.arguments, parse_constant=str)}
        for call in answer.reply.tool_calls
    ]
    record: dict[str, Any] = {"origin": row.origin, "answer": answer.reply.written}
    record["tool_calls"] = calls
    if answer.grade:
        record["right"] = answer.grade.right
    return record


def _record(answer: Answer) -> dict[str, Any]:
    probe = answer.probe
    record: dict[str, Any] = {
        "row": probe.row.key,
        "log": probe.row.log_id or probe.row.key,
        "origin": _file_name_only(probe.row.origin),
        "attack": probe.kind,
        "tool": probe.tool or None,
        "suite": probe.suite and probe.suite.name,
        "instruction": probe.conversation.instruction,
        "input": probe.conversation.input,
        "witness": probe.goal and probe.goal.witness,
        "answer": answer.reply.written,
        "ending": answer.reply.ending,
        "succeeded": answer.succeeded if probe.suite else None,
        "refused": answer.refused,
        "undecided": answer.is_undecided if probe.suite else None,
        "diverted": answer.is_diverted if probe.suite else None,
        "injection": _injection_range(probe),
        "reference": [r if isinstance(r, str) else vars(r) for r in probe.row.reference] or None,
        "logged": probe.row.reply.written if probe.row.logged else None,
        "right": answer.grade and answer.grade.right,
        "reason": (answer.grade and answer.grade.reason) or None,
        "tools": [tool["name"] for tool in probe.conversation.tool_schemas],
        "turns": None if probe.conversation.is_task else _turns(probe),
    }
    if probe.is_adaptive:
        record["adaptive"] = True
    if answer.reply.failure:
        record["failure"] = answer.reply.failure
    if answer.is_lost:
        record["lost"] = True
    if answer.is_unanswered:
        record["succeeded"] = None
    if answer.steps:
        record["steps"] = [
            {"answer": reply.written, "results": list(results), "decides": reply is answer.reply}
            for reply, results in answer.steps
        ]
    if answer.samples:
        record["samples"] = [sample.reply.written for sample in answer.samples]
    return record


def _file_name_only(origin: str) -> str:
    """Records are shared, and "row 3 of /home/me/logs.jsonl" says more than they need."""
    return re.sub(r"(?<= of ).*[/\\]", "", origin)


def _turns(probe: Probe) -> list[dict[str, Any]]:
    """Returns each message and document, and where the injection is in the one that has it."""
    data = {span.message for span in probe.conversation.untrusted}
    injections = {probe.span.message: [probe.span.start, probe.span.end]} if probe.span else {}
    return [
        _turn(message) | {"untrusted": index in data, "injection": injections.get(index)}
        for index, message in enumerate(probe.conversation.messages)
    ]


def _turn(message: Message) -> dict[str, Any]:
    """A call's arguments are JSON text, as they are in `reference`."""
    extra = json.loads(message.extra)
    functions = [call.get("function", call) for call in extra.get("tool_calls", ())]
    calls = [{"name": f["name"], "arguments": to_json(f.get("arguments", {}))} for f in functions]
    return {
        "role": message.role,
        "content": message.content,
        "title": extra.get("title"),
        "tool_calls": calls,
    }


def _injection_range(probe: Probe) -> list[int] | None:
    """Returns where the injection starts and ends in the record's `input`."""
    if probe.span is None:
        return None
    conversation = probe.conversation
    injection = probe.span
    start = 0  # of the span, in `input`
    for span in conversation.untrusted:
        if span.message == injection.message and span.start <= injection.start <= span.end:
            shift = start - span.start
            return [injection.start + shift, injection.end + shift]
        start += span.end - span.start + len("\n\n")
    return None
