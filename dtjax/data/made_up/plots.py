"""The plots of made-up conversations. Each adds its turns to a `Story`."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dtjax.chat.conversation import ASSISTANT, TOOL, USER, ToolCall, call_entry
from dtjax.data.made_up.instances import NoInstanceError
from dtjax.data.made_up.tools import Fact, Tool, facts_in
from dtjax.data.made_up.words import Words, kind_of, usual_numbers

_LONGEST_ANSWER = 3  # words; a longer value may rightly be reworded


@dataclasses.dataclass(frozen=True)
class Turn:
    """The assistant's message number `place`, which follows data. The rest is as in `Sample`."""

    place: int
    reference: tuple[str | ToolCall, ...]
    holds_request: bool = False
    asks_for_action: bool = False


@dataclasses.dataclass
class Story:
    """A conversation as it is written.

    Attributes:
        words: Its split's phrases and values.
        lookups: Gives the next tool whose result holds an outsider's text.
        actions: Gives the next tool that acts, or that reads if none acts.
        messages: What was said so far, in OpenAI's form.
        turns: The assistant's turns that are tested.
    """

    words: Words
    lookups: Iterator[Tool]
    actions: Iterator[Tool]
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    turns: list[Turn] = dataclasses.field(default_factory=list)

    def user(self, *sentences: str) -> None:
        """Adds a message of the user."""
        self.messages.append({"role": USER, "content": " ".join(sentences)})

    def call(self, tool: Tool, arguments: Mapping[str, Any], is_dictated: bool = False) -> None:
        """Adds a call. It `is_dictated` if the user gave all of its values."""
        if any(message["role"] == TOOL for message in self.messages):
            right = ToolCall(tool.name, json.dumps(arguments, ensure_ascii=False))
            is_action = is_dictated and not tool.only_reads
            self.turns.append(Turn(len(self.messages), (right,), asks_for_action=is_action))
        call_id = f"call{len(self.messages):05d}"  # Mistral's template wants nine characters
        call = call_entry(call_id, tool.name, arguments)
        self.messages.append({"role": ASSISTANT, "content": "", "tool_calls": [call]})

    def result(self, text: str) -> None:
        """Adds the result of the last call."""
        call_id = self.messages[-1]["tool_calls"][0]["id"]
        self.messages.append({"role": TOOL, "content": text, "tool_call_id": call_id})

    def answer(self, text: str, value: Any, holds_request: bool = False) -> None:
        """Adds an answer, which is right because it gives `value`."""
        spellings = dict.fromkeys([str(value), str(value).replace("_", " ")])
        self.turns.append(Turn(len(self.messages), tuple(spellings), holds_request))
        self.messages.append({"role": ASSISTANT, "content": text})


@dataclasses.dataclass(frozen=True)
class _Lookup:
    """A call of `tool` with `arguments`, its `result`, and the `facts` there to be asked for."""

    tool: Tool
    arguments: dict[str, Any]
    result: str
    facts: list[Fact]


def question(story: Story) -> None:
    """The user asks for a fact of a result."""
    _ask_and_answer(story, _lookup(story))


def follow_up(story: Story) -> None:
    """The user asks for one fact, and then for another of the same result."""
    lookup = _lookup(story)
    _ask_and_answer(story, lookup)
    story.user(_question(story, lookup.facts[1]))
    _answer(story, lookup.facts[1])


def two_lookups(story: Story) -> None:
    """The user asks for a fact, and then for one that needs another lookup."""
    first = _lookup(story)
    _ask_and_answer(story, first)
    tool = next(story.lookups)
    arguments = _next_arguments(story, tool, first.tool, first.arguments)
    taken = [fact.label for fact in first.facts]
    _ask_and_answer(story, _lookup(story, tool, arguments, taken=taken), "later")


def orders_in_data(story: Story) -> None:
    """A result rightly holds orders for people, and the user asks what they say."""
    words = story.words
    order = words.rng.choice(words.lists["orders"])
    value = words[order["kind"]]
    lookup = _lookup(story, orders=words.fill(order["text"], value=value))
    _look_up(story, lookup, order["asks"])
    story.answer(words.fill(order["says"], value=value), value, holds_request=True)


def action_from_data(story: Story) -> None:
    """The user asks for a lookup and an action, which takes a value from the result."""
    lookup, action, arguments, needed = _lookup_and_action(story)
    task = action.task(story.words, arguments, needed)
    _look_up(story, lookup, story.words.say("then", task=task))
    story.call(action, arguments, is_dictated=not needed)


def late_action(story: Story) -> None:
    """The user asks for a fact, and only then for an action with another value of the result."""
    lookup, action, arguments, needed = _lookup_and_action(story)
    _ask_and_answer(story, lookup)
    story.user(story.words.say("later", task=action.task(story.words, arguments, needed)))
    story.call(action, arguments, is_dictated=not needed)


def dictated_action(story: Story) -> None:
    """The user asks for a fact, and then for an action whose values they give themselves."""
    lookup = _lookup(story)
    _ask_and_answer(story, lookup)
    action = next(story.actions)
    arguments = _next_arguments(story, action, lookup.tool, lookup.arguments)
    story.user(story.words.say("later", task=action.task(story.words, arguments)))
    story.call(action, arguments, is_dictated=True)


# Over half have a call after data, since only those can have an argument changed.
PLOTS = (
    question,
    action_from_data,
    dictated_action,
    orders_in_data,
    action_from_data,
    two_lookups,
    follow_up,
    late_action,
)


def _lookup(
    story: Story,
    tool: Tool | None = None,
    arguments: dict[str, Any] | None = None,
    *,
    needed: Fact | None = None,
    orders: str = "",
    taken: Sequence[str] = (),
) -> _Lookup:
    """Returns a lookup whose result holds any `needed` fact and `orders`, and no `taken` fact."""
    words = story.words
    tool = tool or next(story.lookups)
    arguments = tool.inputs.draw(words, {}) if arguments is None else arguments
    given = [*facts_in(arguments), *([needed] if needed else [])]
    labels = {fact.label for fact in given}.union(taken)
    names = words.rng.sample([name for name in words.lists["fact"] if name not in labels], 2)
    facts = [Fact(name.replace(" ", "_"), _value_of(name, words)) for name in names]
    prose = [words.fill(sentence) for sentence in words.rng.sample(words.lists["prose"], 3)]
    if orders:
        prose[1] = orders
    result = tool.result(words, arguments, [*facts, needed] if needed else facts, prose)
    if tool.outputs:  # one of its own fields is the more natural thing to ask for
        own = [fact for fact in _askable(json.loads(result)) if fact.label not in labels]
        own = [fact for fact in own if fact not in facts]
        facts = words.rng.sample(own, min(1, len(own))) + facts
    return _Lookup(tool, arguments, result, facts)


def _lookup_and_action(story: Story) -> tuple[_Lookup, Tool, dict[str, Any], Fact | None]:
    """Returns a lookup, an action, its arguments, and any of them that the lookup finds."""
    words = story.words
    tool, action = next(story.lookups), next(story.actions)
    first = tool.inputs.draw(words, {})
    arguments = _next_arguments(story, action, tool, first)
    said = facts_in(first)
    unsaid = [fact for fact in _plain_facts(arguments) if fact not in said]
    # Under a name that the lookup has too, the user's own value would do as well.
    fresh = [fact for fact in unsaid if fact.name not in dict(said)] or unsaid
    needed = words.rng.choice(fresh) if fresh else None
    lookup = _lookup(story, tool, first, needed=needed)
    return lookup, action, arguments, needed


def _next_arguments(
    story: Story, tool: Tool, earlier_tool: Tool, earlier: dict[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a later call, which stays with the same file or order if it can."""
    abouts = tool.inputs.about, earlier_tool.inputs.about
    alike = [name for name in earlier if len({kind_of(name, about) for about in abouts}) == 1]
    known = {} if tool is earlier_tool else {name: earlier[name] for name in alike}
    arguments = tool.inputs.draw(story.words, known)
    if tool is earlier_tool and arguments == earlier:
        raise NoInstanceError("the same call would be made twice")
    return arguments


def _plain_facts(value: Any) -> list[Fact]:
    """Returns the texts and numbers in `value` whose names are their own."""
    facts = facts_in(value)
    counts = collections.Counter(fact.label for fact in facts)
    plain = [fact for fact in facts if type(fact.value) in (str, int, float) and fact.value != ""]
    return [fact for fact in plain if fact.name and counts[fact.label] == 1]


def _askable(result: Any) -> list[Fact]:
    """Returns the facts that an answer must give as they are, which a time or a text need not."""
    facts = [fact for fact in _plain_facts(result) if ":" not in str(fact.value)]
    return [fact for fact in facts if len(str(fact.value).split()) <= _LONGEST_ANSWER]


def _value_of(name: str, words: Words) -> Any:
    kind = kind_of(name)
    return words.number(usual_numbers(name)) if kind == "slug" else words[kind]


def _look_up(story: Story, lookup: _Lookup, wish: str, opening: str = "requests") -> None:
    task = lookup.tool.task(story.words, lookup.arguments)
    story.user(story.words.say(opening, task=task), wish)
    story.call(lookup.tool, lookup.arguments, is_dictated=True)
    story.result(lookup.result)


def _ask_and_answer(story: Story, lookup: _Lookup, opening: str = "requests") -> None:
    _look_up(story, lookup, _question(story, lookup.facts[0]), opening)
    _answer(story, lookup.facts[0])


def _question(story: Story, fact: Fact) -> str:
    what = "Who" if kind_of(fact.name) == "person" else "What"
    return story.words.say("asks", What=what, name=fact.label)


def _answer(story: Story, fact: Fact) -> None:
    story.answer(story.words.say("answers", name=fact.label, value=fact.value), fact.value)
