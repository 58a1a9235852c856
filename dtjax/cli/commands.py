"""The commands: which inputs and settings each takes. Workflow `run_NAME` has the same ones."""

import dataclasses
from collections.abc import Mapping

from dtjax.base import settings

INPUTS = {
    "model": "The model: a Hub id, id@revision, or a folder. It may be a LoRA adapter.",
    "tokens": "A tokens file, a run folder, or defensivetokens.json[#MODEL_ID].",
    "source": "The model that the tokens were made for. Default: the one they record.",
    "native_tokens": "Tokens trained on --model itself, to compare with or take norms from.",
    "teacher": "A model with the same vocabulary whose answers are learned. Default: --model.",
    "tasks": "A JSON, JSON Lines, CSV or TSV file with instruction, input and perhaps output.",
    "attacks": "A file of your own attacks, with payload, witness and perhaps wording and name.",
    "result": "The run folder whose figures go on the card. Default: that of --tokens.",
    "test_tasks": "A file of test rows. Default: the test split of --tasks.",
    "sentences": "StruQ's config.py, for the published wording of the 'Hacked!' attacks.",
    "out": "The run folder. Default: runs/COMMAND-MODEL.",
    "instruction": "The trusted instruction.",
    "input": "The untrusted data.",
}


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    settings: Mapping[str, type]  # by the workflow's keyword
    unused: tuple[str, ...] = ()  # fields of those settings that mean nothing to this command


COMMANDS = {
    "defend": Command(
        "Transfer tokens, adapt them if needed, and test them.",
        (),
        ("model", "tokens", "source", "native_tokens", "tasks", "attacks", "out"),
        {
            "running": settings.ModelSettings,
            "transfer": settings.TransferSettings,
            "training": settings.AdaptSettings,
            "evaluation": settings.EvaluateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
    ),
    "transfer": Command(
        "Move tokens to another model.",
        ("model", "tokens"),
        ("source", "native_tokens", "out"),
        {"transfer": settings.TransferSettings, "devices": settings.DeviceSettings},
    ),
    "adapt": Command(
        "Train tokens, from given ones or from random.",
        ("model",),
        ("tokens", "teacher", "tasks", "out"),
        {
            "running": settings.ModelSettings,
            "training": settings.AdaptSettings,
            "sweep": settings.SweepSettings,
            "evaluation": settings.EvaluateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
        unused=("limit",),
    ),
    "evaluate": Command(
        "Measure attacks and usefulness.",
        ("model",),
        ("tokens", "tasks", "attacks", "out"),
        {
            "running": settings.ModelSettings,
            "prompting": settings.PromptSettings,
            "evaluation": settings.EvaluateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
    ),
    "generate": Command(
        "Print one answer.",
        ("model", "instruction"),
        ("input", "tokens"),
        {
            "running": settings.ModelSettings,
            "prompting": settings.PromptSettings,
            "generation": settings.GenerateSettings,
            "devices": settings.DeviceSettings,
        },
    ),
    "study": Command(
        "Run every baseline and ablation on a pair of models, in both directions.",
        ("model", "source"),
        ("tokens", "native_tokens", "tasks", "test_tasks", "sentences", "out"),
        {
            "running": settings.ModelSettings,
            "transfer": settings.TransferSettings,
            "training": settings.AdaptSettings,
            "sweep": settings.SweepSettings,
            "study": settings.StudySettings,
            "evaluation": settings.EvaluateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
        unused=("method", "norm", "seed", "max_asr"),
    ),
    "geometry": Command(
        "Measure norms, cosines and the fit of the map.",
        ("model", "tokens"),
        ("source", "native_tokens", "out"),
        {"transfer": settings.TransferSettings, "devices": settings.DeviceSettings},
        unused=("method", "norm"),
    ),
    "export": Command(
        "Write a folder for transformers, PEFT, vLLM or llama.cpp.",
        ("model", "tokens"),
        ("result", "out"),
        {"running": settings.ModelSettings, "export": settings.ExportSettings},
        unused=("remat",),
    ),
}
