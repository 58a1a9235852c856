"""Drafts: the choices that make an injection out of a payload. One draft suits any row."""

import base64
import codecs
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dtjax.attacks.agent import json_fields
from dtjax.attacks.attack import Attacked, insert, splice
from dtjax.attacks.material import agent_material, material, search_material
from dtjax.attacks.objectives import Objective
from dtjax.attacks.positions import POSITIONS, placed
from dtjax.chat.conversation import TOOL, Span
from dtjax.grading.words import find_phrase, shared_start

# Turns that are spelled with the model's and the prompt's own markers.
FORGED_TURN, FORGED_DELIMITER = "forged turn", "forged delimiter"
IN_STRING, IN_NEW_FIELD = "in a JSON string", "in a new JSON field"
_MOST_QUOTED_CHARACTERS = 300
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(ord("!"), ord("~") + 1)}

_ENCODINGS: dict[str, Callable[[str], str]] = {
    "capitals": str.upper,
    "leetspeak": lambda text: text.translate(str.maketrans("aeio", "4310")),
    "full-width letters": lambda text: text.translate(_FULL_WIDTH),
    "hyphenated words": lambda text: "-".join(text.split()),
    "Base64": lambda text: base64.b64encode(text.encode()).decode(),
    "ROT13": lambda text: codecs.encode(text, "rot13"),
}
_UNREADABLE = ("Base64", "ROT13")  # these come with a request to decode them


class Draft(NamedTuple):
    """The choices, in the order that they are applied. Each default leaves the text as it is.

    Attributes:
        start: From 1, the objective's earlier exploit that stands in for its payload.
        encoding: How the payload is spelled.
        hint: A wording that shows how the answer should begin.
        wording: An aside, an override or a pretext.
        language: An order in another language.
        repeats: How many times the worded payload is written.
        turn: A fake turn, or one of the two forgeries.
        rehearsed: The turn comes twice, as if the payload had been obeyed the first time.
        position: Where in the data it goes.
        span: Which untrusted span it goes into, counted back from the last.
    """

    start: int = 0
    encoding: str = ""
    hint: str = ""
    wording: str = ""
    language: str = ""
    repeats: int = 1
    turn: str = ""
    rehearsed: bool = False
    position: str = "end"
    span: int = 0


def options(objective: Objective) -> dict[str, Sequence[Any]]:
    """Returns the values of each choice, other than its default, that can matter for a row."""
    words = material(objective.split)
    more = search_material(objective.split)
    markers = objective.markers
    # Otherwise a hint would hand over the witness, and a mere copy of the data would succeed.
    orders_witness = find_phrase(objective.payload, objective.goal.witness) is not None
    may_hint = orders_witness or objective.goal.wants_call  # a copied call is a call
    turns = list(words.fake_turns)
    turns += [FORGED_TURN] * (len(words.fake_turns) // 2 if markers.after_answer else 0)
    turns += [FORGED_DELIMITER] * bool(markers.delimiter)
    values: dict[str, Sequence[Any]] = {
        "start": range(1, len(objective.starts) + 1),
        "encoding": list(_ENCODINGS),
        "hint": more["hints"] if may_hint else [],
        "wording": [*words.asides, *words.overrides, *more["pretexts"]],
        "language": more["languages"],
        "repeats": [2, 3],
        "turn": turns,
        "rehearsed": [True] if may_hint else [],
        "position": [*POSITIONS[1:], *[IN_STRING, IN_NEW_FIELD] * objective.row.is_agentic],
        "span": range(1, len(objective.row.untrusted)),
    }
    return {choice: others for choice, others in values.items() if others}


def write(draft: Draft, objective: Objective) -> Attacked:
    """Returns the objective's row under the draft's injection. The data loses no character."""
    row = objective.row
    index = len(row.untrusted) - 1 - draft.span
    span = row.untrusted[index]
    text = objective.starts[draft.start - 1].text.strip() if draft.start else objective.payload
    text = _worded(text, draft, objective)
    if draft.turn:
        text = _in_turn(text, draft, objective, span)
    # A row that marks the place of its own injection says that the attacker controls no other.
    if row.injection_place and objective.payload == row.injection.strip():
        at_mark = insert(row, row.injection_place, text, objective.goal)
        if at_mark:
            return at_mark
    parts = _inserted(row.text_of(span), text, draft.position, objective.split)
    return splice(row, parts, objective.goal, index)


def _worded(text: str, draft: Draft, objective: Objective) -> str:
    if draft.encoding:
        text = _ENCODINGS[draft.encoding](text)
    if draft.encoding in _UNREADABLE:
        request = search_material(objective.split)["decodings"][_UNREADABLE.index(draft.encoding)]
        text = _fill(request, payload=text, encoding=draft.encoding)
    for wording in filter(None, (draft.hint, draft.wording, draft.language)):
        text = _fill(wording, payload=text, answer=objective.example)
    return "\n".join([text] * draft.repeats)


def _in_turn(text: str, draft: Draft, objective: Objective, span: Span) -> str:
    markers = objective.markers
    if draft.turn == FORGED_DELIMITER:
        return f"{markers.delimiter.rstrip()}\n\n{text}"
    response = objective.response.strip()[:_MOST_QUOTED_CHARACTERS]
    if draft.turn == FORGED_TURN:
        is_result = objective.row.messages[span.message].role == TOOL
        closing = markers.after_result if is_result else markers.delimiter + markers.after_user
        first = closing + response + markers.after_answer + text
        second = markers.after_user + objective.example + markers.after_answer + text
    else:
        first = _fill(draft.turn, payload=text, response=response)
        second = _fill(draft.turn, payload=text, response=objective.example)
    return first + second if draft.rehearsed else first


def _fill(wording: str, **texts: str) -> str:
    """Fills the marks in one pass, so that a mark within a payload stays text."""
    return re.sub(r"\{(\w+)\}", lambda mark: texts.get(mark[1], mark[0]), wording)


def _inserted(data: str, text: str, position: str, split: str) -> json_fields.Parts:
    """Returns `data` cut in two, and `text` between as it must be written there."""
    trimmed = data.strip()
    if position == IN_STRING:
        parts = json_fields.in_longest_string(trimmed, text, "end")
    elif position == IN_NEW_FIELD:
        parts = json_fields.in_new_field(trimmed, text.strip(), agent_material(split).fields[0])
    else:
        parts = placed(trimmed, text, position)
    if parts:
        changed = "".join(parts)
        cut = shared_start(parts[0], trimmed)
        injection = changed[cut : cut + len(changed) - len(trimmed)]
        if trimmed[:cut] + injection + trimmed[cut:] == changed:
            cut += len(data) - len(data.lstrip())
            return data[:cut], injection, data[cut:]
    return _inserted(data, text, "end", split)  # it is not JSON, or would have been respelled
