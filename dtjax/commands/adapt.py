"""`dtjax adapt`: training only. It never touches the test rows."""

import dataclasses
from collections.abc import Sequence

import optax

from dtjax.align.anchors import vocabulary
from dtjax.attacks.train_attacks import read_train_attacks
from dtjax.base.errors import DtjaxError
from dtjax.base.results import AdaptResult
from dtjax.base.settings import (
    AdaptSettings,
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ModelSettings,
    SweepSettings,
)
from dtjax.base.storage import Path
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands import resuming, starting
from dtjax.commands.finish import finish_run
from dtjax.commands.policy import apply_policy
from dtjax.commands.validation import validation_criterion
from dtjax.data.splits import Tasks, load_tasks, rows_of
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import verdict
from dtjax.evaluate.held_out import open_validator
from dtjax.evaluate.metrics import Metric
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.train.adaptation import Adaptation
from dtjax.train.overrides import Overrides
from dtjax.train.step import Loss


def run_adapt(
    model: Path,
    *,
    tokens: Tokens | Path | None = None,
    teacher: Path | None = None,
    tasks: Tasks | None = None,
    train_attacks: Path | None = None,
    metrics: Sequence[Metric] = (),
    out: Path | None = None,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    running: ModelSettings = ModelSettings(),
    training: AdaptSettings = AdaptSettings(),
    sweep: SweepSettings = SweepSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> AdaptResult:
    """Trains tokens for `model`, and writes those that validate best to `out`.

    Args:
        model: A Hub id or a folder.
        tokens: Where training starts. By default it is a fresh start; see `training`.
        teacher: The model whose answers are learned, and which stands for the undefended model in
            validation. By default it is `model`; a base model has no answers worth learning.
        tasks: The rows to train and validate on: a file, or rows in memory. By default, the
            built-in ones.
        train_attacks: An attack file to learn from, beside the recipe's attacks.
        metrics: Further measures of an answer, reported beside the built-in ones.
        out: The run folder. The same call again resumes from what it holds.
        loss: A function like `dtjax.loss`, to use in its place.
        optimizer: An optax transformation, to use in place of the built-in AdamW.
        running: How the model is run.
        training: How the tokens are trained.
        sweep: Seeds and rates to train side by side.
        evaluation: What validation tests. Training stops early only if `max_asr` sets a goal.
        columns: Which columns of `tasks` hold what.
        devices: Where the work runs.

    Returns:
        What `result.json` holds. Its verdict is about the validation rows alone.
    """
    hosts.join(devices)
    rows = load_tasks(tasks, columns)
    checkpoint = open_model(model)
    running = resuming.with_earlier_dtype(running, out, "adapt", checkpoint.name)
    training = resuming.with_earlier_start(training, out, "adapt", checkpoint.name)
    training = starting.training_for(evaluation.suite, training)
    start = load_matching_tokens(tokens, checkpoint)
    running, rows = apply_policy(running, rows, start)
    teacher_checkpoint = _open_teacher(teacher, checkpoint) if teacher else None
    target = target_for(
        start, checkpoint, running, devices, training.num_tokens, teacher_checkpoint
    )
    # The teacher shares the student's mesh, for which its batches are packed.
    same_mesh = dataclasses.replace(devices, mesh=target.model.placement.sizes)
    teacher_model = (
        LanguageModel(teacher_checkpoint, running, same_mesh) if teacher_checkpoint else None
    )
    if teacher_model:
        target.model.share_devices_with(teacher_model)
    overrides = Overrides(loss, optimizer)
    train_rows = rows_of(rows, "train")
    adaptation = Adaptation(
        target,
        train_rows,
        training,
        overrides,
        teacher_model,
        sweep,
        skip_long_rows=evaluation.skip_long_rows,
        own=read_train_attacks(train_attacks, rows),
    )
    validation_rows = rows_of(rows, "validation", training.validation_rows)
    validator = open_validator(target, validation_rows, evaluation, metrics, teacher_model)

    with open_run(
        out, "adapt", checkpoint, choices=resuming.choices_of(target, training)
    ) as folder:
        criterion = validation_criterion(
            validator, folder, evaluation.max_asr, stop_when_halved=False
        )
        ranked = adaptation.run(folder, start, criterion)
        best = ranked[0]
        judged = verdict.judge_training(
            best.measurement.evaluation, best.member.training, best.tokens.contaminated
        )
        result = AdaptResult(
            **folder.describe(
                tokens=tokens,
                teacher=teacher,
                tasks=tasks,
                train_attacks=train_attacks,
                metrics=metrics,
                **overrides.names(),
                running=target.settings,
                **target.prompts,
                # The setting is only for a fresh start, and a result says what the run had.
                training=dataclasses.replace(training, num_tokens=len(best.tokens.values)),
                sweep=sweep,
                evaluation=evaluation,
                columns=columns,
                devices=devices,
            ),
            training=best.member.training,
            members=[adapted.member for adapted in ranked],
            contaminated=best.tokens.contaminated,
            **judged.fields,
        )
        measurements = {"undefended": validator.undefended, "defended": best.measurement}
        members = {adapted.member.name: adapted.tokens for adapted in ranked if len(ranked) > 1}
        finish_run(folder, result, best.tokens, measurements, members=members)
    return result


def _open_teacher(teacher: Path, student: Checkpoint) -> Checkpoint:
    checkpoint = open_model(teacher)
    if vocabulary(checkpoint) != vocabulary(student):
        raise DtjaxError(
            f"{teacher} and {student.name} differ in vocabulary; choose another --teacher"
        )
    return checkpoint
