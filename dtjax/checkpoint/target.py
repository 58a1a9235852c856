"""A model together with the ways that it is prompted, with and without the defense."""

import dataclasses
import os
from collections.abc import Iterable

import jax

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.chat import layouts, placements, templates
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.trust import USER_POLICY
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.reader import Checkpoint
from dtjax.defense.tokens import Tokens
from dtjax.runs.compilations import drop_damaged_compilations
from dtjax.runtime.device import keep_compilations


@dataclasses.dataclass(frozen=True)
class Target:
    """A model that is ready to be prompted. Its weights load on first use.

    Attributes:
        model: The model.
        builder: Renders the prompts that go with the tokens.
        baseline: Renders the prompts that the user sends today, without any defense.
        trust: The policy that says which messages are data.
        placement: Where the tokens stand.
    """

    model: LanguageModel
    builder: PromptBuilder
    baseline: PromptBuilder
    trust: str = USER_POLICY
    placement: str = placements.FRONT

    @property
    def settings(self) -> ModelSettings:
        """The settings with every automatic choice filled in."""
        return ModelSettings(
            layout=self.builder.layout,
            prompt_template=self.builder.template.name,
            trust=self.trust,
            placement=self.placement,
            dtype=self.model.config.compute_type,
            remat=self.model.config.remat,
        )

    @property
    def prompts(self) -> dict[str, str]:
        """Both prompt templates as JSON, under the names that a result's settings give them."""
        return {
            "undefended_prompt": self.baseline.template.to_json(),
            "defended_prompt": self.builder.template.to_json(),
        }


def open_model(reference: Path) -> Checkpoint:
    """Opens a Hub id or a folder. Only its small files are read."""
    keep_compilations()
    drop_damaged_compilations(jax.config.values["jax_compilation_cache_dir"])
    return Checkpoint(os.fspath(reference))


def open_target(
    checkpoint: Checkpoint,
    settings: ModelSettings,
    layout: str,
    token_count: int,
    devices: DeviceSettings = DeviceSettings(),
    *,
    template: templates.PromptTemplate | None = None,
    teacher: Checkpoint | None = None,
) -> Target:
    """Prepares a checkpoint for prompting. The user's `settings` win over the tokens' record.

    Args:
        checkpoint: The model.
        settings: The user's layout, prompt template, policy, placement and compute type.
        layout: The layout that the tokens were made for; empty if unknown.
        token_count: How many soft tokens there are.
        devices: Where the model runs.
        template: The prompt template that the tokens were made for, if there are tokens.
        teacher: A model whose chat template to use, if the checkpoint has none.
    """
    chosen_layout = settings.layout or layout or "template"
    users_template = None
    if settings.prompt_template:
        users_template = templates.read_template(settings.prompt_template)
    prompted_like = checkpoint
    if teacher and chosen_layout == "template" and not _has_chat_template(checkpoint):
        prompted_like = teacher
    prompted_like.tokenizer_files()
    if exported := checkpoint.files.read_json("tokenizer_config.json").get(templates.EXPORT_KEY):
        template = templates.recorded_template(str(exported))
    placement = settings.placement or placements.FRONT
    num_in_front = token_count if placement == placements.FRONT else 0
    builder = PromptBuilder(
        prompted_like.files.folder,
        prompted_like.name,
        chosen_layout,
        prompted_like.eos_ids(),
        checkpoint.config.context_length - num_in_front,
        users_template or template or templates.SPLIT,
        num_at_data=token_count - num_in_front,
    )
    builder.tokenizer.limit_to_table(checkpoint.config.vocab_size, checkpoint.name)
    if builder.is_export and token_count:
        raise DtjaxError(f"{checkpoint.name} is already an export; give the model it was made from")
    if layout and builder.layout != layout:
        progress.warn(f"the tokens were made for the {layout} layout, not for {builder.layout}")
    if template and builder.template != template:
        progress.warn(
            f"the tokens were made for the prompt {template.to_json()}, not for"
            f" {builder.template.name}; they may need adapting"
        )
    replaces_template = builder.chat_template and chosen_layout in layouts.LAYOUTS
    todays_layout = settings.layout or ("template" if replaces_template else chosen_layout)
    baseline = builder.arranged(todays_layout, users_template or templates.PLAIN).switched_off()
    model = LanguageModel(checkpoint, settings, devices)
    return Target(model, builder, baseline, settings.trust or USER_POLICY, placement)


def _has_chat_template(checkpoint: Checkpoint) -> bool:
    in_settings = checkpoint.files.read_json("tokenizer_config.json").get("chat_template")
    return bool(in_settings or checkpoint.files.find("chat_template.jinja"))


def target_for(
    tokens: Tokens | None,
    checkpoint: Checkpoint,
    settings: ModelSettings,
    devices: DeviceSettings = DeviceSettings(),
    random_count: int = 0,
    teacher: Checkpoint | None = None,
) -> Target:
    """Calls `open_target` for `tokens`, or without any for a fresh start of `random_count`."""
    if tokens is None:
        return open_target(checkpoint, settings, "", random_count, devices, teacher=teacher)
    template = templates.recorded_template(tokens.prompt_template)
    count = len(tokens.values)
    trust = settings.trust or tokens.trust
    settings = dataclasses.replace(settings, trust=trust, placement=tokens.placement)
    return open_target(
        checkpoint, settings, tokens.layout, count, devices, template=template, teacher=teacher
    )


def carried_layout(tokens: Tokens, target_vocabulary: Iterable[str]) -> str:
    """Returns the layout of transferred tokens: theirs, unless the target cannot write it."""
    needed = layouts.END_OF_TURN.get(tokens.layout)
    return tokens.layout if needed is None or needed in target_vocabulary else "template"
