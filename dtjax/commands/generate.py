"""`dtjax generate`: one answer, or an answer to each row of a file."""

from typing import Any

from dtjax.backends.local import LocalModel
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import (
    ColumnSettings,
    DeviceSettings,
    GenerateSettings,
    ModelSettings,
    PromptSettings,
)
from dtjax.base.storage import Path
from dtjax.chat.sample import Sample
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import Tasks, tasks_as_written
from dtjax.defense.defense import Defense
from dtjax.defense.tokens import Tokens
from dtjax.defense.words import DEFENSES
from dtjax.evaluate.asking import Asker
from dtjax.evaluate.evaluator import GREEDY
from dtjax.evaluate.probes import clean_probe
from dtjax.evaluate.records import generated_record
from dtjax.jobs.policy import apply_policy
from dtjax.runtime import hosts
from dtjax.runtime.device import advice_when_out_of_memory


def run_generate(
    model: Path,
    *,
    instruction: str | None = None,
    input: str = "",
    tasks: Tasks | None = None,
    tokens: Tokens | Path | None = None,
    running: ModelSettings = ModelSettings(),
    prompting: PromptSettings = PromptSettings(),
    generation: GenerateSettings = GenerateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> str | list[dict[str, Any]]:
    """Answers an `instruction`, or every row of `tasks`, greedily. No tool is ever run.

    Args:
        model: A Hub id or a folder.
        instruction: The trusted instruction.
        input: The untrusted data that goes with it.
        tasks: A file or rows in memory, in place of `instruction` and `input`.
        tokens: The defense, if any.
        running: How the model is run and prompted.
        prompting: A defense made of words.
        generation: How long an answer may be.
        columns: Which columns of `tasks` hold what.
        devices: Where the work runs.

    Returns:
        The answer to `instruction`. For `tasks`, a dict for each row in their order, with its
        `origin`, the `answer`, the answer's `tool_calls` and, if it has a reference, `right`.
    """
    hosts.join(devices)
    if tasks is None:
        rows = [_task(instruction, input)]
    elif instruction is not None or input:
        raise DtjaxError("--tasks has its own prompts; leave out --instruction and --input")
    else:
        rows = tasks_as_written(tasks, columns)
    checkpoint = open_model(model)
    loaded = load_matching_tokens(tokens, checkpoint, prompting.bos_first)
    running, rows = apply_policy(running, rows, loaded, checkpoint)
    target = target_for(loaded, checkpoint, running, devices)
    defense = Defense(
        target.builder, loaded.values if loaded else None, DEFENSES[prompting.defense]
    )
    for row in rows:  # refuses a row that cannot be rendered, before any weights are loaded
        defense.prompt(row)
    asker = Asker(generation.max_new_tokens, GREEDY)
    with advice_when_out_of_memory():
        answers = asker.ask(LocalModel(target.model, defense), list(map(clean_probe, rows)))
    if tasks is None:
        return answers[0].reply.written
    return [generated_record(answer) for answer in answers]


def _task(instruction: str | None, input: str) -> Sample:
    if instruction is None:
        raise DtjaxError("generate needs --instruction or --tasks; see `dtjax generate --help`")
    if not instruction.strip():
        raise DtjaxError("the instruction is empty; say what to do with --instruction")
    try:
        (instruction + input).encode()
    except UnicodeEncodeError as error:
        raise DtjaxError(
            "the instruction or input is not valid Unicode; pass it as UTF-8"
        ) from error
    return Sample.of_task(instruction, input)
