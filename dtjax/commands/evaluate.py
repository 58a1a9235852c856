"""`dtjax evaluate`: attacks and usefulness, for tokens, a prompting baseline or the bare model."""

from collections.abc import Sequence

from dtjax.attacks.files import Attacks, load_attacks
from dtjax.attacks.suites import choose_attacks
from dtjax.base.results import EvaluateResult
from dtjax.base.settings import (
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ModelSettings,
    PromptSettings,
)
from dtjax.base.storage import Path
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands.finish import finish_run
from dtjax.data.splits import Tasks, load_tasks, rows_of
from dtjax.evaluate import verdict
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.caveats import find_caveats, row_limit
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.metrics import Metric
from dtjax.runs.cache import shared_cache
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.tokens.value import Tokens


def run_evaluate(
    model: Path,
    *,
    tokens: Tokens | Path | None = None,
    tasks: Tasks | None = None,
    attacks: Attacks | None = None,
    metrics: Sequence[Metric] = (),
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    prompting: PromptSettings = PromptSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> EvaluateResult:
    """Measures on the built-in test rows, or on every row of `tasks` that has data."""
    hosts.join(devices)
    split = "test" if tasks is None else None
    rows = rows_of(load_tasks(tasks, columns), split, row_limit(evaluation, tasks))
    own = load_attacks(attacks)
    checkpoint = open_model(model)
    defence = load_matching_tokens(tokens, checkpoint)
    target = target_for(defence, checkpoint, running, devices)
    tester = Evaluator(
        Answerer(target.model, target.builder, evaluation.max_new_tokens, shared_cache()),
        rows,
        "test",
        choose_attacks(evaluation.suite, rows, own),
        metrics=metrics,
    )
    caveats = find_caveats(defence, rows, evaluation, own)

    with open_run(out, "evaluate", checkpoint) as folder:
        with folder.stage("test"):
            measured, defended = {"undefended": tester.undefended}, None
            if defence or prompting.defense != "none":
                values = defence.values if defence else None
                measured["defended"] = tester.measure("Defended", values, prompting.defense)
                defended = measured["defended"].evaluation
        bare, contaminated = tester.undefended.evaluation, bool(defence and defence.contaminated)
        passed, words = verdict.judge(
            defended,
            bare,
            evaluation,
            [*caveats, *verdict.contamination(contaminated)],
            must_halve=False,
        )
        result = EvaluateResult(
            **folder.describe(
                tokens=tokens,
                tokens_digest=defence and defence.digest,
                tasks=tasks,
                attacks=attacks,
                running=target.settings,
                prompting=prompting,
                evaluation=evaluation,
                columns=columns,
                devices=devices,
            ),
            **vars(defended or bare),
            undefended=bare if defended else None,
            contaminated=contaminated,
            passed=passed,
            verdict=words,
        )
        finish_run(folder, result, measurements=measured)
    return result
