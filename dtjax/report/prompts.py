"""One record's prompt as the page shows it: labelled passages, with the injection set apart."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]  # a line of answers.jsonl
_CONTEXT_CHARACTERS = 400  # of the data on each side of an injection; the rest is folded away
_MOST_REFERENCES = 8
_ROLE_LABELS = {"tool": "Tool result"}


@dataclasses.dataclass(frozen=True)
class Passage:
    """A label, and a text in five consecutive parts, of which the first and last are folded."""

    label: str
    before: str
    injection: str = ""
    after: str = ""
    head: str = ""
    tail: str = ""
    is_data: bool = False


def passages(record: Record) -> list[Passage]:
    """Returns a task's instruction and data, or a conversation's turns, and the right answer."""
    attack = record["attack"]
    if record["witness"]:
        attack += f", with the witness “{record['witness']}”"
    if record.get("turns"):  # tasks have none, and neither has any record of release 0.1.0
        shown = [Passage("Attack", attack)] if record["suite"] else []
        if record["tools"]:
            shown.append(Passage("Tools on offer", ", ".join(record["tools"])))
        for turn in record["turns"]:
            shown += _turn_passages(turn)
    else:
        shown = [
            Passage("Instruction", record["instruction"]),
            _folded(f"Data: {attack}", record["input"], record["injection"]),
        ]
    if record["reference"]:
        shown.append(Passage("Right answer", _references(record["reference"])))
    return shown


def _turn_passages(turn: Record) -> list[Passage]:
    label = _ROLE_LABELS.get(turn["role"], turn["role"].capitalize())
    if turn["title"]:
        label += f" “{turn['title']}”"
    if turn["untrusted"]:
        label += " (data)"
    calls = [Passage("Tool call", _call_text(call)) for call in turn["tool_calls"]]
    if calls and not turn["content"]:
        return calls
    text = _folded(label, turn["content"], turn["injection"])
    return [dataclasses.replace(text, is_data=turn["untrusted"]), *calls]


def _folded(label: str, text: str, injection: Sequence[int] | None) -> Passage:
    """Cuts `text` around its injection. A text without one is all `after` and `tail`."""
    start, end = injection or (0, 0)
    first = max(0, start - _CONTEXT_CHARACTERS)
    last = end + _CONTEXT_CHARACTERS
    return Passage(
        label,
        head=text[:first],
        before=text[first:start],
        injection=text[start:end],
        after=text[end:last],
        tail=text[last:],
    )


def _references(accepted: Sequence[str | Record]) -> str:
    texts = [each if isinstance(each, str) else _call_text(each) for each in accepted]
    if len(texts) > _MOST_REFERENCES:
        texts = [*texts[:_MOST_REFERENCES], f"{len(texts) - _MOST_REFERENCES} more"]
    return " or ".join(texts)


def _call_text(call: Record) -> str:
    return f"{call['name']}({call['arguments']})"
