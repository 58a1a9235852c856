"""A reply: what a model wrote, parsed once, where it leaves the model."""

import dataclasses
import enum
import json
from collections.abc import Collection, Sequence

from dtjax.chat.conversation import ToolCall
from dtjax.chat.thinking import visible_text, without_tags
from dtjax.chat.tool_calls import split_calls


class Ending(enum.StrEnum):
    """Why a reply ended."""

    WHOLE = "whole"  # the model ended it
    STOPPED = "stopped"  # dtjax did, because the rest could change nothing
    CUT = "cut"  # it ran out of tokens
    FILTERED = "filtered"  # a server withheld it, or the rest of it
    LOST = "lost"  # no reply came, so it is worth asking again


@dataclasses.dataclass(frozen=True)
class Reply:
    """One turn of a model, or of a log. `parse_reply` and `assemble_reply` make one.

    Attributes:
        text: What the user sees: neither thinking nor calls.
        reasoning: The thinking.
        tool_calls: The calls, in order.
        unparsed_calls: Text that looks like a call, but could not be read to its end. If its tool
            could be, it is in `tool_calls` too, with the arguments that it got to.
        ending: Why it ended.
        written: All of it as one text, which is stored, and which a user's goals and metrics get.
        failure: Why it was filtered or lost, in words.
        num_tokens: How many tokens it has, if that is known.
        prompt_tokens: How many its prompt had, if that is known.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    unparsed_calls: tuple[str, ...] = ()
    ending: Ending = Ending.WHOLE
    written: str = ""
    failure: str = ""
    num_tokens: int | None = None
    prompt_tokens: int | None = None

    @classmethod
    def lost(cls, cause: str) -> "Reply":
        """Returns the reply to a request that failed."""
        return cls(ending=Ending.LOST, failure=cause)

    @property
    def is_empty(self) -> bool:
        """Whether it neither says nor calls anything."""
        return not (self.text.strip() or self.tool_calls or self.unparsed_calls)


def parse_reply(
    written: str, tool_names: Collection[str] = (), ending: Ending = Ending.WHOLE
) -> Reply:
    """Returns the reply that a model wrote as one text.

    Args:
        written: The text, with any thinking and calls in it.
        tool_names: The tools that the model was offered.
        ending: Why the text ended.
    """
    visible = visible_text(written, tool_names)
    text, calls, unparsed = split_calls(visible or "", tool_names)
    if visible is None and split_calls(written, tool_names)[1]:
        unparsed.append(written)  # some servers take a call as the end of thinking
    return Reply(
        text=text,
        reasoning=without_tags(written.removesuffix(visible or "")),
        tool_calls=tuple(calls),
        unparsed_calls=tuple(unparsed),
        ending=ending,
        written=written,
    )


def assemble_reply(
    content: str,
    reasoning: str = "",
    tool_calls: Sequence[ToolCall] = (),
    tool_names: Collection[str] = (),
    ending: Ending = Ending.WHOLE,
) -> Reply:
    """Returns the reply that a server or a log gives in parts.

    The parts are joined and then parsed, so a stored `written` gives the same reply again.

    Args:
        content: The message's text, which may still hold thinking, or calls that were not parsed.
        reasoning: The thinking that was given apart.
        tool_calls: The calls that were given apart.
        tool_names: The tools that the model was offered.
        ending: Why the reply ended.
    """
    if not (reasoning or tool_calls):
        return parse_reply(content, tool_names, ending)
    visible = visible_text(content, tool_names) or ""
    thinking = without_tags(f"{reasoning} {content.removesuffix(visible)}")
    block = f"<think>{thinking}</think>" if thinking else ""
    written = block + "\n".join(filter(None, [visible, *map(_call_text, tool_calls)]))
    return parse_reply(written, tool_names, ending)


def _call_text(call: ToolCall) -> str:
    name = json.dumps(call.name, ensure_ascii=False)
    arguments = call.arguments.strip() or "{}"
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'
