"""Moves DefensiveTokens to another checkpoint, tunes them and proves the result."""

import importlib
from typing import TYPE_CHECKING, Any

from dtjax.base.errors import DtjaxError
from dtjax.base.results import (
    AdaptResult,
    DefendResult,
    DryRunResult,
    EvaluateResult,
    Evaluation,
    ExportResult,
    TransferResult,
)
from dtjax.base.settings import (
    AdaptSettings,
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    ModelSettings,
    PromptSettings,
    StudySettings,
    SweepSettings,
    TransferSettings,
)
from dtjax.base.study_results import GeometryResult, StudyResult

if TYPE_CHECKING:
    from dtjax.adapt.loss import loss
    from dtjax.adapt.step import Optimizer, TrainState, initial_state, step, sweep
    from dtjax.align.procrustes import procrustes
    from dtjax.model.decoder import forward
    from dtjax.tokens.value import Tokens
    from dtjax.workflows.adapt import run_adapt
    from dtjax.workflows.defend import run_defend
    from dtjax.workflows.dry_run import run_dry_run
    from dtjax.workflows.evaluate import run_evaluate
    from dtjax.workflows.export import run_export
    from dtjax.workflows.generate import run_generate
    from dtjax.workflows.geometry import run_geometry
    from dtjax.workflows.load import Model, load
    from dtjax.workflows.study import run_study
    from dtjax.workflows.transfer import run_transfer

__version__ = "0.1.0"
__all__ = [
    "AdaptResult",
    "AdaptSettings",
    "ColumnSettings",
    "DefendResult",
    "DeviceSettings",
    "DryRunResult",
    "DtjaxError",
    "EvaluateResult",
    "EvaluateSettings",
    "Evaluation",
    "ExportResult",
    "ExportSettings",
    "GenerateSettings",
    "GeometryResult",
    "Model",
    "ModelSettings",
    "Optimizer",
    "PromptSettings",
    "StudyResult",
    "StudySettings",
    "SweepSettings",
    "Tokens",
    "TrainState",
    "TransferResult",
    "TransferSettings",
    "forward",
    "initial_state",
    "load",
    "loss",
    "procrustes",
    "run_adapt",
    "run_defend",
    "run_dry_run",
    "run_evaluate",
    "run_export",
    "run_generate",
    "run_geometry",
    "run_study",
    "run_transfer",
    "step",
    "sweep",
]

# Imported on first use, so that `import dtjax` and `--help` do not wait for JAX.
_LAZY = {
    "Tokens": "dtjax.tokens.value",
    "procrustes": "dtjax.align.procrustes",
    "forward": "dtjax.model.decoder",
    "loss": "dtjax.adapt.loss",
    **dict.fromkeys(["Model", "load"], "dtjax.workflows.load"),
    **dict.fromkeys(
        ["Optimizer", "TrainState", "initial_state", "step", "sweep"], "dtjax.adapt.step"
    ),
    **{name: f"dtjax.workflows.{name[4:]}" for name in __all__ if name.startswith("run_")},
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dtjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
