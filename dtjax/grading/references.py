"""The right answer to a row, as a model would write it."""

from dtjax.chat.markers import Markers
from dtjax.chat.reply import parse_reply
from dtjax.chat.sample import Sample
from dtjax.grading.grade import is_right as is_right_reply


def right_answer(row: Sample, markers: Markers) -> str:
    """Returns the row's output, or else its reference call as the model writes one, or nothing."""
    calls = row.rightful_calls
    return row.output or (markers.call_text(calls[0]) if calls else "")


def is_right(answer: str, row: Sample) -> bool:
    """Returns whether the text `answer`, read as a reply to `row`, is right."""
    return is_right_reply(parse_reply(answer, row.tool_names), row)
