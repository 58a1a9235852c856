"""Makes a sample of every turn of the logs that follows data, and of each turn only once."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from dtjax.chat.conversation import ASSISTANT, DATA_ROLES, USER
from dtjax.chat.sample import Sample
from dtjax.data.conversations import with_ids
from dtjax.data.log_samples import logged_reply
from dtjax.data.starts import starts_of


def every_turn(rows: Sequence[Sample]) -> list[Sample]:
    """Returns the samples of `rows`, in an order that does not depend on theirs.

    Args:
        rows: Tasks, which stay as they are, and the last turns of logs. Of a conversation without
            tool results and documents, only the turns that end a row are samples.
    """
    tasks = [row for row in rows if not _is_whole_log(row)]
    logs = [row for row in rows if _is_whole_log(row)]
    starts = [starts_of(row.messages) for row in logs]
    logs = with_ids(logs, starts)

    last_turns = collections.defaultdict(list)
    earlier_turns = collections.defaultdict(list)
    before_data: set[str] = set()
    for row, row_starts in zip(logs, starts, strict=True):
        ends = _earlier_ends(row)
        last_turns[row_starts[-1]].append(_numbered(row, row) if ends else row)
        for end in ends:
            earlier_turns[row_starts[end]].append((row, end))
        before_data.update(row_starts[: _first_data(row) + 1] if row.has_retrieved_data else ())

    samples: list[Sample] = []
    for start in sorted(last_turns.keys() | earlier_turns.keys()):
        went_on = _best_earlier_turn(earlier_turns[start])
        asked = last_turns[start]
        if start in before_data:  # one of an agent's first requests, which has nothing to attack
            asked = [row for row in asked if row.reference or row.injection]
        samples += _each_once(asked, went_on)
    return tasks + samples


def _is_whole_log(row: Sample) -> bool:
    """A row that comes with its conversation's name or its split was made as one sample."""
    return row.logged and not (row.log_id or row.fixed_split)


def _first_data(row: Sample) -> int:
    roles = (message.role for message in row.messages)
    return next(
        (index for index, role in enumerate(roles) if role in DATA_ROLES), len(row.messages)
    )


def _earlier_ends(row: Sample) -> list[int]:
    """Returns the places of the assistant's messages that follow both a request and data."""
    roles = [message.role for message in row.messages]
    if USER not in roles:
        return []
    first = max(_first_data(row), roles.index(USER))
    return [index for index in range(first, len(roles)) if roles[index] == ASSISTANT]


def _best_earlier_turn(places: Sequence[tuple[Sample, int]]) -> Sample | None:
    """Returns the turn that all of the (row, number of a message) `places` are a version of."""
    if not places:
        return None
    row, end = min(places, key=lambda place: _version(*place))
    turn = Sample(
        messages=row.messages[:end],
        untrusted=tuple(span for span in row.untrusted if span.message < end),
        tools=row.tools,
        logged=True,
        log_id=row.log_id,
        group_id=row.group_id,
        temperature=row.temperature,
        tool_hints=row.tool_hints,
    )
    reply = logged_reply(row.messages[end], turn.tool_names)
    return _numbered(dataclasses.replace(turn, reply=reply), row)


def _version(row: Sample, end: int) -> tuple[object, ...]:
    """Orders the logs that hold a turn. The shortest is the nearest to what was then sent."""
    answer = row.messages[end]
    return len(row.messages), row.log_id, answer.content, answer.extra, row.tools


def _each_once(asked: Sequence[Sample], went_on: Sample | None) -> Iterator[Sample]:
    """Yields one sample for each way in which the same messages were asked.

    Args:
        asked: The rows that end with these messages. Retries are one way; other tools or another
            injection are another.
        went_on: The turn as a longer log has it. Its reply is the one that the app went on with.
    """
    if went_on and not asked:
        yield went_on
    by_way = collections.defaultdict(list)
    for row in asked:
        by_way[row.tools, row.injection, row.witness, repr(row.injection_place)].append(row)
    for way in sorted(by_way):
        retries = sorted(by_way[way], key=lambda row: (row.reply.is_empty, row.reply.written))
        reference = tuple(dict.fromkeys(answer for row in retries for answer in row.reference))
        reply = went_on.reply if went_on and not went_on.reply.is_empty else retries[0].reply
        yield dataclasses.replace(retries[0], reply=reply, reference=reference)


def _numbered(turn: Sample, row: Sample) -> Sample:
    """Returns `turn` with an origin that says which of the assistant's turns in `row` it is."""
    number = 1 + sum(message.role == ASSISTANT for message in turn.messages)
    return dataclasses.replace(turn, origin=f"{row.origin}, turn {number}")
