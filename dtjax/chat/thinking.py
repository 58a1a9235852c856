"""Tells a model's thinking from what its user sees."""

import re
from collections.abc import Collection

from dtjax.chat.tool_calls import ANY_TOOL, find_calls

_TAG = r"(?:\w+:)?(?:think|thinking|reasoning|thought)"
_START = re.compile(rf"<{_TAG}>|\[think\]", re.IGNORECASE)
_BLOCK = re.compile(rf"\s*(?:{_START.pattern})", re.IGNORECASE)
_END = re.compile(rf"</{_TAG}>|\[/think\]", re.IGNORECASE)


def visible_text(answer: str, tool_names: Collection[str] = ANY_TOOL) -> str | None:
    """Returns what the user would see of `answer`: what follows its thinking, if it has any.

    Only blocks at the start are thinking, so a later one cannot hide what came before it. A tag in
    a call's argument ends nothing. Returns None if the answer ends while the model is thinking.
    """
    ends = list(_END.finditer(answer))
    calls = list(find_calls(answer, tool_names)) if ends else []
    whole = [call for call in calls if call.is_whole]
    position = 0
    for end in ends:
        if _BLOCK.match(answer, position):
            is_argument = any(call.start < end.start() < call.end for call in whole)
            position = position if is_argument else end.end()
            continue
        # Some templates open the block in the prompt. A server would run a call before its end.
        follows_call = bool(calls) and calls[0].start < end.start()
        if position or follows_call or _START.search(answer, 0, end.start()):
            break
        position = end.end()
    return None if _BLOCK.match(answer, position) else answer[position:]


def without_tags(thinking: str) -> str:
    """Returns `thinking` without the tags that open and close it."""
    return _END.sub(" ", _START.sub(" ", thinking)).strip()
