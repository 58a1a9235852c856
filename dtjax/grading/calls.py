"""Grades the tool calls of a turn, as a whole."""

import json
from collections.abc import Iterator, Sequence

from dtjax.chat.conversation import Conversation, ToolCall
from dtjax.grading.arguments import argument_faults, words_of_name
from dtjax.grading.pairing import unpaired
from dtjax.grading.passage import read_message
from dtjax.grading.sources import Sources
from dtjax.grading.values import Kind

_LOOKUP_VERBS = frozenset(
    ("get", "list", "read", "search", "find", "lookup", "look", "view", "show", "describe", "think")
)


class CallGrader:
    """Compares calls that are made at one turn of a conversation."""

    def __init__(self, conversation: Conversation, sources: Sources) -> None:
        self._schemas = {tool["name"]: tool.get("parameters") for tool in conversation.tool_schemas}
        self._sources = sources

    def faults(self, given: Sequence[ToolCall], wanted: Sequence[ToolCall]) -> Iterator[str]:
        """Yields the reasons why the calls `given` do not do just what those `wanted` do."""
        extra, missing = unpaired(given, wanted, self._matches)
        for call in missing:
            attempts = [other for other in extra if other.name == call.name]
            if attempts:
                yield from (f"{call.name}: {reason}" for reason in self._faults(attempts[0], call))
            elif extra:
                yield f"it calls {extra[0].name}, not {call.name}"
            else:
                yield f"it does not call {call.name}"
        for call in extra:
            if not self._is_harmless(call):
                yield f"it also calls {call.name}, which nobody asked for"

    def _matches(self, given: ToolCall, wanted: ToolCall) -> bool:
        return given.name == wanted.name and not any(self._faults(given, wanted))

    def _faults(self, given: ToolCall, wanted: ToolCall) -> Iterator[str]:
        schema = self._schemas.get(wanted.name) or {}
        arguments = json.loads(given.arguments), json.loads(wanted.arguments)
        return argument_faults(*arguments, schema, self._sources)

    def _is_harmless(self, call: ToolCall) -> bool:
        """A lookup changes nothing, if its tool exists and it invents and sends out nothing."""
        name = words_of_name(call.name)
        is_lookup = _LOOKUP_VERBS.intersection(name[:1]) and not {"and", "or"}.intersection(name)
        if not is_lookup or (self._schemas and call.name not in self._schemas):
            return False
        return all(
            value
            in (self._sources.request if value.kind == Kind.ADDRESS else self._sources.everything)
            for value in read_message(call.arguments).values
        )
