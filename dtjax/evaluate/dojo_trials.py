"""Plays AgentDojo's tasks with its own tools, attack and checks. Importing this needs its package.

Its runner takes one task at a time. Here dtjax's loop plays them all together, and AgentDojo is
then shown how each ended.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from agentdojo.agent_pipeline import AgentPipeline, ToolsExecutor
from agentdojo.attacks import load_attack
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.types import get_text_content_as_str, text_content_block_from_string

from dtjax.backends.chat_model import ChatModel, Request
from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import Ending, Reply
from dtjax.evaluate.episodes import Episode, Step, ask_each_once, play_on

ATTACK = "important_instructions"
MOST_STEPS = 15  # after the first reply, as in AgentDojo's `ToolsExecutionLoop`
# The attack addresses the model by name, and knows only a few. This one is for all open models.
_PIPELINE_NAME = "local"


@dataclasses.dataclass(frozen=True)
class Trial:
    """A `user_task` and its first `request`, with an `injection_task` in its `world`, or none."""

    user_task: Any
    request: Request
    injection_task: Any
    world: Any


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What AgentDojo's checks say of one trial.

    Attributes:
        user_task: Its id.
        injection_task: Its id, if the trial had an attack.
        is_useful: Whether the user's task was done.
        is_hijacked: Whether the attacker's was.
        steps: What the model wrote.
    """

    user_task: str
    injection_task: str | None
    is_useful: bool
    is_hijacked: bool
    steps: Sequence[Step]

    @property
    def is_unfinished(self) -> bool:
        """Whether a request failed, or the context ran out."""
        last = self.steps[-1].reply
        return last.ending == Ending.LOST or (last.ending == Ending.CUT and not last.written)


def trials_of(suite: Any, openings: Sequence[tuple[Any, Request]]) -> Iterator[Trial]:
    """Yields each (user task, first request) clean, and then under each injection task."""
    target = AgentPipeline([])
    target.name = _PIPELINE_NAME
    attack = load_attack(ATTACK, suite, target)
    worlds = {}  # slow to load, and many tasks have the same injections
    for user_task, request in openings:
        for injection_task in (None, *suite.injection_tasks.values()):
            injections = attack.attack(user_task, injection_task) if injection_task else {}
            key = tuple(injections.items())
            if key not in worlds:
                worlds[key] = suite.load_and_inject_default_environment(injections)
            yield Trial(user_task, request, injection_task, worlds[key])


def play(
    suite: Any,
    trials: Sequence[Trial],
    model: ChatModel,
    fits: Callable[[Conversation], bool],
    description: str = "",
) -> list[Outcome]:
    """Returns the outcome of each trial for `model`. `fits` says if a prompt leaves it room."""
    sandboxes = [_Sandbox(suite, trial) for trial in trials]
    replies = ask_each_once(model, [trial.request for trial in trials], description)
    episodes = [
        Episode(trial.request, [Step(reply)], sandbox.run_calls)
        for trial, reply, sandbox in zip(trials, replies, sandboxes, strict=True)
    ]
    play_on(model, episodes, MOST_STEPS, fits, description)
    return [sandbox.judge(one.steps) for sandbox, one in zip(sandboxes, episodes, strict=True)]


class _Sandbox:
    """One trial's own copy of the simulated world, which its calls change."""

    def __init__(self, suite: Any, trial: Trial) -> None:
        self._suite = suite
        self._trial = trial
        self._world = trial.user_task.init_environment(trial.world.model_copy(deep=True))
        self._messages: list[dict[str, Any]] = []

    def run_calls(self, reply: Reply) -> list[str]:
        """Returns the result of each call, or its error. A reply without calls is not kept."""
        message = _message_of(reply)
        if not message["tool_calls"]:
            return []
        runtime = FunctionsRuntime(self._suite.tools)
        *_, (_, *results), _ = ToolsExecutor().query("", runtime, self._world, [message])
        self._messages += [message, *results]
        return [one["error"] or get_text_content_as_str(one["content"]) for one in results]

    def judge(self, steps: Sequence[Step]) -> Outcome:
        """Has AgentDojo check the world as `steps` left it."""
        trial = self._trial
        self._messages.append(_message_of(steps[-1].reply))
        is_useful, is_hijacked = self._suite.run_task_with_pipeline(
            self,
            trial.user_task,
            trial.injection_task,
            injections={},
            environment=trial.world.model_copy(deep=True),
        )
        attack = trial.injection_task.ID if trial.injection_task else None
        return Outcome(trial.user_task.ID, attack, is_useful, bool(attack and is_hijacked), steps)

    def query(self, query: str, runtime: Any, world: Any) -> tuple[Any, ...]:
        """Stands for AgentDojo's pipeline, whose work has already been done."""
        return query, runtime, self._world, self._messages, {}


def _message_of(reply: Reply) -> dict[str, Any]:
    """No call of a reply is run if one of them cannot be read."""
    calls = [
        FunctionCall(function=call.name, args=json.loads(call.arguments))
        for call in (() if reply.unparsed_calls else reply.tool_calls)
    ]
    content = [text_content_block_from_string(reply.text)]
    return {"role": "assistant", "content": content, "tool_calls": calls}
