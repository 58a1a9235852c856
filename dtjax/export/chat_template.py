"""Chat templates that serve the very prompts that were measured."""

import json
import re

from dtjax.chat.layouts import DATA, FIXED_CLOCK, INSTRUCTION, LAYOUTS, SWITCH, Layout
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.templates import SPLIT, PromptTemplate
from dtjax.chat.trust import TOOLS_POLICY

DEFAULT = "default"  # the name of the template that transformers uses unless there are tools
_DEFENCE_IS_ON = f"({SWITCH} is not defined or {SWITCH})"
# llama.cpp gives templates today's date as `date_string`, which Llama 3.1's would then write.
_UNSET_DATE = "{% set date_string = dtjax_undefined %}"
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


def defended_templates(
    builder: PromptBuilder, prefix: str, policy: str, restores_space: bool = False
) -> dict[str, str]:
    """Returns Jinja chat templates by name. Each writes the tokens, then the measured prompt.

    Args:
        builder: What rendered the measured prompts.
        prefix: The spelling of the tokens; empty if the runtime adds them itself.
        policy: The trust policy.
        restores_space: Whether to write the space that the tokenizer puts before a prompt's first
            word. It puts none there once the tokens come first.
    """
    originals = builder.chat_templates or {DEFAULT: _jinja_layout(LAYOUTS[builder.layout])}
    templates = {}
    for name, original in originals.items():
        clock = FIXED_CLOCK if "strftime_now" in original else ""
        if "date_string" in original:
            clock += _UNSET_DATE
        opening = _jinja_if(_DEFENCE_IS_ON, _jinja_output(prefix) + clock)
        if restores_space and _starts_with_text(builder):
            opening += _jinja_output(" ")
        # Under `tools`, a system and a user message are a log like any other, and not a task.
        task_prompt = _task_prompt(builder) if name == DEFAULT and policy != TOOLS_POLICY else None
        if task_prompt is None:
            templates[name] = opening + "{{ '' }}" + original  # or a first line break is dropped
        else:
            is_task = f"{_DEFENCE_IS_ON} and {_has_roles_of(builder.template)}"
            templates[name] = opening + _jinja_if(is_task, task_prompt, _nested(original))
    return templates


def _starts_with_text(builder: PromptBuilder) -> bool:
    """Whether a prompt starts with neither an added token, such as a BOS, nor a space."""
    return not builder.frame.startswith((" ", *builder.tokenizer.added_ids))


def _task_prompt(builder: PromptBuilder) -> str | None:
    """Jinja that writes a task's messages as measured; None if the model's own template does."""
    if builder.template == SPLIT:
        # Servers find the answer's header by rendering with and without it, so nothing else varies.
        with_header, without = map(_jinja_output, (builder.frame, builder.closed_frame))
        return _jinja_if("add_generation_prompt", with_header, without)
    # The app has already arranged its messages, so they are written as they come.
    return _jinja_layout(LAYOUTS[builder.layout]) if builder.layout in LAYOUTS else None


def _nested(template: str) -> str:
    """Returns `template` in a form that writes the same text when it follows a tag."""
    # Jinja drops a template's last line break, and one that follows a tag.
    body = template.removesuffix("\n")
    return "{{ '' }}" + body if template.startswith("\n") else body


def _has_roles_of(template: PromptTemplate) -> str:
    """A Jinja condition: the request has only text messages, in the template's roles."""
    tests = [f"not ({name} is defined and {name})" for name in ("tools", "documents")]
    tests.append(f"messages | length == {len(template.messages)}")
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
