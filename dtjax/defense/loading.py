"""Finds the tokens that a user names."""

import os
from collections.abc import Sequence

from dtjax.base import pins
from dtjax.base.storage import Path
from dtjax.defense.published import read_published
from dtjax.defense.shipped_sets import shipped_tokens
from dtjax.defense.tokens import Tokens


def load_tokens(reference: Tokens | Path, models: Sequence[Path | None]) -> Tokens:
    """Returns the tokens that `reference` names.

    Args:
        reference: Tokens, a tokens file, a run folder, `shipped:NAME`, or a published
            `FILE.json[#MODEL_ID]`.
        models: The models whose entry to take from a published file that has no `#MODEL_ID`, in
            order of preference.
    """
    if isinstance(reference, Tokens):
        return reference
    path = os.fspath(reference)
    if path.lower().startswith("shipped:"):
        return shipped_tokens(path.partition(":")[2])
    file, _, entry = path.rpartition("#")
    if file.lower().endswith(".json"):
        return read_published(pins.local_path(file), [entry])
    if path.lower().endswith(".json"):
        model_names = [os.fspath(model) for model in models if model]
        return read_published(pins.local_path(path), model_names)
    return Tokens.load(pins.local_path(path))
