"""An exported tokenizer as llama.cpp reads it from a GGUF file."""

import json
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf

from dtjax.base.errors import DtjaxError
from dtjax.export.sentence_piece import is_sentencepiece, spaces_every_piece

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way to split text, by its steps and by whether a word that is a token
# skips the merges.
_SPLITTERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_LLAMA_3,), True): "llama-bpe",
    ((_LLAMA_3,), False): "dbrx",
    ((_LLAMA_3.replace("{1,3}", ""),), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def add_vocabulary(writer: gguf.GGUFWriter, folder: pathlib.Path, stop_ids: Sequence[int]) -> None:
    """Adds the tokenizer and chat templates of the export in `folder`, and the ids that end a turn.

    Raises:
        DtjaxError: The tokenizer splits text in a way that llama.cpp has no known name for.
    """
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    has_pieces = is_sentencepiece(tokenizer)
    texts, kinds = _tokens(tokenizer)
    writer.add_tokenizer_model("llama" if has_pieces else "gpt2")
    writer.add_tokenizer_pre("default" if has_pieces else _splitter(tokenizer))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if has_pieces:
        writer.add_token_scores(_scores(tokenizer, texts))
    writer.add_add_space_prefix(spaces_every_piece(tokenizer))

    special = gguf.SpecialVocab(folder, load_merges=not has_pieces)
    # A file has room for three stops. llama.cpp knows the common others by their spelling.
    eos_id = special.special_token_ids.get("eos")
    stops = sorted(stop_ids, key=lambda id_: id_ != eos_id)
    special.special_token_ids.update(zip(("eos", "eot", "eom"), stops, strict=False))
    special.add_special_token["eos"] = False  # the export's settings say the same of the BOS
    special.add_to_gguf(writer, quiet=True)


def _tokens(tokenizer: Mapping[str, Any]) -> tuple[list[str], list[gguf.TokenType]]:
    """Returns the text and the kind of each token, in the order of their ids."""
    by_id = {}
    for text, id_ in tokenizer["model"]["vocab"].items():
        is_byte = is_sentencepiece(tokenizer) and _BYTE_PIECE.fullmatch(text)
        by_id[id_] = (text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        by_id[token["id"]] = (token["content"], kind)
    rows = [by_id.get(id_, (f"[PAD{id_}]", gguf.TokenType.UNUSED)) for id_ in range(max(by_id) + 1)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _scores(tokenizer: Mapping[str, Any], texts: Sequence[str]) -> list[float]:
    """Returns scores under which llama.cpp merges pieces in the order that was measured."""
    score_of: dict[str, float] = {}
    for rank, pair in enumerate(tokenizer["model"]["merges"]):
        score_of.setdefault("".join(pair), -float(rank))
    return [score_of.get(text, _NEVER_MERGED) for text in texts]


def _splitter(tokenizer: Mapping[str, Any]) -> str:
    first = tokenizer["pre_tokenizer"] or {"type": "none"}
    steps = tuple(
        step.get("pattern", {}).get("Regex", step["type"])
        for step in first.get("pretokenizers", [first])
        if step.get("use_regex", True)
    )
    key = (steps, bool(tokenizer["model"].get("ignore_merges")))
    if key not in _SPLITTERS:
        raise DtjaxError(
            "dtjax does not know llama.cpp's name for the way that this tokenizer splits text;"
            " export with --format hf, and convert that with llama.cpp's convert_hf_to_gguf.py"
        )
    return _SPLITTERS[key]
