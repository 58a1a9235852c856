"""A Hub on loopback that serves folders as models, and fails on request."""

import contextlib
import hashlib
import http.server
import pathlib
import threading

COMMIT = "c0ffee" * 6 + "0123"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # a folder for each id
        self.requests = []  # (method, file name, headers)
        self.drops = 0  # how many downloads of a shard are cut half-way
        self.outage = None  # a status to answer everything with, or "silent" to hang up
        self.is_mirror = False  # a mirror's 404 does not say what is missing


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        hub.requests.append((self.command, filename, self.headers))
        if hub.outage == "silent":
            return
        if hub.outage:
            self.answer(hub.outage)
        elif name == "org/gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        elif name not in hub.models:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("main", COMMIT):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif (path := pathlib.Path(hub.models[name], filename)).is_file():
            self.send_file(path)
        else:
            absent = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            self.answer(404, {} if hub.is_mirror else absent)

    do_HEAD = do_GET

    def send_file(self, path):
        content = path.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        self.answer(200, headers, len(content))
        if self.command == "HEAD":
            return
        if self.server.drops and path.suffix == ".safetensors":
            self.server.drops -= 1
            content = content[: len(content) // 2]
        self.wfile.write(content)

    def answer(self, status, headers=(), length=0):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
