"""Moves DefensiveTokens to another checkpoint, tunes them and proves the result."""

from etils import epy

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

# Imported on first use, so that `import dtjax` and `--help` do not wait for JAX.
with epy.lazy_api_imports(globals()):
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
