"""The model card of an export, and the message builder that goes beside it."""

import importlib.resources
import json
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from dtjax.export.chat_template import SWITCH
from dtjax.tokens.value import Tokens

_FILES = importlib.resources.files("dtjax.export")


def model_card(
    model: str, form: str, tokens: Tokens, result: Mapping[str, Any] | None, merged: bool
) -> str:
    """`result` is the result.json that measured these tokens on this model, if there is one."""
    template = jinja2.Template(
        (_FILES / "card.md.j2").read_text("utf-8"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(
        model=model,
        quoted_model=json.dumps(model),
        form=form,
        tokens=tokens,
        result=result,
        defended=result and result.get("defended", result),
        merged=merged,
        switch=SWITCH,
    )


def message_builder(control_tokens: Iterable[str]) -> str:
    """The source of `safe_messages.py` for one tokenizer. Added white space controls nothing."""
    listed = sorted((text for text in control_tokens if text.strip()), key=lambda t: (-len(t), t))
    source = (_FILES / "safe_messages.py").read_text("utf-8")
    return source.replace("list[str] = []", f"list[str] = {listed!a}")
