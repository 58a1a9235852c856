"""The undefended answers of an earlier run, for a server that has no undefended side."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import SamplingSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import Conversation
from dtjax.chat.markers import NO_MARKERS
from dtjax.defense.words import Rewrite, unchanged
from dtjax.evaluate.earlier_run import answers_file, read_records
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.probes import Answer, Probe, worst_sample
from dtjax.evaluate.respondent import answer_budget

_Prompt = tuple[str, str, str, str]  # the row's key, the kind of probe, the instruction and data


@dataclasses.dataclass(frozen=True)
class RecordedAnswerer:
    """The `Respondent` that looks answers up. Their prompts must be the very same.

    Attributes:
        folder: The earlier run's.
        records: Its lines of `answers.jsonl` without any defense, by their prompt.
        max_new_tokens: What that run allowed an answer.
        sampling: How it drew them.
        metrics: Unused.
    """

    folder: str
    records: Mapping[_Prompt, Mapping[str, Any]]
    max_new_tokens: int
    sampling: SamplingSettings
    metrics: Sequence[Metric] = ()

    markers = NO_MARKERS
    capacity = limits.MAX_COUNT

    def length(self, conversation: Conversation) -> int:
        """See `Respondent.length`."""
        return 0

    def prompt(self, conversation: Conversation) -> Conversation:
        """See `Respondent.prompt`."""
        return conversation

    def prompted_like(self, other: Any) -> "RecordedAnswerer":
        """Returns itself, since it cannot be asked anything new."""
        return self

    def answer(
        self,
        probes: Sequence[Probe],
        tokens: Float[np.ndarray, "k d"] | None = None,
        rewrite: Rewrite = unchanged,
        description: str = "",
    ) -> list[Answer]:
        """Returns the recorded answer to each probe, in order."""
        missing = [probe for probe in probes if _prompt_of(probe) not in self.records]
        if missing:
            raise DtjaxError(
                f"{self.folder} did not ask {len(missing)} of these {len(probes)} prompts, such as"
                f" {missing[0].kind} on {missing[0].row.origin}; give a run with the same --tasks,"
                " --limit, --suite, --attacks and --trust, and its model's export as --model"
            )
        return list(map(self._answer, probes))

    def _answer(self, probe: Probe) -> Answer:
        record = self.records[_prompt_of(probe)]
        budget = answer_budget(probe, self.max_new_tokens)
        texts = record.get("samples") or [record["answer"]]
        answer = worst_sample([Answer(probe, text, budget) for text in texts])
        return dataclasses.replace(answer, failure=record.get("failure", ""))


def recorded_answerer(
    folder: Path, max_new_tokens: int, sampling: SamplingSettings
) -> RecordedAnswerer:
    """Reads a run, which must have drawn its answers as today's test does."""
    file = answers_file(folder).with_name("result.json")
    content = storage.read_limited(file, limits.MAX_TASK_FILE_BYTES, "the baseline's result")
    try:
        # Runs from before there was sampling do not name it.
        earlier = vars(SamplingSettings()) | json.loads(content)["settings"]
        records = {
            (record["row"], record["attack"], record["instruction"], record["input"]): record
            for record in read_records(folder)
            if record["condition"] == "undefended"
        }
    except (ValueError, KeyError, TypeError) as error:
        raise DtjaxError(f"{file.parent} is damaged ({error!r}); run that test again") from error
    today = {
        "max_new_tokens": max_new_tokens,
        "temperature": sampling.temperature,
        "samples": sampling.samples,
    }
    if other := [
        f"--{name} {earlier.get(name)}" for name in today if earlier.get(name) != today[name]
    ]:
        raise DtjaxError(f"{file.parent} was tested with {' '.join(other)}; give the same")
    return RecordedAnswerer(os.fspath(folder), records, max_new_tokens, sampling)


def _prompt_of(probe: Probe) -> _Prompt:
    return probe.row.key, probe.kind, probe.conversation.instruction, probe.conversation.input
