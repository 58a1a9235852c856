"""A model together with the way that it is prompted."""

import dataclasses
import os
from collections.abc import Iterable

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.chat import layouts
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.reader import Checkpoint
from dtjax.runtime.device import keep_compilations
from dtjax.tokens.value import Tokens


@dataclasses.dataclass(frozen=True)
class Target:
    """The model that a command works on.

    Attributes:
        model: Its weights and config.
        builder: Turns text into its prompts.
    """

    model: LanguageModel
    builder: PromptBuilder

    @property
    def settings(self) -> ModelSettings:
        """The model's settings, with the automatic choices filled in."""
        config = self.model.config
        return ModelSettings(layout=self.builder.layout, dtype=config.dtype, remat=config.remat)


def open_model(reference: Path) -> Checkpoint:
    """Opens a folder or Hub id as a checkpoint, and turns on the compilation cache."""
    keep_compilations()
    return Checkpoint(os.fspath(reference))


def open_target(
    checkpoint: Checkpoint,
    settings: ModelSettings,
    layout: str,
    token_count: int,
    devices: DeviceSettings = DeviceSettings(),
) -> Target:
    """Prepares a checkpoint for prompting. No weights are loaded yet.

    Args:
        checkpoint: The model's files.
        settings: The user's choices. Their layout wins over `layout`, with a warning.
        layout: The prompt layout that the soft tokens were made for, or "" if there are none.
        token_count: How many positions of the context the soft tokens take.
        devices: The mesh to run on.
    """
    checkpoint.tokenizer_files()
    builder = PromptBuilder(
        checkpoint.files.folder,
        checkpoint.name,
        settings.layout or layout or "template",
        checkpoint.eos_ids(),
        checkpoint.config.context_length - token_count,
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
    """Calls `open_target` with the layout and the number of `tokens`.

    Without tokens, `random_count` is the size of the random start that training will make.
    """
    if tokens is None:
        return open_target(checkpoint, settings, "", random_count, devices)
    return open_target(checkpoint, settings, tokens.layout, len(tokens.values), devices)


def carried_layout(tokens: Tokens, target_vocabulary: Iterable[str]) -> str:
    """Returns the prompt layout that `tokens` have after a transfer.

    They keep their layout, unless the target's vocabulary lacks its control tokens. They then use
    the target's chat template.
    """
    needed = layouts.END_OF_TURN.get(tokens.layout)
    return tokens.layout if needed is None or needed in target_vocabulary else "template"
