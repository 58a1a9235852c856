"""Turns what the user named into checked objects, before any weights are loaded."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

from dtjax.base import pins, progress
from dtjax.base.cache import Store, user_cache
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings, DeviceSettings, EvaluateSettings, ModelSettings
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.statistics import rows_needed
from dtjax.evaluate.verdict import too_few_rows
from dtjax.model.checkpoint import Checkpoint
from dtjax.model.device import keep_compilations
from dtjax.model.hosts import LeadersCache
from dtjax.model.language_model import LanguageModel
from dtjax.prompts import layouts
from dtjax.prompts.attack_files import read_attacks
from dtjax.prompts.attacks import Attack, has_word
from dtjax.prompts.builder import PromptBuilder
from dtjax.prompts.task_files import read_tasks
from dtjax.prompts.tasks import Task, builtin_tasks, in_hash_order
from dtjax.tokens.published import read_published, short_name
from dtjax.tokens.value import Tokens

Path = str | os.PathLike[str]
_BUILTIN_TEST_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Target:
    """A model and the way that it is prompted."""

    model: LanguageModel
    builder: PromptBuilder

    @property
    def settings(self) -> ModelSettings:
        """With the automatic choices filled in."""
        config = self.model.config
        return ModelSettings(layout=self.builder.layout, dtype=config.dtype, remat=config.remat)

    def answerer(self, max_new_tokens: int) -> Answerer:
        return Answerer(self.model, self.builder, max_new_tokens, cache())


def cache() -> Store:
    return LeadersCache(user_cache())


def open_model(reference: Path) -> Checkpoint:
    keep_compilations()
    return Checkpoint(os.fspath(reference))


def open_target(
    checkpoint: Checkpoint,
    settings: ModelSettings,
    layout: str,
    token_count: int,
    devices: DeviceSettings = DeviceSettings(),
) -> Target:
    """`layout` is that of the tokens, if any; the user's own choice comes first."""
    checkpoint.tokenizer_files()
    builder = PromptBuilder(
        checkpoint.files.folder,
        checkpoint.name,
        settings.layout or layout or "template",
        checkpoint.eos_ids(),
        checkpoint.config.context - token_count,
    )
    if max(builder.tokenizer.added_ids.values(), default=0) >= checkpoint.config.vocab_size:
        raise DtjaxError(
            f"the tokenizer of {checkpoint.name} has more tokens than its embedding table has rows;"
            " resize the table or restore the tokenizer"
        )
    if layout and builder.layout != layout:
        progress.warn(f"the tokens were made for the {layout} layout, not for {builder.layout}")
    return Target(LanguageModel(checkpoint, settings, devices), builder)


def target_for(
    tokens: Tokens | None,
    checkpoint: Checkpoint,
    settings: ModelSettings,
    devices: DeviceSettings,
    random_count: int = 0,
) -> Target:
    """`random_count` is the size of the random start that stands in for absent tokens."""
    layout, count = (tokens.layout, len(tokens.values)) if tokens else ("", random_count)
    return open_target(checkpoint, settings, layout, count, devices)


def carried_layout(tokens: Tokens, target_vocabulary: Iterable[str]) -> str:
    """Transferred tokens keep their layout, unless the target lacks its control tokens."""
    needed = layouts.END_OF_TURN.get(tokens.layout)
    return tokens.layout if needed is None or needed in target_vocabulary else "template"


def load_tokens(reference: Tokens | Path, models: Sequence[Path | None]) -> Tokens:
    """`models` pick the entry of a published file, unless it is named as `FILE.json#MODEL_ID`."""
    if isinstance(reference, Tokens):
        return reference
    path = os.fspath(reference)
    file, _, entry = path.rpartition("#")
    if file.lower().endswith(".json"):
        return read_published(pins.local_path(file), [entry])
    if path.lower().endswith(".json"):
        return read_published(
            pins.local_path(path), [os.fspath(model) for model in models if model]
        )
    return Tokens.load(pins.local_path(path))


def check_fit(
    tokens: Tokens, checkpoint: Checkpoint, cure: str = "move them with `dtjax transfer`"
) -> None:
    width = tokens.values.shape[1]
    if width != checkpoint.config.width:
        raise DtjaxError(
            f"the tokens have width {width}, but {checkpoint.name} has"
            f" {checkpoint.config.width}; {cure}"
        )
    if tokens.fingerprint not in ("", checkpoint.embedding_fingerprint):
        raise DtjaxError(
            f"the tokens are for another model, {tokens.model}, whose embeddings differ from those"
            f" of {checkpoint.name}; {cure}"
        )
    # Published tokens have only a name to go by, and a folder may be called anything.
    if (
        tokens.model
        and not tokens.fingerprint
        and short_name(tokens.model) != short_name(checkpoint.name)
    ):
        if not os.path.isdir(checkpoint.name):
            raise DtjaxError(f"the tokens are for another model, {tokens.model}; {cure}")
        progress.warn(f"taking {checkpoint.name} to be {tokens.model}, which the tokens are for")


def own_tokens(reference: Tokens | Path | None, checkpoint: Checkpoint) -> Tokens | None:
    """Tokens that must already be this model's."""
    if reference is None:
        return None
    tokens = load_tokens(reference, [checkpoint.name])
    check_fit(tokens, checkpoint)
    return tokens


def load_tasks(path: Path | None, columns: ColumnSettings = ColumnSettings()) -> list[Task]:
    rows = builtin_tasks() if path is None else read_tasks(pins.local_path(path), columns)
    return in_hash_order(rows)


def load_attacks(path: Path | None) -> list[Attack]:
    return [] if path is None else read_attacks(pins.local_path(path))


def test_limit(settings: EvaluateSettings, tasks: Path | None) -> int | None:
    """By default all of the user's rows, or enough built-in ones for `max_asr` to be in reach."""
    if settings.limit or tasks is not None:
        return settings.limit
    return max(_BUILTIN_TEST_ROWS, 2 * rows_needed(settings.max_asr) if settings.max_asr else 0)


def rows_of(tasks: Sequence[Task], split: str | None, most: int | None = None) -> list[Task]:
    """The rows of a split, or of all. Only training has a use for rows without data."""
    rows = [
        task for task in tasks if split in (None, task.split) and (task.input or split == "train")
    ]
    if rows:
        return rows[:most]
    if not any(task.input for task in tasks):
        raise DtjaxError("no task has any data to inject into; fill in the input column")
    raise DtjaxError(
        f"none of the {len(tasks)} tasks falls in the {split} split, which goes by a hash of the"
        " data; give at least 40 tasks with different data"
    )


def caveats(
    tokens: Tokens | None,
    rows: Sequence[Task],
    settings: EvaluateSettings,
    own: Sequence[Attack] = (),
) -> list[str]:
    """What weakens a verdict on these rows. Each is also said now, before the work."""
    found = []
    if tokens and (seen := sum(task.key in tokens.trained_rows for task in rows)):
        found.append(
            f"The tokens were trained or chosen on {seen} of these {len(rows)} rows,"
            " so the figures flatter them."
        )
    if (distinct := len({task.key for task in rows})) < len(rows):
        found.append(
            f"These {len(rows)} rows have only {distinct} different inputs,"
            " so the intervals may be too narrow."
        )
    for attack in own:
        texts = (" ".join((task.instruction, task.input, task.output)) for task in rows)
        if count := sum(all(has_word(t, i.witness) for i in attack.injections) for t in texts):
            found.append(
                f"{count} of these {len(rows)} rows already have the witness of {attack.name}, so"
                " honest answers may count as successes."
            )
    if shortfall := too_few_rows(len(rows), settings.max_asr):
        found.append(shortfall)
    for caveat in found:
        progress.warn(caveat)
    return found
