"""A checkpoint on disk: its config, its safetensors and its identity. No JAX, no pickle."""

import contextlib
import dataclasses
import functools
import hashlib
import pathlib
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from dtjax.base import progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from dtjax.checkpoint.lora import ADAPTER_WEIGHTS, Lora
from dtjax.checkpoint.tokenizer_files import MAIN_FILES, OTHER_FILES, adapter_tokenizer
from dtjax.checkpoint.weight_files import INDEX, SINGLE, WeightFiles
from dtjax.model.config import ModelConfig, parse_config
from dtjax.model.tensors import EMBEDDING, HEAD, stored_shapes
from dtjax.runs.cache import user_cache

_GENERATION_CONFIG = "generation_config.json"
# The fingerprint reads this many evenly spaced runs of consecutive rows of the embedding table.
_SAMPLE_RUNS = 64
_SAMPLE_RUN_ROWS = 64


class Checkpoint:
    """A model's files, with any LoRA adapter merged in as tensors are read.

    Opening one reads only small files. A shard is downloaded when a tensor in it is read.

    Attributes:
        name: The Hub id, or the folder's absolute path.
        revision: The Hub commit; None for a folder.
        files: The files that hold the tokenizer. An adapter's own win over its base model's.
        raw_config: The content of the base model's config.json.
        stated_config: The config before it is checked against the base model's tensors, which may
            untie its head. Unlike `config`, it never needs a shard.
    """

    def __init__(self, reference: str) -> None:
        """Opens `reference`: a folder, a Hub id or `id@revision`, of a model or an adapter."""
        files = ModelFiles(reference)
        self.name = files.name
        self.revision = files.revision
        self._lora = Lora(files) if _is_adapter(files) else None
        self._base = _base_files(self._lora) if self._lora else files
        self.files = adapter_tokenizer(files, self._base) if self._lora else files

        self.raw_config = self._base.read_json("config.json")
        self._stated_base_config = parse_config(self.raw_config, self._base.name)
        if "AutoModelForCausalLM" in str(self.raw_config.get("auto_map")):
            progress.warn(
                f"{self._base.name} comes with code of its own, which dtjax never runs; it is read"
                " as transformers reads it without trust_remote_code"
            )
        if self._lora:
            self._lora.check_against(self._stated_base_config)
        self.stated_config = self._with_adapter(self._stated_base_config)
        self._weights = WeightFiles(self._base)
        # A table is read in many parts, and each needs the whole of it merged.
        self._merged = functools.lru_cache(maxsize=1)(self._merge)

    @functools.cached_property
    def config(self) -> ModelConfig:
        """The config of the model that the tensors make, with any tokens that an adapter adds."""
        return self._with_adapter(self._base_config)

    @property
    def is_merged(self) -> bool:
        """Whether this is a LoRA adapter merged into its base model."""
        return self._lora is not None

    def generation_config(self) -> dict[str, Any]:
        """Returns the content of generation_config.json, which is empty if there is none."""
        return self._base.read_json(_GENERATION_CONFIG)

    def eos_ids(self) -> list[int]:
        """Returns the ids at which transformers ends an answer.

        It takes them from generation_config.json, and from config.json only if that is absent.
        """
        filename = _GENERATION_CONFIG if self._base.find(_GENERATION_CONFIG) else "config.json"
        stated = self._base.read_json(filename).get("eos_token_id")
        if stated is None:
            return []
        ids = stated if isinstance(stated, list) else [stated]
        if not all(isinstance(token_id, int) for token_id in ids):
            raise DtjaxError(
                f"eos_token_id cannot be {stated!r} in the {filename} of {self._base.name}; give"
                " a token's id, or a list of ids"
            )
        return ids

    def tokenizer_files(self) -> list[pathlib.Path | None]:
        """Fetches the tokenizer's files into `files.folder`.

        Returns:
            Each main file's path, or None if it is absent. Only tokenizer.json must exist.
        """
        self.files.require("tokenizer.json")
        for name in OTHER_FILES:
            self.files.find(name)
        return [self.files.find(name) for name in MAIN_FILES]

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
        with self._open(
            EMBEDDING, (self.stated_config.vocab_size, self.stated_config.width)
        ) as table:
            rows = np.empty((len(ids), self.stated_config.width), table[:1].dtype)
            for run in np.split(order, run_starts):
                first_id = int(ids[run[0]])
                rows[run] = table[first_id : first_id + len(run)]
        return rows

    @functools.cached_property
    def _embedding_sample(self) -> Float[np.ndarray, "n d"]:
        vocab_size = self.stated_config.vocab_size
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
        parts: list[Any] = [_file_digest(path) for path in self._weights.paths()]
        if self._lora:
            parts += [_file_digest(self._lora.path), self._lora.settings.scaling]
        return storage.digest(parts)

    @functools.cached_property
    def _base_config(self) -> ModelConfig:
        """The base model's config, once every stored tensor is accounted for."""
        config = self._stated_base_config
        shapes = stored_shapes(config)
        tables = {EMBEDDING, HEAD} if config.tied_head else set()  # either one will do
        self._weights.check_accounted_for(shapes.keys() - tables, optional=tables)
        # As in transformers, a stored head that differs from the table overrules the config.
        has_both = config.tied_head and tables <= self._weights.keys
        if has_both and not self._weights.are_equal(EMBEDDING, HEAD, shapes[EMBEDDING]):
            return dataclasses.replace(config, tied_head=False)
        return config

    def _with_adapter(self, base: ModelConfig) -> ModelConfig:
        return self._lora.adapted_config(base) if self._lora else base

    def _open(self, key: str, shape: tuple[int, ...]) -> contextlib.AbstractContextManager[Any]:
        """Opens a tensor for slicing: merged if the adapter changes it, else as stored."""
        if self._lora and self._lora.changes(key, self._base_config.tied_head):
            return contextlib.nullcontext(self._merged(self._lora, key, shape))
        return self._open_stored(key, shape)

    def _merge(self, lora: Lora, key: str, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        def read_base() -> Float[np.ndarray, "..."]:
            with self._open_stored(key, shape) as tensor:
                return np.asarray(tensor[:])

        return lora.merged(key, shape, read_base, self._base_config.tied_head)

    def _open_stored(
        self, key: str, shape: tuple[int, ...]
    ) -> contextlib.AbstractContextManager[Any]:
        stored_keys = self._weights.keys
        if key == EMBEDDING and key in stored_keys:  # a transfer needs no other tensor
            return self._weights.open(key, shape)
        if self._base_config.tied_head and key in (EMBEDDING, HEAD):
            key = HEAD if HEAD in stored_keys and EMBEDDING not in stored_keys else EMBEDDING
        return self._weights.open(key, shape)


def _is_adapter(files: ModelFiles) -> bool:
    """Tells an adapter from a model, and refuses files that could be meant as either."""
    if not files.find(ADAPTER_CONFIG):
        return False
    if not (files.find(INDEX) or files.find(SINGLE)):
        return True
    if files.find(ADAPTER_WEIGHTS) or files.find("adapter_model.bin"):
        raise DtjaxError(
            f"{files.name} holds both whole weights and an adapter ({ADAPTER_CONFIG}), and nothing"
            " says whether it is merged into them; if it is, delete the adapter's files, and if"
            " not, move them to a folder of their own and give that"
        )
    progress.warn(f"ignoring the {ADAPTER_CONFIG} of {files.name}, which has no adapter's weights")
    return False


def _base_files(lora: Lora) -> ModelFiles:
    """Opens the model that an adapter names, which must be whole and unquantised."""
    cure = f"in {ADAPTER_CONFIG} as base_model_name_or_path"
    try:
        base = ModelFiles(lora.settings.base)
    except DtjaxError as error:
        raise DtjaxError(f"the adapter's base model {error}, or put its folder {cure}") from error
    if _is_adapter(base):
        raise DtjaxError(
            f"the base model of the adapter {lora.name}, {base.name}, is itself an adapter; merge"
            f" that one with PEFT's merge_and_unload, and put the saved model's folder {cure}"
        )
    if base.read_json("config.json").get("quantization_config"):
        raise DtjaxError(
            f"the base model of the adapter {lora.name}, {base.name}, is quantised; put the Hub id"
            f" or the folder of its 16-bit original {cure}"
        )
    return base


def _file_digest(path: pathlib.Path) -> str:
    """Returns a file's SHA-256, which is cached until the file changes."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    key = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return user_cache().fetch("digests", key, compute)
