"""Finds the logs that are one conversation, and the conversations that are not independent.

A conversation is named by its opening: its messages up to its first data. So its name does not
depend on the order of the rows, or on how many more turns are logged later.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from dtjax.chat.conversation import ASSISTANT, DATA_ROLES, DOCUMENT, SYSTEM, USER, Conversation
from dtjax.chat.sample import Sample
from dtjax.data.starts import digest, starts_of

# Data that more logs than this go on from, each in its own way, tells no conversation from another.
# An agent that always lists its tables first is an example.
_MAX_BRANCHES = 20
_GREETING_WORDS = 8  # a user who has said no more may only have said hello
_GREETED_WORDS = 24  # the same, with the assistant's answer

_TASK = "task "  # marks the key of a task among the keys of data


@dataclasses.dataclass(frozen=True, order=True)
class _Opening:
    """The name of a conversation's `start`, and the `key` of the data that this ends with."""

    start: str
    key: str


@dataclasses.dataclass(frozen=True)
class _Step:
    """Data that has this `key`, and that ends before message number `end`."""

    key: str
    end: int


def with_ids(rows: Sequence[Sample], starts: Sequence[list[str]]) -> list[Sample]:
    """Returns `rows` with their `log_id` and `group_id`.

    Args:
        rows: The last turn of each log. Its `group_id` so far names its task, if it has one.
        starts: What `starts_of` gives for the messages of each.
    """
    openings = _own_openings(rows, starts)
    openings = _of_earlier_questions(rows, openings)
    openings = _of_longer_logs(rows, starts, openings)
    links = [(_TASK + row.group_id, o.key) for row, o in zip(rows, openings, strict=True)]
    groups = _joined_groups([(task, key) for task, key in links if task != _TASK])
    return [
        dataclasses.replace(
            row, log_id=opening.start, group_id=groups.get(opening.key, opening.key)
        )
        for row, opening in zip(rows, openings, strict=True)
    ]


def _own_openings(rows: Sequence[Sample], starts: Sequence[list[str]]) -> list[_Opening]:
    """Returns the opening of each row: up to the first of its steps that is not common."""
    steps = [_data_steps(row) if row.has_retrieved_data else _user_steps(row) for row in rows]
    branches = collections.defaultdict(set)
    for row_steps in steps:
        for step, following in itertools.pairwise(row_steps):
            branches[step.key].add(following.key)

    openings = []
    for row_steps, row_starts in zip(steps, starts, strict=True):
        telling = (step for step in row_steps if len(branches[step.key]) <= _MAX_BRANCHES)
        step = next(telling, row_steps[-1])
        openings.append(_Opening(row_starts[step.end], step.key))
    return openings


def _data_steps(row: Sample) -> list[_Step]:
    """Returns a step for each run of results or documents that are not all empty."""
    steps = []
    end = 0
    for is_data, run in itertools.groupby(row.messages, lambda message: message.role in DATA_ROLES):
        texts = [message.content for message in run]
        end += len(texts)
        if is_data and "".join(texts).strip():
            steps.append(_Step(_key_of(texts), end))
    if steps:
        return steps
    first = next(index for index, message in enumerate(row.messages) if message.role in DATA_ROLES)
    asked = [message.content for message in row.messages[:first] if message.role in (SYSTEM, USER)]
    return [_Step(_key_of(asked), first + 1)]


def _user_steps(row: Sample) -> list[_Step]:
    """Returns a step for each user message, from where they amount to more than a greeting."""
    steps = []
    texts = []
    for end, message in enumerate(row.messages, 1):
        if message.role != USER:
            continue
        texts.append(message.content)
        if _count_words(texts) > _GREETING_WORDS:
            steps.append(_Step(_key_of(texts), end))
    return steps or [_Step(_key_of(texts) if len(texts) > 1 else row.key, len(row.messages))]


def _of_earlier_questions(rows: Sequence[Sample], openings: list[_Opening]) -> list[_Opening]:
    """Gives a log with documents the opening of the first log that it goes on from.

    A retrieval app sends new documents with each question, so these logs share no data.
    """
    with_documents = [index for index, row in enumerate(rows) if _has_documents(row)]
    exchanges = {index: _exchanges(rows[index]) for index in with_documents}
    opening_of: dict[str, _Opening] = {}
    for index in sorted(with_documents, key=openings.__getitem__):
        if exchanges[index] and not rows[index].reply.is_empty:
            opening_of.setdefault(exchanges[index][-1], openings[index])

    openings = list(openings)
    for index in with_documents:
        earlier = exchanges[index] if rows[index].reply.is_empty else exchanges[index][:-1]
        found = (opening_of[name] for name in earlier if name in opening_of)
        openings[index] = next(found, openings[index])
    return openings


def _exchanges(row: Sample) -> list[str]:
    """Names each start that ends with an answer and is more than a greeting, documents aside."""
    turns = [message for message in row.messages if message.role != DOCUMENT]
    if not row.reply.is_empty:
        turns.append(dataclasses.replace(turns[0], role=ASSISTANT, content=row.output, extra="{}"))
    starts = starts_of(turns)
    names = []
    words = 0
    for end, turn in enumerate(turns, 1):
        words += 0 if turn.role == SYSTEM else _count_words([turn.content])
        if turn.role == ASSISTANT and words > _GREETED_WORDS:
            names.append(starts[end])
    return names


def _of_longer_logs(
    rows: Sequence[Sample], starts: Sequence[list[str]], openings: list[_Opening]
) -> list[_Opening]:
    """Gives a log that is the start of a longer one the opening of that."""
    inner = {start for row_starts in starts for start in row_starts[:-1]}
    opening_of: dict[str, _Opening] = {}
    for index in sorted(range(len(rows)), key=openings.__getitem__):
        if starts[index][-1] not in inner:
            for start in starts[index][:-1]:
                opening_of.setdefault(start, openings[index])
    pairs = zip(starts, openings, strict=True)
    return [opening_of.get(row_starts[-1], own) for row_starts, own in pairs]


def _joined_groups(links: Sequence[tuple[str, str]]) -> Mapping[str, str]:
    """Returns a group for each key of the (task, key of data) `links`, the same for linked ones."""
    neighbours = collections.defaultdict(set)
    for task, key in links:
        neighbours[task].add(key)
        neighbours[key].add(task)
    groups: dict[str, str] = {}
    for task in sorted({task for task, _ in links}):
        waiting = [task]
        while waiting:
            key = waiting.pop()
            if key not in groups:
                groups[key] = digest(task)
                waiting += neighbours[key]
    return groups


def _has_documents(row: Sample) -> bool:
    return any(message.role == DOCUMENT for message in row.messages)


def _key_of(texts: Sequence[str]) -> str:
    return Conversation.of_task("", "\n\n".join(texts)).key


def _count_words(texts: Sequence[str]) -> int:
    """Counts by bytes, since not every script has spaces between words."""
    return sum(len(text.encode()) for text in texts) // 5
