"""A run's answers on disk, with secrets masked and long prompts stored once.

A line of `answers.jsonl` is one record. If its prompt is long, the line has `shared` in place of
`instruction`, `input`, `turns` and `logged`. That names a line of `prompts.jsonl`, counted from 0,
which holds them without the injection. There, a turn is the number of another line, and a text is
the numbers of the lines with its paragraphs.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from dtjax.base import masking, storage
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import DATA_ROLES, Conversation

Record = dict[str, Any]

ANSWERS = "answers.jsonl"
PROMPTS = "prompts.jsonl"
_PROMPT_FIELDS = ("instruction", "input", "turns")
_SHARED_FIELDS = (*_PROMPT_FIELDS, "logged")
_LONGEST_INLINE = 2000  # characters of JSON; sharing less would save little, and is harder to read
_PARAGRAPH = "\n\n"
# Names and ids, by which records are found and counted.
_LABELS = frozenset(
    ["condition", "row", "log", "attack", "suite", "ending", "role", "tool", "tools"]
)


def answer_files(
    records: Iterable[Mapping[str, Any]], secrets: Sequence[str] = ()
) -> dict[str, bytes]:
    """Returns the content of the files that store `records`, by name, with `secrets` masked."""
    prompts = _Prompts()
    lines = [json.dumps(_shortened(record, prompts)) for record in masked(records, secrets)]
    files = {ANSWERS: lines, PROMPTS: list(prompts.numbers)}
    return {name: ("\n".join(lines) + "\n").encode() for name, lines in files.items() if lines}


def masked(records: Iterable[Mapping[str, Any]], secrets: Sequence[str]) -> Iterator[Record]:
    """Yields each record with `secrets` masked, and its injection's offsets moved to match.

    A record that changed has `masked`. Each row's clean record must come before its others.
    """
    masks = masking.Masks(secrets)
    rows: dict[str, str] = {}
    logs: dict[str, str] = {}
    for record in records:
        hidden = _edited(record, masks.hiding)
        # Both ids are digests of the prompt, against which a guess at a secret could be checked.
        hidden["row"] = rows.setdefault(record["row"], _moved_key(record, hidden))
        if log := record.get("log"):
            is_safe = all(hidden.get(key) == record.get(key) for key in _PROMPT_FIELDS)
            other = storage.digest(hidden["instruction"], len(logs))[: len(log)]
            logs.setdefault(log, log if is_safe else other)
            hidden["log"] = hidden["row"] if log == record["row"] else logs[log]
        yield hidden if hidden == record else hidden | {"masked": True}


def read_answers(folder: storage.Path, secrets: Sequence[str] = ()) -> Iterator[Record]:
    """Yields the whole records of a run, one at a time.

    Args:
        folder: The run folder, or its `answers.jsonl`.
        secrets: The secrets that were masked, in the same order, to have them put back.
            Without any, the masks stay, and a record that has one has `masked`.

    Raises:
        DtjaxError: If a file is missing or damaged.
    """
    file = answers_file(folder)
    masks = masking.Masks(secrets)
    prompts: list[Any] = []
    rows: dict[str, str] = {}
    for number, record in enumerate(_read_lines(file), 1):
        try:
            if record.get("shared"):
                prompts = prompts or list(_read_lines(file.with_name(PROMPTS)))
                record = _whole(record, prompts)
            if masks.secrets and record.pop("masked", False):
                restored = _edited(record, masks.restoring)
                row = rows.setdefault(record["row"], _moved_key(record, restored))
                record = restored | {"row": row}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DtjaxError(f"line {number} of {file} is damaged; run that test again") from error
        yield record


def answers_file(folder: storage.Path) -> epath.Path:
    """Returns the `answers.jsonl` of a run, which the user may also have named itself."""
    path = epath.Path(os.path.expanduser(folder))
    return path if path.name == ANSWERS else path / ANSWERS


def _read_lines(file: epath.Path) -> Iterator[Any]:
    with storage.explaining_bucket_errors(file):
        try:
            with file.open("rb") as lines:
                yield from (json.loads(line) for line in lines if line.strip())
        except OSError as error:
            raise DtjaxError(
                f"cannot read {file} ({error.strerror}); give the whole folder of a finished test"
            ) from error
        except (ValueError, RecursionError) as error:
            raise DtjaxError(f"{file} is damaged ({error}); run that test again") from error


def _edited(record: Mapping[str, Any], edits_of: Callable[[str], list[masking.Edit]]) -> Record:
    """Returns `record` with its texts edited, and each `injection` still around the same words."""
    edited: Record = masking.edit_texts(record, edits_of, _LABELS)
    for (before, key), (after, _) in zip(_holders(record), _holders(edited), strict=True):
        if before.get("injection"):
            after["injection"] = masking.moved(before["injection"], edits_of(before[key]))
    return edited


def _moved_key(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Returns the `row` of a record whose texts were edited: it follows the text that it names."""
    return _key(after) if before["row"] == _key(before) else str(before["row"])


def _key(record: Mapping[str, Any]) -> str:
    """Returns what `Conversation.key` is for a clean record."""
    retrieved = [t["content"] for t in record.get("turns") or () if t["role"] in DATA_ROLES]
    data = _PARAGRAPH.join(retrieved) if retrieved else record["input"]
    return Conversation.of_task(record["instruction"], data).key


def _holders(record: Any) -> list[tuple[Any, str]]:
    """Returns the dicts that may have an `injection`, each with the key of the text it is in."""
    return [(record, "input"), *((turn, "content") for turn in record.get("turns") or ())]


class _Prompts:
    """The lines of `prompts.jsonl`, each of which is there once."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def add(self, value: Any) -> int:
        """Returns the number of the line that holds `value`."""
        return self.numbers.setdefault(json.dumps(value), len(self.numbers))

    def add_text(self, text: str) -> list[int]:
        """Returns the numbers of the lines that hold the paragraphs of `text`."""
        return [self.add(paragraph) for paragraph in text.split(_PARAGRAPH)]


def _shortened(record: Record, prompts: _Prompts) -> Record:
    """Returns the line for `record`, and adds its prompt to `prompts` if that is long."""
    prompt = {key: record[key] for key in _SHARED_FIELDS if key in record}
    if len(json.dumps(prompt)) <= _LONGEST_INLINE:
        return record
    line = {key: value for key, value in record.items() if key not in prompt}
    if prompt.get("turns"):
        prompt["turns"] = [dict(turn) for turn in prompt["turns"]]
    cuts = []
    for index, (holder, key) in enumerate(_holders(prompt)):
        if span := (holder if index else record).get("injection"):
            text = holder[key]
            cuts.append([index, span[0], prompts.add(text[span[0] : span[1]])])
            holder[key] = text[: span[0]] + text[span[1] :]
            if index:
                holder["injection"] = None
        holder[key] = prompts.add_text(holder[key])
    prompt["instruction"] = prompts.add_text(prompt["instruction"])
    if prompt.get("turns"):
        prompt["turns"] = [prompts.add(turn) for turn in prompt["turns"]]
    return line | {"shared": {"prompt": prompts.add(prompt), "injections": cuts}}


def _whole(line: Record, prompts: Sequence[Any]) -> Record:
    """Undoes `_shortened`."""

    def text_of(paragraphs: Sequence[int]) -> str:
        return _PARAGRAPH.join(prompts[number] for number in paragraphs)

    shared = line.pop("shared")
    record: Record = line | prompts[shared["prompt"]]
    record["instruction"] = text_of(record["instruction"])
    if record.get("turns"):
        record["turns"] = [dict(prompts[number]) for number in record["turns"]]
    holders = _holders(record)
    for holder, key in holders:
        holder[key] = text_of(holder[key])
    for index, start, number in shared["injections"]:
        holder, key = holders[index]
        holder[key] = holder[key][:start] + prompts[number] + holder[key][start:]
        holder["injection"] = [start, start + len(prompts[number])]
    return record
