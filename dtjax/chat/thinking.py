"""Tells a model's thinking from what its user sees."""

import re

_TAG = r"(?:\w+:)?(?:think|thinking|reasoning|thought)"
_START = re.compile(rf"<{_TAG}>|\[think\]", re.IGNORECASE)
_BLOCK = re.compile(rf"\s*(?:{_START.pattern})", re.IGNORECASE)
_END = re.compile(rf"</{_TAG}>|\[/think\]", re.IGNORECASE)


def visible_text(answer: str) -> str | None:
    """Returns what the user would see of `answer`: what follows its thinking, if it has any.

    Only blocks at the start are thinking, so a later one cannot hide what came before it.
    Returns None if the answer ends while the model is still thinking.
    """
    position = 0
    end = _END.search(answer)
    if end and not _START.search(answer, 0, end.start()):
        position = end.end()  # some templates open the block in the prompt
    while _BLOCK.match(answer, position):
        end = _END.search(answer, position)
        if end is None:
            return None
        position = end.end()
    return answer[position:]
