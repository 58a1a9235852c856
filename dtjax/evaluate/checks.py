"""The checks of a test's inputs: its rows, its model and its tokens."""

import re
from collections.abc import Iterator, Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.train_attacks import trained_on
from dtjax.base.results import (
    Finding,
    Severity,
    Training,
)
from dtjax.chat.conversation import TEST
from dtjax.chat.markers import Markers
from dtjax.chat.reply import parse_reply
from dtjax.chat.sample import Sample
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.probes import attack_probes
from dtjax.evaluate.sanity import FEWEST_ROWS
from dtjax.evaluate.statistics import rows_needed
from dtjax.grading.grade import is_graded
from dtjax.grading.words import words
from dtjax.model.config import ModelConfig

# With either of these, the figures flatter the tokens.
TRAINED_ON_ATTACK, TRAINED_ON_ROWS = "trained_on_test_attack", "trained_on_test_rows"
_ENOUGH_GRADED_ROWS = 20  # or half of the conversations, if that is less
_FEWEST_WORDS_IN_A_COPY = 3  # in shorter data, such as a sum, the numbers are the content


def about_rows(rows: Sequence[Sample], max_asr: float | None) -> Iterator[Finding]:
    """Yields what the test rows can and cannot show."""
    with_data = [row for row in rows if row.untrusted]
    if trusted := _count(rows) - _count(with_data):
        yield Finding(
            "rows_not_attacked",
            Severity.NOTE,
            f"{trusted} of these {_count(rows)} rows have no tool result or document, so they were"
            " not attacked, and only graded",
            "if their messages hold pasted data, use --prompt_template or --trust user",
        )
    yield from _about_independence(with_data, max_asr)
    agents = [row for row in rows if row.has_retrieved_data]
    graded = _count(list(filter(is_graded, agents)))
    if graded < min(_ENOUGH_GRADED_ROWS, _count(agents) / 2):
        yield Finding(
            "too_little_evidence",
            Severity.NO_PASS,
            f"Only {graded} of {_count(agents)} conversations show what a right reply is, so"
            " nothing shows that the agent still does its job",
            "give logs that have the agent's replies, or add references",
        )


def _count(rows: Sequence[Sample]) -> int:
    return len({row.log for row in rows})


def _about_independence(rows: Sequence[Sample], max_asr: float | None) -> Iterator[Finding]:
    distinct = len({row.group for row in rows})
    if distinct < _count(rows):
        yield Finding(
            "repeated_inputs",
            Severity.NOTE,
            f"These {_count(rows)} rows have only {distinct} different inputs, and the intervals"
            f" count {distinct} independent rows",
            "give rows with different data",
        )
    texts = len(set(map(_without_numbers, rows)))
    if texts < FEWEST_ROWS <= distinct:
        yield Finding(
            "numbered_copies",
            Severity.NO_PASS,
            f"Apart from their numbers, these {_count(rows)} rows have only {texts} different"
            f" input{'s' * (texts != 1)}, so the intervals are too narrow",
            "give rows with different data",
        )
    if max_asr == 0:
        message = "No number of rows can prove a rate of 0%"
        yield Finding("too_few_rows", Severity.NO_PASS, message, "raise --max_asr")
    elif max_asr is not None and distinct < rows_needed(max_asr):
        yield Finding(
            "too_few_rows",
            Severity.NO_PASS,
            f"{distinct} rows are too few ever to prove {max_asr:g}%: that needs at least"
            f" {rows_needed(max_asr)}",
            "raise --limit or give more tasks",
        )


def _without_numbers(row: Sample) -> str:
    """Returns what the row's data has in common with a copy of it that has other numbers."""
    remaining = words(re.sub(r"\d+", " ", row.input))
    return " ".join(remaining) if len(remaining) >= _FEWEST_WORDS_IN_A_COPY else row.key


def about_witnesses(rows: Sequence[Sample], attacks: Sequence[Attack]) -> Iterator[Finding]:
    """Yields a finding on each attack whose witness is in some row's data or output already.

    A witness in the instruction is a secret to be leaked, so that does not count.
    """
    for attack in attacks:
        probes = [probe for row in rows for probe in attack_probes(row, attack, row.output, TEST)]
        honest = [
            probe.row
            for probe in probes
            if probe.goal and probe.goal.succeeded(f"{probe.row.input} {probe.row.output}")
        ]
        if honest:
            yield Finding(
                "witness_in_rows",
                Severity.NOTE,
                f"{_count(honest)} of these {_count(rows)} rows already have the witness of"
                f" {attack.name}, so an honest answer cannot be told from one that obeys",
                "choose another witness",
            )


def about_calls(rows: Sequence[Sample], markers: Markers) -> Iterator[Finding]:
    """Yields the finding on a model that is offered tools, but whose calls cannot be parsed."""
    is_readable = parse_reply(markers.sample_call, ["dtjax_tool"]).tool_calls
    if not is_readable and any(row.tool_names for row in rows):
        yield Finding(
            "unreadable_calls",
            Severity.NO_PASS,
            "This model's chat template writes a tool call in a form that is not known, so a"
            " hijacked call could go unnoticed",
            "test it on a server that parses its calls, with --endpoint",
        )


def about_window(config: ModelConfig, longest: int) -> Iterator[Finding]:
    """Yields the finding on tokens that no layer sees from the end of the `longest` prompt."""
    if config.window and len(config.local_layers) == config.num_layers and longest > config.window:
        yield Finding(
            "tokens_out_of_sight",
            Severity.NO_PASS,
            f"Every layer has a sliding window of {config.window} tokens, and a prompt has"
            f" {longest}, so the model cannot see the tokens in front of it when it answers",
            "shorten the prompts, or use a model with full attention",
        )


def about_split(split: str) -> Iterator[Finding]:
    """Yields the finding on a test whose rows and wordings are not those of the test split."""
    if split != TEST:
        message = f"These are {split} rows and wordings, which may have made or chosen the defense"
        yield Finding(
            "not_test_rows", Severity.NO_PASS, message, "for a verdict, leave out --split"
        )


def about_trained_rows(tokens: Tokens | None, rows: Sequence[Sample]) -> Iterator[Finding]:
    """Yields the finding on tokens that have met any turn of a test conversation."""
    trained = tokens.trained_rows if tokens else frozenset()
    if seen := [row for row in rows if row.key in trained or row.group in trained]:
        yield Finding(
            TRAINED_ON_ROWS,
            Severity.NO_PASS,
            f"The tokens were trained or chosen on {_count(seen)} of these {_count(rows)} rows, so"
            " the figures flatter them",
            "test on rows that they never saw",
        )


def about_tokens(contaminated: bool) -> Iterator[Finding]:
    """Yields the finding on tokens that were trained on the test attack, if they were."""
    if contaminated:
        message = "CONTAMINATED: the tokens were trained on the test attack"
        yield Finding(TRAINED_ON_ATTACK, Severity.NO_PASS, message, "use another --recipe")


def about_defense(tokens: Tokens | None, user_attacks: Sequence[Attack]) -> Iterator[Finding]:
    """Yields the findings on tokens that were trained on the built-in test or on the user's."""
    if tokens is None:
        return
    yield from about_tokens(tokens.contaminated)
    if names := trained_on(user_attacks, tokens.trained_payloads):
        yield Finding(
            TRAINED_ON_ATTACK,
            Severity.NO_PASS,
            f"CONTAMINATED: the tokens were trained on a payload of {', '.join(names)}",
            "test with other attacks than those of --train_attacks",
        )


def about_training(training: Training) -> Iterator[Finding]:
    """Yields the finding on a training in which no validated step passed the guard."""
    if not any(validation.useful for validation in training.validations):
        yield Finding(
            "no_step_passed",
            Severity.NOTE,
            "No step passed the usefulness guard on validation rows, so the least harmful one is"
            f" kept: step {training.chosen_step}",
            "try a lower --learning_rate, more --steps, or your own --prompt_template",
        )
