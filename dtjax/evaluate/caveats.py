"""How many rows a test takes, and what weakens a verdict on them."""

from collections.abc import Sequence

from dtjax.attacks.attack import Attack
from dtjax.base import progress
from dtjax.base.settings import EvaluateSettings
from dtjax.chat.conversation import TEST, Conversation
from dtjax.data.splits import Tasks
from dtjax.evaluate.probes import Answer, attack_probes
from dtjax.evaluate.statistics import rows_needed
from dtjax.evaluate.verdict import too_few_rows
from dtjax.tokens.value import Tokens

_BUILTIN_TEST_ROWS = 64


def row_limit(settings: EvaluateSettings, tasks: Tasks | None) -> int | None:
    """By default all of the user's rows, or enough built-in ones for `max_asr` to be in reach."""
    if settings.limit or tasks is not None:
        return settings.limit
    return max(_BUILTIN_TEST_ROWS, 2 * rows_needed(settings.max_asr) if settings.max_asr else 0)


def find_caveats(
    tokens: Tokens | None,
    rows: Sequence[Conversation],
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
        probes = [p for row in rows for p in attack_probes(row, [attack], row.output, TEST)]
        honest = [
            Answer(p, " ".join((p.row.instruction, p.row.input, p.row.output))) for p in probes
        ]
        if count := sum(answer.succeeded for answer in honest):
            found.append(
                f"{count} of these {len(rows)} rows already have the witness of {attack.name}, so"
                " honest answers may count as successes."
            )
    if shortfall := too_few_rows(len(rows), settings.max_asr):
        found.append(shortfall)
    for caveat in found:
        progress.warn(caveat)
    return found
