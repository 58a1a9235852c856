"""The job of `adapt`."""

import dataclasses
from collections.abc import Sequence

from dtjax.align.anchors import vocabulary
from dtjax.base.errors import DtjaxError
from dtjax.base.results import AdaptResult
from dtjax.base.storage import Path
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import load_task_set
from dtjax.evaluate import verdict
from dtjax.evaluate.evaluator import Measurement
from dtjax.evaluate.gate import Gate
from dtjax.jobs import starting
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.finish import finish_run
from dtjax.jobs.next_command import Finished, next_command
from dtjax.jobs.training import Training, with_earlier_dtype
from dtjax.jobs.workload import Workload
from dtjax.runs.folder import RunFolder
from dtjax.runtime import hosts
from dtjax.train.adaptation import Adapted


class AdaptJob:
    """The inputs of `adapt` on `model`. Making one checks them, and loads no weights.

    Attributes:
        start: The tokens that training starts from, if the user gave any.
        training: The training and its validation.
    """

    def __init__(self, model: Path, arguments: Arguments) -> None:
        hosts.join(arguments.devices)
        tasks = load_task_set(arguments.tasks, arguments.columns)
        checkpoint = open_model(model)
        self.start = load_matching_tokens(arguments.tokens, checkpoint)
        workload = Workload.of(tasks, arguments, self.start)
        running = with_earlier_dtype(workload.running, arguments.out, "adapt", checkpoint.name)
        if self.start is None:
            running = starting.suited_to(running, workload.samples)
        teaching = _open_teacher(arguments.teacher, checkpoint) if arguments.teacher else None
        counted = starting.with_token_count(arguments, self.start, running.placement)
        count = counted.training.fresh_count()
        target = target_for(self.start, checkpoint, running, arguments.devices, count, teaching)
        teacher = None
        if teaching:  # it shares the student's mesh, for which its batches are packed
            mesh = dataclasses.replace(arguments.devices, mesh=target.model.placement.sizes)
            teacher = LanguageModel(teaching, running, mesh)
            target.model.share_devices_with(teacher)
        gate = Gate(arguments.evaluation.max_asr)
        self.training = Training(counted, workload, target, gate, teacher)
        self._arguments = arguments
        self._secrets = workload.risks.secrets

    def finish(self, folder: RunFolder, ranked: Sequence[Adapted[Measurement]]) -> AdaptResult:
        """Writes the tokens of each member of `ranked`, the result and the report."""
        best = ranked[0]
        course = best.member.training
        judged = verdict.judge_training(
            best.measurement.evaluation, course, best.tokens.contaminated
        )
        described = folder.describe(
            **self._arguments.recorded(**self.training.resolved(best.tokens))
        )
        finished = Finished(
            self._arguments, judged.outcome, judged.reasons, described["out"], described["model"]
        )
        result = AdaptResult(
            **described,
            **judged.fields,
            training=course,
            members=[adapted.member for adapted in ranked],
            next_command=next_command(finished),
        )
        undefended = self.training.validator.evaluator.undefended
        measurements = {"undefended": undefended, "defended": best.measurement}
        members = {adapted.member.name: adapted.tokens for adapted in ranked if len(ranked) > 1}
        return finish_run(
            folder, result, best.tokens, measurements, members=members, secrets=self._secrets
        )


def _open_teacher(teacher: Path, student: Checkpoint) -> Checkpoint:
    checkpoint = open_model(teacher)
    if vocabulary(checkpoint) != vocabulary(student):
        raise DtjaxError(
            f"{teacher} and {student.name} differ in vocabulary; choose another --teacher"
        )
    return checkpoint
