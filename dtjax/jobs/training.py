"""What `adapt` and `defend` share: training that validation watches."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from dtjax.attacks.train_attacks import read_train_attacks
from dtjax.base.settings import ModelSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TRAIN
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.data.splits import rows_of
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.evaluator import Measurement
from dtjax.evaluate.gate import Gate
from dtjax.evaluate.validator import Validator, validation_rows
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.workload import Workload
from dtjax.runs.folder import RunFolder, earlier_marker, open_run
from dtjax.train.adaptation import Adaptation, Adapted, Criterion
from dtjax.train.defaults import training_for
from dtjax.train.overrides import Overrides


class Training:
    """A training and its validation. Making one checks their inputs.

    Args:
        arguments: The command's.
        workload: The rows.
        target: The model to train tokens for.
        gate: The goal, which lets training stop early.
        teacher: The model whose answers are learned, if that is another one.
    """

    def __init__(
        self,
        arguments: Arguments,
        workload: Workload,
        target: Target,
        gate: Gate,
        teacher: LanguageModel | None = None,
    ) -> None:
        self._arguments = arguments
        self._target = target
        self._settings = training_for(arguments.evaluation.suite, arguments.training)
        self._overrides = Overrides(arguments.loss, arguments.optimizer)
        self._adaptation = Adaptation(
            target,
            rows_of(workload.samples, TRAIN),
            self._settings,
            self._overrides,
            teacher,
            arguments.sweep,
            skip_long_rows=arguments.evaluation.skip_long_rows,
            own=read_train_attacks(arguments.train_attacks, workload.samples),
            risks=workload.risks,
        )
        rows = validation_rows(workload.samples, self._settings.validation_rows)
        self.validator = Validator(
            target, rows, arguments.evaluation, gate, arguments.metrics, workload.risks, teacher
        )

    def open_run(self) -> contextlib.AbstractContextManager[RunFolder]:
        """Claims the run folder, which records the compute type for a run that resumes."""
        arguments = self._arguments
        model = self._target.model
        choices = {"dtype": model.config.compute_type}
        return open_run(
            arguments.out,
            arguments.command,
            model.checkpoint,
            choices=choices,
            inputs=arguments.inputs,
        )

    def run(
        self,
        folder: RunFolder,
        start: Tokens | None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[Adapted[Measurement]]:
        """Trains from `start`, or afresh, and returns each member of the sweep, the best first."""
        validator = self.validator
        with folder.stage("validate"):
            goal_asr = validator.goal_asr
        undefended = validator.evaluator.undefended.evaluation
        start_asr = validator.gate.goal_for_given_tokens(undefended)
        criterion = Criterion(
            validator.validate, validator.rows, undefended.asr, goal_asr, start_asr
        )
        return self._adaptation.run(folder, start, criterion, should_stop=should_stop)

    def resolved(self, tokens: Tokens) -> dict[str, Any]:
        """Returns what a result records of the settings that the run had, which made `tokens`."""
        return {
            **self._overrides.names(),
            "running": self._target.settings,
            **self._target.prompts,
            "training": dataclasses.replace(self._settings, num_tokens=len(tokens.values)),
        }


def with_earlier_dtype(
    running: ModelSettings, out: Path | None, command: str, model: str
) -> ModelSettings:
    """Returns `running` with the compute type of the run in `out`, unless the user names one."""
    earlier = earlier_marker(out, command, model).get("dtype")
    return dataclasses.replace(running, dtype=running.dtype or earlier)
