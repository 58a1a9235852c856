"""A checkpoint on disk: its config, its safetensors and its identity. No JAX, no pickle."""

import contextlib
import dataclasses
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
from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from dtjax.checkpoint.lora import Lora
from dtjax.model.config import ModelConfig, parse_config
from dtjax.model.tensors import EMBEDDING, HEAD, stored_shapes
from dtjax.runs.cache import user_cache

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
        named = ModelFiles(reference)
        self.name, self.revision = named.name, named.revision
        adapter = named.find(ADAPTER_CONFIG) and not (named.find(_INDEX) or named.find(_SINGLE))
        self._lora = Lora(named) if adapter else None
        self._base = _base_files(self._lora) if self._lora else named
        self.files = named if self._lora and named.find("tokenizer.json") else self._base
        self.raw_config = self._base.read_json("config.json")
        self.config = self._base_config = parse_config(self.raw_config, self.name)
        # As in transformers, a single file wins over an index left beside it.
        single = (self._base.folder / _SINGLE).is_file()
        self._shard_of: dict[str, str] = (
            {} if single else self._base.read_json(_INDEX).get("weight_map", {})
        )
        if self._lora:
            self.config = _adapted_config(self.config, self._lora)
        # A table is read in many parts, and each needs the whole of it merged.
        self._merged = functools.lru_cache(maxsize=1)(self._merge)

    @property
    def is_merged(self) -> bool:
        return self._lora is not None

    def generation_config(self) -> dict[str, Any]:
        return self._base.read_json("generation_config.json")

    def eos_ids(self) -> list[int]:
        """Every id at which the model's configs end an answer."""
        stated = [raw.get("eos_token_id") for raw in (self.raw_config, self.generation_config())]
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
        adapter = [_file_digest(self._lora.path), self._lora.scaling] if self._lora else []
        return storage.digest([*(_file_digest(self._shard(shard)) for shard in shards), *adapter])

    def _shard(self, filename: str) -> pathlib.Path:
        if not self._shard_of and self._base.find(filename) is None:
            raise DtjaxError(
                f"{self.name} has no safetensors weights, and dtjax never unpickles .bin or .pt"
                " files; convert them with save_pretrained, or use a revision that has safetensors"
            )
        return self._base.require(filename)

    def _open(self, key: str, shape: tuple[int, ...]) -> contextlib.AbstractContextManager[Any]:
        """Something to take slices of."""
        if self._lora and key in self._lora.parts:
            return contextlib.nullcontext(self._merged(key, shape))
        return self._open_stored(key, shape)

    def _merge(self, key: str, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        def base() -> Float[np.ndarray, "..."]:
            with self._open_stored(key, shape) as tensor:
                return np.asarray(tensor[:])

        assert self._lora
        return self._lora.merged(key, shape, base)

    @contextlib.contextmanager
    def _open_stored(self, key: str, shape: tuple[int, ...]) -> Iterator[Any]:
        if key == HEAD and self._base_config.tied_head:  # and an adapter has untied it
            key = EMBEDDING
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


def _base_files(lora: Lora) -> ModelFiles:
    try:
        return ModelFiles(lora.base)
    except DtjaxError as error:
        raise DtjaxError(
            f"the adapter's base model {error}, or put its folder in {ADAPTER_CONFIG} as"
            " base_model_name_or_path"
        ) from error


def _adapted_config(config: ModelConfig, lora: Lora) -> ModelConfig:
    """An adapter may add tokens, and may train one side of a tied table."""
    lora.check_targets(set(stored_shapes(dataclasses.replace(config, tied_head=False))))
    rows, _ = lora.replaced_shape(EMBEDDING) or (config.vocab_size, None)
    kept_tied = lora.settings.get("ensure_weight_tying") and HEAD not in lora.parts
    tied = config.tied_head and bool(kept_tied or not {EMBEDDING, HEAD} & set(lora.parts))
    return dataclasses.replace(config, vocab_size=rows, tied_head=tied)


def _file_digest(path: pathlib.Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    key = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return user_cache().fetch("digests", key, compute)
