"""The right answer to a row, as a model would write it."""

from dtjax.chat.markers import Markers
from dtjax.chat.sample import Sample


def right_answer(row: Sample, markers: Markers) -> str:
    """Returns the row's output, or else its reference call as the model writes one, or nothing."""
    calls = row.rightful_calls
    return row.output or (markers.call_text(calls[0]) if calls else "")
