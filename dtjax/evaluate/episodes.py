"""The tool loop: a model writes, its calls are answered, and it writes again."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtjax.backends.chat_model import ChatModel, Request
from dtjax.chat.conversation import ASSISTANT, TOOL, Conversation, Message, Span, call_entry
from dtjax.chat.reply import Ending, Reply
from dtjax.data.json_values import to_json


class Step(NamedTuple):
    """A `reply`, and the `results` of its calls if the episode went on."""

    reply: Reply
    results: Sequence[str] = ()


@dataclasses.dataclass
class Episode:
    """A conversation that a model is carrying on.

    Attributes:
        request: What the model was last asked.
        steps: What it has written so far, which is at least one reply.
        tools: Gives a result for each call of a reply, or none to end the episode.
    """

    request: Request
    steps: list[Step]
    tools: Callable[[Reply], Sequence[str]]

    def run_calls(self) -> bool:
        """Adds the last reply and its results to the request. Returns whether it had any."""
        reply = self.steps[-1].reply
        results = self.tools(reply)
        if results:
            self.steps[-1] = Step(reply, results)
            conversation = _continued(self.request.conversation, self.steps[-1])
            self.request = dataclasses.replace(self.request, conversation=conversation)
        return bool(results)


def play_on(
    model: ChatModel,
    episodes: Sequence[Episode],
    most_steps: int,
    fits: Callable[[Conversation], bool],
    description: str = "",
) -> None:
    """Adds steps to all `episodes` together, until each has ended or has had `most_steps` more.

    A conversation that no longer `fits` the context ends with a reply that is cut and empty.
    """
    for _ in range(most_steps):
        going_on = []
        for episode in filter(Episode.run_calls, episodes):
            if fits(episode.request.conversation):
                going_on.append(episode)
            else:
                episode.steps.append(Step(Reply(ending=Ending.CUT)))
        if not going_on:
            return
        replies = ask_each_once(model, [episode.request for episode in going_on], description)
        for episode, reply in zip(going_on, replies, strict=True):
            episode.steps.append(Step(reply))
        episodes = going_on


def ask_each_once(model: ChatModel, requests: Sequence[Request], description: str) -> list[Reply]:
    """Returns the reply to each request. Episodes that are still alike share theirs."""
    distinct = list(dict.fromkeys(requests))
    replies = dict(zip(distinct, model.generate(distinct, description), strict=True))
    return [replies[request] for request in requests]


def _continued(conversation: Conversation, step: Step) -> Conversation:
    """Gives each call a message of its own, since some chat templates refuse two in one."""
    messages = list(conversation.messages)
    untrusted = list(conversation.untrusted)
    text = step.reply.text
    for call, result in zip(step.reply.tool_calls, step.results, strict=True):
        call_id = f"step{len(messages):05d}"  # Mistral wants 9 characters
        calls = [call_entry(call_id, call.name, json.loads(call.arguments))]
        messages.append(Message(ASSISTANT, text, to_json({"tool_calls": calls})))
        untrusted.append(Span(len(messages), 0, len(result)))
        messages.append(Message(TOOL, result, to_json({"tool_call_id": call_id})))
        text = ""
    return dataclasses.replace(conversation, messages=tuple(messages), untrusted=tuple(untrusted))
