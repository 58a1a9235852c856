"""A transformers checkpoint with the tokens as new vocabulary, written a shard at a time."""

import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from dtjax.base import progress
from dtjax.chat.layouts import baked_tokens
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import Target
from dtjax.export.folder import write_json
from dtjax.export.tokenizer_files import write_tokenizer
from dtjax.export.transformers_4 import model_config_for_both
from dtjax.model.tensors import EMBEDDING, HEAD, stored_shapes

SHARD_BYTES = 2 * 2**30


def write_vocabulary(
    folder: pathlib.Path,
    target: Target,
    tokens: Float[np.ndarray, "k d"],
    dtype: str | None,
) -> Float[np.ndarray, "rows d"]:
    """Writes the tokenizer and the configs of a model whose vocabulary ends with the tokens.

    Args:
        folder: Where to write.
        target: The model to copy, with its tokenizer, prompt and trust policy.
        tokens: The embeddings of the new vocabulary entries.
        dtype: The type in which to store weights, or None to round nothing.

    Returns:
        The rows that the embedding table gains.
    """
    checkpoint, builder = target.model.checkpoint, target.builder
    write_tokenizer(folder, target, baked_tokens(len(tokens)))
    # An unused control token beyond the table gets a row, or it would share a defensive token's id.
    num_missing = max(0, builder.tokenizer.size - checkpoint.config.vocab_size)
    new_rows = np.pad(tokens, ((num_missing, 0), (0, 0)))
    write_json(folder / "config.json", _model_config(checkpoint, len(new_rows), dtype))
    generation = _generation_config(checkpoint, builder, len(new_rows))
    write_json(folder / "generation_config.json", generation)
    return new_rows


def write_weights(
    folder: pathlib.Path,
    checkpoint: Checkpoint,
    new_rows: Float[np.ndarray, "rows d"],
    dtype: str | None,
) -> None:
    """Writes the weights as transformers reads them, with the rows of `write_vocabulary`."""
    index = _write_shards(folder, tensors(checkpoint, new_rows, dtype))
    write_json(folder / "model.safetensors.index.json", index)


def _model_config(checkpoint: Checkpoint, num_tokens: int, dtype: str | None) -> dict[str, Any]:
    config = model_config_for_both(checkpoint.raw_config)
    config["vocab_size"] = checkpoint.config.vocab_size + num_tokens
    config["tie_word_embeddings"] = False
    for key in ("dtype", "torch_dtype"):
        if dtype and key in config:
            config[key] = dtype
    return config


def _generation_config(
    checkpoint: Checkpoint, builder: PromptBuilder, num_tokens: int
) -> dict[str, Any]:
    """The model's settings, but stopping where dtjax does and never writing the new tokens."""
    first_id = checkpoint.config.vocab_size
    config = checkpoint.generation_config()
    config.pop("_from_model_config", None)  # or transformers may rebuild it without these
    config["eos_token_id"] = builder.stop_ids
    suppressed = config.get("suppress_tokens") or []
    config["suppress_tokens"] = [*suppressed, *range(first_id, first_id + num_tokens)]
    return config


def tensors(
    checkpoint: Checkpoint, tokens: Float[np.ndarray, "k d"], dtype: str | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor by name, with rows for the tokens in the embedding table and the head.

    Without a `dtype`, nothing is rounded: the table that holds the tokens is float32.
    """
    shapes = stored_shapes(checkpoint.config)
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    with progress.bar("Writing", len(shapes)) as advance:
        for key, shape in shapes.items():
            # A tied head is untied, since so long an input row would be as large a logit.
            tied = key == HEAD and checkpoint.config.tied_head
            tensor = checkpoint.tensor(EMBEDDING if tied else key, shape)
            if key == EMBEDDING:
                tensor = _append_rows(tensor, tokens, dtype or "float32")
            elif key == HEAD:  # the mean row's logit is the mean logit, which never wins
                mean = tensor.mean(0, dtype=np.float64)
                new_rows = np.tile(mean, (len(tokens), 1))
                tensor = _append_rows(tensor, new_rows, tensor.dtype)
            yield key, np.ascontiguousarray(tensor, dtype or tensor.dtype)
            advance(1)


def _append_rows(table: np.ndarray, rows: np.ndarray, dtype: Any) -> np.ndarray:
    return np.concatenate([table, rows], dtype=dtype, casting="unsafe")


def _write_shards(folder: pathlib.Path, named: Iterator[tuple[str, np.ndarray]]) -> dict[str, Any]:
    """Writes `named` tensors while holding one shard in memory, and returns the shards' index."""
    shard: dict[str, np.ndarray] = {}
    keys_by_shard: list[list[str]] = []
    total_bytes = 0

    def flush() -> None:
        # A shard's final name has the number of shards in it, which is not known yet.
        safetensors.numpy.save_file(shard, folder / str(len(keys_by_shard)), {"format": "pt"})
        keys_by_shard.append(list(shard))
        shard.clear()

    for key, tensor in named:
        shard[key] = tensor
        total_bytes += tensor.nbytes
        del tensor  # or it would outlive its shard
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush()
    if shard:
        flush()

    weight_map: dict[str, str] = {}
    for index, keys in enumerate(keys_by_shard):
        name = f"model-{index + 1:05}-of-{len(keys_by_shard):05}.safetensors"
        (folder / str(index)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    return {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
