"""Trained values as `Tokens`, with the record of how they were made."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.chat.sample import Sample
from dtjax.checkpoint.target import Target
from dtjax.defense.tokens import Tokens
from dtjax.train.overrides import Overrides
from dtjax.train.sweep import Member

_DTJAX_LICENCE = "Apache-2.0"


def fresh_tokens(values: Float[np.ndarray, "k d"], method: str = "random") -> Tokens:
    """Returns `values` as a start, `random` or from `words`, which inherits nobody's licence."""
    return Tokens(values, licence=_DTJAX_LICENCE, history=({"method": method},))


def began_as_words(tokens: Tokens) -> bool:
    """Returns whether the tokens, or those that they came from, started from words."""
    return any(step.get("method") == "words" for step in tokens.history)


def trained_tokens(
    target: Target,
    member: Member,
    values: Float[np.ndarray, "k d"],
    start: Tokens | None,
    step: int,
    chosen_on: Sequence[Sample],
    overrides: Overrides = Overrides(),
) -> Tokens:
    """Returns a member's values as tokens that record their training.

    Args:
        target: The model that they were trained on.
        member: The run that made them.
        values: The member's tokens after `step` steps.
        start: The tokens that it began with, or None for the member's fresh start.
        step: How many steps they were trained for.
        chosen_on: The validation rows. Like the training rows, they cannot vouch for the tokens.
        overrides: The caller's loss and optimizer, if any.
    """
    checkpoint = target.model.checkpoint
    start = start or fresh_tokens(values, "words" if member.settings.start == "words" else "random")
    record = dataclasses.asdict(member.settings) | overrides.names()
    record |= {"method": "adapt", "model": checkpoint.name, "steps": step} | member.source.record
    seen = [*member.source.samples_used(step), *chosen_on]
    keys = {key for sample in seen for key in (sample.key, sample.group)}
    return Tokens(
        values,
        model=checkpoint.name,
        revision=checkpoint.revision or "",
        fingerprint=checkpoint.embedding_fingerprint,
        layout=target.builder.layout,
        prompt_template=target.builder.template.record,
        trust=target.trust,
        placement=target.placement,
        licence=start.licence,
        history=(*start.history, record) if step else start.history,
        trained_rows=start.trained_rows | keys,
    )
