"""Moves DefensiveTokens to another checkpoint, tunes them and proves the result."""

import importlib
from typing import TYPE_CHECKING, Any

from dtjax.base.errors import DtjaxError
from dtjax.base.results import AdaptResult, DefendResult, EvaluateResult, Evaluation, TransferResult
from dtjax.base.settings import (
    AdaptSettings,
    EvaluateSettings,
    GenerateSettings,
    ModelSettings,
    PromptSettings,
    StudySettings,
    SweepSettings,
    TransferSettings,
)
from dtjax.base.study_results import GeometryResult, StudyResult

if TYPE_CHECKING:
    from dtjax.align.procrustes import procrustes
    from dtjax.tokens.value import Tokens
    from dtjax.workflows.adapt import run_adapt
    from dtjax.workflows.defend import run_defend
    from dtjax.workflows.evaluate import run_evaluate
    from dtjax.workflows.generate import run_generate
    from dtjax.workflows.geometry import run_geometry
    from dtjax.workflows.study import run_study
    from dtjax.workflows.transfer import run_transfer

__version__ = "0.1.0"
__all__ = [
    "AdaptResult",
    "AdaptSettings",
    "DefendResult",
    "DtjaxError",
    "EvaluateResult",
    "EvaluateSettings",
    "Evaluation",
    "GenerateSettings",
    "GeometryResult",
    "ModelSettings",
    "PromptSettings",
    "StudyResult",
    "StudySettings",
    "SweepSettings",
    "Tokens",
    "TransferResult",
    "TransferSettings",
    "procrustes",
    "run_adapt",
    "run_defend",
    "run_evaluate",
    "run_generate",
    "run_geometry",
    "run_study",
    "run_transfer",
]

# Imported on first use, so that `import dtjax` and `--help` do not wait for JAX.
_LAZY = {
    "Tokens": "dtjax.tokens.value",
    "procrustes": "dtjax.align.procrustes",
    **{name: f"dtjax.workflows.{name[4:]}" for name in __all__ if name.startswith("run_")},
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dtjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
