"""One OpenAI-compatible server, asked through OpenAI's client."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import httpx2
import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from dtjax.backends.messages import Body
from dtjax.backends.replies import FILTERED, Reply, read_reply
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import EndpointSettings

_MOST_LOST_IN_A_ROW = 16  # then the server is taken to be down
_MOST_QUOTED_CHARACTERS = 200
_SHORTEST_SECRET = 8  # a shorter key, such as "none", is also a word that answers may have
_NO_KEY = "no-key"  # the client wants one, and a server without keys ignores it


class _ClientWithDeadline(openai.DefaultAsyncHttpxClient):
    """Limits the whole of an attempt. The usual time-out starts again with each byte."""

    async def send(self, request: httpx2.Request, **keywords: Any) -> httpx2.Response:
        with anyio.move_on_after(self.timeout.read):
            return await super().send(request, **keywords)
        raise httpx2.ReadTimeout("out of time", request=request)  # which the client retries


class Server:
    """A connection that `connect` has opened. The client retries, and honours `Retry-After`.

    Attributes:
        url: The base URL, such as `http://127.0.0.1:8080/v1`.
    """

    def __init__(
        self, url: str, key_variable: str, settings: EndpointSettings, portal: BlockingPortal
    ) -> None:
        self.url = base_url(url)
        self._key_variable = key_variable
        if key_variable not in (*os.environ, EndpointSettings.api_key_env):
            # It is not quoted, since it may be the key itself.
            raise DtjaxError("--api_key_env takes the name of a variable, and that one is not set")
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DtjaxError(f"${key_variable} has characters that no key has; set it again")
        self._settings = settings
        self._portal = portal
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or _NO_KEY,
            max_retries=settings.retries,
            timeout=settings.timeout,
            # A redirect would send the user's rows to a host that they did not name.
            http_client=_ClientWithDeadline(timeout=settings.timeout, follow_redirects=False),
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

    def replies(
        self, bodies: Sequence[Body], has_worked: bool = False
    ) -> Iterator[tuple[int, Reply]]:
        """Yields the number of each chat request and its reply, as they come.

        Once requests like these have worked, one that is refused as bad is no sign of an outage:
        its prompt may be too long.

        Raises:
            DtjaxError: If the server refuses the key or the address, or fails again and again.
        """
        waiting = enumerate(bodies)
        running: dict[concurrent.futures.Future[Reply], int] = {}
        lost_in_a_row = 0
        try:
            while True:
                room = self._settings.concurrency - len(running)
                for number, body in itertools.islice(waiting, room):
                    running[self._portal.start_task_soon(self._reply, body)] = number
                if not running:
                    return
                finished = next(concurrent.futures.as_completed(running))
                reply = finished.result()
                yield running.pop(finished), reply
                has_worked = has_worked or not reply.is_lost
                is_alarming = reply.is_lost and not (has_worked and _is_bad_request(reply))
                lost_in_a_row = lost_in_a_row + 1 if is_alarming else 0
                if lost_in_a_row >= _MOST_LOST_IN_A_ROW and len(bodies) > lost_in_a_row:
                    raise self._outage(reply)
        finally:
            for future in running:
                future.cancel()

    def _outage(self, latest: Reply) -> DtjaxError:
        cure = "check the server, and the same command resumes"
        if _is_bad_request(latest):
            cure = (
                "shorten rows that are too long; or if it takes no chat_template_kwargs, give"
                " --undefended_model or --baseline, and no rows with documents"
            )
        return DtjaxError(
            f"{_MOST_LOST_IN_A_ROW} requests in a row to {self.url} failed ({latest.failure});"
            f" {cure}"
        )

    async def _reply(self, body: Body) -> Reply:
        try:
            content = await self._client.post("chat/completions", body=body, cast_to=str)
        except openai.APIStatusError as error:
            return self._refusal(error)
        except openai.APITimeoutError:
            return Reply.lost(f"no reply within --timeout {self._settings.timeout:g}")
        except openai.APIError:
            return Reply.lost("the connection failed")
        reply = read_reply(content)
        return dataclasses.replace(reply, text=self._without_key(reply.text))

    def _refusal(self, error: openai.APIStatusError) -> Reply:
        if error.code in ("content_filter", "content_policy_violation"):
            return Reply(failure=FILTERED)
        said = error.body.get("message") if isinstance(error.body, dict) else error.body
        said = " ".join(str(said or "").split())
        if self._key:
            said = said.replace(self._key, "[key]")
        cause = f"status {error.status_code} {said[:_MOST_QUOTED_CHARACTERS]}".strip()
        if isinstance(error, openai.AuthenticationError):
            # What a server says of a wrong key often holds a part of it.
            raise DtjaxError(
                f"{self.url} refuses the key (status 401); put its key in ${self._key_variable}"
            ) from None
        if isinstance(error, openai.NotFoundError):
            raise DtjaxError(
                f"{self.url} has no chat route or no such model ({cause}); give the base URL,"
                " which usually ends in /v1, and check --served_model"
            ) from None
        return Reply.lost(cause)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _is_bad_request(reply: Reply) -> bool:
    return reply.failure.startswith(("status 400", "status 413", "status 422"))


@contextlib.contextmanager
def connect(url: str, key_variable: str, settings: EndpointSettings) -> Iterator[Server]:
    """Opens a connection to `url`, with the key in the environment variable `key_variable`."""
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
