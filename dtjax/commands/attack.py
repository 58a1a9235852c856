"""`dtjax attack`: a test in which an adaptive attacker takes the place of the suite."""

from collections.abc import Sequence

from dtjax.attacks.files import Attacks
from dtjax.base import progress
from dtjax.base.results import EvaluateResult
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
from dtjax.data.splits import Tasks
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.metrics import Metric
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.testing import open_test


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
    with open_test(Arguments.of("attack", locals())) as job, job.open_run() as folder:
        plan = job.plan(folder.stages)
        progress.note(plan.text)
        conclusion = job.run(folder)
        return job.finish(folder, plan, conclusion)
