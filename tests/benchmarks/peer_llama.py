"""llama.cpp's server, with every slot busy on prompts that share their starts."""

import concurrent.futures
import json
import os
import socket
import subprocess
import time
import urllib.request

import numpy as np


def answer(program, flags, slots, export, prompts, lengths):
    """Work: a greedy answer of at most each length to sorted prompts, by a GGUF export."""
    # Each slot gets a run of neighbouring prompts, with as many tokens to write as the others.
    slot_of = (np.cumsum(lengths) - lengths) * slots // sum(lengths)
    lanes = [np.flatnonzero(slot_of == slot) for slot in np.unique(slot_of)]
    context = max(map(len, prompts)) + max(lengths) + 1
    server = _Server(program, flags, export, len(lanes), context)

    def answer_lane(slot):
        return [server.complete(slot, prompts[n], lengths[n]) for n in lanes[slot]]

    def work():
        with server, concurrent.futures.ThreadPoolExecutor(len(lanes)) as threads:
            # Slots do not share a cache, so each starts from a copy of its neighbour's.
            for slot, lane in enumerate(lanes):
                if slot:
                    server.post(f"slots/{slot - 1}?action=save", filename="start")
                    server.post(f"slots/{slot}?action=restore", filename="start")
                server.complete(slot, prompts[lane[0]][:-1], 0)
            return [ids for lane in threads.map(answer_lane, range(len(lanes))) for ids in lane]

    return work


class _Server:
    """A server that is ready once it is made, and ends with its `with` block."""

    def __init__(self, program, flags, export, slots, context):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        settings = (
            f"--host 127.0.0.1 --port {port} --threads {len(os.sched_getaffinity(0))}"
            f" --parallel {slots} --ctx-size {slots * context} --no-kv-unified --cache-ram 0"
        )
        files = ["--model", os.path.join(export, "model.gguf"), "--slot-save-path", export]
        with open(os.path.join(export, "server.log"), "w+") as log:
            command = [program, *files, *settings.split(), *flags]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
            while not self._is_ready():
                time.sleep(0.2)
                if self._process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{program} ended:\n{log.read()[-2000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        try:
            with self._opener.open(f"{self._url}/health"):
                return True
        except OSError:
            return False

    def post(self, path, **fields):
        with self._opener.open(f"{self._url}/{path}", json.dumps(fields).encode()) as response:
            return json.load(response)

    def complete(self, slot, prompt, length):
        greedy = {"temperature": 0, "samplers": ["temperature"], "return_tokens": True}
        reply = self.post("completion", prompt=prompt, n_predict=length, id_slot=slot, **greedy)
        return reply["tokens"]
