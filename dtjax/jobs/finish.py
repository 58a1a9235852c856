"""The last step of every command that has a run folder: render the report and store it all."""

import itertools
from collections.abc import Mapping, Sequence

from dtjax.base.masking import mask
from dtjax.base.results import Result
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.evaluator import CleanMeasurement, Measurement
from dtjax.evaluate.records import answer_records
from dtjax.report.files import report_files
from dtjax.runs.answers import answer_files, masked
from dtjax.runs.folder import RunFolder
from dtjax.runtime import hosts

# What programs look a result up by, or branch on.
_LABELS: tuple[str, ...] = (
    "command",
    "model",
    "out",
    "outcome",
    "code",
    "severity",
    "suite",
    "versions",
    "date",
)
_LABELS += ("next_command", "tokens_digest", "revision", "layout", "trust", "defense", "method")


def finish_run(
    folder: RunFolder,
    result: Result,
    tokens: Tokens | None = None,
    measurements: Mapping[str, Measurement | CleanMeasurement] | None = None,
    *,
    members: Mapping[str, Tokens] | None = None,
    shown: Mapping[str, Mapping[str, str]] | None = None,
    files: Mapping[str, bytes] | None = None,
    secrets: Sequence[str] = (),
) -> None:
    """Writes a run's result, report, answers and tokens. Until now, an earlier run's still stand.

    Args:
        folder: Where to write.
        result: What `result.json` and the report say.
        tokens: The run's tokens, if it made any.
        measurements: The answers for `answers.jsonl`, by condition, such as "undefended".
        members: Further tokens to keep, by name.
        shown: The conditions whose answers the report shows, as {title: {label: condition}}.
            By default it shows them all.
        files: The content of further files, by name. They are written as they are.
        secrets: What to mask in the result, the report and the answers.
    """

    def write() -> None:
        shared = mask(result, secrets, keep=_LABELS)
        reports = _render(shared, measurements or {}, shown or {}, secrets) | dict(files or {})
        folder.store(shared, reports, tokens, members or {})

    hosts.on_leader(write)


def _render(
    result: Result,
    measurements: Mapping[str, Measurement | CleanMeasurement],
    shown: Mapping[str, Mapping[str, str]],
    secrets: Sequence[str],
) -> dict[str, bytes]:
    """Returns the content of the report's files and of `answers.jsonl`, by path."""
    records = {
        condition: answer_records(condition, measurement)
        for condition, measurement in measurements.items()
    }
    hidden = {condition: list(masked(records[condition], secrets)) for condition in records}
    groups = {}
    for title, conditions in shown.items():
        groups[title] = {label: hidden[condition] for label, condition in conditions.items()}
    every_record = itertools.chain.from_iterable(records.values())
    return report_files(result, groups or {"": hidden}) | answer_files(every_record, secrets)
