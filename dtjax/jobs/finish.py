"""The last step of every command that has a run folder: render the report and store it all."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from dtjax.base import progress
from dtjax.base.masking import mask
from dtjax.base.results import Result
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.evaluator import CleanMeasurement, Measurement
from dtjax.evaluate.records import answer_records
from dtjax.report.files import report_files
from dtjax.runs.answers import Record, answer_files, masked
from dtjax.runs.folder import RunFolder
from dtjax.runtime import hosts

# What programs look a result up by, or branch on.
_LABELS = {"command", "model", "out", "outcome", "code", "severity", "suite", "versions", "date"}
_LABELS |= {"next_command", "tokens_digest", "revision", "layout", "trust", "defense", "method"}

R = TypeVar("R", bound=Result)


def finish_run(
    folder: RunFolder,
    result: R,
    tokens: Tokens | None = None,
    measurements: Mapping[str, Measurement | CleanMeasurement] | None = None,
    *,
    members: Mapping[str, Tokens] | None = None,
    shown: Mapping[str, Mapping[str, str]] | None = None,
    files: Mapping[str, bytes] | None = None,
    secrets: Sequence[str] = (),
) -> R:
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

    Returns:
        The result as it was stored, with its secrets masked, since it is printed too.
    """
    shared: R = mask(result, secrets, keep=_LABELS)

    def write() -> None:
        reports = _render(shared, measurements or {}, shown or {}, secrets) | dict(files or {})
        folder.store(shared, reports, tokens, members or {})

    with progress.bar("Writing the report", 1):
        hosts.on_leader(write)
    return shared


def _render(
    result: Result,
    measurements: Mapping[str, Measurement | CleanMeasurement],
    shown: Mapping[str, Mapping[str, str]],
    secrets: Sequence[str],
) -> dict[str, bytes]:
    """Returns the content of the report's files and of `answers.jsonl`, by path."""
    records = [record for item in measurements.items() for record in answer_records(*item)]
    hidden = list(masked(records, secrets))
    by_condition: dict[str, list[Record]] = {condition: [] for condition in measurements}
    for record in hidden:
        by_condition[record["condition"]].append(record)
    groups = {}
    for title, conditions in shown.items():
        groups[title] = {label: by_condition[condition] for label, condition in conditions.items()}
    return report_files(result, groups or {"": by_condition}) | answer_files(hidden)
