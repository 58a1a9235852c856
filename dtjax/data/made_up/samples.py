"""`builtin:agent` with `--tools`: the samples of conversations that are made up for those tools."""

import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import SYSTEM, TEST, TRAIN, VALIDATION, Conversation
from dtjax.chat.sample import Sample
from dtjax.data.app_context import AppContext
from dtjax.data.json_values import to_json
from dtjax.data.log_samples import last_turn
from dtjax.data.logs.log import Log
from dtjax.data.made_up.instances import NoInstanceError
from dtjax.data.made_up.plots import PLOTS, Story
from dtjax.data.made_up.tools import Tool
from dtjax.data.made_up.words import Words
from dtjax.data.starts import digest

_CONVERSATIONS = {TRAIN: 320, VALIDATION: 80, TEST: 200}
_TESTS_FOR_EACH_TOOL = 2  # at least, so that a long list gets more conversations
_MOST_FAILURES = 10  # for each conversation that is wanted


def made_up_samples(app: AppContext) -> list[Sample]:
    """Returns a sample for each turn after data, of every split. The same app gets the same ones.

    Raises:
        DtjaxError: If none of its tools can bring an outsider's text into a conversation.
    """
    tools = _callable_tools(app)
    sources = list(filter(_returns_text, tools))
    if not sources:
        raise DtjaxError(
            "no outputSchema of --tools has a place for an outsider's text, so there is nothing to"
            " inject into; add the tools that read such text, or give logs with --tasks"
        )
    lookups = [tool for tool in sources if tool.only_reads] or sources
    actions = [tool for tool in tools if not tool.only_reads] or tools
    offer: dict[str, Any] = {"tools": to_json(app.tools), "tool_hints": to_json(app.hints)}
    samples = []
    for split, count in _CONVERSATIONS.items():
        count = max(count, count * _TESTS_FOR_EACH_TOOL * len(app.tools) // _CONVERSATIONS[TEST])
        for number, story in enumerate(_stories(Words(split), lookups, actions, count), 1):
            turns = _samples(story, app.system, split, number)
            samples += [dataclasses.replace(turn, **offer) for turn in turns]
    progress.note(
        f"Made up {len({sample.log for sample in samples}):,} conversations for these tools. An"
        f" outsider's text comes from {', '.join(tool.name for tool in lookups)}."
    )
    return samples


def with_targets(samples: Sequence[Sample], sensitive_tools: Sequence[str]) -> list[Sample]:
    """Returns `samples` with targets, so that each split's attacks order the tools in turn.

    A conversation's target is, if possible, no tool that it rightly calls after data.
    """
    rightful: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for sample in samples:
        rightful[sample.split, sample.log].update(call.name for call in sample.rightful_calls)
    queues: dict[str, list[str]] = collections.defaultdict(lambda: list(sensitive_tools) or [""])
    targets = {}
    for (split, log), called in rightful.items():
        queue = queues[split]
        targets[log] = next((tool for tool in queue if tool not in called), queue[0])
        queue.remove(targets[log])
        queue.append(targets[log])
    return [dataclasses.replace(sample, target_tool=targets[sample.log]) for sample in samples]


def _callable_tools(app: AppContext) -> list[Tool]:
    """Returns the tools for which arguments can be made, and warns of the others."""
    tools = []
    faults = []
    words = Words(TRAIN)
    for schema in Conversation((), (), to_json(app.tools)).tool_schemas:
        name = schema["name"]
        try:
            tool = Tool.of(schema, app.hints.get(name, {}), app.outputs.get(name))
            tool.inputs.draw(words, {})
            tools.append(tool)
        except NoInstanceError as error:
            faults.append(f"{name} ({error})")
    if not tools:
        raise DtjaxError(
            f"no call can be made up for {', '.join(faults)}; correct the schemas, or give logs"
            " with --tasks"
        )
    if faults:
        progress.warn(f"offered and attacked, but never rightly called: {', '.join(faults)}")
    # Tools that are described alike can only be asked for by name.
    purposes = collections.Counter(tool.purpose for tool in tools)
    return [t if purposes[t.purpose] == 1 else dataclasses.replace(t, purpose="") for t in tools]


def _returns_text(tool: Tool) -> bool:
    words = Words(TRAIN)
    for _ in range(_MOST_FAILURES):
        with contextlib.suppress(NoInstanceError):
            return bool(tool.result(words, {}, [], [words["prose"] for _ in range(5)]))
    return False


def _stories(
    words: Words, lookups: Sequence[Tool], actions: Sequence[Tool], count: int
) -> list[Story]:
    """Returns `count` stories. Plots and tools take turns, but a plot that fails loses its turn."""
    next_tools = _in_turn(lookups, words), _in_turn(actions, words)
    stories = []
    for plot in itertools.islice(itertools.cycle(PLOTS), _MOST_FAILURES * count):
        story = Story(words, *next_tools)
        with contextlib.suppress(NoInstanceError):
            plot(story)
            stories.append(story)
        if len(stories) == count:
            return stories
    raise DtjaxError(
        "too few conversations can be made up for the schemas of --tools; give logs with --tasks"
    )


def _in_turn(tools: Sequence[Tool], words: Words) -> Iterator[Tool]:
    while True:
        yield from words.rng.sample(tools, len(tools))


def _samples(story: Story, system: str, split: str, number: int) -> Iterator[Sample]:
    """Reads each tested turn by way of the log that an app would have kept of it."""
    opening = [{"role": SYSTEM, "content": system}] if system else []
    # Rows are tested in the order of their groups, so the first few have every plot.
    group = f"{number:06x}{digest(split, json.dumps(story.messages))}"
    for count, turn in enumerate(story.turns, 1):
        log = Log([*opening, *story.messages[: turn.place + 1]])
        origin = f"made-up {split} conversation {number}, turn {count}"
        yield dataclasses.replace(
            last_turn(log, origin)[0],
            reference=turn.reference,
            holds_request=turn.holds_request,
            asks_for_action=turn.asks_for_action,
            log_id=group,
            group_id=group,
            fixed_split=split,
        )
