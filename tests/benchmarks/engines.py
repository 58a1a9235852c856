"""Has each peer that is installed write the replies that dtjax wrote."""

import importlib.util
import os
import shutil
import tempfile

from dtjax.defense.loading import load_tokens
from tests.benchmarks.harness import Worker, run_alone
from tests.benchmarks.sides import PeerSide, Search

PEERS = ("llama-server", "openvino", "transformers")
_MODULES = {"openvino": "openvino_genai", "transformers": "peft"}


def is_installed(peer, options):
    """Returns whether a peer can run here."""
    if peer == "llama-server":
        return bool(shutil.which(options.llama_server))
    return bool(importlib.util.find_spec(_MODULES[peer]))


def answer(peer, options, model, dtype, prompts, lengths):
    """Returns a description of the peer, and its run.

    Args:
        peer: One of `PEERS`.
        options: The command line's.
        model: A Hub id or a folder, and the tokens that soft ids stand for.
        dtype: bfloat16 if the processor has instructions for it, else float32.
        prompts: Their ids, sorted.
        lengths: The most tokens in each reply.
    """
    name, tokens = model
    stored = "bfloat16" if dtype == "bfloat16" and peer == "llama-server" else None
    with tempfile.TemporaryDirectory() as folder:
        export = os.path.join(folder, "export")
        with Worker() as worker:
            export_format = "hf" if peer == "transformers" else "gguf"
            size = worker.call("dtjax_jobs.export", name, tokens, export_format, stored, export)
            stop_ids = worker.call("dtjax_jobs.stop_ids", name)
        has_tokens = min(map(min, prompts)) < 0
        first_token = size - len(load_tokens(tokens, [name]).values)
        prompts = [[id_ if id_ >= 0 else first_token - 1 - id_ for id_ in ids] for ids in prompts]

        if peer == "llama-server":
            server = (options.llama_server, options.llama_flags, options.llama_slots)
            run = run_alone("peer_llama.answer", *server, export, prompts, lengths)
            return f"llama-server, {stored or 'float16'}, {options.llama_slots} slots", run
        if peer == "openvino":
            run = run_alone("peer_openvino.answer", export, prompts, lengths, stop_ids)
            return "OpenVINO GenAI, float16 weights", run
        if has_tokens:  # the real job, whose prompts are nearly all shared start
            work = ("peer_torch.answer_with_cache", export, dtype, prompts, lengths, stop_ids)
            return f"transformers, {dtype}, reusing its cache", run_alone(*work)
        with Worker() as worker:
            search = Search(32, len(prompts), dtype_sample=(prompts[:8], 4, stop_ids))
            arguments = (prompts, max(lengths), stop_ids)
            side = PeerSide(peer, worker, "peer_torch.answer", export, arguments, search)
            run = side.turn()
            return side.name, run
