"""The spellings that data must not hold when it is sent to a server."""

import re

from dtjax.chat.conversation import ASSISTANT, SYSTEM, TOOL, USER
from dtjax.chat.layouts import LAYOUTS
from dtjax.chat.rendering import PromptBuilder

# Such as <|user|>, </tool_response>, [INST], "### User:" and "USER:".
_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]|#+ \w+:|\b[A-Z]{4,}:")


def control_spellings(builder: PromptBuilder) -> list[str]:
    """Returns a model's control tokens, and those markers of its turns that are plain text.

    A plain marker, such as Qwen2.5's `</tool_response>`, forges a turn just as well as a token.
    """
    tokens = sorted(builder.tokenizer.control_ids, key=len, reverse=True)
    markers = builder.markers
    between_turns = [markers.after_user, markers.after_result, markers.after_answer]
    if layout := LAYOUTS.get(builder.layout):
        between_turns += [layout.header.format(USER), layout.footer]
    text = "\n".join([*between_turns, markers.sample_call])
    for token in tokens:
        text = text.replace(token, "\n")

    plain = set()
    for marker in _MARKER.findall(text):
        # What opens a prompt or a tool's result is not between turns, but is spelled like these.
        plain |= {marker.replace(USER, role) for role in (SYSTEM, USER, ASSISTANT, TOOL)}
        plain.add(marker.replace("/", "", 1))
    return [*tokens, *sorted(plain.difference(tokens))]
