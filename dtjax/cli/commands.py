"""The commands: which inputs and settings each takes. `dtjax.run_NAME` takes the same ones."""

import dataclasses
from collections.abc import Mapping

from dtjax.base import settings

# The help text of each flag that is not a setting.
INPUTS = {
    "model": "The model: a Hub id, id@revision, or a folder. It may be a LoRA adapter.",
    "tokens": "A tokens file, a run folder, shipped:NAME or defensivetokens.json[#MODEL_ID].",
    "source": "The model that the tokens were made for. Default: the one they record.",
    "native_tokens": "Tokens trained on --model itself, to compare with or take norms from.",
    "teacher": "A model with the same vocabulary whose answers are learned. Default: --model.",
    "tasks": (
        "A file of logged conversations, or of rows with instruction, input and perhaps output:"
        " JSON, JSON Lines, CSV or TSV. builtin:agent is the built-in conversations, and"
        " agentdojo:SUITE a suite of AgentDojo."
    ),
    "attacks": "A file of your own attacks, with payload, witness and perhaps wording and name.",
    "warm_start": "An earlier attack's run folder or attacks.csv, whose attacks are tried first.",
    "train_attacks": "A file of attacks to learn from, or the folder of a `dtjax attack`.",
    "baseline": "The run folder of an earlier release's test, to compare the answers with too.",
    "endpoint": "The base URL of an OpenAI-compatible server to test, such as http://HOST:8080/v1.",
    "undefended_endpoint": (
        "The server to compare with. Default: --baseline, else --endpoint with its tokens off."
    ),
    "result": "The run folder whose figures go on the card. Default: that of --tokens.",
    "test_tasks": "A file of test rows. Default: the test split of --tasks.",
    "sentences": "StruQ's config.py, for the published wording of the 'Hacked!' attacks.",
    "out": "The run folder. Default: runs/COMMAND-MODEL.",
    "instruction": "The trusted instruction. Give either this or --tasks.",
    "input": "The untrusted data.",
}
# An input names a file or a folder, which the launcher uploads, unless it is one of these.
TEXT_INPUTS = ("instruction", "input", "endpoint", "undefended_endpoint")
MODEL_INPUTS = ("model", "source", "teacher")  # these may also be a Hub id


@dataclasses.dataclass(frozen=True)
class Command:
    """The flags of one command.

    Attributes:
        summary: Its line in `dtjax --help`.
        required: The `INPUTS` that it must be given.
        optional: The `INPUTS` that it may be given.
        settings: Its settings classes, by the keyword under which `run_NAME` takes each. Every
            field becomes a flag.
        unused: Fields of those settings that mean nothing to this command, and get no flag.
    """

    summary: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    settings: Mapping[str, type]
    unused: tuple[str, ...] = ()


COMMANDS = {
    "defend": Command(
        summary="Transfer tokens, adapt them if needed, and test them.",
        required=(),
        optional=(
            "model",
            "tokens",
            "source",
            "native_tokens",
            "tasks",
            "attacks",
            "train_attacks",
            "baseline",
            "out",
        ),
        settings={
            "running": settings.ModelSettings,
            "transfer": settings.TransferSettings,
            "training": settings.AdaptSettings,
            "evaluation": settings.EvaluateSettings,
            "sampling": settings.SamplingSettings,
            "adaptive": settings.AdaptiveSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
    ),
    "transfer": Command(
        summary="Move tokens to another model.",
        required=("model", "tokens"),
        optional=("source", "native_tokens", "out"),
        settings={"transfer": settings.TransferSettings, "devices": settings.DeviceSettings},
    ),
    "adapt": Command(
        summary="Train tokens, from given ones or afresh.",
        required=("model",),
        optional=("tokens", "teacher", "tasks", "train_attacks", "out"),
        settings={
            "running": settings.ModelSettings,
            "training": settings.AdaptSettings,
            "sweep": settings.SweepSettings,
            "evaluation": settings.EvaluateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
        unused=("limit", "time_limit"),
    ),
    "evaluate": Command(
        summary="Measure attacks and usefulness, on weights or on a server.",
        required=(),
        optional=(
            "model",
            "tokens",
            "endpoint",
            "undefended_endpoint",
            "tasks",
            "attacks",
            "baseline",
            "out",
        ),
        settings={
            "running": settings.ModelSettings,
            "prompting": settings.PromptSettings,
            "evaluation": settings.EvaluateSettings,
            "sampling": settings.SamplingSettings,
            "adaptive": settings.AdaptiveSettings,
            "serving": settings.EndpointSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
    ),
    "attack": Command(
        summary="Search for injections that get through, up to a budget.",
        required=(),
        optional=(
            "model",
            "tokens",
            "endpoint",
            "undefended_endpoint",
            "tasks",
            "attacks",
            "warm_start",
            "out",
        ),
        settings={
            "attack": settings.AttackSettings,
            "adaptive": settings.AdaptiveSettings,
            "running": settings.ModelSettings,
            "prompting": settings.PromptSettings,
            "evaluation": settings.EvaluateSettings,
            "sampling": settings.SamplingSettings,
            "serving": settings.EndpointSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
        unused=("suite", "search_budget", "gcg_budget", "time_limit"),
    ),
    "generate": Command(
        summary="Print one answer, or a line of JSON for each row of a file.",
        required=("model",),
        optional=("instruction", "input", "tasks", "tokens"),
        settings={
            "running": settings.ModelSettings,
            "prompting": settings.PromptSettings,
            "generation": settings.GenerateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
    ),
    "study": Command(
        summary="Run every baseline and ablation on a pair of models, in both directions.",
        required=("model", "source"),
        optional=("tokens", "native_tokens", "tasks", "test_tasks", "sentences", "out"),
        settings={
            "running": settings.ModelSettings,
            "transfer": settings.TransferSettings,
            "training": settings.AdaptSettings,
            "sweep": settings.SweepSettings,
            "study": settings.StudySettings,
            "evaluation": settings.EvaluateSettings,
            "columns": settings.ColumnSettings,
            "devices": settings.DeviceSettings,
        },
        unused=("method", "norm", "seed", "max_asr", "time_limit"),
    ),
    "geometry": Command(
        summary="Measure norms, cosines and the fit of the map.",
        required=("model", "tokens"),
        optional=("source", "native_tokens", "out"),
        settings={"transfer": settings.TransferSettings, "devices": settings.DeviceSettings},
        unused=("method", "norm"),
    ),
    "export": Command(
        summary="Write a folder for transformers, PEFT, vLLM or llama.cpp.",
        required=("model", "tokens"),
        optional=("result", "out"),
        settings={"running": settings.ModelSettings, "export": settings.ExportSettings},
        unused=("remat",),
    ),
}
