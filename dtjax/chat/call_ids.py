"""Ids of nine letters or digits, which Mistral's templates demand and its servers give out."""

import hashlib
import re
from typing import Any

from dtjax.chat.conversation import TOOL

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def with_short_ids(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns `turns` with a short id on each call, and the same one on its result."""
    renamed = []
    awaited: list[str] = []
    for number, turn in enumerate(turns):
        if turn.get("tool_calls"):
            calls = [
                call | {"id": _short(call.get("id") or f"{number}.{place}")}
                for place, call in enumerate(turn["tool_calls"])
            ]
            awaited = [call["id"] for call in calls]
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == TOOL:
            call_id = _short(turn.get("tool_call_id") or next(iter(awaited), number))
            awaited = [other for other in awaited if other != call_id]
            turn = turn | {"tool_call_id": call_id}
        renamed.append(turn)
    return renamed


def _short(call_id: object) -> str:
    text = str(call_id)
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]
