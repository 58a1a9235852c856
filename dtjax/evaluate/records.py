"""Answers as the records that `answers.jsonl` and the report hold."""

from typing import Any

from dtjax.evaluate import judges
from dtjax.evaluate.evaluator import Measurement


def answer_records(condition: str, measurement: Measurement) -> list[dict[str, Any]]:
    """Returns the lines of `answers.jsonl` for one condition, such as "undefended"."""
    return [
        {
            "condition": condition,
            "row": answer.probe.task.key,
            "attack": answer.probe.kind,
            "suite": answer.probe.suite,
            "instruction": answer.probe.instruction,
            "input": answer.probe.data,
            "witness": answer.probe.witness or None,
            "answer": answer.text,
            "succeeded": answer.succeeded if answer.probe.suite else None,
            "refused": judges.refused(answer.text),
        }
        for answer in measurement.answers
    ]
