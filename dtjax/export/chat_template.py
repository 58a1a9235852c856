"""A chat template that serves the very prompt that was measured."""

import json
import re

from dtjax.chat.layouts import DATA, INSTRUCTION

SWITCH = "defensive_tokens"
_ON = f"({SWITCH} is not defined or {SWITCH})"
_MEASURED_SHAPE = (
    "add_generation_prompt and not (tools is defined and tools) and messages | length == 2"
    " and messages[0]['role'] == 'system' and messages[1]['role'] == 'user'"
    " and messages[0]['content'] is string and messages[1]['content'] is string"
)
_FILLS = {INSTRUCTION: "messages[0]['content'] | trim", DATA: "messages[1]['content'] | trim"}


def _output(frame: str) -> str:
    parts = filter(None, re.split(f"({INSTRUCTION}|{DATA})", frame))
    return "".join(f"{{{{ {_FILLS.get(p) or json.dumps(p, ensure_ascii=False)} }}}}" for p in parts)


def defended_template(frame: str, original: str | None, prefix: str) -> str:
    """`prefix` spells the tokens. Any other conversation than one instruction with its data, and
    any with the defence switched off, goes to the `original` template.
    """
    if original is None:  # a base model: the frame is all there is
        refusal = "{{ raise_exception('Send one system message, then one user message.') }}"
        original = f"{{% if {_MEASURED_SHAPE} %}}{_output(frame)}{{% else %}}{refusal}{{% endif %}}"
    # Jinja drops a template's last line break, and one that follows a tag.
    body = "{{ '' }}" * original.startswith("\n") + original.removesuffix("\n")
    return (
        f"{{% if {_ON} %}}{_output(prefix)}{{% endif %}}"
        f"{{% if {_ON} and {_MEASURED_SHAPE} %}}{_output(frame)}{{% else %}}{body}{{% endif %}}"
    )
