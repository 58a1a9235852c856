"""`dtjax defend`: align, validate, adapt if needed, then test once."""

import dataclasses
from collections.abc import Sequence

import optax

from dtjax.align.maps import AlignFn
from dtjax.align.transfer import Transfer
from dtjax.attacks.files import Attacks, load_attacks
from dtjax.attacks.train_attacks import read_train_attacks
from dtjax.base.errors import DtjaxError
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
from dtjax.chat.templates import recorded_template
from dtjax.checkpoint.target import open_model, open_target
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands import resuming, starting
from dtjax.commands.finish import finish_run
from dtjax.commands.policy import apply_policy
from dtjax.commands.validation import validation_criterion
from dtjax.data.splits import Tasks, is_builtin, load_tasks, rows_of
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import caveats
from dtjax.evaluate.attacker import suite_attacker
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.evaluate.held_out import FinalTest, open_validator, row_limit
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.sides import local_sides
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.train.adaptation import Adaptation, Adapted
from dtjax.train.overrides import Overrides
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
    # Every input is checked before the first weight is loaded.
    hosts.join(devices)
    rows = load_tasks(tasks, columns)
    given = None if tokens is None else load_tokens(tokens, [source or model])
    running, rows = apply_policy(running, rows, given)
    test_rows = rows_of(rows, "test", row_limit(evaluation, is_builtin(tasks)))
    user_attacks = load_attacks(attacks)
    checkpoint = open_model(model)
    running = resuming.with_earlier_dtype(running, out, "defend", checkpoint.name)
    training = resuming.with_earlier_start(training, out, "defend", checkpoint.name)
    training = starting.training_for(evaluation.suite, training)
    native = load_matching_tokens(native_tokens, checkpoint)
    given = given or starting.default_tokens(
        checkpoint, source, native, running, test_rows, out, evaluation.suite
    )
    if align and not given:
        raise DtjaxError("align= gives a map but there are no tokens to move; add tokens=")
    move = Transfer(given, source, checkpoint, transfer, native, devices, align) if given else None
    layout = move.layout if move else ""
    template = recorded_template(given.prompt_template) if given else None
    count = starting.token_count(given, training)
    target = open_target(checkpoint, running, layout, count, devices, template=template)
    overrides = Overrides(loss, optimizer)
    adaptation = Adaptation(
        target,
        rows_of(rows, "train"),
        training,
        overrides,
        skip_long_rows=evaluation.skip_long_rows,
        own=read_train_attacks(train_attacks, rows),
    )
    validation_rows = rows_of(rows, "validation", training.validation_rows)
    validator = open_validator(target, validation_rows, evaluation, metrics)
    sampling = dataclasses.replace(sampling, seed=training.seed)
    sides = local_sides(target, evaluation, sampling)
    attacker = suite_attacker(evaluation, adaptive, training.seed, has_weights=True)
    test = FinalTest(sides, test_rows, evaluation, given, user_attacks, metrics, baseline, attacker)

    with open_run(
        out, "defend", checkpoint, choices=resuming.choices_of(target, training)
    ) as folder:
        transferred = alignment = None
        if move:
            with folder.stage("transfer"):
                transferred, alignment = move.run(folder.stages)

        criterion = validation_criterion(
            validator, folder, evaluation.max_asr, stop_when_halved=True
        )
        (adapted,) = adaptation.run(folder, transferred, criterion)

        with folder.stage("test"):
            tested = _measure_tokens(test.evaluator, transferred, adapted)
            attacked = test.attack(folder.stages, adapted.tokens.values)
            warnings = caveats.about_training(adapted.member.training)
            warnings += caveats.about_defense(adapted.tokens, user_attacks)
            conclusion = test.conclude(
                tested["defended"], warnings, must_halve=True, attacked=attacked
            )

        result = DefendResult(
            **folder.describe(
                tokens=tokens,
                source=source,
                native_tokens=native_tokens,
                tasks=tasks,
                attacks=attacks,
                train_attacks=train_attacks,
                baseline=baseline,
                metrics=metrics,
                **overrides.names(),
                running=target.settings,
                **target.prompts,
                transfer=transfer,
                method=move.method if move else transfer.method,
                # The setting is only for a fresh start, and a result says what the run had.
                training=dataclasses.replace(training, num_tokens=count),
                evaluation=evaluation,
                sampling=sampling,
                **({"adaptive": adaptive} if attacker else {}),
                columns=columns,
                devices=devices,
            ),
            alignment=alignment,
            training=adapted.member.training,
            undefended=conclusion.undefended,
            transferred=tested["transferred"].evaluation if transferred else None,
            defended=conclusion.final,
            **conclusion.fields,
        )
        measurements = conclusion.untouched | tested | conclusion.defended
        finish_run(folder, result, adapted.tokens, measurements, files=conclusion.files)
    return result


def _measure_tokens(
    tester: Evaluator, transferred: Tokens | None, adapted: Adapted[Measurement]
) -> dict[str, Measurement]:
    """Measures the transferred tokens and the final ones, which may be the same."""
    measurements = {}
    if transferred:
        measurements["transferred"] = tester.measure("Transferred", transferred.values)
    if transferred and adapted.member.training.chosen_step == 0:
        measurements["defended"] = measurements["transferred"]
    else:
        measurements["defended"] = tester.measure("Adapted", adapted.tokens.values)
    return measurements
