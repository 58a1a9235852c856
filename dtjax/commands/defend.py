"""`dtjax defend`: align, validate, adapt if needed, then test once."""

from dtjax.align.nearest_tokens import nearest_tokens
from dtjax.align.transfer import Transfer
from dtjax.attacks.files import load_attacks
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import DefendResult
from dtjax.base.settings import (
    DEFAULT_MODEL,
    AdaptSettings,
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ModelSettings,
    TransferSettings,
)
from dtjax.base.storage import Path
from dtjax.checkpoint.target import open_model, open_target
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands.adaptation import Adaptation
from dtjax.commands.finish import finish_run
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate import probes, verdict
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.caveats import find_caveats, row_limit
from dtjax.evaluate.evaluator import Evaluator
from dtjax.runs.cache import shared_cache
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.tokens.loading import load_tokens
from dtjax.tokens.value import Tokens


def run_defend(
    model: Path = DEFAULT_MODEL,
    *,
    tokens: Tokens | Path | None = None,
    source: Path | None = None,
    native_tokens: Tokens | Path | None = None,
    tasks: Path | None = None,
    attacks: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    transfer: TransferSettings = TransferSettings(),
    training: AdaptSettings = AdaptSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> DefendResult:
    """Gives `model` defensive tokens and a verdict on held-out rows, both written to `out`."""
    hosts.join(devices)
    rows = load_tasks(tasks, columns)
    test_rows = rows_of(rows, "test", row_limit(evaluation, tasks))
    given = None if tokens is None else load_tokens(tokens, [source or model])
    own = load_attacks(attacks)
    checkpoint = open_model(model)
    native = load_matching_tokens(native_tokens, checkpoint)
    given = given or nearest_tokens(
        checkpoint,
        open_model(source) if source else None,
        len(native.values) if native else None,
    )
    if source and not given:
        raise DtjaxError("--source names a model but there are no tokens to move; add --tokens")
    move = Transfer(given, source, checkpoint, transfer, native, devices) if given else None
    count = len(given.values) if given else training.num_tokens
    if training.num_tokens not in (count, AdaptSettings().num_tokens):
        progress.warn(f"--num_tokens applies only to a random start, and these are {count} tokens")
    target = open_target(checkpoint, running, move.layout if move else "", count, devices)
    adaptation = Adaptation(target, rows, training, evaluation)
    tester = Evaluator(
        Answerer(target.model, target.builder, evaluation.max_new_tokens, shared_cache()),
        test_rows,
        "test",
        probes.choose_attacks(evaluation.suite, test_rows, own),
    )
    caveats = find_caveats(given, test_rows, evaluation, own)

    with open_run(out, "defend", checkpoint) as folder:
        moved, alignment = None, None
        if move:
            with folder.stage("transfer"):
                moved, alignment = move.run(folder.stages)
        (adapted,) = adaptation.run(folder, moved, stop_when_halved=True)
        with folder.stage("test"):
            measured = {"undefended": tester.undefended}
            if moved:
                measured["transferred"] = tester.measure("Transferred", moved.values)
            trained = adapted.member.training.chosen_step > 0 or not moved
            measured["defended"] = (
                tester.measure("Adapted", adapted.tokens.values)
                if trained
                else measured["transferred"]
            )
        figures = {name: measurement.evaluation for name, measurement in measured.items()}
        passed, words = verdict.judge(
            figures["defended"],
            figures["undefended"],
            evaluation,
            [*caveats, *verdict.contamination(adapted.tokens.contaminated)],
            must_halve=True,
        )
        result = DefendResult(
            **folder.describe(
                tokens=tokens,
                source=source,
                native_tokens=native_tokens,
                tasks=tasks,
                attacks=attacks,
                running=target.settings,
                transfer=transfer,
                training=training,
                evaluation=evaluation,
                columns=columns,
                devices=devices,
            ),
            alignment=alignment,
            training=adapted.member.training,
            undefended=figures["undefended"],
            transferred=figures.get("transferred"),
            defended=figures["defended"],
            contaminated=adapted.tokens.contaminated,
            passed=passed,
            verdict=words,
        )
        finish_run(folder, result, adapted.tokens, measured)
    return result
