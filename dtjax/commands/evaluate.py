"""`dtjax evaluate`: attacks and usefulness, for tokens, a prompting baseline or the bare model."""

from collections.abc import Sequence

from dtjax.attacks.files import Attacks
from dtjax.base import progress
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
from dtjax.data.splits import Tasks
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.metrics import Metric
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.testing import open_test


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
    with open_test(Arguments.of("evaluate", locals())) as job, job.open_run() as folder:
        plan = job.plan(folder.stages)
        progress.note(plan.text)
        conclusion = job.run(folder)
        return job.finish(folder, plan, conclusion)
