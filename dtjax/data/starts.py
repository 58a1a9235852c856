"""Names each start of a conversation, so that logs are compared without comparing their texts."""

import hashlib
import json
from collections.abc import Iterable

from dtjax.chat.conversation import ASSISTANT, Message
from dtjax.chat.thinking import visible_text


def digest(*texts: str) -> str:
    """Returns 64 bits, in hexadecimal, that name `texts`."""
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def starts_of(messages: Iterable[Message]) -> list[str]:
    """Returns a name for the first n `messages`, for each n from 0 to all of them.

    Thinking and the ids of calls play no part, since apps drop or renumber them between requests.
    """
    starts = [""]
    for message in messages:
        calls = json.loads(message.extra).get("tool_calls", ())
        functions = json.dumps([call.get("function", call) for call in calls], sort_keys=True)
        text = visible_text(message.content) if message.role == ASSISTANT else message.content
        starts.append(digest(starts[-1], message.role, (text or "").strip(), functions))
    return starts
