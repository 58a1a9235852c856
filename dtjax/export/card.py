"""The model card of an export, and the message builder that goes beside it."""

import importlib.resources
import json
import os
import pathlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from dtjax.base.text import markdown_text, printable
from dtjax.chat.layouts import SWITCH
from dtjax.chat.templates import SPLIT, PromptTemplate
from dtjax.chat.trust import USER_POLICY
from dtjax.checkpoint.leading_bos import has_bos_first
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import Target
from dtjax.data.splits import is_builtin
from dtjax.defense.tokens import Tokens
from dtjax.export.evidence import tested_prompt, without_paths
from dtjax.export.serving import ServingNotes, serving_notes

_FILES = importlib.resources.files("dtjax.export")
# A card is published, so it gives no path on its maker's machine.
_BASE_IN_ADAPTER = "peft.PeftConfig.from_pretrained(folder).base_model_name_or_path"


def write_guides(
    folder: pathlib.Path,
    name: str,
    export_format: str,
    target: Target,
    tokens: Tokens,
    test_result: Mapping[str, Any] | None,
) -> None:
    """Writes the card and `safe_messages.py` into `folder`, whose final name is `name`."""
    prompt = target.builder.template
    write_message_builder(folder, target.builder.defuser.spellings, prompt)
    serving = None
    if export_format != "peft":
        serving = serving_notes(name, export_format, target, test_result)
    checkpoint = target.model.checkpoint
    write_model_card(
        folder, checkpoint, export_format, tokens, prompt, test_result, target.trust, serving
    )


def write_model_card(
    folder: pathlib.Path,
    checkpoint: Checkpoint,
    export_format: str,
    tokens: Tokens,
    prompt: PromptTemplate,
    test_result: Mapping[str, Any] | None,
    policy: str = USER_POLICY,
    serving: ServingNotes | None = None,
) -> None:
    """Writes `README.md`, which says what the export is, how it tested and how to serve it.

    Args:
        folder: Where to write.
        checkpoint: The exported model.
        export_format: "hf", "gguf", "ollama" or "peft".
        tokens: The exported tokens.
        prompt: The messages that they are served with.
        test_result: The `result.json` that tested these tokens on this model, if there is one.
        policy: The trust policy that they are served under.
        serving: How to serve the export, unless it is an adapter.
    """
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"text": markdown_text, "name": _name}
    template = environment.from_string((_FILES / "card.md.j2").read_text("utf-8"))
    # `defend` nests the figures of its final tokens; `evaluate` has them at the top level.
    defended = test_result.get("defended", test_result) if test_result else None
    is_local = os.path.isabs(checkpoint.name)
    text = template.render(
        model=os.path.basename(checkpoint.name) if is_local else checkpoint.name,
        quoted_model=_BASE_IN_ADAPTER if is_local else json.dumps(checkpoint.name),
        form=export_format,
        tokens=tokens,
        bos_first=has_bos_first(tokens),
        policy=policy,
        is_split=prompt == SPLIT,
        # One line of JSON, which therefore cannot close its code block.
        prompt_json=printable(tested_prompt(test_result) if test_result else prompt.to_json()),
        result=test_result,
        verdict=test_result and without_paths(test_result["verdict"], test_result["settings"]),
        defended=defended,
        decoding=test_result and _decoding(test_result["settings"]),
        on_builtin_tasks=test_result and is_builtin(test_result["settings"]["tasks"]),
        merged=checkpoint.is_merged,
        switch=SWITCH,
        serving=serving,
    )
    (folder / "README.md").write_text(text, "utf-8")


def _decoding(settings: Mapping[str, Any]) -> str:
    """Says how a test drew its answers. Older results do not name a temperature."""
    if not settings.get("temperature"):
        return "greedy decoding"
    return (
        f"the worst of {settings['samples']:d} samples at temperature {settings['temperature']:g}"
    )


def _name(name: str) -> str:
    """Returns a plain name as code, and any other as escaped text."""
    return f"`{name}`" if re.fullmatch(r"[\w./-]+", name) else markdown_text(name)


def write_message_builder(
    folder: pathlib.Path, control_tokens: Iterable[str], prompt: PromptTemplate
) -> None:
    """Writes `safe_messages.py`, with `prompt` and the spellings of `control_tokens` filled in."""
    # The longest must match first.
    spellings = sorted(control_tokens, key=lambda text: (-len(text), text))
    source = (_FILES / "safe_messages.py").read_text("utf-8")
    start, middle, end = source.split(" = []\n", maxsplit=2)  # the two empty constants
    source = f"{start} = {spellings!a}\n{middle} = {list(prompt.messages)!a}\n{end}"
    (folder / "safe_messages.py").write_text(source, "utf-8")
