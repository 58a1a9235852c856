"""The last step of every command that has a run folder: render the report and store it all."""

import itertools
import json
from collections.abc import Mapping

from dtjax.base.results import Result
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.evaluator import CleanMeasurement, Measurement
from dtjax.evaluate.records import answer_records
from dtjax.report.files import report_files
from dtjax.runs.folder import RunFolder
from dtjax.runtime import hosts


def finish_run(
    folder: RunFolder,
    result: Result,
    tokens: Tokens | None = None,
    measurements: Mapping[str, Measurement | CleanMeasurement] | None = None,
    *,
    members: Mapping[str, Tokens] | None = None,
    shown: Mapping[str, Mapping[str, str]] | None = None,
    files: Mapping[str, bytes] | None = None,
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
        files: The content of further files, by name.
    """

    def write() -> None:
        reports = _render(result, measurements or {}, shown or {}) | dict(files or {})
        folder.store(result, reports, tokens, members or {})

    hosts.on_leader(write)


def _render(
    result: Result,
    measurements: Mapping[str, Measurement | CleanMeasurement],
    shown: Mapping[str, Mapping[str, str]],
) -> dict[str, bytes]:
    """Returns the content of the report's files and of `answers.jsonl`, by path."""
    records = {
        condition: answer_records(condition, measurement)
        for condition, measurement in measurements.items()
    }
    groups = {}
    for title, conditions in shown.items():
        groups[title] = {label: records[condition] for label, condition in conditions.items()}
    files = report_files(result, groups or {"": records})
    if records:
        every_record = itertools.chain.from_iterable(records.values())
        lines = [json.dumps(record) + "\n" for record in every_record]
        files["answers.jsonl"] = "".join(lines).encode()
    return files
