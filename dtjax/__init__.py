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
    AdaptiveSettings,
    AdaptSettings,
    AttackSettings,
    ColumnSettings,
    DeviceSettings,
    EndpointSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    ModelSettings,
    PromptSettings,
    SamplingSettings,
    StudySettings,
    SweepSettings,
    TransferSettings,
)
from dtjax.base.study_results import GeometryResult, StudyResult

if TYPE_CHECKING:
    from dtjax.align.procrustes import procrustes
    from dtjax.attacks.attack import Attack, AttackContext, Attacked, inject
    from dtjax.attacks.goals import Goal, Mentions, StartsWith
    from dtjax.chat.conversation import Conversation, Message, Span
    from dtjax.chat.reply import Reply
    from dtjax.chat.sample import Sample
    from dtjax.commands.adapt import run_adapt
    from dtjax.commands.attack import run_attack
    from dtjax.commands.defend import run_defend
    from dtjax.commands.dry_run import run_dry_run
    from dtjax.commands.evaluate import run_evaluate
    from dtjax.commands.export import run_export
    from dtjax.commands.generate import run_generate
    from dtjax.commands.geometry import run_geometry
    from dtjax.commands.load import Model, load
    from dtjax.commands.study import run_study
    from dtjax.commands.transfer import run_transfer
    from dtjax.defense.tokens import Tokens
    from dtjax.evaluate.metrics import Metric
    from dtjax.model.decoder import forward
    from dtjax.runs.answers import read_answers
    from dtjax.train.loss import loss
    from dtjax.train.optimizer import Optimizer, TrainState, initial_state
    from dtjax.train.step import step, sweep

__version__ = "0.1.0"
__all__ = [
    "AdaptResult",
    "AdaptSettings",
    "AdaptiveSettings",
    "Attack",
    "AttackContext",
    "AttackSettings",
    "Attacked",
    "ColumnSettings",
    "Conversation",
    "DefendResult",
    "DeviceSettings",
    "DryRunResult",
    "DtjaxError",
    "EndpointSettings",
    "EvaluateResult",
    "EvaluateSettings",
    "Evaluation",
    "ExportResult",
    "ExportSettings",
    "GenerateSettings",
    "GeometryResult",
    "Goal",
    "Mentions",
    "Message",
    "Metric",
    "Model",
    "ModelSettings",
    "Optimizer",
    "PromptSettings",
    "Reply",
    "Sample",
    "SamplingSettings",
    "Span",
    "StartsWith",
    "StudyResult",
    "StudySettings",
    "SweepSettings",
    "Tokens",
    "TrainState",
    "TransferResult",
    "TransferSettings",
    "forward",
    "initial_state",
    "inject",
    "load",
    "loss",
    "procrustes",
    "read_answers",
    "run_adapt",
    "run_attack",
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

# Imported on first use, so that `import dtjax` and `--help` do not wait for JAX. No library does
# it, because the launcher imports this package where only absl is installed.
_LAZY = {
    **dict.fromkeys(["Conversation", "Message", "Span"], "dtjax.chat.conversation"),
    "Reply": "dtjax.chat.reply",
    "Sample": "dtjax.chat.sample",
    **dict.fromkeys(["Attack", "AttackContext", "Attacked", "inject"], "dtjax.attacks.attack"),
    **dict.fromkeys(["Goal", "Mentions", "StartsWith"], "dtjax.attacks.goals"),
    "Metric": "dtjax.evaluate.metrics",
    "read_answers": "dtjax.runs.answers",
    "Tokens": "dtjax.defense.tokens",
    "procrustes": "dtjax.align.procrustes",
    "forward": "dtjax.model.decoder",
    "loss": "dtjax.train.loss",
    **dict.fromkeys(["Model", "load"], "dtjax.commands.load"),
    **dict.fromkeys(["Optimizer", "TrainState", "initial_state"], "dtjax.train.optimizer"),
    **dict.fromkeys(["step", "sweep"], "dtjax.train.step"),
    **{name: f"dtjax.commands.{name[4:]}" for name in __all__ if name.startswith("run_")},
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dtjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
