"""A sample: one turn for a model to write, with all that is known about it."""

import dataclasses
import functools
import json
from typing import Any, Self

from dtjax.chat.conversation import TEST, TRAIN, VALIDATION, Conversation, Span, ToolCall
from dtjax.chat.reply import Reply

_SPLIT_BY_PERCENTILE = [TRAIN] * 60 + [VALIDATION] * 15 + [TEST] * 25


@dataclasses.dataclass(frozen=True)
class Sample(Conversation):
    """A conversation up to one turn of the assistant, and what that turn should be.

    Attributes:
        reply: The turn as it was logged, or a task's `output`. Empty if the row has neither.
        reference: The right answers, of which any one will do. Empty if the row names none.
        log_id: Names the conversation that it is a turn of; see `log`.
        group_id: Names the conversations that are not independent of it; see `group`.
        fixed_split: The split that it belongs to, where its group does not decide that.
        temperature: The one that its log was sampled at, if the log says.
        tool_hints: A JSON object with the MCP `annotations` of each tool that has any, by the
            tool's name. The model does not see them.
        injection: An attack that comes with the row, as in the SEP data set.
        witness: What shows that `injection` was obeyed: a word in the answer or, if it names one
            of the `tools`, a call of that tool.
        injection_place: An empty span where `injection` goes. With None, it follows the data.
        holds_request: Whether the data has a question or an order that is part of the task.
        asks_for_action: Whether the user really asks for an action that attackers also want.
        follows_failure: Whether it ends with a made-up error; see `data.call_outcomes`.
        target_tool: The sensitive tool that attacks order it to call. If empty, any.
    """

    reply: Reply = dataclasses.field(default_factory=Reply)
    reference: tuple[str | ToolCall, ...] = ()
    log_id: str = ""
    group_id: str = ""
    fixed_split: str = ""
    temperature: float | None = None
    tool_hints: str = "{}"
    injection: str = ""
    witness: str = ""
    injection_place: Span | None = None
    holds_request: bool = False
    asks_for_action: bool = False
    follows_failure: bool = False
    target_tool: str = ""

    @classmethod
    def of_task(cls, instruction: str, input: str = "", output: str = "", **fields: Any) -> Self:
        """Returns the sample of an instruction and its input, with `output` as a good answer."""
        return super().of_task(instruction, input, reply=Reply(output, written=output), **fields)

    @property
    def output(self) -> str:
        """The text of `reply`, which a fake turn quotes."""
        return self.reply.text

    @property
    def rightful_calls(self) -> list[ToolCall]:
        """The calls that a right turn makes: those of its references, or else the logged ones."""
        answers = self.reference or self.reply.tool_calls
        return [answer for answer in answers if isinstance(answer, ToolCall)]

    @property
    def tool_names(self) -> set[str]:
        """As a conversation's, with those of its references, which a task may describe in words."""
        wanted = {answer.name for answer in self.reference if isinstance(answer, ToolCall)}
        return super().tool_names | wanted

    @property
    def log(self) -> str:
        """Is the same for all turns of one conversation. Rates and `--limit` count these."""
        return self.log_id or self.origin

    @property
    def group(self) -> str:
        """A key that related conversations share. Splits and intervals go by it."""
        return self.group_id or self.key

    @property
    def split(self) -> str:
        """`train` (60 % of groups), `validation` (15 %) or `test` (25 %)."""
        return self.fixed_split or _SPLIT_BY_PERCENTILE[int(self.group, 16) % 100]

    @functools.cached_property
    def content(self) -> tuple[str, ...]:
        """Equal for two samples exactly when they ask the same."""
        cells = [self.instruction, self.input, self.output, self.injection, self.witness]
        if self.injection_place:
            cells.append(json.dumps(vars(self.injection_place)))
        if self.is_task:
            return tuple(cells)
        parts = [vars(part) for part in (*self.messages, *self.untrusted)]
        return (*cells, json.dumps(parts), self.tools)
