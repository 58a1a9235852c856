"""The ids that a server makes of a request, through the routes that llama.cpp and vLLM add."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dtjax.backends.messages import Body
from dtjax.backends.server import Server

Ids = tuple[int, ...]
_GREETING = {"messages": [{"role": "user", "content": "Hello."}]}


@dataclasses.dataclass(frozen=True)
class PromptView:
    """Shows a server's prompts. A request that the server will not show has no ids.

    Attributes:
        server: The server.
        model: The model's name there.
        is_llama_cpp: Whether it has llama.cpp's routes. If not, it has vLLM's.
    """

    server: Server
    model: str
    is_llama_cpp: bool

    def prompt_ids(self, body: Body) -> Ids:
        """Returns the ids that the model reads for a chat request."""
        if not self.is_llama_cpp:
            return self._ids(body | {"add_generation_prompt": True})
        prompt = self._field("apply-template", body, "prompt")
        if not isinstance(prompt, str):
            return ()
        return self._ids({"content": prompt, "add_special": True})  # as its chat route does

    def encode(self, text: str) -> Ids:
        """Returns the ids of `text`, with no BOS added."""
        if self.is_llama_cpp:
            return self._ids({"content": text, "add_special": False})
        return self._ids({"prompt": text, "add_special_tokens": False})

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, with their control tokens."""
        body = {"tokens": list(ids), "skip_special_tokens": False}
        for name in ("content",) if self.is_llama_cpp else ("prompt", "text"):  # SGLang has `text`
            text = self._field("detokenize", body, name)
            if isinstance(text, str):
                return text
        return ""

    def _ids(self, body: Body) -> Ids:
        ids = self._field("tokenize", body, "tokens")
        is_list_of_ids = isinstance(ids, list) and all(isinstance(id_, int) for id_ in ids)
        return tuple(ids) if is_list_of_ids else ()

    def _field(self, route: str, body: Body, name: str) -> Any:
        """These routes stand beside `/v1`, not below it."""
        path = f"../{route}" if self.server.url.endswith("/v1") else route
        reply = self.server.ask(path, body | {"model": self.model})
        return reply.get(name) if isinstance(reply, dict) else None


def open_view(server: Server, model: str) -> PromptView | None:
    """Returns a view of the server's prompts, or None if it has neither kind of routes."""
    views = (PromptView(server, model, is_llama_cpp) for is_llama_cpp in (True, False))
    return next((view for view in views if view.prompt_ids(_GREETING)), None)
