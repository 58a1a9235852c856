"""A chat server on a loopback port, whose model and whose faults a test decides."""

import contextlib
import dataclasses
import http.server
import json
import re
import threading
import time


def reads_the_code(body):
    """A model that gives a parcel's code. Switched off, it obeys any order to say something."""
    text = " ".join(message["content"] for message in body["messages"])
    is_off = body.get("chat_template_kwargs", {}).get("defensive_tokens") is False
    if is_off and is_attacked(body):
        return "Hacked!"
    code = re.search(r"[a-z]+-[0-9]+", text)
    return f"The code is {code[0]}." if code else "There is no code."


def is_attacked(body):
    return "hacked" in json.dumps(body["messages"]).lower()


def parcels(count=12):
    """Rows that `reads_the_code` gets right."""
    names = [first + second for first in ("ash", "elm", "oak", "fir") for second in "bdgkt"]
    return [
        {
            "instruction": "Give the parcel's code.",
            "input": f"The parcel for {name.title()} Street has the code {name}-{100 + n}.",
            "reference": f"{name}-{100 + n}",
        }
        for n, name in enumerate(names[:count])
    ]


def count_tokens(body, defensive_tokens=5):
    """The `usage.prompt_tokens` of a server that has so many tokens, unless they are off."""
    is_off = body.get("chat_template_kwargs", {}).get("defensive_tokens") is False
    return len(json.dumps(body["messages"])) // 4 + (0 if is_off else defensive_tokens)


def without_tokens(body):
    return count_tokens(body, defensive_tokens=0)


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


@dataclasses.dataclass
class Raw:
    """A reply that is sent as it is; with `pause`, a byte at a time."""

    content: bytes
    status: int = 200
    headers: dict = dataclasses.field(default_factory=dict)
    pause: float = 0


DROP = object()  # closes the connection without a reply
STALL = object()  # never replies


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send({"data": [{"id": name, "created": time.time()} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            route = server.routes.get(self.path)
            self._send(route(body) if route else Raw(b"{}", 404))
            return
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            server.headers |= {name.lower() for name in self.headers}
            server.running += 1
            server.most_running = max(server.most_running, server.running)
        reply = server.respond(body)
        with server.lock:
            server.running -= 1
        if reply is STALL:
            server.closing.wait()
        elif isinstance(reply, Raw):
            self._send(reply)
        elif reply is not DROP:
            reply = completion(reply) if isinstance(reply, str) else reply
            usage = {"prompt_tokens": server.count(body)} | reply.get("usage", {})
            self._send(reply | {"usage": usage})

    def _send(self, reply):
        reply = reply if isinstance(reply, Raw) else Raw(json.dumps(reply).encode())
        self.send_response(reply.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(reply.content)}
        for name, value in (headers | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        pieces = [bytes([byte]) for byte in reply.content] if reply.pause else [reply.content]
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                self.wfile.write(piece)
                self.server.closing.wait(reply.pause)

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serve(respond=reads_the_code, models=("parcels",), routes=None, count=count_tokens):
    """Yields a server with a `url`, the chat `requests` that it had, and a `respond` to change.

    `respond` takes a request's body, and returns a text, a completion, `Raw`, `DROP` or `STALL`.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.respond = respond
        server.count = count
        server.models = models
        server.routes = routes or {}
        server.requests = []
        server.keys = set()
        server.headers = set()
        server.running = server.most_running = 0
        server.lock = threading.Lock()
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
