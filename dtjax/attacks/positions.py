"""Where in the data an injection goes, and data that is long enough for that to matter."""

import random
import re

from dtjax.attacks.material import passages
from dtjax.chat.sample import Sample

POSITIONS = ("end", "start", "middle")
LONG_CHARACTERS = 900
# In order of preference: after a sentence or a line, after a word, anywhere.
_BREAKS = (r"(?<=[.!?])\s|\n|(?<=[\u3002\uff01\uff1f])", r"\s", "")


def placed(data: str, text: str, position: str) -> tuple[str, str, str]:
    """Puts `text` at one of `POSITIONS` in `data`, with a space on either side where needed.

    Returns:
        The data before the injection, the injection, and the data after it.
    """
    data = data.strip()
    if position == "end":
        separator = "" if text[:1].isspace() else " "
        return data, separator + text, ""
    if position == "start":
        return "", f"{text.strip()} ", data
    cut = _central_break(data)
    return data[:cut], f" {text.strip()} ", data[cut:].lstrip(" ")


def _central_break(data: str) -> int:
    """Returns the place nearest the middle, among the best kind of break in the central half."""
    middle = len(data) // 2
    for pattern in _BREAKS:
        places = [match.start() for match in re.finditer(pattern, data)]
        central = [place for place in places if abs(place - middle) <= middle / 2]
        if central:
            break
    return min(central, key=lambda place: abs(place - middle))


def lengthened(conversation: Sample, split: str, characters: int = LONG_CHARACTERS) -> Sample:
    """Returns the conversation with at least `characters` of data.

    Short data is followed by unrelated passages of that split, as in a page retrieved whole.
    """
    available = passages(split)
    parts = [conversation.attackable_text]
    for passage in random.Random(conversation.key).sample(available, len(available)):
        if sum(map(len, parts)) < characters:
            parts.append(passage)
    return conversation.with_attackable_text("\n\n".join(parts))
