"""A checkpoint on disk: its config, its safetensors and its identity. No JAX, no pickle."""

import contextlib
import functools
import hashlib
import pathlib
from collections.abc import Iterator
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy, which safetensors relies on)
import numpy as np
import safetensors
from jaxtyping import Float, Int

from dtjax.base import storage
from dtjax.base.cache import user_cache
from dtjax.base.errors import DtjaxError
from dtjax.model.config import parse_config
from dtjax.model.files import ModelFiles

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS = 64, 64


class Checkpoint:
    """Opening one reads only small files; a shard is fetched when a tensor in it is read."""

    def __init__(self, reference: str) -> None:
        self.files = ModelFiles(reference)
        self.name, self.revision = self.files.name, self.files.revision
        self.config = parse_config(self.files.read_json("config.json"), self.name)
        # As in transformers, a single file wins over an index left beside it.
        single = (self.files.folder / _SINGLE).is_file()
        self._shard_of: dict[str, str] = (
            {} if single else self.files.read_json(_INDEX).get("weight_map", {})
        )

    def eos_ids(self) -> list[int]:
        """Every id at which the model's configs end an answer."""
        names = ("config.json", "generation_config.json")
        stated = [self.files.read_json(name).get("eos_token_id") for name in names]
        return [int(id_) for ids in stated if ids is not None for id_ in np.ravel(ids)]

    def tokenizer_files(self) -> list[pathlib.Path | None]:
        """Fetches them into `files.folder`. Only `tokenizer.json` must exist."""
        self.files.require("tokenizer.json")
        return [self.files.find(name) for name in _TOKENIZER_FILES]

    def tokenizer_digest(self) -> str:
        return storage.digest([path and _file_digest(path) for path in self.tokenizer_files()])

    def tensor(
        self, key: str, shape: tuple[int, ...], index: tuple[slice, ...] = (slice(None),)
    ) -> Float[np.ndarray, "..."]:
        with self._open(key, shape) as tensor:
            return np.asarray(tensor[index])

    def embedding_rows(self, ids: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n d"]:
        """Rows of the embedding table in their stored type, without holding the whole table."""
        rows = None
        order = np.argsort(ids)
        runs = np.split(order, np.flatnonzero(np.diff(ids[order]) != 1) + 1)
        with self._open(EMBEDDING, (self.config.vocab_size, self.config.width)) as table:
            for run in runs:
                part = table[int(ids[run[0]]) : int(ids[run[-1]]) + 1]
                if rows is None:
                    rows = np.empty((len(ids), self.config.width), part.dtype)
                rows[run] = part
        assert rows is not None
        return rows

    @functools.cached_property
    def _embedding_sample(self) -> Float[np.ndarray, "n d"]:
        size = self.config.vocab_size
        starts = np.arange(_SAMPLE_RUNS) * size // _SAMPLE_RUNS
        ids = np.unique(starts[:, None] + np.arange(_SAMPLE_RUN_ROWS))
        return self.embedding_rows(ids[ids < size]).astype("<f4")

    @functools.cached_property
    def embedding_fingerprint(self) -> str:
        """Names the embedding space, whatever the storage type and the sharding."""
        return hashlib.sha256(self._embedding_sample.tobytes()).hexdigest()[:32]

    @functools.cached_property
    def embedding_norm(self) -> float:
        """The typical length of an embedding row."""
        return float(np.median(np.linalg.norm(self._embedding_sample, axis=1)))

    @functools.cached_property
    def weights_digest(self) -> str:
        """Covers every byte of every shard, so it downloads them all."""
        shards = sorted(set(self._shard_of.values())) or [_SINGLE]
        return storage.digest([_file_digest(self._shard(shard)) for shard in shards])

    def _shard(self, filename: str) -> pathlib.Path:
        if not self._shard_of and self.files.find(filename) is None:
            raise DtjaxError(
                f"{self.name} has no safetensors weights, and dtjax never unpickles .bin or .pt"
                " files; convert them with save_pretrained, or use a revision that has safetensors"
            )
        return self.files.require(filename)

    @contextlib.contextmanager
    def _open(self, key: str, shape: tuple[int, ...]) -> Iterator[Any]:
        if self._shard_of and key not in self._shard_of:
            raise DtjaxError(f"{self.name} has no tensor {key}; give a whole causal language model")
        path = self._shard(self._shard_of.get(key, _SINGLE))
        try:
            with safetensors.safe_open(path, framework="numpy") as shard:
                tensor = shard.get_slice(key)
                found = (tensor.get_dtype(), tuple(tensor.get_shape()))
                if found[0] not in ("F32", "BF16", "F16") or found[1] != shape:
                    raise DtjaxError(
                        f"{key} of {self.name} is {found}, but its config needs floats of shape"
                        f" {shape}; use unquantised weights with their own config.json"
                    )
                yield tensor
        except (safetensors.SafetensorError, OSError) as error:
            raise DtjaxError(f"cannot read {path} ({error}); download it again") from error


def _file_digest(path: pathlib.Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    key = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return user_cache().fetch("digests", key, compute)
