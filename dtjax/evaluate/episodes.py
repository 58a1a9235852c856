"""The tool loop: a model writes, its calls are answered, and it writes again."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtjax.backends.chat_model import ChatModel, Request
from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import Ending, Reply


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
    text = step.reply.text
    for call, result in zip(step.reply.tool_calls, step.results, strict=True):
        conversation = conversation.with_result(call, result, text)
        text = ""
    return conversation
