"""Runs Ollama on a loopback port, with a folder of its own. Tests skip unless it is on the PATH."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests import llama_cpp


@contextlib.contextmanager
def serve(home):
    """Yields a server, and a function that runs one of Ollama's commands against it."""
    program = shutil.which("ollama") or pytest.skip("ollama is not on the PATH; install it")
    port = llama_cpp.free_port()
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }

    def run(*arguments):
        done = subprocess.run([program, *arguments], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-500:]

    with llama_cpp.running([program, "serve"], port, "/api/version", environment) as server:
        yield server, run


def prompt(server, model, request):
    """Returns the text that the model would read."""
    reply = server.post("/v1/chat/completions", model=model, _debug_render_only=True, **request)
    return reply["_debug_info"]["rendered_template"]
