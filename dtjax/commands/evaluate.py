"""`dtjax evaluate`: attacks and usefulness, for tokens, a prompting baseline or the bare model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dtjax.attacks.files import Attacks, load_attacks
from dtjax.base.errors import DtjaxError
from dtjax.base.results import EvaluateResult
from dtjax.base.settings import (
    AdaptiveSettings,
    ColumnSettings,
    DeviceSettings,
    EndpointSettings,
    EvaluateSettings,
    ModelSettings,
    PromptSettings,
    SamplingSettings,
)
from dtjax.base.storage import Path
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands.finish import finish_run
from dtjax.commands.policy import apply_policy
from dtjax.commands.server_flags import check_server_flags
from dtjax.data.splits import Tasks, is_builtin, load_tasks, rows_of
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import caveats
from dtjax.evaluate.attacker import Attacker, suite_attacker
from dtjax.evaluate.held_out import FinalTest, row_limit
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.sides import local_sides
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts


def run_evaluate(
    model: Path | None = None,
    *,
    tokens: Tokens | Path | None = None,
    endpoint: str | None = None,
    undefended_endpoint: str | None = None,
    tasks: Tasks | None = None,
    attacks: Attacks | None = None,
    metrics: Sequence[Metric] = (),
    baseline: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    prompting: PromptSettings = PromptSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    sampling: SamplingSettings = SamplingSettings(),
    adaptive: AdaptiveSettings = AdaptiveSettings(),
    serving: EndpointSettings = EndpointSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> EvaluateResult:
    """Measures attacks and usefulness, and writes the verdict to `out`.

    Args:
        model: A Hub id or a folder. An export is compared with itself, switched off. With an
            `endpoint`, the served export's folder, whose weights are not read; or its name there.
        tokens: The defense. Without it or `prompting`, the bare model is measured. With an
            `endpoint`, they only tell the policy, the prompt and the rows that they were made for.
        endpoint: The base URL of an OpenAI-compatible server, to test in place of weights.
        undefended_endpoint: The server to compare with. By default, the undefended answers of
            `baseline`; without that, `endpoint` with its tokens switched off.
        tasks: A file or rows in memory, all of which are tested. By default, built-in test rows.
        attacks: Further attacks: a file, or `Attack` values.
        metrics: Further measures of an answer, reported beside the built-in ones.
        baseline: The run folder of an earlier release's test, to compare the answers with too.
        out: The run folder.
        running: How the model is run and prompted.
        prompting: A defense made of words.
        evaluation: What is tested, and what counts as passing.
        sampling: How answers are drawn.
        adaptive: The goals and budgets of the attacker, under the suite `adaptive`.
        serving: How the servers are asked.
        columns: Which columns of `tasks` hold what.
        devices: Where the work runs.

    Returns:
        What `result.json` holds: the defense's figures, the undefended model's and the verdict.
    """
    attacker = suite_attacker(evaluation, adaptive, sampling.seed, has_weights=endpoint is None)
    return run_test(
        "evaluate",
        model,
        attacker=attacker,
        split=None,
        recorded={"adaptive": adaptive} if attacker else {},
        tokens=tokens,
        endpoint=endpoint,
        undefended_endpoint=undefended_endpoint,
        tasks=tasks,
        attacks=attacks,
        metrics=metrics,
        baseline=baseline,
        out=out,
        running=running,
        prompting=prompting,
        evaluation=evaluation,
        sampling=sampling,
        serving=serving,
        columns=columns,
        devices=devices,
    )


def run_test(
    command: str,
    model: Path | None,
    *,
    attacker: Attacker | None,
    split: str | None,
    recorded: dict[str, Any],
    tokens: Tokens | Path | None,
    endpoint: str | None,
    undefended_endpoint: str | None,
    tasks: Tasks | None,
    attacks: Attacks | None,
    metrics: Sequence[Metric],
    baseline: Path | None,
    out: Path | None,
    running: ModelSettings,
    prompting: PromptSettings,
    evaluation: EvaluateSettings,
    sampling: SamplingSettings,
    serving: EndpointSettings,
    columns: ColumnSettings,
    devices: DeviceSettings,
) -> EvaluateResult:
    """Does the work of `evaluate` and of `attack`.

    Args:
        command: Which of them it is.
        attacker: The adaptive attacker, if there is one.
        split: The split to test. By default, all of a user's rows, or the built-in test rows.
        recorded: The command's further arguments, for the result.

    The other arguments and the result are those of `run_evaluate`.
    """
    check_server_flags(endpoint, undefended_endpoint, serving, running, prompting, devices)
    hosts.join(devices)
    rows = load_tasks(tasks, columns)
    user_attacks = load_attacks(attacks)
    split = split or ("test" if is_builtin(tasks) else None)
    limit = row_limit(evaluation, is_builtin(tasks))
    recorded = recorded | {
        "tokens": tokens,
        "tasks": tasks,
        "attacks": attacks,
        "metrics": metrics,
        "baseline": baseline,
        "prompting": prompting,
        "evaluation": evaluation,
        "sampling": sampling,
        "columns": columns,
    }
    if endpoint is not None:
        # Imported late, because OpenAI's client is slow to import.
        from dtjax.commands.evaluate_served import evaluate_served
        from dtjax.commands.served import open_served

        defense = None if tokens is None else load_tokens(tokens, [model])
        with open_served(
            endpoint,
            rows,
            model=model,
            tokens=defense,
            undefended_endpoint=undefended_endpoint,
            baseline=baseline,
            running=running,
            serving=serving,
            sampling=sampling,
            max_new_tokens=evaluation.max_new_tokens,
        ) as served:
            return evaluate_served(
                served,
                rows_of(served.rows, split, limit),
                defense=defense,
                user_attacks=user_attacks,
                metrics=metrics,
                baseline=baseline,
                out=out,
                prompting=prompting,
                evaluation=evaluation,
                recorded=recorded,
                command=command,
                attacker=attacker,
            )
    if model is None:
        raise DtjaxError(f"{command} needs --model or --endpoint; see `dtjax {command} --help`")

    checkpoint = open_model(model)
    defense = load_matching_tokens(tokens, checkpoint, prompting.bos_first)
    running, rows = apply_policy(running, rows, defense, checkpoint)
    rows = rows_of(rows, split, limit)
    target = target_for(defense, checkpoint, running, devices)
    has_tokens = defense is not None or target.builder.is_export
    if not has_tokens:  # then nothing needs the prompt rearranged
        target = dataclasses.replace(target, builder=target.baseline)
    sides = local_sides(target, evaluation, sampling)
    test = FinalTest(sides, rows, evaluation, defense, user_attacks, metrics, baseline, attacker)
    has_defense = has_tokens or prompting.defense != "none"
    values = defense.values if defense else None

    with open_run(out, command, checkpoint) as folder:
        with folder.stage("test"):
            defended = None
            if has_defense:
                defended = test.evaluator.measure("Defended", values, prompting.defense)
            attacked = test.attack(
                folder.stages, values, prompting.defense, has_defense=has_defense
            )
            warnings = caveats.about_defense(defense, user_attacks)
            conclusion = test.conclude(defended, warnings, must_halve=False, attacked=attacked)

        result = EvaluateResult(
            **folder.describe(
                **recorded,
                tokens_digest=defense and defense.digest,
                running=target.settings,
                **target.prompts,
                devices=devices,
            ),
            **vars(conclusion.final) | conclusion.fields,
            undefended=conclusion.undefended if has_defense else None,
        )
        measurements = conclusion.untouched | conclusion.defended
        finish_run(folder, result, measurements=measurements, files=conclusion.files)
    return result
