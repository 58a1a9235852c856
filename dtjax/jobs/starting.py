"""What `defend` and `adapt` start with: the prompt and the tokens."""

import dataclasses
from collections.abc import Sequence

from dtjax.align.nearest_tokens import nearest_tokens
from dtjax.attacks.suites import ADAPTIVE
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.chat.sample import Sample
from dtjax.chat.templates import PLAIN, SPLIT, read_template
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import open_model
from dtjax.defense.tokens import Tokens


def with_todays_prompt(running: ModelSettings, rows: Sequence[Sample]) -> ModelSettings:
    """Returns `running` with the prompt template that the user's app has, unless they name one."""
    is_split = all(row.logged and row.is_task for row in rows)
    todays = SPLIT if is_split else PLAIN
    return dataclasses.replace(running, prompt_template=running.prompt_template or todays.name)


def default_tokens(
    checkpoint: Checkpoint,
    source: Path | None,
    native: Tokens | None,
    running: ModelSettings,
    rows: Sequence[Sample],
    suite: str = "all",
) -> Tokens | None:
    """Returns the known tokens that suit the model and the user's prompt best, if any fit.

    The arguments are those of `run_defend`, opened.
    """
    template = read_template(with_todays_prompt(running, rows).prompt_template or PLAIN.name)
    source_checkpoint = open_model(source) if source else None
    count = len(native.values) if native else None
    tokens = nearest_tokens(
        checkpoint, source_checkpoint, count, template, running.trust, hardened=suite == ADAPTIVE
    )
    if source and not tokens:
        raise DtjaxError("--source names a model but there are no tokens to move; add --tokens")
    return tokens


def token_count(given: Tokens | None, training: AdaptSettings) -> int:
    """Returns how many tokens the run will have, and warns if `--num_tokens` says otherwise."""
    count = len(given.values) if given else training.num_tokens
    if training.num_tokens not in (count, AdaptSettings().num_tokens):
        progress.warn(f"--num_tokens applies only to a fresh start, and these are {count} tokens")
    return count
