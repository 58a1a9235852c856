"""`dtjax defend`: align, validate, adapt if needed, then test once."""

from collections.abc import Sequence

import optax

from dtjax.align.maps import AlignFn
from dtjax.attacks.files import Attacks
from dtjax.base import progress
from dtjax.base.results import DefendResult
from dtjax.base.settings import (
    DEFAULT_MODEL,
    AdaptiveSettings,
    AdaptSettings,
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ModelSettings,
    SamplingSettings,
    TransferSettings,
)
from dtjax.base.storage import Path
from dtjax.data.splits import Tasks
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.metrics import Metric
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.defending import DefendJob
from dtjax.train.step import Loss


def run_defend(
    model: Path = DEFAULT_MODEL,
    *,
    tokens: Tokens | Path | None = None,
    source: Path | None = None,
    native_tokens: Tokens | Path | None = None,
    tasks: Tasks | None = None,
    attacks: Attacks | None = None,
    train_attacks: Path | None = None,
    metrics: Sequence[Metric] = (),
    baseline: Path | None = None,
    out: Path | None = None,
    align: AlignFn | None = None,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    running: ModelSettings = ModelSettings(),
    transfer: TransferSettings = TransferSettings(),
    training: AdaptSettings = AdaptSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    sampling: SamplingSettings = SamplingSettings(),
    adaptive: AdaptiveSettings = AdaptiveSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> DefendResult:
    """Gives `model` defensive tokens and a verdict on held-out rows, both written to `out`.

    The tokens are moved to `model` and validated. They are trained only until they are good enough,
    which may be at once. Then they are tested, on rows that no choice has seen.

    Args:
        model: A Hub id or a folder.
        tokens: The tokens to move. By default, the nearest shipped ones; if none fits, training
            starts afresh.
        source: The model that `tokens` were made for. By default, the one that they record.
        native_tokens: Tokens made for `model` itself, whose norms `transfer` may ask for.
        tasks: The rows to train, validate and test on: a file, or rows in memory. By default, the
            built-in ones.
        attacks: Further attacks for the test: a file, or `Attack` values.
        train_attacks: An attack file to learn from, if training is needed.
        metrics: Further measures of an answer, reported beside the built-in ones.
        baseline: The run folder of an earlier release's test, to compare the answers with too.
        out: The run folder. The same call again resumes from what it holds.
        align: A function like `dtjax.procrustes`, to fit the map in its place.
        loss: A function like `dtjax.loss`, to use in its place.
        optimizer: An optax transformation, to use in place of the built-in AdamW.
        running: How the model is run.
        transfer: How the tokens are moved.
        training: How they are trained.
        evaluation: What they are tested on, and what counts as passing.
        sampling: How the test draws answers, with the seed of `training`. Validation is greedy.
        adaptive: The goals and budgets of the attacker, under the suite `adaptive`.
        columns: Which columns of `tasks` hold what.
        devices: Where the work runs.

    Returns:
        What `result.json` holds: the undefended, transferred and final figures, and the verdict.
    """
    job = DefendJob(model, Arguments.of("defend", locals()))
    with job.training.open_run() as folder:
        plan = job.plan(folder.stages)
        progress.note(plan.text)
        moved = job.transfer(folder)
        adapted = job.adapt(folder, moved)
        conclusion = job.test(folder, moved, adapted)
        return job.finish(folder, plan, moved, adapted, conclusion)
