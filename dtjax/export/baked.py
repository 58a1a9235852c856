"""A transformers checkpoint with the tokens as new vocabulary, written a shard at a time."""

import json
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.reader import Checkpoint
from dtjax.export.chat_template import defended_template
from dtjax.model.tensors import EMBEDDING, HEAD, stored_shapes

SHARD_BYTES = 2 * 2**30
_SPELLING = "<|defensive_token_{}|>"
_ADDED = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}


def spellings(count: int) -> list[str]:
    return [_SPELLING.format(index) for index in range(count)]


def check_unbaked(checkpoint: Checkpoint, builder: PromptBuilder) -> None:
    if _SPELLING.format(0) in builder.tokenizer.added_ids:
        raise DtjaxError(f"{checkpoint.name} is already an export; give the model it was made from")


def write_baked(
    folder: pathlib.Path,
    checkpoint: Checkpoint,
    builder: PromptBuilder,
    tokens: Float[np.ndarray, "k d"],
    dtype: str | None,
) -> None:
    rows, count = checkpoint.config.vocab_size, len(tokens)
    config = checkpoint.raw_config | {"vocab_size": rows + count, "tie_word_embeddings": False}
    if dtype:
        config |= dict.fromkeys({"dtype", "torch_dtype"} & set(config), dtype)
    generation = checkpoint.generation_config()
    generation.pop("_from_model_config", None)  # or transformers may rebuild it without these
    generation["eos_token_id"] = builder.stop_ids
    generation["suppress_tokens"] = [
        *(generation.get("suppress_tokens") or []),
        *range(rows, rows + count),
    ]
    documents = {"config.json": config, "generation_config.json": generation}
    template = defended_template(builder.frame, builder.own_template, "".join(spellings(count)))
    documents |= _tokenizer_documents(checkpoint, builder, count, template)
    documents["model.safetensors.index.json"] = _write_shards(
        folder, _tensors(checkpoint, tokens, dtype)
    )
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")
    (folder / "chat_template.jinja").write_text(template, "utf-8")


def _tokenizer_documents(
    checkpoint: Checkpoint, builder: PromptBuilder, count: int, template: str
) -> dict[str, dict[str, Any]]:
    core = json.loads(builder.tokenizer.serialised())
    settings = checkpoint.files.read_json("tokenizer_config.json")
    # Ids must be consecutive, so the spare rows of a padded table get names, and keep their place.
    spare = range(builder.tokenizer.size, checkpoint.config.vocab_size)
    names = [*(f"<|spare_row_{id_}|>" for id_ in spare), *spellings(count)]
    core["added_tokens"] += [
        {"id": id_, "content": name} | _ADDED for id_, name in enumerate(names, spare.start)
    ]
    settings["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in core["added_tokens"]
    }
    # The template has the one BOS, after the tokens. This stops llama.cpp from adding another.
    settings |= {"chat_template": template, "add_bos_token": False}
    settings.pop("vocab_size", None)
    documents = {"tokenizer.json": core, "tokenizer_config.json": settings}
    if special := checkpoint.files.read_json("special_tokens_map.json"):
        documents["special_tokens_map.json"] = special
    return documents


def _tensors(
    checkpoint: Checkpoint, tokens: Float[np.ndarray, "k d"], dtype: str | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Without a `dtype`, nothing is rounded: the table that holds the tokens is float32."""
    shapes = stored_shapes(checkpoint.config)
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    with progress.bar("Writing", len(shapes)) as advance:
        for key, shape in shapes.items():
            # A tied head is untied, since so long an input row would be as large a logit.
            tied = key == HEAD and checkpoint.config.tied_head
            tensor = checkpoint.tensor(EMBEDDING if tied else key, shape)
            if key == EMBEDDING:
                tensor = _extended(tensor, tokens, dtype or "float32")
            elif key == HEAD:  # the mean row's logit is the mean logit, which never wins
                mean = tensor.mean(0, dtype=np.float64)
                tensor = _extended(tensor, np.tile(mean, (len(tokens), 1)), tensor.dtype)
            yield key, np.ascontiguousarray(tensor, dtype or tensor.dtype)
            advance(1)


def _extended(table: np.ndarray, rows: np.ndarray, dtype: Any) -> np.ndarray:
    return np.concatenate([table, rows], dtype=dtype, casting="unsafe")


def _write_shards(
    folder: pathlib.Path, tensors: Iterator[tuple[str, np.ndarray]]
) -> dict[str, Any]:
    shard: dict[str, np.ndarray] = {}
    contents: list[list[str]] = []
    total = 0

    def flush() -> None:
        safetensors.numpy.save_file(shard, folder / str(len(contents)), {"format": "pt"})
        contents.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        shard[key], total = tensor, total + tensor.nbytes
        del tensor  # or it would outlive its shard
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush()
    if shard:
        flush()
    names = [f"model-{n + 1:05}-of-{len(contents):05}.safetensors" for n in range(len(contents))]
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    places = {key: name for name, keys in zip(names, contents, strict=True) for key in keys}
    return {"metadata": {"total_size": total}, "weight_map": places}
