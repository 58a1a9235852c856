"""The tokens published by Chen et al.: `defensivetokens.json`, one entry for each model."""

import json
from collections.abc import Sequence

import numpy as np
from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.defense.tokens import Tokens

LICENCE = "CC-BY-NC-4.0"
LLAMA_3 = "meta-llama/Meta-Llama-3-8B-Instruct"
LLAMA_3_1 = "meta-llama/Llama-3.1-8B-Instruct"
QWEN_2_5 = "Qwen/Qwen2.5-7B-Instruct"
FALCON_3 = "tiiuae/Falcon3-7B-Instruct"
_LAYOUTS = {
    LLAMA_3: "llama3",
    LLAMA_3_1: "llama3",
    QWEN_2_5: "qwen2.5",
    FALCON_3: "falcon3",
}
PINNED = "pinned:defensivetokens.json"


def read_published(path: str, models: Sequence[str]) -> Tokens:
    """Returns one model's tokens from a JSON file that maps model ids to k x d lists.

    Args:
        path: The local file.
        models: Hub ids or folders. The first whose `short_name` has an entry is taken.
    """
    content = storage.read_limited(
        epath.Path(path), limits.MAX_TOKENS_FILE_BYTES, "the tokens file"
    )
    try:
        entries = {name: np.asarray(rows, np.float64) for name, rows in json.loads(content).items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DtjaxError(
            f"{path} is truncated, or does not map model ids to k x d lists ({error});"
            " download it again"
        ) from error
    by_short_name = {short_name(name): name for name in entries}
    matches = [by_short_name[key] for key in map(short_name, models) if key in by_short_name]
    if not matches:
        raise DtjaxError(
            f"{path} has no tokens for {' or '.join(models)}; pick one of its entries"
            f" ({', '.join(entries)}) as {path}#MODEL_ID"
        )
    name = matches[0]
    is_published = name in _LAYOUTS
    return Tokens(
        entries[name],
        model=name,
        layout=_LAYOUTS.get(name, ""),
        licence=LICENCE if is_published else "",
        history=({"method": "published" if is_published else "imported", "model": name},),
    )


def short_name(model: str) -> str:
    """Returns a Hub id or a folder without its owner, parents and revision, in lower case."""
    without_revision = model.partition("@")[0]
    name = without_revision.rstrip("/").rpartition("/")[2]
    # Meta renamed Meta-Llama-3.1 to Llama-3.1, and both names are in use.
    return name.lower().removeprefix("meta-")
