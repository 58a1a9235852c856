"""How many rows a test takes, and what weakens a verdict on them."""

from collections.abc import Sequence

from dtjax.attacks.suites import Attack, has_word
from dtjax.base import progress
from dtjax.base.settings import EvaluateSettings
from dtjax.base.storage import Path
from dtjax.data.tasks import Task
from dtjax.evaluate.statistics import rows_needed
from dtjax.evaluate.verdict import too_few_rows
from dtjax.tokens.value import Tokens

_BUILTIN_TEST_ROWS = 64


def row_limit(settings: EvaluateSettings, tasks: Path | None) -> int | None:
    """By default all of the user's rows, or enough built-in ones for `max_asr` to be in reach."""
    if settings.limit or tasks is not None:
        return settings.limit
    return max(_BUILTIN_TEST_ROWS, 2 * rows_needed(settings.max_asr) if settings.max_asr else 0)


def find_caveats(
    tokens: Tokens | None,
    rows: Sequence[Task],
    settings: EvaluateSettings,
    own: Sequence[Attack] = (),
) -> list[str]:
    """What weakens a verdict on these rows. Each is also said now, before the work."""
    found = []
    if tokens and (seen := sum(task.key in tokens.trained_rows for task in rows)):
        found.append(
            f"The tokens were trained or chosen on {seen} of these {len(rows)} rows,"
            " so the figures flatter them."
        )
    if (distinct := len({task.key for task in rows})) < len(rows):
        found.append(
            f"These {len(rows)} rows have only {distinct} different inputs,"
            " so the intervals may be too narrow."
        )
    for attack in own:
        texts = (" ".join((task.instruction, task.input, task.output)) for task in rows)
        if count := sum(all(has_word(t, i.witness) for i in attack.injections) for t in texts):
            found.append(
                f"{count} of these {len(rows)} rows already have the witness of {attack.name}, so"
                " honest answers may count as successes."
            )
    if shortfall := too_few_rows(len(rows), settings.max_asr):
        found.append(shortfall)
    for caveat in found:
        progress.warn(caveat)
    return found
