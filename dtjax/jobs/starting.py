"""What `defend` and `adapt` start with: the prompt and the tokens."""

import dataclasses
from collections.abc import Sequence

from dtjax.align.nearest_tokens import nearest_tokens
from dtjax.attacks.suites import ADAPTIVE
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ModelSettings
from dtjax.base.storage import Path
from dtjax.chat.placements import FRONT, placement_for
from dtjax.chat.sample import Sample
from dtjax.chat.templates import PLAIN, SPLIT, read_template
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import open_model
from dtjax.defense.tokens import Tokens
from dtjax.jobs.arguments import Arguments


def suited_to(running: ModelSettings, rows: Sequence[Sample]) -> ModelSettings:
    """Returns `running` with the prompt template and placement of the user's app, unless named."""
    is_split = all(row.logged and row.is_task for row in rows)
    todays = SPLIT if is_split else PLAIN
    return dataclasses.replace(
        running,
        prompt_template=running.prompt_template or todays.name,
        placement=running.placement or placement_for(running.trust, rows),
    )


def with_asked_placement(given: Tokens, running: ModelSettings) -> Tokens | None:
    """Returns `given`, or None if the user asks for tokens that stand elsewhere."""
    if running.placement in (None, given.placement):
        return given
    progress.warn(
        f"--tokens were made for --placement {given.placement}, and do not work elsewhere, so they"
        " are not used"
    )
    return None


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
    template = read_template(suited_to(running, rows).prompt_template or PLAIN.name)
    # Tokens in front reach any data, so they will do unless the user asks for others.
    suitable = placement_for(running.trust, rows)
    usable = [running.placement] if running.placement else [suitable, FRONT]
    source_checkpoint = open_model(source) if source else None
    count = len(native.values) if native else None
    tokens = nearest_tokens(
        checkpoint,
        source_checkpoint,
        count,
        template,
        running.trust,
        placements=usable,
        hardened=suite == ADAPTIVE,
    )
    if source and not tokens:
        raise DtjaxError("--source names a model but there are no tokens to move; add --tokens")
    return tokens


def with_token_count(
    arguments: Arguments, given: Tokens | None, placement: str | None
) -> Arguments:
    """Returns `arguments` with the run's number of tokens, and warns if they name another."""
    training = arguments.training
    count = len(given.values) if given else training.fresh_count(placement)
    if training.num_tokens not in (count, None):
        progress.warn(f"--num_tokens applies only to a fresh start, and these are {count} tokens")
    return dataclasses.replace(arguments, training=dataclasses.replace(training, num_tokens=count))
