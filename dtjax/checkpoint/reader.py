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

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# The fingerprint reads this many evenly spaced runs of consecutive rows of the embedding table.
_SAMPLE_RUNS = 64
_SAMPLE_RUN_ROWS = 64


class Checkpoint:
    """A model's files, with any LoRA adapter merged in as tensors are read.

    Opening one reads only small files. A shard is downloaded when a tensor in it is read.

    Attributes:
        name: The Hub id, or the folder's absolute path.
        revision: The Hub commit; None for a folder.
        files: The files that hold the tokenizer: an adapter's if it has one, else the base model's.
        raw_config: The content of the base model's config.json.
        config: The parsed config, with any tokens that an adapter adds.
    """

    def __init__(self, reference: str) -> None:
        """Opens `reference`: a folder, a Hub id or `id@revision`, of a model or an adapter."""
        files = ModelFiles(reference)
        self.name = files.name
        self.revision = files.revision
        self._lora = Lora(files) if _is_adapter(files) else None
        self._base = _base_files(self._lora) if self._lora else files
        self.files = files if self._lora and files.find("tokenizer.json") else self._base

        self.raw_config = self._base.read_json("config.json")
        self._base_config = parse_config(self.raw_config, self.name)
        self._shard_of = _weight_map(self._base)
        self.config = self._base_config
        if self._lora:
            self.config = _adapted_config(self._base_config, self._lora)
        # A table is read in many parts, and each needs the whole of it merged.
        self._merged = functools.lru_cache(maxsize=1)(self._merge)

    @property
    def is_merged(self) -> bool:
        """Whether this is a LoRA adapter merged into its base model."""
        return self._lora is not None

    def generation_config(self) -> dict[str, Any]:
        """Returns the content of generation_config.json, which is empty if there is none."""
        return self._base.read_json("generation_config.json")

    def eos_ids(self) -> list[int]:
        """Returns every id at which the model's configs end an answer."""
        ids: list[int] = []
        for config in (self.raw_config, self.generation_config()):
            stated = config.get("eos_token_id")  # one id or a list
            if stated is not None:
                ids.extend(int(token_id) for token_id in np.ravel(stated))
        return ids

    def tokenizer_files(self) -> list[pathlib.Path | None]:
        """Fetches the tokenizer's files into `files.folder`.

        Returns:
            Each file's path, or None if it is absent. Only tokenizer.json must exist.
        """
        self.files.require("tokenizer.json")
        return [self.files.find(name) for name in _TOKENIZER_FILES]

    def tokenizer_digest(self) -> str:
        """Returns a digest of the tokenizer's files, the chat template among them."""
        digests = [_file_digest(path) if path else None for path in self.tokenizer_files()]
        return storage.digest(digests)

    def tensor(
        self, key: str, shape: tuple[int, ...], index: tuple[slice, ...] = (slice(None),)
    ) -> Float[np.ndarray, "..."]:
        """Reads a tensor, or part of one, in its stored type.

        Args:
            key: The tensor's name in the checkpoint.
            shape: The shape that the whole tensor must have.
            index: The part to read.
        """
        with self._open(key, shape) as tensor:
            return np.asarray(tensor[index])

    def embedding_rows(self, ids: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n d"]:
        """Reads rows of the embedding table in their stored type, without holding all of it."""
        # Safetensors reads slices, so the ids are split into runs of consecutive ones.
        order = np.argsort(ids)
        run_starts = np.flatnonzero(np.diff(ids[order]) != 1) + 1
        rows = None
        with self._open(EMBEDDING, (self.config.vocab_size, self.config.width)) as table:
            for run in np.split(order, run_starts):
                first_id = int(ids[run[0]])
                part = table[first_id : first_id + len(run)]
                if rows is None:
                    rows = np.empty((len(ids), self.config.width), part.dtype)
                rows[run] = part
        assert rows is not None
        return rows

    @functools.cached_property
    def _embedding_sample(self) -> Float[np.ndarray, "n d"]:
        vocab_size = self.config.vocab_size
        run_starts = np.arange(_SAMPLE_RUNS) * vocab_size // _SAMPLE_RUNS
        ids = np.unique(run_starts[:, None] + np.arange(_SAMPLE_RUN_ROWS))
        return self.embedding_rows(ids[ids < vocab_size]).astype("<f4")

    @functools.cached_property
    def embedding_fingerprint(self) -> str:
        """A digest of sampled embeddings. It does not depend on storage type or sharding."""
        return hashlib.sha256(self._embedding_sample.tobytes()).hexdigest()[:32]

    @functools.cached_property
    def embedding_norm(self) -> float:
        """The median length of the sampled embeddings."""
        return float(np.median(np.linalg.norm(self._embedding_sample, axis=1)))

    @functools.cached_property
    def weights_digest(self) -> str:
        """A digest of every byte of the weights. Computing it downloads all shards."""
        shards = sorted(set(self._shard_of.values())) or [_SINGLE]
        parts: list[Any] = [_file_digest(self._shard(shard)) for shard in shards]
        if self._lora:
            parts += [_file_digest(self._lora.path), self._lora.scaling]
        return storage.digest(parts)

    def _shard(self, filename: str) -> pathlib.Path:
        if not self._shard_of and self._base.find(filename) is None:
            raise DtjaxError(
                f"{self.name} has no safetensors weights, and dtjax never unpickles .bin or .pt"
                " files; convert them with save_pretrained, or use a revision that has safetensors"
            )
        return self._base.require(filename)

    def _open(self, key: str, shape: tuple[int, ...]) -> contextlib.AbstractContextManager[Any]:
        """Opens a tensor for slicing: merged if the adapter changes it, else as stored."""
        if self._lora and key in self._lora.parts:
            return contextlib.nullcontext(self._merged(key, shape))
        return self._open_stored(key, shape)

    def _merge(self, key: str, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        def read_base() -> Float[np.ndarray, "..."]:
            with self._open_stored(key, shape) as tensor:
                return np.asarray(tensor[:])

        assert self._lora
        return self._lora.merged(key, shape, read_base)

    @contextlib.contextmanager
    def _open_stored(self, key: str, shape: tuple[int, ...]) -> Iterator[Any]:
        if key == HEAD and self._base_config.tied_head:  # an adapter has untied the head
            key = EMBEDDING
        if self._shard_of and key not in self._shard_of:
            raise DtjaxError(f"{self.name} has no tensor {key}; give a whole causal language model")
        path = self._shard(self._shard_of.get(key, _SINGLE))
        try:
            with safetensors.safe_open(path, framework="numpy") as shard:
                tensor = shard.get_slice(key)
                dtype = tensor.get_dtype()
                stored_shape = tuple(tensor.get_shape())
                if dtype not in ("F32", "BF16", "F16") or stored_shape != shape:
                    found = (dtype, stored_shape)
                    raise DtjaxError(
                        f"{key} of {self.name} is {found}, but its config needs floats of shape"
                        f" {shape}; use unquantised weights with their own config.json"
                    )
                yield tensor
        except (safetensors.SafetensorError, OSError) as error:
            raise DtjaxError(f"cannot read {path} ({error}); download it again") from error


def _is_adapter(files: ModelFiles) -> bool:
    """A folder that has whole weights beside an adapter's config is a model."""
    if not files.find(ADAPTER_CONFIG):
        return False
    return not (files.find(_INDEX) or files.find(_SINGLE))


def _weight_map(files: ModelFiles) -> dict[str, str]:
    """Returns the shard of each tensor, or nothing if the weights are in one file."""
    # As in transformers, a single file wins over an index left beside it.
    if (files.folder / _SINGLE).is_file():
        return {}
    return files.read_json(_INDEX).get("weight_map", {})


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
    untied = dataclasses.replace(config, tied_head=False)
    lora.check_targets(set(stored_shapes(untied)))
    table_shape = lora.replaced_shape(EMBEDDING)
    vocab_size = table_shape[0] if table_shape else config.vocab_size

    changes_a_table = EMBEDDING in lora.parts or HEAD in lora.parts
    keeps_the_tie = bool(lora.settings.get("ensure_weight_tying")) and HEAD not in lora.parts
    tied_head = config.tied_head and (keeps_the_tie or not changes_a_table)
    return dataclasses.replace(config, vocab_size=vocab_size, tied_head=tied_head)


def _file_digest(path: pathlib.Path) -> str:
    """Returns a file's SHA-256, which is cached until the file changes."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    key = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return user_cache().fetch("digests", key, compute)
