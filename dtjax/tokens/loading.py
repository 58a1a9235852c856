"""Finds the tokens that a user names."""

import os
from collections.abc import Sequence

from dtjax.base import pins
from dtjax.base.storage import Path
from dtjax.tokens.published import read_published
from dtjax.tokens.value import Tokens


def load_tokens(reference: Tokens | Path, models: Sequence[Path | None]) -> Tokens:
    """`models` pick the entry of a published file, unless it is named as `FILE.json#MODEL_ID`."""
    if isinstance(reference, Tokens):
        return reference
    path = os.fspath(reference)
    file, _, entry = path.rpartition("#")
    if file.lower().endswith(".json"):
        return read_published(pins.local_path(file), [entry])
    if path.lower().endswith(".json"):
        return read_published(
            pins.local_path(path), [os.fspath(model) for model in models if model]
        )
    return Tokens.load(pins.local_path(path))
