"""A chat template that serves the very prompt that was measured."""

import json
import re

from dtjax.chat.layouts import DATA, FIXED_CLOCK, INSTRUCTION, LAYOUTS, SWITCH, Layout
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.templates import SPLIT, PromptTemplate

_DEFENCE_IS_ON = f"({SWITCH} is not defined or {SWITCH})"
# One system message and one user message, both text: what the split template is measured on.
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


def defended_template(builder: PromptBuilder, prefix: str) -> str:
    """Returns a Jinja chat template that writes the tokens, then the measured prompt.

    Args:
        builder: What rendered the measured prompts.
        prefix: The spelling of the tokens; empty if the runtime adds them itself.
    """
    tokens = _jinja_output(prefix)
    original = builder.chat_template
    if builder.template == SPLIT:
        return _jinja_if(_DEFENCE_IS_ON, tokens) + _split_prompt(builder.frame, original)
    # The app has already arranged its messages, so they are written as they come.
    if original is None:
        return _jinja_if(_DEFENCE_IS_ON, tokens) + _jinja_layout(LAYOUTS[builder.layout])
    clock = FIXED_CLOCK if "strftime_now" in original else ""
    opening = _jinja_if(_DEFENCE_IS_ON, tokens + clock)
    if builder.layout == "template":
        return opening + "{{ '' }}" + original  # or Jinja would drop a first line break
    is_measured = f"{_DEFENCE_IS_ON} and {_has_roles_of(builder.template)}"
    in_layout = _jinja_layout(LAYOUTS[builder.layout])
    return opening + _jinja_if(is_measured, in_layout, _nested(original))


def _split_prompt(frame: str, original: str | None) -> str:
    """Fills `frame` with a system and a user message. `original` writes every other request."""
    measured_prompt = _jinja_output(frame)
    if original is None:
        refusal = "{{ raise_exception('Send one system message, then one user message.') }}"
        original = _jinja_if(_MEASURED_SHAPE, measured_prompt, refusal)
    is_measured = f"{_DEFENCE_IS_ON} and {_MEASURED_SHAPE}"
    return _jinja_if(is_measured, measured_prompt, _nested(original))


def _nested(template: str) -> str:
    """Returns `template` in a form that writes the same text when it follows a tag."""
    # Jinja drops a template's last line break, and one that follows a tag.
    body = template.removesuffix("\n")
    return "{{ '' }}" + body if template.startswith("\n") else body


def _has_roles_of(template: PromptTemplate) -> str:
    """A Jinja condition: the request has no tools, and text messages in the template's roles."""
    tests = ["not (tools is defined and tools)", f"messages | length == {len(template.messages)}"]
    for index, (role, _) in enumerate(template.messages):
        tests.append(f"messages[{index}]['role'] == '{role}'")
        tests.append(f"messages[{index}]['content'] is string")
    return " and ".join(tests)


def _jinja_layout(layout: Layout) -> str:
    """Jinja that writes any messages as `layout.render` does."""
    before_role, after_role = map(_jinja_output, layout.header.split("{}"))
    header = before_role + "{{ message['role'] }}" + after_role
    turn = header + "{{ message['content'] }}" + _jinja_output(layout.footer)
    turns = "{% for message in messages %}" + turn + "{% endfor %}"
    answer_header = _jinja_output(layout.header.format("assistant"))
    return _jinja_output(layout.start) + turns + _jinja_if("add_generation_prompt", answer_header)
