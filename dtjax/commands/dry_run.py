"""`--dry_run`: whether a command fits in memory, what it would test, and how long that takes."""

import dataclasses
from typing import Any

from dtjax.base.results import DryRunResult
from dtjax.base.settings import DEFAULT_MODEL, StudySettings
from dtjax.base.storage import Path
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.defending import DefendJob
from dtjax.jobs.memory import check_memory, has_weights, no_memory_needed
from dtjax.jobs.testing import open_test


def run_dry_run(
    model: Path | None = None,
    *,
    command: str = "defend",
    topology: str | None = None,
    study: StudySettings = StudySettings(),
    **keywords: Any,
) -> DryRunResult:
    """Compiles a command's largest programs, and plans its test. No run folder is written.

    The plan needs a short timing, and so the weights. There is none for a `topology`, a model that
    does not fit, or a folder that has only a config.

    Args:
        model: The model's folder or Hub id.
        command: The command to check, such as "defend" or "evaluate".
        topology: A TPU slice to compile for, such as "v5litepod-8", in place of these devices.
        study: The starts that a study trains from.
        **keywords: The command's other arguments.

    Returns:
        The memory that each program needs on one device, whether all of them fit, and the plan.
    """
    if keywords.get("endpoint"):
        with open_test(Arguments.of(command, {"model": model} | keywords)) as served:
            return no_memory_needed(served.model.name, served.plan(None))
    model = model or DEFAULT_MODEL
    arguments = Arguments.of_known(command, {"model": model} | keywords)
    result = check_memory(model, arguments, study, topology)
    if topology or not result.passed or not has_weights(model):
        return result
    if command == "defend":
        return dataclasses.replace(result, plan=DefendJob(model, arguments).plan(None))
    if command in ("evaluate", "attack"):
        with open_test(arguments) as job:
            return dataclasses.replace(result, plan=job.plan(None))
    return result
