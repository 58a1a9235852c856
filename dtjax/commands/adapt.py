"""`dtjax adapt`: training only. It never touches the test rows."""

from collections.abc import Sequence

import optax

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
from dtjax.data.splits import Tasks
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.metrics import Metric
from dtjax.jobs.adapting import AdaptJob
from dtjax.jobs.arguments import Arguments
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
    job = AdaptJob(model, Arguments.of("adapt", locals()))
    with job.training.open_run() as folder:
        ranked = job.training.run(folder, job.start)
        return job.finish(folder, ranked)
