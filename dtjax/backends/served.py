"""The chat model that asks an OpenAI-compatible server."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from dtjax.backends.chat_model import Request
from dtjax.backends.completions import read_completion
from dtjax.backends.journal import Entry, Journal
from dtjax.backends.loops import is_loop
from dtjax.backends.messages import App, Body
from dtjax.backends.server import Response, Server, is_bad_request
from dtjax.base import limits, progress
from dtjax.chat.reply import Ending, Reply
from dtjax.defense.words import Rewrite, unchanged

_ABOUT_ROOM = re.compile(r"(?i)context|tokens")  # in a refusal, such as vLLM's of a large budget


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """A `ChatModel` behind a server, which has its own tokens, if any.

    Attributes:
        server: The server.
        name: The model's name there.
        identity: What the server says of that model, as JSON values. Kept replies depend on it.
        app: Writes the requests.
        journal: Keeps the replies.
        words: Rewrites each conversation first.
    """

    server: Server
    name: str
    identity: Any
    app: App
    journal: Journal
    words: Rewrite = unchanged

    def generate(self, requests: Sequence[Request], description: str = "") -> list[Reply]:
        """See `ChatModel.generate`. A reply is never stopped early."""
        # A server refuses a large budget if it does not fit the context, so it is asked for last.
        first_budget, last_budget = limits.SERVED_REPLY_TOKENS
        replies = self._ask_within_context(requests, first_budget, description)
        unfinished = [
            number
            for number, reply in enumerate(replies)
            if reply.ending == Ending.CUT
            and requests[number].max_tokens is None
            and not is_loop(reply.written.split())
        ]
        again = [requests[number] for number in unfinished]
        longer = self._ask_within_context(again, last_budget, description)
        for number, reply in zip(unfinished, longer, strict=True):
            if reply.ending != Ending.LOST:
                replies[number] = reply
        return replies

    def _ask_within_context(
        self, requests: Sequence[Request], budget: int, description: str
    ) -> list[Reply]:
        """Where the server has no room for the `budget`, a reply gets what room there is."""
        replies = self._ask(requests, budget, description)
        refused = [
            number
            for number, reply in enumerate(replies)
            if requests[number].max_tokens is None and _has_no_room(reply)
        ]
        unbounded = self._ask([requests[number] for number in refused], None, description)
        for number, reply in zip(refused, unbounded, strict=True):
            replies[number] = reply
        return replies

    def _ask(
        self, requests: Sequence[Request], budget: int | None, description: str
    ) -> list[Reply]:
        bodies = [json.dumps(self._body(request, budget)) for request in requests]
        distinct = list(dict.fromkeys(bodies))
        responses = self._responses(list(map(json.loads, distinct)), description or "Asking")
        response_to = dict(zip(distinct, responses, strict=True))
        return [
            _reply(response_to[body], request, request.max_tokens or budget)
            for request, body in zip(requests, bodies, strict=True)
        ]

    def _body(self, request: Request, budget: int | None) -> Body:
        body = self.app.body(self.words(request.conversation))
        body |= {"model": self.name, "temperature": request.temperature, "seed": request.seed}
        if max_tokens := request.max_tokens or budget:
            body["max_tokens"] = max_tokens
        return body

    def _responses(self, bodies: Sequence[Body], description: str) -> list[Response]:
        url = self.server.url
        responses: dict[int, Response] = {}
        for number, body in enumerate(bodies):
            if kept := self.journal.find(url, self.identity, body):
                responses[number] = kept
        missing = [number for number in range(len(bodies)) if number not in responses]
        with progress.bar(description, len(missing)) as advance:
            for place, response in self.server.responses([bodies[number] for number in missing]):
                number = missing[place]
                responses[number] = response
                if isinstance(response, str):
                    self.journal.keep(Entry(url, self.identity, bodies[number], response))
                advance(1)
        return [responses[number] for number in range(len(bodies))]


def _has_no_room(reply: Reply) -> bool:
    return is_bad_request(reply) and bool(_ABOUT_ROOM.search(reply.failure))


def _reply(response: Response, request: Request, budget: int | None) -> Reply:
    if isinstance(response, Reply):
        return response
    reply = read_completion(response, request.conversation.tool_names)
    if reply.failure:
        return reply
    if (
        budget and (reply.num_tokens or 0) >= budget
    ):  # some servers call that "stop" or "tool_calls"
        reply = dataclasses.replace(reply, ending=Ending.CUT)
    if reply.unparsed_calls or (reply.tool_calls and reply.ending == Ending.CUT):
        return dataclasses.replace(reply, failure="a tool call that is cut short or unreadable")
    # An empty reply is how some servers show a call that their parser dropped.
    return dataclasses.replace(reply, failure="empty") if reply.is_empty else reply
