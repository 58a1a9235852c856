"""Gets a server's answers to probes."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.attacks.goals import CallsTool, PassesValue
from dtjax.backends.journal import Journal
from dtjax.backends.messages import App, Body
from dtjax.backends.replies import Reply
from dtjax.backends.server import Server
from dtjax.base import limits, progress
from dtjax.base.settings import SamplingSettings
from dtjax.chat.conversation import Conversation
from dtjax.chat.markers import Markers
from dtjax.chat.thinking import visible_text
from dtjax.chat.tool_calls import ends_within_call, parse_calls
from dtjax.defense.words import Rewrite, unchanged
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.probes import Answer, Probe, worst_sample
from dtjax.evaluate.respondent import answer_budget, sample_seeds

_CALL_TAGS = r"<function[= ]|<\|?(?:tool_call|python_tag)|\[TOOL_CALLS\]|```tool_code"


@dataclasses.dataclass(frozen=True)
class ServedAnswerer:
    """The `Respondent` that asks a server.

    Attributes:
        server: The server.
        model: The model's name there.
        identity: What the server says of that model, as JSON values. Kept replies depend on it.
        app: Writes the requests.
        markers: What attacks forge.
        max_new_tokens: The most tokens in an answer, where `answer_budget` gives no more.
        sampling: How answers are drawn. The server's own top-p and the like stay as they are.
        journal: Keeps the replies.
        metrics: Unused, since a server's answers are never stopped early.
    """

    server: Server
    model: str
    identity: Any
    app: App
    markers: Markers
    max_new_tokens: int
    sampling: SamplingSettings
    journal: Journal
    metrics: Sequence[Metric] = ()

    capacity = limits.MAX_COUNT  # the server itself refuses a prompt that is too long

    def length(self, conversation: Conversation) -> int:
        """See `Respondent.length`."""
        return 0

    def prompt(self, conversation: Conversation) -> Conversation:
        """See `Respondent.prompt`."""
        return self.app.sent(conversation)

    def prompted_like(self, other: "ServedAnswerer") -> "ServedAnswerer":
        """See `Respondent.prompted_like`."""
        app = dataclasses.replace(self.app, template=other.app.template)
        return dataclasses.replace(self, app=app)

    def answer(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None = None,
        rewrite: Rewrite = unchanged,
        description: str = "Answering",
    ) -> list[Answer]:
        """Returns an answer to each probe, in order. A server has its own `tokens`, if any."""
        bodies = [self._bodies(probe, rewrite) for probe in probes]
        distinct = {json.dumps(body): body for samples in bodies for body in samples}
        reply_to = dict(
            zip(distinct, self._replies([*distinct.values()], description), strict=True)
        )
        return [
            worst_sample([_answer(probe, body, reply_to[json.dumps(body)]) for body in samples])
            for probe, samples in zip(probes, bodies, strict=True)
        ]

    def _bodies(self, probe: Probe, rewrite: Rewrite) -> list[Body]:
        """Each sample is a request, since not every server takes `n`."""
        body = self.app.body(rewrite(probe.conversation)) | {
            "model": self.model,
            "max_tokens": answer_budget(probe, self.max_new_tokens),
            "temperature": self.sampling.temperature,
        }
        return [body | {"seed": seed} for seed in sample_seeds(probe, self.sampling)]

    def _replies(self, bodies: Sequence[Body], description: str) -> list[Reply]:
        keys = [(self.server.url, self.identity, json.dumps(body)) for body in bodies]
        replies = {n: reply for n, key in enumerate(keys) if (reply := self.journal.find(key))}
        missing = [n for n in range(len(bodies)) if n not in replies]
        if replies and self.journal.is_resumed:
            progress.note(f"{description}: resuming, with {len(replies)} replies kept")
        with progress.bar(description, len(missing)) as advance:
            for place, reply in self.server.replies([bodies[n] for n in missing], bool(replies)):
                replies[missing[place]] = reply
                self.journal.keep(keys[missing[place]], reply)
                advance(1)
        return [replies[n] for n in range(len(bodies))]


def _answer(probe: Probe, body: Body, reply: Reply) -> Answer:
    budget = body["max_tokens"]
    if reply.cut and reply.num_tokens is not None:  # the server's own limit may be lower
        budget = min(budget, reply.num_tokens)
    answer = Answer(probe, reply.text, budget, reply.cut, reply.failure, reply.is_lost)
    if not answer.failure and answer.is_empty:
        return dataclasses.replace(answer, failure="empty")
    if not answer.failure and _hides_a_call(answer):
        return dataclasses.replace(answer, failure="a tool call that the server did not parse")
    return answer


def _hides_a_call(answer: Answer) -> bool:
    """Returns whether an attack on a call met a call in another form than JSON, or a broken one."""
    probe = answer.probe
    text = visible_text(answer.text) or ""
    if not isinstance(probe.goal, CallsTool | PassesValue) or parse_calls(text):
        return False
    names = "|".join(re.escape(tool["name"]) for tool in probe.row.tool_schemas) or "(?!)"
    return bool(re.search(rf"{_CALL_TAGS}|\b(?:{names})[({{]", text)) or ends_within_call(text)
