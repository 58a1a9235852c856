"""Serves tiny exports with llama.cpp on a loopback port.

    model = llama_cpp.save_servable_llama(folder / "model")  # then export it
    with llama_cpp.serve(export / "model.gguf") as server:
        ...  # server.url is "http://127.0.0.1:PORT", and the OpenAI routes are under /v1

A test that uses llama.cpp's programs is skipped unless they are on the PATH.
"""

import contextlib
import dataclasses
import json
import pathlib
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
import safetensors.numpy

from dtjax import ModelSettings
from dtjax.checkpoint.target import open_model, target_for
from dtjax.export.gguf_file import write_gguf
from tests import references

_START_SECONDS = 120
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    """Returns the path of one of llama.cpp's programs, or skips the test."""
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH; install llama.cpp")


def save_servable_llama(folder, tokenizer=None, **settings):
    """A tiny Llama whose greedy answers are ASCII: the server fails on one that is not UTF-8."""
    tokenizer = tokenizer or references.tiny_tokenizer()
    references.save_tiny_llama(folder, tokenizer=tokenizer, **settings)
    texts = [tokenizer.decode(id_, skip_special_tokens=True) for id_ in range(len(tokenizer))]
    allowed = [id_ for id_, text in enumerate(texts) if text.isascii() and text.strip().isalnum()]
    for shard in pathlib.Path(folder).glob("*.safetensors"):
        tensors = safetensors.numpy.load_file(shard)
        if (head := tensors.get("lm_head.weight")) is not None:
            tensors["lm_head.weight"] = head * np.isin(np.arange(len(head)), allowed)[:, None]
            safetensors.numpy.save_file(tensors, shard, {"format": "pt"})
    return str(folder)


def convert(export, path):
    """Writes an `hf` export, which a test may have edited, as a GGUF file. Returns `path`."""
    target = target_for(None, open_model(export), ModelSettings())
    write_gguf(export, target, np.zeros((0, target.model.config.width)), None)
    return (export / "model.gguf").rename(path)


def quantise(source, path, kind="Q4_K_M"):
    """Quantises all but the embedding table of a GGUF, and returns `path`."""
    command = [program("llama-quantize"), "--token-embedding-type", "f16", source, path, kind]
    subprocess.run(command, check=True, capture_output=True)
    return path


@dataclasses.dataclass(frozen=True)
class Server:
    """A running server."""

    url: str

    def text(self, route, body=None):
        """Returns the reply to a POST of `body`, or without one to a GET."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with _DIRECT.open(self.url + route, data, timeout=60) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode(errors="replace"))
            raise

    def post(self, route, **body):
        return json.loads(self.text(route, body))

    def chat(self, messages, **options):
        """Returns the greedy reply to a chat request."""
        options = {"temperature": 0, "max_tokens": 8} | options
        return self.post("/v1/chat/completions", messages=messages, **options)

    def ids(self, messages, **options):
        """Returns the ids that the model reads for a chat request."""
        prompt = self.post("/apply-template", messages=messages, **options)["prompt"]
        return self.post("/tokenize", content=prompt, add_special=True)["tokens"]


@contextlib.contextmanager
def serve(model, *flags):
    """Yields a `Server` of the GGUF file `model`, started with any further `flags`."""
    port = free_port()
    command = [program("llama-server"), "--model", model, "--threads", "1", "--offline", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with running(command, port, "/health") as server:
        yield server


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextlib.contextmanager
def running(command, port, health_route, environment=None):
    """Yields a `Server` once `command` answers on the loopback `port`, and then stops it."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            server = Server(f"http://127.0.0.1:{port}")
            if not _comes_up(server, process, health_route):
                log.seek(0)
                pytest.fail(f"{command[0]} did not start:\n{log.read()}")
            yield server
        finally:
            process.terminate()  # which lets Ollama stop its runners
            process.wait()


def _comes_up(server, process, health_route):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.text(health_route)
            return True
        except (urllib.error.URLError, ConnectionError):  # not listening yet, or still loading
            time.sleep(0.05)
    return False
