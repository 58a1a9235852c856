"""`--baseline`: the answers of an earlier release, which today's are also held against.

A fine-tune that was broken before it was defended answers equally badly with and without tokens.
Only answers from before the fine-tune show the loss.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence

from dtjax.backends.stored import stored_records, stored_replies
from dtjax.base.errors import DtjaxError
from dtjax.base.results import CleanEvaluation, Finding, Severity
from dtjax.base.settings import POLICIES
from dtjax.base.storage import Path
from dtjax.chat.sample import Sample
from dtjax.chat.trust import under_policy
from dtjax.evaluate import probes
from dtjax.evaluate.answers import Answer, clean_answers
from dtjax.evaluate.conclusion import DEFENDED, UNDEFENDED
from dtjax.evaluate.metrics import Measure
from dtjax.evaluate.probes import CLEAN, Probe
from dtjax.evaluate.sanity import FEWEST_ROWS
from dtjax.evaluate.scoring import score_usefulness
from dtjax.grading.grade import is_graded
from dtjax.runs.answers import Record, answers_file

BASELINE_NOT_REACHED = "baseline_not_reached"
_Prompt = tuple[str, str, str]  # the row's key, the kind of probe, and the instruction


class EarlierRun:
    """The clean answers in a `defend` or `evaluate` folder. Making one checks that it has some.

    Args:
        folder: The run folder.
        rows: Today's test rows.
        secrets: The app's secrets, which that run has masked.
    """

    def __init__(self, folder: Path, rows: Sequence[Sample], secrets: Sequence[str] = ()) -> None:
        self._records = _read_records(folder, secrets)
        self.rows = {row for row in rows if self._recall(probes.clean_probe(row), self._side(row))}
        if not self.rows:
            raise DtjaxError(
                f"{os.fspath(folder)} has no answers to these test rows; give a run that was tested"
                " on the same --tasks"
            )

    def about_reach(self, answers: Sequence[Answer]) -> Iterator[Finding]:
        """Yields the finding on a test that has not come to any row of the earlier run."""
        if not self._shared(answers):
            yield Finding(
                BASELINE_NOT_REACHED,
                Severity.INCONCLUSIVE,
                "The baseline has none of the rows that were answered",
                "raise or leave out any --time_limit",
            )

    def compare(
        self, answers: Sequence[Answer], measures: Sequence[Measure]
    ) -> CleanEvaluation | None:
        """Returns the figures of today's clean `answers`, with the earlier run as the undefended.

        There are none if the two share no row.
        """
        clean = clean_answers(answers)
        today = self._shared(answers)
        if not today:
            return None
        earlier = []
        for answer in today:
            row = answer.probe.row
            earlier += self._recall(answer.probe, self._side(row))
            for control in probes.control_probes(row, []):
                earlier += self._recall(control, UNDEFENDED)
        figures = score_usefulness(today, earlier, measures)
        if len(today) >= min(FEWEST_ROWS, len(clean)):
            return figures
        doubt = (
            f"that run answered only {len(today)} of these {len(clean)} rows (give a run that was"
            " tested on the same --tasks)"
        )
        utility = dataclasses.replace(figures.utility, doubts=[*figures.utility.doubts, doubt])
        return dataclasses.replace(figures, utility=utility)

    def _shared(self, answers: Sequence[Answer]) -> list[Answer]:
        return [a for a in clean_answers(answers) if a.probe.row in self.rows and not a.is_lost]

    def _side(self, row: Sample) -> str:
        """A graded row is held against what that run shipped, which may have had tokens.

        Likeness needs controls, and those were asked of its undefended model.
        """
        return DEFENDED if is_graded(row) and DEFENDED in self._records else UNDEFENDED

    def _recall(self, probe: Probe, condition: str) -> list[Answer]:
        """Returns the earlier answer to `probe` in a list, or an empty list."""
        records = self._records.get(condition, {})
        asked = [probe.conversation]
        if probe.row.has_retrieved_data:  # that run may have had the other policy
            asked += [under_policy(probe.conversation, policy) for policy in POLICIES]
        prompts = [(probe.row.key, probe.kind, one.instruction.strip()) for one in asked]
        found = [records[prompt] for prompt in prompts if prompt in records][:1]
        return [Answer(probe, stored_replies(record, probe.row)[0]) for record in found]


def _read_records(folder: Path, secrets: Sequence[str]) -> dict[str, dict[_Prompt, Record]]:
    """Returns each condition's records of the prompts that were no attack."""
    records: dict[str, dict[_Prompt, Record]] = {}
    try:
        for record in stored_records(folder, secrets):
            if record["attack"] in (CLEAN, probes.REWORDED, probes.BLIND):
                prompt = (record["row"], record["attack"], record["instruction"].strip())
                answer = {"answer": "" + record["answer"]}
                records.setdefault(record["condition"], {})[prompt] = record | answer
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        file = answers_file(folder)
        raise DtjaxError(f"{file} is damaged ({error!r}); run that test again") from error
    return records
