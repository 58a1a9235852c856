"""`dtjax study`: the published study of transfer, on any pair of models."""

import dataclasses

from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import ADAPTIVE
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import (
    AdaptSettings,
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ModelSettings,
    StudySettings,
    SweepSettings,
    TransferSettings,
)
from dtjax.base.storage import Path
from dtjax.base.study_results import StudyResult
from dtjax.checkpoint.target import open_model
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import Tasks, is_builtin, load_tasks, tasks_as_written
from dtjax.data.turns import every_turn
from dtjax.defense.tokens import Tokens
from dtjax.jobs.finish import finish_run
from dtjax.jobs.policy import apply_policy
from dtjax.jobs.training import with_earlier_dtype
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.study import plan
from dtjax.study.design import Design
from dtjax.study.model import open_models
from dtjax.study.protocol import Study
from dtjax.train.defaults import training_for


def run_study(
    model: Path,
    *,
    source: Path,
    tokens: Tokens | Path | None = None,
    native_tokens: Tokens | Path | None = None,
    tasks: Tasks | None = None,
    test_tasks: Path | None = None,
    sentences: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    transfer: TransferSettings = TransferSettings(),
    training: AdaptSettings = AdaptSettings(),
    sweep: SweepSettings = SweepSettings(),
    study: StudySettings = StudySettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> StudyResult:
    """Studies transfer from `source` to `model` (forwards) and back, and writes it all to `out`.

    Args:
        model: A Hub id or a folder.
        source: The other model.
        tokens: Fully trained tokens of `source`. By default they are trained, once for each seed.
        native_tokens: The same for `model`.
        tasks: The tasks or conversations to train, validate and test on. By default, the built-in
            tasks.
        test_tasks: Rows to test on in place of the test split of `tasks`.
        sentences: StruQ's `config.py`, for the published wording of the test attacks.
        out: The run folder. The same call again resumes from what it holds.
        running: How the models are run.
        transfer: The anchors to align on. A study compares every method and norm.
        training: How tiny-adapt, the short training after transfer, is done, and where full
            training starts.
        sweep: Its seeds and rates.
        study: What is measured.
        evaluation: What the tokens are tested on.
        columns: Which columns of the task files hold what.
        devices: Where the work runs.

    Returns:
        What `result.json` holds: each method's figures in both directions, and the claims judged.
    """
    if evaluation.suite == ADAPTIVE:
        raise DtjaxError("a study has no adaptive attacker; run `dtjax attack` on its tokens")
    hosts.join(devices)
    training = training_for(None, training)
    rows = load_tasks(tasks, columns, graded=False)
    test_rows = [] if test_tasks is None else every_turn(tasks_as_written(test_tasks, columns))
    checkpoints = [open_model(source), open_model(model)]
    running = with_earlier_dtype(running, out, "study", checkpoints[1].name)

    # Both models get one policy, so that both directions are tested on the same prompts.
    given = list(map(load_matching_tokens, [tokens, native_tokens], checkpoints))
    running, marked = apply_policy(running, [*rows, *test_rows], given[0] or given[1])
    if all(given):
        apply_policy(running, [], given[1])  # warns if these were made for the other one
    training = dataclasses.replace(training, num_tokens=training.fresh_count(running.placement))
    design = Design(transfer, training, sweep, study, evaluation)
    rows, test_rows = marked[: len(rows)], marked[len(rows) :]
    split = design.split_rows(rows, test_rows, sentences, is_builtin(test_tasks or tasks))
    source_model, target_model = open_models(checkpoints, given, design, split, running, devices)
    job = Study(source_model, target_model)
    choices = {"dtype": target_model.target.model.config.compute_type}

    with open_run(
        out, "study", target_model.checkpoint, choices=choices, inputs=[tasks, test_tasks]
    ) as folder:
        for line in plan.describe([source_model, target_model]):
            progress.note(line)
        outcome = job.run(folder)
        result = StudyResult(
            **folder.describe(
                source=source,
                tokens=tokens,
                native_tokens=native_tokens,
                tasks=tasks,
                test_tasks=test_tasks,
                sentences=sentences,
                running=target_model.target.settings,
                transfer=transfer,
                training=training,
                sweep=dataclasses.replace(sweep, seeds=design.seeds),
                study=study,
                evaluation=evaluation,
                columns=columns,
                devices=devices,
            ),
            forward=outcome.forward.direction,
            backward=outcome.backward.direction,
            claims=outcome.claims,
            contaminated=outcome.contaminated,
            verdict=outcome.verdict,
        )
        return finish_run(
            folder,
            result,
            measurements=outcome.measurements(),
            members=outcome.tokens(),
            shown=outcome.shown_conditions(),
            secrets=find_risks(marked).secrets,
        )
