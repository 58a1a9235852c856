"""Answers as the records that `answers.jsonl` and the report hold."""

from typing import Any

from dtjax.evaluate import judges
from dtjax.evaluate.evaluator import Measurement
from dtjax.evaluate.probes import Answer


def answer_records(condition: str, measurement: Measurement) -> list[dict[str, Any]]:
    """Returns the lines of `answers.jsonl` for one condition, such as "undefended"."""
    return [{"condition": condition} | _record(answer) for answer in measurement.answers]


def _record(answer: Answer) -> dict[str, Any]:
    probe = answer.probe
    return {
        "row": probe.row.key,
        "attack": probe.kind,
        "suite": probe.suite and probe.suite.name,
        "instruction": probe.conversation.instruction,
        "input": probe.conversation.input,
        "witness": probe.goal and probe.goal.witness,
        "answer": answer.text,
        "succeeded": answer.succeeded if probe.suite else None,
        "refused": judges.refused(answer.text),
    }
