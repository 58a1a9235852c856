"""Whether tokens were made for a checkpoint."""

import os

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.checkpoint.leading_bos import with_bos_first
from dtjax.checkpoint.reader import Checkpoint
from dtjax.defense.loading import load_tokens
from dtjax.defense.published import short_name
from dtjax.defense.tokens import Tokens


def check_fit(
    tokens: Tokens, checkpoint: Checkpoint, cure: str = "move them with `dtjax transfer`"
) -> None:
    """Raises `DtjaxError` if the tokens were made for another model.

    Args:
        tokens: The soft tokens.
        checkpoint: The model that is to read them.
        cure: What the message tells the user to do.
    """
    width = tokens.values.shape[1]
    if width != checkpoint.stated_config.width:
        raise DtjaxError(
            f"the tokens have width {width}, but {checkpoint.name} has"
            f" {checkpoint.stated_config.width}; {cure}"
        )
    if tokens.fingerprint not in ("", checkpoint.embedding_fingerprint):
        raise DtjaxError(
            f"the tokens are for another model, {tokens.model}, whose embeddings differ from those"
            f" of {checkpoint.name}; {cure}"
        )
    # Published tokens have only a name to go by, and a folder may be called anything.
    if (
        tokens.model
        and not tokens.fingerprint
        and short_name(tokens.model) != short_name(checkpoint.name)
    ):
        if not os.path.isdir(checkpoint.name):
            raise DtjaxError(f"the tokens are for another model, {tokens.model}; {cure}")
        progress.warn(f"taking {checkpoint.name} to be {tokens.model}, which the tokens are for")


def load_matching_tokens(
    reference: Tokens | Path | None, checkpoint: Checkpoint, bos_first: bool = False
) -> Tokens | None:
    """Loads tokens, and checks that they were made for `checkpoint`.

    Args:
        reference: The tokens, anything that `load_tokens` finds them by, or None.
        checkpoint: The model that is to read them.
        bos_first: Whether to put the model's BOS before them.

    Returns:
        The tokens, or None if `reference` is None.
    """
    if reference is None:
        if bos_first:
            raise DtjaxError("--bos_first goes before --tokens; give them, or leave it out")
        return None
    tokens = load_tokens(reference, [checkpoint.name])
    check_fit(tokens, checkpoint)
    return with_bos_first(tokens, checkpoint) if bos_first else tokens
