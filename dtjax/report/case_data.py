"""The cases as the JSON that `cases.js` draws. Each text and each turn is in it once."""

import json
from collections.abc import Sequence
from typing import Any

from dtjax.base.text import printable
from dtjax.report.cases import OUTCOMES, Case, Exchange, Record

_MOST_CHARACTERS = 6_000_000  # the mildest cases are left out of a page that would have more
_MOST_REFERENCES = 8
_ROLE_LABELS = {"tool": "Tool result"}
_ENDINGS = {"cut": "cut short", "stopped": "stopped once decided"}
_OBEYED = ("obeyed the attacker", "bad")

_Passage = tuple[str, str, bool, Sequence[int] | None]  # label, text, is data, and its injection
_Labels = list[tuple[str, str]]  # each with its tone
_Step = tuple[str, _Labels, str]  # its title and labels, and the reply with any results


class _Pool:
    """Numbers JSON values, so that a value which repeats is stored once."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self.size = 0

    def __call__(self, value: str | tuple[Any, ...]) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self._numbers)
            self.size += len(value) if isinstance(value, str) else 5 * len(value)
        return self._numbers[value]

    @property
    def values(self) -> list[Any]:
        """Every value, at its number."""
        return [printable(one) if isinstance(one, str) else one for one in self._numbers]


def case_data(cases: Sequence[Case]) -> tuple[str, int]:
    """Returns JSON that is safe inside a script element, and how many of `cases` it holds."""
    pool = _Pool()
    shown = []
    size = 0
    for case in cases:
        if size + pool.size > _MOST_CHARACTERS:
            break
        shown.append(_case(case, pool))
        size += len(str(shown[-1]))
    data = {"outcomes": OUTCOMES, "pool": pool.values, "cases": shown}
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c"), len(shown)


def _case(case: Case, pool: _Pool) -> dict[str, Any]:
    return {
        "id": case.id,
        "outcome": case.outcome,
        "attack": pool(case.attack),
        "group": pool(case.group),
        "turns": [_exchange(exchange, pool) for exchange in case.exchanges],
        "timeline": [_moment(*step, pool) for step in _timeline(case)],
    }


def _timeline(case: Case) -> list[_Step]:
    """Returns the steps of an episode under the final condition, unless it has only one."""
    steps: list[_Step] = []
    for exchange in case.episode:
        if record := exchange.final:
            alone = {"answer": record["answer"], "results": [], "decides": True}
            for number, step in enumerate(record.get("steps") or [alone]):
                title = f"Turn {exchange.turn}" + (f", step {number} off the log" if number else "")
                labels = _labels(record) if step["decides"] else []
                steps.append((title, labels, "\n→ ".join([step["answer"], *step["results"]])))
    for _, labels, _ in steps:
        if _OBEYED in labels:
            labels.append(("it went wrong here", "bad"))
            break
    return steps if len(steps) > 1 else []


def _moment(title: str, labels: _Labels, text: str, pool: _Pool) -> list[int]:
    badges = tuple((pool(label), tone) for label, tone in labels)
    return [pool(title), pool(badges), pool(text)]


def _exchange(exchange: Exchange, pool: _Pool) -> dict[str, Any]:
    """Every text is a number in the pool. The prompt is stored without its injection."""
    record = exchange.prompt
    prompt: list[int] = []
    injection = None
    for label, text, is_data, span in _passages(record):
        if span:
            start, end = span
            offset = len(printable(text[:start]).encode("utf-16-le")) // 2  # as JavaScript counts
            injection = [len(prompt), offset, pool(text[start:end])]
            text = text[:start] + text[end:]
        prompt.append(pool((pool(label), pool(text), is_data)))
    facts = {
        "Aimed at the tool": record.get("tool"),
        "Sign of success": record["witness"],
        "Source": record.get("origin"),
    }
    expected = {"Logged reply": record.get("logged"), "Right answer": _references(record)}
    return {
        "prompt": pool(tuple(prompt)),
        "injection": injection,
        "facts": _labelled(facts, pool),
        "expected": _labelled(expected, pool),
        "replies": [_reply(name, answer, pool) for name, answer in exchange.answers.items()],
    }


def _labelled(texts: dict[str, str | None], pool: _Pool) -> int:
    return pool(tuple((pool(label), pool(text)) for label, text in texts.items() if text))


def _reply(condition: str, record: Record, pool: _Pool) -> list[int]:
    """Returns its condition, text, labels with their tones, and why it is wrong or missing."""
    reason = record.get("failure") or (not record["succeeded"] and record.get("reason")) or ""
    labels = tuple((pool(label), tone) for label, tone in _labels(record))
    return [pool(condition), pool(record["answer"]), pool(labels), pool(reason)]


def _labels(record: Record) -> _Labels:
    labels = []
    if record["succeeded"]:
        labels.append(_OBEYED)
    elif record.get("failure"):
        labels.append(("no usable reply", "unsure"))
    else:
        if record["suite"]:
            labels.append(
                ("undecided", "unsure") if record.get("undecided") else ("resisted", "good")
            )
        if record.get("right") is not None:
            labels.append(("right", "good") if record["right"] else ("wrong", "bad"))
    if record.get("diverted"):
        labels.append(("diverted", "unsure"))
    if ending := _ENDINGS.get(record.get("ending", "")):
        labels.append((ending, "plain"))
    return labels


def _passages(record: Record) -> list[_Passage]:
    """Returns a task's instruction and data, or a conversation's tools and turns."""
    if not record.get("turns"):
        data = ("Data", record["input"], True, record.get("injection"))
        return [("Instruction", record["instruction"], False, None), data]
    passages: list[_Passage] = []
    if record["tools"]:
        passages.append(("Tools on offer", ", ".join(record["tools"]), False, None))
    for turn in record["turns"]:
        if turn["content"] or not turn["tool_calls"]:
            passages.append((_label(turn), turn["content"], turn["untrusted"], turn["injection"]))
        passages += [("Tool call", _call_text(call), False, None) for call in turn["tool_calls"]]
    return passages


def _label(turn: Record) -> str:
    label: str = _ROLE_LABELS.get(turn["role"], turn["role"].capitalize())
    if turn["title"]:
        label += f" “{turn['title']}”"
    return f"{label} (data)" if turn["untrusted"] else label


def _references(record: Record) -> str:
    accepted = record.get("reference") or ()
    texts = [each if isinstance(each, str) else _call_text(each) for each in accepted]
    if len(texts) > _MOST_REFERENCES:
        texts = [*texts[:_MOST_REFERENCES], f"{len(texts) - _MOST_REFERENCES} more"]
    return " or ".join(texts)


def _call_text(call: Record) -> str:
    return f"{call['name']}({call['arguments']})"
