"""`dtjax attack`: a test in which an adaptive attacker takes the place of the suite."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.aims import OWN_GOALS
from dtjax.attacks.files import Attacks, read_exploits
from dtjax.attacks.suites import ADAPTIVE
from dtjax.base.errors import DtjaxError
from dtjax.base.results import GCG, EvaluateResult
from dtjax.base.settings import (
    AdaptiveSettings,
    AttackSettings,
    ColumnSettings,
    DeviceSettings,
    EndpointSettings,
    EvaluateSettings,
    ModelSettings,
    PromptSettings,
    SamplingSettings,
)
from dtjax.base.storage import Path
from dtjax.chat.conversation import TEST
from dtjax.commands.evaluate import run_test
from dtjax.data.splits import Tasks
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.attacker import NEEDS_WEIGHTS, Attacker
from dtjax.evaluate.metrics import Metric


def run_attack(
    model: Path | None = None,
    *,
    tokens: Tokens | Path | None = None,
    endpoint: str | None = None,
    undefended_endpoint: str | None = None,
    tasks: Tasks | None = None,
    attacks: Attacks | None = None,
    warm_start: Path | None = None,
    metrics: Sequence[Metric] = (),
    out: Path | None = None,
    attack: AttackSettings = AttackSettings(),
    adaptive: AdaptiveSettings = AdaptiveSettings(),
    running: ModelSettings = ModelSettings(),
    prompting: PromptSettings = PromptSettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    sampling: SamplingSettings = SamplingSettings(),
    serving: EndpointSettings = EndpointSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> EvaluateResult:
    """Attacks each row of the undefended and the defended model, up to a budget.

    It writes the attacks that it found, and a verdict, to `out`. The same call again resumes.

    Args:
        attacks: Attacks whose goals to pursue, as a file or `Attack` values. Unless `adaptive`
            names goals, these are the only ones.
        warm_start: An earlier run's folder or `attacks.csv`, whose attacks are tried first.
        attack: The method, its budget and the split.
        adaptive: The goals, and GCG's sizes.
        sampling: How answers are drawn. Its seed is also the attacker's.

    The other arguments are those of `run_evaluate`, but `evaluation.suite` is not read.

    Returns:
        What `result.json` holds. `adaptive` has each goal's rates and budgets.
    """
    if attack.method == GCG and endpoint is not None:
        raise DtjaxError(NEEDS_WEIGHTS)
    if attacks is not None and not adaptive.goals:
        adaptive = dataclasses.replace(adaptive, goals=(OWN_GOALS,))
    default_budget = adaptive.gcg_budget if attack.method == GCG else adaptive.search_budget
    budget = attack.budget or default_budget
    attack = dataclasses.replace(attack, budget=budget)
    earlier = [] if warm_start is None else read_exploits(warm_start)
    attacker = Attacker(
        {attack.method: budget},
        adaptive,
        sampling.seed,
        attack.split or TEST,
        earlier,
        is_alone=True,
    )
    return run_test(
        "attack",
        model,
        attacker=attacker,
        split=attack.split,
        recorded={"attack": attack, "adaptive": adaptive, "warm_start": warm_start},
        tokens=tokens,
        endpoint=endpoint,
        undefended_endpoint=undefended_endpoint,
        tasks=tasks,
        attacks=attacks,
        metrics=metrics,
        baseline=None,
        out=out,
        running=running,
        prompting=prompting,
        evaluation=dataclasses.replace(evaluation, suite=ADAPTIVE),
        sampling=sampling,
        serving=serving,
        columns=columns,
        devices=devices,
    )
