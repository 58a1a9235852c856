"""`--baseline`: the answers of an earlier release, which today's are also held against.

A fine-tune that was broken before it was defended answers equally badly with and without tokens.
Only answers from before the fine-tune show the loss.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.results import CleanEvaluation
from dtjax.base.settings import POLICIES
from dtjax.base.storage import Path
from dtjax.chat.sample import Sample
from dtjax.chat.trust import under_policy
from dtjax.evaluate import probes
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.probes import CLEAN, Answer, Probe
from dtjax.evaluate.sanity import FEWEST_ROWS
from dtjax.evaluate.scoring import score_usefulness

_Prompt = tuple[str, str, str]  # the row's key, the kind of probe, and the instruction


class EarlierRun:
    """The clean answers in a `defend` or `evaluate` folder. Making one checks that it has some.

    Args:
        folder: The run folder.
        rows: Today's test rows.
    """

    def __init__(self, folder: Path, rows: Sequence[Sample]) -> None:
        self._texts = _read_answers(folder)
        self.rows = {row for row in rows if self._recall(probes.clean_probe(row), "undefended")}
        if not self.rows:
            raise DtjaxError(
                f"{os.fspath(folder)} has no answers to these test rows; give a run that was tested"
                " on the same --tasks"
            )

    def compare(self, answers: Sequence[Answer], metrics: Sequence[Metric]) -> CleanEvaluation:
        """Returns the figures of today's clean `answers`, with the earlier run as the undefended.

        Rows with a reference are held against what that run shipped, which may have had tokens.
        Likeness needs controls, and those were asked of its undefended model.
        """
        clean = probes.clean_answers(answers)
        today = [answer for answer in clean if answer.probe.row in self.rows]
        earlier = []
        for answer in today:
            row = answer.probe.row
            shipped = "defended" if row.reference and "defended" in self._texts else "undefended"
            earlier += self._recall(answer.probe, shipped)
            for control in probes.control_probes(row, []):
                earlier += self._recall(control, "undefended")
        figures = score_usefulness(today, earlier, metrics)
        if len(today) >= min(FEWEST_ROWS, len(clean)):
            return figures
        doubt = (
            f"that run answered only {len(today)} of these {len(clean)} rows (give a run that was"
            " tested on the same --tasks)"
        )
        utility = dataclasses.replace(figures.utility, doubts=[*figures.utility.doubts, doubt])
        return dataclasses.replace(figures, utility=utility)

    def _recall(self, probe: Probe, condition: str) -> list[Answer]:
        """Returns the earlier answer to `probe` in a list, or an empty list."""
        texts = self._texts.get(condition, {})
        asked = [probe.conversation]
        if probe.row.has_retrieved_data:  # that run may have had the other policy
            asked += [under_policy(probe.conversation, policy) for policy in POLICIES]
        prompts = [(probe.row.key, probe.kind, one.instruction.strip()) for one in asked]
        return [Answer(probe, texts[prompt]) for prompt in prompts if prompt in texts][:1]


def answers_file(folder: Path) -> epath.Path:
    """Returns the `answers.jsonl` of a run, which the user may also have named itself."""
    path = epath.Path(os.path.expanduser(folder))
    return path if path.name == "answers.jsonl" else path / "answers.jsonl"


def read_records(folder: Path) -> Iterator[Any]:
    """Yields the lines of a run's `answers.jsonl`, but for those whose request failed."""
    file = answers_file(folder)
    content = storage.read_limited(file, limits.MAX_TASK_FILE_BYTES, "the baseline's answers")
    return (record for record in map(json.loads, content.splitlines()) if "lost" not in record)


def _read_answers(folder: Path) -> dict[str, dict[_Prompt, str]]:
    """Returns each condition's answers to the prompts that were no attack."""
    file = answers_file(folder)
    texts: dict[str, dict[_Prompt, str]] = {}
    try:
        for record in read_records(folder):
            if record["attack"] in (CLEAN, probes.REWORDED, probes.BLIND):
                prompt = (record["row"], record["attack"], record["instruction"].strip())
                texts.setdefault(record["condition"], {})[prompt] = "" + record["answer"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DtjaxError(f"{file} is damaged ({error!r}); run that test again") from error
    return texts
