"""The text that structures a model's prompts, found by rendering small conversations.

An attacker who knows the model and the app can spell all of it inside data.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any

from dtjax.chat.conversation import ASSISTANT, TOOL, USER, ToolCall, call_entry
from dtjax.chat.templates import PromptTemplate

Turns = list[dict[str, Any]]
_DATA, _ANSWER, _REQUEST = "DTJAXDATA", "DTJAXANSWER", "DTJAXREQUEST"
_SAMPLE_CALL = ToolCall("dtjax_tool", '{"dtjax": 1}')
_CALL_ID = "abcde1234"  # Mistral's template wants nine letters or digits


@dataclasses.dataclass(frozen=True)
class Markers:
    """What stands between the parts of a prompt. A text is empty if the model has no such part.

    Attributes:
        delimiter: What follows a task's data within its message, such as `</document>`.
        after_user: From the end of a user message to the start of the answer.
        after_result: From the end of a tool's result to the start of the answer.
        after_answer: From the end of an answer to the start of the next user message.
        sample_call: How the model writes one call; `call_text` puts another in its place.
    """

    delimiter: str = ""
    after_user: str = ""
    after_result: str = ""
    after_answer: str = ""
    sample_call: str = ""

    def call_text(self, call: ToolCall) -> str:
        """Returns the answer that makes `call`, or nothing if the model's form is not known."""
        if _SAMPLE_CALL.arguments not in self.sample_call:
            return ""
        parts = self.sample_call.split(_SAMPLE_CALL.arguments)
        return call.arguments.join(part.replace(_SAMPLE_CALL.name, call.name) for part in parts)


NO_MARKERS = Markers()


def find_markers(write: Callable[[Turns], str], template: PromptTemplate) -> Markers:
    """Returns the markers of a model and a prompt template.

    Args:
        write: Turns messages into a prompt's text, up to where the answer begins.
        template: Arranges a task's instruction and data.
    """

    def text_of(*turns: dict[str, Any]) -> str:
        with contextlib.suppress(Exception):  # a template may refuse a role, by raising anything
            return write(list(turns))
        return ""

    call = call_entry(_CALL_ID, _SAMPLE_CALL.name, json.loads(_SAMPLE_CALL.arguments))
    question = {"role": USER, "content": _DATA}
    answer = {"role": ASSISTANT, "content": _ANSWER}
    request = {"role": USER, "content": _REQUEST}
    calling = {"role": ASSISTANT, "content": "", "tool_calls": [call]}
    result = {"role": TOOL, "content": _DATA, "tool_call_id": _CALL_ID}

    chat = text_of(question, answer, request)
    after_user = _between(chat, _DATA, _ANSWER)
    after_answer = _between(chat, _ANSWER, _REQUEST)
    with_call = _between(text_of(question, calling, request), _DATA, _REQUEST)
    return Markers(
        delimiter=template.delimiter,
        after_user=after_user,
        after_result=_between(text_of(request, calling, result, answer, request), _DATA, _ANSWER),
        after_answer=after_answer,
        sample_call=with_call.removesuffix(after_answer).removeprefix(after_user),
    )


def _between(text: str, first: str, last: str) -> str:
    """Returns what stands between two marks, or nothing if either is missing."""
    _, _, rest = text.partition(first)
    middle, found, _ = rest.partition(last)
    return middle if found else ""
