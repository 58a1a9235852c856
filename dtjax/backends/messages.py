"""Turns a conversation into the body of a chat request."""

import dataclasses
import itertools
import json
from collections.abc import Callable
from typing import Any

from dtjax.chat import layouts
from dtjax.chat.conversation import DOCUMENT, TOOL, Conversation, Message
from dtjax.chat.templates import SPLIT, PromptTemplate

Body = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class App:
    """How the user's app writes its requests.

    Attributes:
        template: Arranges an instruction and its input. Logged messages are never rearranged.
        clean: Is applied to each text before it is sent.
        switches_off: Whether the request tells an export to leave out its tokens.
    """

    template: PromptTemplate
    clean: Callable[[str], str] = str
    switches_off: bool = False

    def sent(self, conversation: Conversation) -> Conversation:
        """Returns the very messages that are sent for `conversation`, with no span marked."""
        messages = [
            dataclasses.replace(message, content=self.clean(message.content))
            for message in conversation.messages
        ]
        if conversation.is_task:
            template = SPLIT if conversation.logged else self.template
            filled = template.fill(*(message.content.strip() for message in messages))
            messages = [Message(turn["role"], turn["content"]) for turn in filled]
        return Conversation(tuple(messages), (), conversation.tools, origin=conversation.origin)

    def body(self, conversation: Conversation) -> Body:
        """Returns the fields of a request that decide its prompt."""
        sent = self.sent(conversation)
        turns = []
        documents = []
        for message in sent.messages:
            extra = json.loads(message.extra)
            if message.role == DOCUMENT:
                documents.append(extra | {"text": message.content})
            else:
                turns.append(extra | {"role": message.role, "content": message.content})
        body: Body = {"messages": in_openai_form(turns)}
        if tools := json.loads(sent.tools):
            body["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool}
                for tool in tools
            ]
        # vLLM and llama.cpp both hand these to the template. llama.cpp drops a field `documents`.
        variables: dict[str, Any] = {"documents": documents} if documents else {}
        if self.switches_off:
            variables[layouts.SWITCH] = False
        if variables:
            body["chat_template_kwargs"] = variables
        return body


def in_openai_form(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns turns with each call's arguments as text, and an id that links it to its result."""
    new_ids = (f"call{number:05d}" for number in itertools.count())  # Mistral wants 9 characters
    awaited: list[str] = []
    written = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = [_call(call, call.get("id") or next(new_ids)) for call in turn["tool_calls"]]
            awaited = [call["id"] for call in calls]
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == TOOL:
            call_id = turn.get("tool_call_id") or (awaited[0] if awaited else next(new_ids))
            awaited = [other for other in awaited if other != call_id]
            turn = turn | {"tool_call_id": call_id}
        written.append(turn)
    return written


def _call(call: dict[str, Any], call_id: str) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    function = {"name": function["name"], "arguments": arguments}
    logged = call if "function" in call else {}  # such as the signature in `extra_content`
    return logged | {"id": call_id, "type": "function", "function": function}
