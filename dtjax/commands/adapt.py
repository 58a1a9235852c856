"""`dtjax adapt`: training only. It never touches the test rows."""

import dataclasses

from dtjax.align.anchors import vocabulary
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
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands.adaptation import Adaptation
from dtjax.commands.finish import finish_run
from dtjax.data.splits import load_tasks
from dtjax.evaluate import verdict
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.tokens.value import Tokens


def run_adapt(
    model: Path,
    *,
    tokens: Tokens | Path | None = None,
    teacher: Path | None = None,
    tasks: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    training: AdaptSettings = AdaptSettings(),
    sweep: SweepSettings = SweepSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> AdaptResult:
    """Trains `tokens`, or random ones, and writes those that validate best to `out`.

    The answers to learn are the model's own, or those of `teacher`: a base model has none worth
    keeping. A teacher also stands for the undefended model in validation. Training stops
    early only if `evaluation.max_asr` sets a goal. A `sweep` trains several sets side by side.
    """
    hosts.join(devices)
    rows = load_tasks(tasks, columns)
    checkpoint = open_model(model)
    start = load_matching_tokens(tokens, checkpoint)
    target = target_for(start, checkpoint, running, devices, training.num_tokens)
    # On the same mesh, since its batches are packed for it.
    shared = dataclasses.replace(devices, mesh=target.model.placement.sizes)
    tutor = LanguageModel(open_model(teacher), running, shared) if teacher else None
    if tutor and vocabulary(tutor.checkpoint) != vocabulary(checkpoint):
        raise DtjaxError(f"{teacher} and {model} differ in vocabulary; choose another --teacher")
    adaptation = Adaptation(target, rows, training, evaluation, tutor, sweep)

    with open_run(out, "adapt", checkpoint) as folder:
        members = adaptation.run(folder, start, stop_when_halved=False)
        adapted = members[0]
        contaminated = adapted.tokens.contaminated
        passed, words = verdict.judge_training(
            adapted.chosen.evaluation, adapted.member.training, contaminated
        )
        about = folder.describe(
            tokens=tokens,
            teacher=teacher,
            tasks=tasks,
            running=target.settings,
            training=training,
            sweep=sweep,
            evaluation=evaluation,
            columns=columns,
            devices=devices,
        )
        result = AdaptResult(
            **about,
            training=adapted.member.training,
            members=[other.member for other in members],
            contaminated=contaminated,
            passed=passed,
            verdict=words,
        )
        measured = {"undefended": adapted.undefended, "defended": adapted.chosen}
        each = {other.member.name: other.tokens for other in members if len(members) > 1}
        finish_run(folder, result, adapted.tokens, measured, members=each)
    return result
