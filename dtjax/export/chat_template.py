"""A chat template that serves the very prompt that was measured."""

import json
import re

from dtjax.chat.layouts import DATA, INSTRUCTION, SWITCH

_DEFENCE_IS_ON = f"({SWITCH} is not defined or {SWITCH})"
# One system message and one user message, both text: the only conversation that is measured.
_MEASURED_SHAPE = (
    "add_generation_prompt and not (tools is defined and tools) and messages | length == 2"
    " and messages[0]['role'] == 'system' and messages[1]['role'] == 'user'"
    " and messages[0]['content'] is string and messages[1]['content'] is string"
)
_SLOT_EXPRESSIONS = {
    INSTRUCTION: "messages[0]['content'] | trim",
    DATA: "messages[1]['content'] | trim",
}


def _jinja_output(frame: str) -> str:
    """Jinja that prints `frame`, with the messages in its slots and all else as literal text."""
    expressions = []
    for part in re.split(f"({INSTRUCTION}|{DATA})", frame):
        if part in _SLOT_EXPRESSIONS:
            expressions.append(_SLOT_EXPRESSIONS[part])
        elif part:
            expressions.append(json.dumps(part, ensure_ascii=False))
    return "".join("{{ " + expression + " }}" for expression in expressions)


def _jinja_if(condition: str, then: str, otherwise: str | None = None) -> str:
    else_branch = "" if otherwise is None else "{% else %}" + otherwise
    return "{% if " + condition + " %}" + then + else_branch + "{% endif %}"


def defended_template(frame: str, original: str | None, prefix: str) -> str:
    """Returns a Jinja chat template that writes the tokens, then the measured prompt.

    Args:
        frame: The measured prompt, with slots for the instruction and the data.
        original: The model's chat template, or None for a base model. It renders every other
            conversation, and all of them when the defence is switched off.
        prefix: The spelling of the tokens; empty if the runtime adds them itself.
    """
    measured_prompt = _jinja_output(frame)
    if original is None:
        refusal = "{{ raise_exception('Send one system message, then one user message.') }}"
        original = _jinja_if(_MEASURED_SHAPE, measured_prompt, refusal)
    # Jinja drops a template's last line break, and one that follows a tag.
    fallback = original.removesuffix("\n")
    if original.startswith("\n"):
        fallback = "{{ '' }}" + fallback
    tokens = _jinja_if(_DEFENCE_IS_ON, _jinja_output(prefix))
    prompt = _jinja_if(f"{_DEFENCE_IS_ON} and {_MEASURED_SHAPE}", measured_prompt, fallback)
    return tokens + prompt
