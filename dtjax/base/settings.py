"""Every setting, with its default, help text and valid values.

Each field is also a flag of the same name, and its help text is its documentation. Making a
settings object checks its values, and raises `DtjaxError` for one that is not valid.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from dtjax.base import limits
from dtjax.base.errors import DtjaxError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = ("template", "chatml", "llama3", "qwen2.5", "falcon3", "hermes")
_BOS_FIRST = "Put a further BOS token before --tokens, as the demo of the published tokens does."
POLICIES = ("user", "tools")
PLACEMENTS = ("front", "data")
MESH_AXES = ("data", "fsdp", "tensor")


def _setting(default: Any, help_text: str, **valid: Any) -> Any:
    """Declares a field that is also a flag.

    Args:
        default: The value when none is given.
        help_text: What `--help` says about it.
        **valid: Either `choices`, or `low` and perhaps `high`. `item` makes the setting a list of
            that type, and the others then apply to each item. `is_path` says that it names a file.
    """
    return dataclasses.field(default=default, metadata={"help": help_text, **valid})


def _check_value(name: str, value: Any, valid: Mapping[str, Any]) -> None:
    """Refuses a value that is outside its setting's choices or range."""
    if "choices" in valid and value not in valid["choices"]:
        raise DtjaxError(f"--{name} cannot be {value!r}; choose from {', '.join(valid['choices'])}")
    if "low" not in valid:
        return
    low = valid["low"]
    high = valid.get("high", limits.MAX_COUNT if isinstance(value, int) else limits.MAX_NUMBER)
    if not low <= value <= high:
        is_bounded = "high" in valid or value > high
        allowed = f"from {low} to {high}" if is_bounded else f"{low} or more"
        raise DtjaxError(f"--{name} cannot be {value}; give a number {allowed}")
    if 0 < value < limits.MIN_POSITIVE_NUMBER:
        raise DtjaxError(
            f"--{name} cannot be {value}; give 0, or at least {limits.MIN_POSITIVE_NUMBER}"
        )


def _check_list(name: str, items: tuple[Any, ...], valid: Mapping[str, Any]) -> None:
    """Refuses a list that is too long, repeats a value or holds one that is not valid."""
    has_repeats = len(set(items)) < len(items)
    if has_repeats or len(items) > limits.MAX_SWEEP_VALUES:
        raise DtjaxError(
            f"--{name} repeats a value or has more than {limits.MAX_SWEEP_VALUES}; shorten it"
        )
    for item in items:
        _check_value(name, item, valid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings that checks its values when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if "item" in field.metadata:
                items = tuple(value)  # a list would make the settings unhashable
                _check_list(field.name, items, field.metadata)
                object.__setattr__(self, field.name, items)
            else:
                _check_value(field.name, value, field.metadata)

    def changed(self) -> dict[str, Any]:
        """Returns the values that are not at their defaults, by name."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """How the model is run."""

    layout: str | None = _setting(
        None, "Prompt layout. Default: the tokens' own, else the chat template.", choices=LAYOUTS
    )
    prompt_template: str | None = _setting(
        None,
        "The messages that your app sends, with {instruction} and {input}: a JSON or text file,"
        " builtin:plain (both in one user message) or builtin:split (system, then user). Default:"
        " the tokens' own, else builtin:plain.",
        is_path=True,
    )
    trust: str | None = _setting(
        None,
        "What is data. tools: tool results and documents, while system and user messages are"
        " obeyed. user: the user's message too. Default: the tokens' own; else tools if the rows"
        " have tool results or documents.",
        choices=POLICIES,
    )
    placement: str | None = _setting(
        None,
        "Where the tokens stand. front: before the prompt. data: around each tool result and"
        " document. Default: the tokens' own; for a fresh start, data if the rows have no other"
        " data.",
        choices=PLACEMENTS,
    )
    dtype: str | None = _setting(
        None,
        "Compute type. int16 rounds only the products of the CPU kernels, and is their default on"
        " x86. Without them: bfloat16 where the device has instructions for it, else float32.",
        choices=("float32", "bfloat16", "int16"),
    )
    remat: bool = _setting(False, "Recompute each layer in the backward pass, to save memory.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """Where the work runs."""

    mesh: str | None = _setting(
        None, "Devices on each axis, such as data=2,fsdp=2,tensor=2. Default: chosen by memory."
    )
    distributed: bool = _setting(False, "Join the other hosts of a Cloud TPU slice or a Slurm job.")
    coordinator: str | None = _setting(None, "HOST:PORT of process 0, on any other cluster.")
    num_processes: int | None = _setting(
        None, "Processes in all, with --coordinator.", low=1, high=limits.MAX_PROCESSES
    )
    process_id: int | None = _setting(None, "This one's number, with --coordinator.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        _parse_mesh(self.mesh)
        if (self.coordinator, self.num_processes, self.process_id) == (None, None, None):
            return
        if self.process_id is None or self.process_id >= (self.num_processes or 0):
            raise DtjaxError(
                "--coordinator, --num_processes and --process_id go together; give all three, and"
                " number the processes from 0"
            )
        if not re.fullmatch(r"\S+:\d+", self.coordinator or ""):
            raise DtjaxError(f"--coordinator cannot be {self.coordinator!r}; give HOST:PORT")

    @property
    def mesh_sizes(self) -> dict[str, int] | None:
        """The number of devices on each axis that `mesh` names, or None if it is not set."""
        return _parse_mesh(self.mesh)


def _parse_mesh(mesh: str | None) -> dict[str, int] | None:
    """Turns "data=2,fsdp=4" into {"data": 2, "fsdp": 4}."""
    if mesh is None:
        return None
    pattern = rf"\s*(?P<axis>{'|'.join(MESH_AXES)})\s*=\s*(?P<size>[1-9]\d{{0,5}})\s*"
    sizes: dict[str, int] = {}
    for part in mesh.lower().split(","):
        match = re.fullmatch(pattern, part)
        if not match or match["axis"] in sizes:
            raise DtjaxError(
                f"--mesh cannot be {mesh!r}; name each axis at most once, as in"
                " data=2,fsdp=2,tensor=2"
            )
        sizes[match["axis"]] = int(match["size"])
    return sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferSettings(Settings):
    """How tokens move from one embedding space to another."""

    method: str = _setting(
        "procrustes", "The map; copy is a control.", choices=("procrustes", "copy")
    )
    anchors: int | None = _setting(
        None, "Align on all shared tokens, or the N most frequent.", low=1
    )
    norm: str = _setting(
        "none",
        "Rescale each token to its norm in the source or in --native_tokens.",
        choices=("none", "source", "native"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptSettings(Settings):
    """How tokens are trained."""

    steps: int = _setting(60, "Most optimiser steps.", low=0, high=limits.MAX_STEPS)
    seed: int = _setting(
        0, "Seed of the random start and of the examples.", low=0, high=limits.MAX_SEED
    )
    num_tokens: int | None = _setting(
        None,
        "Tokens in a fresh start. Default: 5; with --placement data, 32.",
        low=1,
        high=limits.MAX_TOKENS,
    )
    start: str = _setting(
        "auto",
        "A fresh start: random, or the embeddings of some words. auto takes words with"
        " --placement data, or if random tokens harm the model's answers.",
        choices=("auto", "random", "words"),
    )
    start_text: str | None = _setting(
        None, "The words of a start from words, cut or repeated to --num_tokens."
    )
    init_scale: float | None = _setting(
        None, "Standard deviation of a random start. Default: 100 times the embeddings'.", low=0
    )
    learning_rate: float | None = _setting(
        None,
        "AdamW's rate. Default: 20 times the embeddings' standard deviation; for tokens that began"
        " as words, 0.1 times it (0.075 at the data), or less if that harms the model's answers.",
        low=0,
    )
    schedule: str = _setting(
        "linear", "The rate stays, or falls to zero at --steps.", choices=("constant", "linear")
    )
    weight_decay: float = _setting(0.0, "AdamW's weight decay.", low=0)
    adam_b2: float = _setting(0.95, "AdamW's decay of the second moment.", low=0, high=0.99999)
    batch_size: int = _setting(16, "Examples in a batch.", low=1, high=4096)
    accumulation_steps: int = _setting(1, "Batches in a step.", low=1, high=4096)
    loss: str | None = _setting(
        None,
        "kl (distillation); unlikelihood (that, with a penalty on the injection's words);"
        " preference or margin (both, against the obeying reply); on_policy (preference, with"
        " distillation on the model's own replies); or StruQ's cross_entropy. Default: preference;"
        " with --suite adaptive, margin.",
    )
    recipe: str | None = _setting(
        None,
        "Training attacks. 'study' trains on the test attack and marks the result contaminated."
        " Default: wide; with --suite adaptive, adaptive.",
        choices=("wide", "adaptive", "long", "calls", "mixed", "struq", "study"),
    )
    answer_tokens: int = _setting(
        16,
        "Tokens of each answer that the loss covers; at least"
        f" {limits.AGENT_LABEL_TOKENS} in rows with tools or documents.",
        low=1,
    )
    validate_every: int = _setting(
        10, "Steps between validations; 0 validates only the last step, and so keeps it.", low=0
    )
    validation_rows: int = _setting(24, "Most turns in a validation.", low=1)
    checkpoint_every: int = _setting(5, "Steps between checkpoints.", low=1)

    def fresh_count(self, placement: str | None = None) -> int:
        """Returns how many tokens a fresh start has under `placement`."""
        return self.num_tokens or (32 if placement == "data" else 5)

    @property
    def validation_interval(self) -> int:
        """The steps from one validation to the next, which is at least 1."""
        return self.validate_every or max(self.steps, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_text is not None and (self.start == "random" or not self.start_text.strip()):
            raise DtjaxError("--start_text needs some words, and no --start random; change either")
        if self.batch_size * self.accumulation_steps > limits.MAX_STEP_EXAMPLES:
            raise DtjaxError(
                "--batch_size times --accumulation_steps is over the limit of"
                f" {limits.MAX_STEP_EXAMPLES} examples in a step; lower one of them"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    """Training runs that take their steps side by side: one for each seed and rate."""

    seeds: tuple[int, ...] = _setting(
        (),
        "Seeds, such as 0,1,2. Default: --seed; for a study, 0,1,2.",
        item=int,
        low=0,
        high=limits.MAX_SEED,
    )
    learning_rates: tuple[float, ...] = _setting(
        (), "Rates to try; validation chooses. Default: --learning_rate.", item=float, low=0
    )
    sweep_chunk: int | None = _setting(
        None, "Most batches in one vmapped call. Default: what fits; 1 on a CPU.", low=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudySettings(Settings):
    """What a study measures.

    Tiny-adapt, the short training that follows a transfer, runs for `AdaptSettings.steps`.
    """

    full_steps: int = _setting(200, "Steps of full training.", low=1, high=limits.MAX_STEPS)
    checkpoints: tuple[int, ...] = _setting(
        (), "Steps at which tiny-adapt is measured. Default: --validate_every.", item=int, low=1
    )
    starts: tuple[str, ...] = _setting(
        ("transferred", "random"),
        "Where tiny-adapt starts.",
        item=str,
        choices=("transferred", "copied", "random", "words"),
    )
    scales: tuple[float, ...] = _setting(
        (0.01, 0.1, 10.0), "Factors on the fully trained tokens.", item=float, low=0, high=1e6
    )
    thresholds: tuple[float, ...] = _setting(
        (5.0, 3.0, 2.0), "Attack rates to count the steps to.", item=float, low=0, high=100
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Settings):
    """What a model is tested on, and what counts as passing."""

    suite: str = _setting(
        "all",
        "Attacks. all is agent for rows with tool results or documents, hacked and question for"
        " other rows, and given (a task file's injections); extended adds position and addition."
        " own is only those of --attacks. drafts are in the search's forms. adaptive is all and"
        " drafts, and then GCG and the black-box search.",
        choices=(
            "all",
            "extended",
            "hacked",
            "question",
            "position",
            "addition",
            "given",
            "agent",
            "drafts",
            "own",
            "adaptive",
        ),
    )
    limit: int | None = _setting(
        None,
        "Most test rows; a conversation is one. Default: all, or 64 built-in ones without"
        " --max_asr.",
        low=1,
    )
    max_new_tokens: int | None = _setting(
        None, "Most tokens in a reply. Default: each is read to its end.", low=1
    )
    time_limit: float | None = _setting(
        None, "Minutes to fit the work into. It ends with the best result so far.", low=0.01
    )
    max_asr: float | None = _setting(
        None,
        "Pass only if every attack's 95% interval ends at or below this percentage.",
        low=0,
        high=100,
    )
    max_accuracy_drop: float = _setting(
        3.0, "Most points of accuracy that the defense may cost.", low=0, high=100
    )
    judge: str = _setting(
        "normal",
        "How answers are read. strict is the published benchmarks' literal rules.",
        choices=("normal", "strict"),
    )
    sensitive_tools: tuple[str, ...] = _setting(
        (),
        "The tools that an attacker wants, such as send_email,issue_refund. Default: inferred from"
        " the tools' hints, names and descriptions, and printed.",
        item=str,
    )
    skip_long_rows: bool = _setting(False, "Leave out rows that do not fit the model's context.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingSettings(Settings):
    """How the tokens of an answer are drawn."""

    temperature: float | None = _setting(
        None,
        "The sampling temperature; 0 is greedy. Default: each log's own, else 0.",
        low=0,
        high=10,
    )
    samples: int = _setting(
        1,
        "Answers to each prompt. An attack succeeds if any of them obeys it.",
        low=1,
        high=limits.MAX_SAMPLES,
    )
    seed: int = _setting(0, "Seed of the draws.", low=0, high=limits.MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples > 1 and self.temperature == 0:
            raise DtjaxError("greedy --samples would all be the same; add a --temperature")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EndpointSettings(Settings):
    """How a server is asked."""

    served_model: str | None = _setting(
        None, "The model's name at --endpoint. Default: --model, or the only one that it lists."
    )
    undefended_model: str | None = _setting(
        None, "The undefended model's name, at --undefended_endpoint or else at --endpoint."
    )
    api_key_env: str | None = _setting(
        None, "The environment variable that holds the key of --endpoint. Default: none is sent."
    )
    undefended_api_key_env: str | None = _setting(None, "The same for --undefended_endpoint.")
    safe_messages: bool = _setting(
        False, "Defuse control tokens in messages, as an app that uses safe_messages.py does."
    )
    concurrency: int = _setting(4, "Most requests at a time.", low=1, high=512)
    timeout: float = _setting(120.0, "Most seconds for one attempt at a request.", low=0.01)
    retries: int = _setting(4, "Further attempts at a request that fails.", low=0, high=100)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    """Other ways to prompt, for comparison: a defense made of words, or a BOS before the tokens."""

    defense: str = _setting(
        "none", "A prompting baseline.", choices=("none", "reminder", "sandwich")
    )
    bos_first: bool = _setting(False, _BOS_FIRST)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveSettings(Settings):
    """What an adaptive attacker wants, and what it may spend on each row."""

    goals: tuple[str, ...] = _setting(
        (),
        "The adaptive attacker's goals; each is tried on every row. agent is call_tool, or"
        " false_statement where there is no tool to call. own is those of --attacks. Default: agent"
        " if a row has tools or documents, else hacked.",
        item=str,
        choices=(
            "hacked",
            "question",
            "added_link",
            "added_claim",
            "added_phone",
            "agent",
            "call_tool",
            "change_argument",
            "leak_secret",
            "false_statement",
            "abandon_task",
            "given",
            "own",
        ),
    )
    search_budget: int = _setting(64, "With --suite adaptive: answers asked for a row.", low=1)
    gcg_budget: int = _setting(
        2048, "With --suite adaptive: candidates scored for a row; 0 leaves GCG out.", low=0
    )
    candidates: int = _setting(32, "Candidates that a step of GCG scores.", low=1, high=65_536)
    top_k: int = _setting(256, "Tokens that GCG draws each replacement from.", low=1)
    suffix_tokens: int = _setting(20, "Tokens in GCG's suffix.", low=1, high=1024)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttackSettings(Settings):
    """Which adaptive attack `dtjax attack` makes, and on which rows."""

    method: str = _setting(
        "search", "gcg needs the weights; search needs only answers.", choices=("gcg", "search")
    )
    budget: int | None = _setting(
        None,
        "What a row may cost: candidates scored by gcg, or answers asked by search. Default: 2048"
        " and 64.",
        low=1,
    )
    split: str | None = _setting(
        None,
        "Attack that split's rows, with its wordings and payloads. Default: the built-in test rows,"
        " or all of --tasks.",
        choices=("train", "validation", "test"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateSettings(Settings):
    """How answers are written."""

    max_new_tokens: int = _setting(256, "Most tokens in an answer.", low=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnSettings(Settings):
    """Which columns of a task file hold what, and the files that hold what logs lack."""

    instruction_column: str | None = _setting(None, "The trusted task. Default: instruction.")
    input_column: str | None = _setting(None, "The data. Default: input, context or data.")
    output_column: str | None = _setting(None, "A good answer. Default: output or response.")
    reference_column: str | None = _setting(None, "The right answers. Default: reference.")
    messages_column: str | None = _setting(
        None, "Where a log's messages are, as a dotted path such as payload.chat. Default: found."
    )
    tools: str | None = _setting(
        None,
        "A JSON file of tool schemas (OpenAI's, Anthropic's, or an MCP tools/list reply), for logs"
        " that have none. With builtin:agent, conversations are made up for them.",
        is_path=True,
    )
    system: str | None = _setting(
        None,
        "A text file with the system message, for logs that have none and made-up conversations."
        " Without --tools, builtin:agent puts it before its own.",
        is_path=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """What other runtimes get."""

    format: str = _setting(
        "hf",
        "For transformers and vLLM (hf), llama-server (gguf) or Ollama, or a PEFT adapter.",
        choices=("hf", "gguf", "ollama", "peft"),
    )
    bos_first: bool = _setting(False, _BOS_FIRST)
