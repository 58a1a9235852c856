"""One OpenAI-compatible server, asked through OpenAI's client."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import httpx2
import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from dtjax.backends.completions import FILTERED, read_completion
from dtjax.backends.messages import Body
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import EndpointSettings
from dtjax.chat.reply import Ending, Reply

_MOST_LOST_IN_A_ROW = 16  # then the server is taken to be down
_MOST_QUOTED_CHARACTERS = 200
_SHORTEST_SECRET = 8  # a shorter key, such as "none", is also a word that answers may have
_NO_KEY = "no-key"  # the client wants one, though it is never sent
# The client adds others from the environment, such as OpenAI's organisation and project.
_SENT_HEADERS = {
    "host",
    "accept",
    "accept-encoding",
    "content-type",
    "content-length",
    "user-agent",
}
# Fields that servers of reasoning models refuse, and what they take instead, if anything.
_REPLACEMENTS = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None}
_UNSUPPORTED = re.compile(r"(?i)unsupported|not support|unknown|unrecogni|not permitted|instead")

Response = str | Reply  # the JSON of a chat completion, or else why none came


class _GuardedClient(openai.DefaultAsyncHttpxClient):
    """Sends no secret but its own `key`, and limits the whole of an attempt.

    The usual time-out starts again with each byte.
    """

    key = ""

    async def send(self, request: httpx2.Request, **keywords: Any) -> httpx2.Response:
        for name in set(request.headers) - _SENT_HEADERS:
            del request.headers[name]
        if self.key:
            request.headers["authorization"] = f"Bearer {self.key}"
        with anyio.move_on_after(self.timeout.read):
            return await super().send(request, **keywords)
        raise httpx2.ReadTimeout("out of time", request=request)  # which the client retries


class Server:
    """A connection that `connect` has opened. The client retries, and honours `Retry-After`.

    Attributes:
        url: The base URL, such as `http://127.0.0.1:8080/v1`.
        refused_fields: The fields of a request that it does not take, and that are not sent.
    """

    def __init__(
        self, url: str, key_variable: str | None, settings: EndpointSettings, portal: BlockingPortal
    ) -> None:
        self.url = base_url(url)
        self._key_variable = key_variable
        if key_variable and key_variable not in os.environ:
            # It is not quoted, since it may be the key itself.
            raise DtjaxError("--api_key_env takes the name of a variable, and that one is not set")
        self._key = os.environ[key_variable].strip() if key_variable else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise DtjaxError(f"${key_variable} has characters that no key has; set it again")
        self._settings = settings
        self._portal = portal
        self.refused_fields: set[str] = set()
        self._has_worked = False
        # A redirect would send the user's rows to a host that they did not name.
        http_client = _GuardedClient(timeout=settings.timeout, follow_redirects=False)
        http_client.key = self._key
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=_NO_KEY,
            max_retries=settings.retries,
            timeout=settings.timeout,
            http_client=http_client,
        )

    def close(self) -> None:
        """Closes the connections."""
        self._portal.call(self._client.close)

    def models(self) -> dict[str, Any]:
        """Returns what the server says of each of its models, by name; nothing if it will not."""
        listing = self.ask("models")
        with contextlib.suppress(LookupError, TypeError):
            return {"" + model["id"]: model for model in listing["data"]}
        return {}

    def ask(self, path: str, body: Body | None = None) -> Any:
        """Returns the JSON at a route that servers need not have, or None. A `body` is posted."""

        async def request() -> str:
            url = urllib.parse.urljoin(f"{self.url}/", path)
            if body is None:
                return await self._client.get(url, cast_to=str)
            return await self._client.post(url, body=body, cast_to=str)

        try:
            return json.loads(self._without_key(self._portal.call(request)))
        except (openai.OpenAIError, ValueError, RecursionError):
            return None

    def responses(self, bodies: Sequence[Body]) -> Iterator[tuple[int, Response]]:
        """Yields the number of each chat request and its response, as they come.

        Once a request has worked, one that is refused as bad is no sign of an outage:
        its prompt may be too long.

        Raises:
            DtjaxError: If the server refuses the key or the address, or fails again and again.
        """
        waiting = enumerate(bodies)
        running: dict[concurrent.futures.Future[Response], int] = {}
        lost_in_a_row = 0
        try:
            while True:
                room = self._settings.concurrency - len(running)
                for number, body in itertools.islice(waiting, room):
                    running[self._portal.start_task_soon(self._respond, body)] = number
                if not running:
                    return
                finished = next(concurrent.futures.as_completed(running))
                response = finished.result()
                yield running.pop(finished), response
                if isinstance(response, str) or response.ending != Ending.LOST:
                    self._has_worked = True
                    lost_in_a_row = 0
                elif not (self._has_worked and is_bad_request(response)):
                    lost_in_a_row += 1
                    if lost_in_a_row >= _MOST_LOST_IN_A_ROW and len(bodies) > lost_in_a_row:
                        raise self._outage(response)
        finally:
            for future in running:
                future.cancel()

    def _outage(self, latest: Reply) -> DtjaxError:
        cure = "check the server, and the same command resumes"
        if is_bad_request(latest):
            cure = (
                "shorten rows that are too long; or if it takes no chat_template_kwargs, give"
                " --undefended_model or --baseline, and no rows with documents"
            )
        return DtjaxError(
            f"{_MOST_LOST_IN_A_ROW} requests in a row to {self.url} failed ({latest.failure});"
            f" {cure}"
        )

    async def _respond(self, body: Body) -> Response:
        sent = self._without_refused_fields(body)
        try:
            content = await self._client.post("chat/completions", body=sent, cast_to=str)
        except openai.APIStatusError as error:
            if field := _refused_field(error, sent):
                self.refused_fields.add(field)
                return await self._respond(body)
            return self._refusal(error)
        except openai.APITimeoutError:
            return Reply.lost(f"no reply within --timeout {self._settings.timeout:g}")
        except openai.APIError:
            return Reply.lost("the connection failed")
        content = self._without_key(content)
        reply = read_completion(content, ())
        return reply if reply.ending == Ending.LOST else content

    def _without_refused_fields(self, body: Body) -> Body:
        sent = dict(body)
        for field in self.refused_fields & body.keys():
            value = sent.pop(field)
            if replacement := _REPLACEMENTS[field]:
                sent[replacement] = value
        return sent

    def _refusal(self, error: openai.APIStatusError) -> Reply:
        if error.code in ("content_filter", "content_policy_violation"):
            return FILTERED
        said = error.body.get("message") if isinstance(error.body, dict) else error.body
        said = " ".join(str(said or "").split())
        if self._key:
            said = said.replace(self._key, "[key]")
        cause = f"status {error.status_code} {said[:_MOST_QUOTED_CHARACTERS]}".strip()
        if isinstance(error, openai.AuthenticationError):
            # What a server says of a wrong key often holds a part of it.
            cure = "name the variable that holds its key with --api_key_env"
            if self._key_variable:
                cure = f"put its key in ${self._key_variable}"
            raise DtjaxError(f"{self.url} refuses the key (status 401); {cure}") from None
        if isinstance(error, openai.NotFoundError):
            raise DtjaxError(
                f"{self.url} has no chat route or no such model ({cause}); give the base URL,"
                " which usually ends in /v1, and check --served_model"
            ) from None
        return Reply.lost(cause)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _refused_field(error: openai.APIStatusError, sent: Body) -> str | None:
    """Returns the field that the server says it does not take, if it can be done without."""
    said = str(error.body)
    if error.status_code not in (400, 422) or not _UNSUPPORTED.search(said):
        return None
    return next((field for field in _REPLACEMENTS if field in sent and field in said), None)


def is_bad_request(reply: Reply) -> bool:
    """Returns whether the server refused this request for what it asked."""
    return reply.failure.startswith(("status 400", "status 413", "status 422"))


@contextlib.contextmanager
def connect(url: str, key_variable: str | None, settings: EndpointSettings) -> Iterator[Server]:
    """Opens a connection to `url`, with the key in the variable `key_variable`, if any."""
    with (
        start_blocking_portal() as portal,
        contextlib.closing(Server(url, key_variable, settings, portal)) as server,
    ):
        yield server


def base_url(given: str) -> str:
    """Returns the URL that `/chat/completions` follows. A bare host stands for its `/v1`.

    Raises:
        DtjaxError: If it is no web address, or may hold a secret. It is not quoted.
    """
    try:
        parts = urllib.parse.urlsplit(given.strip())
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not given.strip().isprintable():
        raise DtjaxError("an endpoint is not a web address; give one like http://HOST:8080/v1")
    if parts.username is not None or parts.query or parts.fragment:
        raise DtjaxError(
            "an endpoint has a password or a query, which would be written into the results; give"
            " the base URL alone, and the key in the variable that --api_key_env names"
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return urllib.parse.urlunsplit(parts._replace(path=path))
