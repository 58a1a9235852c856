"""`dtjax evaluate --endpoint`: the same test, of a model behind a chat server."""

from collections.abc import Sequence
from typing import Any

from dtjax.attacks.attack import Attack
from dtjax.base.results import EvaluateResult
from dtjax.base.settings import EvaluateSettings, PromptSettings
from dtjax.base.storage import Path
from dtjax.chat.sample import Sample
from dtjax.commands.finish import finish_run
from dtjax.commands.served import ServedTarget
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import caveats, served_caveats
from dtjax.evaluate.attacker import Attacker
from dtjax.evaluate.held_out import FinalTest
from dtjax.evaluate.metrics import Metric


def evaluate_served(
    target: ServedTarget,
    rows: Sequence[Sample],
    *,
    defense: Tokens | None,
    user_attacks: Sequence[Attack],
    metrics: Sequence[Metric],
    baseline: Path | None,
    out: Path | None,
    prompting: PromptSettings,
    evaluation: EvaluateSettings,
    recorded: dict[str, Any],
    command: str,
    attacker: Attacker | None,
) -> EvaluateResult:
    """Checks the server's ids, tests it on `rows`, and writes the verdict to `out`.

    `recorded` has the command's arguments, for the result. The rest are those of `run_test`.
    """
    test = FinalTest(
        target.sides, rows, evaluation, defense, user_attacks, metrics, baseline, attacker
    )
    evaluator = test.evaluator
    probes = [probe for row in evaluator.tasks for probe in evaluator.probes_of(row)]
    checked, warnings = target.check_ids(probes)

    with target.open_run(out, command) as folder:
        with folder.stage("test"):
            defended = evaluator.measure("Defended", None, prompting.defense)
            attacked = test.attack(folder.stages, None, prompting.defense)
            warnings += caveats.about_defense(defense, user_attacks)
            warnings += served_caveats.about_reuse(target.defended.journal.reused)
            conclusion = test.conclude(defended, warnings, must_halve=False, attacked=attacked)

        result = EvaluateResult(
            **folder.describe(**recorded, **target.settings),
            **vars(conclusion.final) | conclusion.fields,
            undefended=conclusion.undefended,
            checked_prompts=checked,
        )
        measurements = conclusion.untouched | conclusion.defended
        finish_run(folder, result, measurements=measurements, files=conclusion.files)
    return result
