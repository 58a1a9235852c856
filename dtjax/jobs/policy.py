"""A command's trust policy and placement: the user's, the tokens' own, or what suits the rows."""

import dataclasses
from collections.abc import Sequence

from dtjax.align.anchors import vocabulary
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ModelSettings
from dtjax.chat import layouts, placements, trust
from dtjax.chat.sample import Sample
from dtjax.checkpoint.reader import Checkpoint
from dtjax.defense.tokens import Tokens


def apply_policy(
    running: ModelSettings,
    rows: Sequence[Sample],
    tokens: Tokens | None,
    checkpoint: Checkpoint | None = None,
) -> tuple[ModelSettings, list[Sample]]:
    """Returns `running` with its policy filled in, and `rows` with that policy's data marked.

    The placement is filled in too, if there are tokens to say what it is.

    Args:
        running: The user's settings.
        rows: The rows, as they were read.
        tokens: The tokens that the user gave, if any.
        checkpoint: The model, if it may be an export, which has tokens of its own.
    """
    trained_for, placed = (tokens.trust, tokens.placement) if tokens else _of_export(checkpoint)
    placement = running.placement or placed
    if placed and placement != placed:
        raise DtjaxError(
            f"the tokens were made for --placement {placed}, and do not work elsewhere; leave out"
            f" --placement, or make others with `dtjax defend --placement {placement}`"
        )
    suitable = trust.policy_for(rows)
    policy = running.trust or trained_for or suitable
    marked = [trust.under_policy(row, policy) for row in rows]
    placements.check_reach(placement, policy, marked)
    if trained_for and policy != trained_for:
        progress.warn(
            f"the tokens were made for --trust {trained_for}, not for {policy}; they may need"
            " adapting"
        )
    elif not running.trust and policy != suitable == trust.TOOLS_POLICY:
        progress.warn(
            "the tokens were made for --trust user, which takes the user's own message as data;"
            " for rows with tool results or documents, add --trust tools"
        )
    return dataclasses.replace(running, trust=policy, placement=placement), marked


def _of_export(checkpoint: Checkpoint | None) -> tuple[str | None, str | None]:
    """Returns an export's policy and placement: `user` and `front`, unless it records others."""
    if checkpoint is None:
        return None, None
    config = checkpoint.files.read_json("tokenizer_config.json")
    if config.get(trust.EXPORT_KEY) in (trust.USER_POLICY, trust.TOOLS_POLICY):
        return config[trust.EXPORT_KEY], config.get(placements.EXPORT_KEY, placements.FRONT)
    is_export = layouts.BAKED_TOKEN.format(0) in vocabulary(checkpoint)
    return (trust.USER_POLICY, placements.FRONT) if is_export else (None, None)
