"""Converts tiny exports to GGUF, and serves them with llama.cpp on a loopback port.

    model = llama_cpp.save_servable_llama(folder / "model")  # then export it
    with llama_cpp.serve(llama_cpp.convert(export, folder / "f16.gguf")) as server:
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

import gguf
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece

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


def convert(export, path, pre_tokenizer="gpt-2"):
    """Writes a float32 export of the Llama architecture as an f16 GGUF, and returns `path`.

    No package of llama.cpp's has its converter. This stands in for it, and leaves the special
    tokens, the BOS and the chat templates to the same code in `gguf`.

    Args:
        export: The export's folder.
        path: The file to write.
        pre_tokenizer: llama.cpp's name for the way that a byte-level vocabulary splits text.
    """
    export = pathlib.Path(export)
    config = json.loads((export / "config.json").read_text())
    assert config["model_type"] == "llama"
    writer = gguf.GGUFWriter(path, "llama")
    _add_settings(writer, config)
    _add_vocabulary(writer, export, config["vocab_size"], pre_tokenizer)
    _add_tensors(writer, export, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_settings(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)


def _add_vocabulary(writer, export, size, pre_tokenizer):
    settings = json.loads((export / "tokenizer_config.json").read_text())
    tokens, kinds = [""] * size, [gguf.TokenType.NORMAL] * size
    for text, id_ in json.loads((export / "tokenizer.json").read_text())["model"]["vocab"].items():
        tokens[id_] = text

    scores = [-1000.0] * size
    has_pieces = (export / "tokenizer.model").exists()
    if has_pieces:
        pieces = sentencepiece.SentencePieceProcessor(str(export / "tokenizer.model"))
        for id_ in range(len(pieces)):
            scores[id_] = pieces.get_score(id_)
            if pieces.is_byte(id_):
                kinds[id_] = gguf.TokenType.BYTE
    for id_, token in settings["added_tokens_decoder"].items():
        tokens[int(id_)] = token["content"]
        kinds[int(id_)] = gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
        scores[int(id_)] = -1000.0

    writer.add_tokenizer_model("llama" if has_pieces else "gpt2")
    writer.add_tokenizer_pre("default" if has_pieces else pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if has_pieces:
        writer.add_token_scores(scores)
    if settings.get("add_prefix_space") is not None:
        writer.add_add_space_prefix(settings["add_prefix_space"])
    gguf.SpecialVocab(export, load_merges=not has_pieces).add_to_gguf(writer, quiet=True)


def _add_tensors(writer, export, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in export.glob("*.safetensors"):
        for key, tensor in safetensors.numpy.load_file(shard).items():
            if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves
                halves = tensor.reshape(-1, 2, config["head_dim"] // 2, tensor.shape[1])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            dtype = np.float16 if tensor.ndim == 2 else np.float32
            writer.add_tensor(names.get_name(key, [".weight"]), tensor.astype(dtype))
    if rope := config.get("rope_scaling"):
        writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, config))


def _llama3_divisors(rope, config):
    """What Llama 3.1's RoPE divides each frequency by."""
    size = config["head_dim"]
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    length = config.get("original_max_position_embeddings", 8192)  # as the converter reads it
    turns = length * frequencies / (2 * np.pi)
    unscaled = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (unscaled + (1 - unscaled) / rope["factor"])).astype(np.float32)


def quantise(source, path, kind="Q4_K_M"):
    """Quantises a GGUF as an export's card says, and returns `path`."""
    command = [program("llama-quantize"), "--token-embedding-type", "f16", source, path, kind]
    subprocess.run(command, check=True, capture_output=True)
    return path


@dataclasses.dataclass(frozen=True)
class Server:
    """A running llama-server."""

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
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [program("llama-server"), "--model", model, "--threads", "1", "--offline", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            server = Server(f"http://127.0.0.1:{port}")
            if not _comes_up(server, process):
                log.seek(0)
                pytest.fail(f"llama-server did not start:\n{log.read()}")
            yield server
        finally:
            process.kill()
            process.wait()


def _comes_up(server, process):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.text("/health")
            return True
        except (urllib.error.URLError, ConnectionError):  # not listening yet, or still loading
            time.sleep(0.05)
    return False
