"""The order [BOS][tokens][BOS], in which the demo of the published tokens runs them."""

import dataclasses

import numpy as np
import tokenizers

from dtjax.base.errors import DtjaxError
from dtjax.chat.placements import FRONT
from dtjax.chat.tokenizer import opening_ids
from dtjax.checkpoint.reader import Checkpoint
from dtjax.defense.tokens import Tokens

_STEP = {"method": "bos_first"}


def with_bos_first(tokens: Tokens, checkpoint: Checkpoint) -> Tokens:
    """Returns `tokens` after the embedding of the BOS that the model's tokenizer adds to a text.

    The result has its own digest, so a test of one order is never taken for a test of the other.

    Raises:
        DtjaxError: The tokenizer adds no BOS, or the tokens do not stand in front.
    """
    if tokens.placement != FRONT:
        raise DtjaxError("these tokens stand at the data, far from a BOS; leave out --bos_first")
    path = checkpoint.files.require("tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises plain exceptions
        raise DtjaxError(f"cannot read {path} ({error}); restore that file") from error
    ids = opening_ids(tokenizer)
    if not ids:
        raise DtjaxError(f"the tokenizer of {checkpoint.name} adds no BOS; leave out --bos_first")
    rows = checkpoint.embedding_rows(np.array(ids)).astype(np.float32)
    values = np.concatenate([rows, tokens.values])
    return dataclasses.replace(tokens, values=values, history=(*tokens.history, _STEP))


def has_bos_first(tokens: Tokens) -> bool:
    """Returns whether `tokens` came from `with_bos_first`."""
    return _STEP in tokens.history
