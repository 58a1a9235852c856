"""The trust policy of a command: the user's, the tokens' own, or the one that suits the rows."""

import dataclasses
from collections.abc import Sequence

from dtjax.align.anchors import vocabulary
from dtjax.base import progress
from dtjax.base.settings import ModelSettings
from dtjax.chat import layouts, trust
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

    Args:
        running: The user's settings.
        rows: The rows, as they were read.
        tokens: The tokens that the user gave, if any.
        checkpoint: The model, if it may be an export, which has tokens of its own.
    """
    trained_for = tokens.trust if tokens else None
    if checkpoint and not tokens:
        trained_for = _policy_of_export(checkpoint)
    suitable = trust.policy_for(rows)
    policy = running.trust or trained_for or suitable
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
    marked = [trust.under_policy(row, policy) for row in rows]
    return dataclasses.replace(running, trust=policy), marked


def _policy_of_export(checkpoint: Checkpoint) -> str | None:
    """Returns None for a model that is no export. An export that records no policy means `user`."""
    recorded = checkpoint.files.read_json("tokenizer_config.json").get(trust.EXPORT_KEY)
    if recorded in (trust.USER_POLICY, trust.TOOLS_POLICY):
        return str(recorded)
    is_export = layouts.BAKED_TOKEN.format(0) in vocabulary(checkpoint)
    return trust.USER_POLICY if is_export else None
