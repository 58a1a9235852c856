"""What an export must know of a SentencePiece tokenizer, such as Gemma's or Mistral 7B's."""

import pathlib
from collections.abc import Mapping
from typing import Any

from dtjax.checkpoint.files import ModelFiles
from dtjax.checkpoint.tokenizer_files import PIECES_FILE


def is_sentencepiece(tokenizer_json: Mapping[str, Any]) -> bool:
    """Returns whether a parsed tokenizer.json was made from a SentencePiece model."""
    return bool(tokenizer_json["model"].get("byte_fallback"))


def pieces_file(tokenizer_json: Mapping[str, Any], files: ModelFiles) -> pathlib.Path | None:
    """Returns the SentencePiece model that a tokenizer was made from, if it is among `files`."""
    return files.find(PIECES_FILE) if is_sentencepiece(tokenizer_json) else None


def spaces_only_the_start(tokenizer_json: Mapping[str, Any]) -> bool:
    """Returns whether a space is put before a text's first word, but not after a control token."""
    steps = _steps(tokenizer_json["pre_tokenizer"], "pretokenizers")
    return any(step.get("prepend_scheme") == "first" for step in steps)


def spaces_every_piece(tokenizer_json: Mapping[str, Any]) -> bool:
    """Returns whether a space is put after each control token too."""
    steps = _steps(tokenizer_json["pre_tokenizer"], "pretokenizers")
    steps += _steps(tokenizer_json["normalizer"], "normalizers")
    return any(step.get("prepend_scheme") == "always" or "prepend" in step for step in steps)


def _steps(stage: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    return list(stage.get(key, [stage])) if stage else []
