"""Chat templates that defuse each request, and serve the very prompts that were measured."""

import importlib.resources
import json
from typing import Any

from dtjax.chat import in_text
from dtjax.chat.defusing import TEMPLATE_MARK, Defuser
from dtjax.chat.layouts import FIXED_CLOCK, LAYOUTS, SWITCH, Layout
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.templates import SPLIT, PromptTemplate
from dtjax.chat.trust import TOOLS_POLICY

DEFAULT = "default"  # the name of the template that transformers uses unless there are tools
_DEFENSE_IS_ON = f"({SWITCH} is not defined or {SWITCH})"
# llama.cpp gives templates today's date as `date_string`, which Llama 3.1's would then write.
_UNSET_DATE = "{% set date_string = dtjax_undefined %}"
_TRIM_TASK = (
    "{% set messages = [{'role': 'system', 'content': messages[0]['content'] | trim},"
    " {'role': 'user', 'content': messages[1]['content'] | trim}] %}"
)
_KEEP_LINE_BREAK = "{{ '' }}"  # Jinja drops one that follows a tag


def defended_templates(
    builder: PromptBuilder,
    prefix: str,
    policy: str,
    restores_space: bool = False,
    around: tuple[str, str] = ("", ""),
) -> dict[str, str]:
    """Returns Jinja chat templates by name. Each writes the measured prompt, with its tokens.

    Args:
        builder: What rendered the measured prompts.
        prefix: The spelling of the tokens that go in front; empty if the runtime adds them itself.
        policy: The trust policy.
        restores_space: Whether to write the space that the tokenizer puts before a prompt's first
            word. It puts none there once the tokens come first.
        around: The spelling of the tokens that go before and after each tool result and document.
    """
    originals = builder.chat_templates or {DEFAULT: _jinja_layout(LAYOUTS[builder.layout])}
    defusing = _jinja_defusing(builder.defuser, around)
    templates = {}
    for name, original in originals.items():
        opening = _jinja_if(_DEFENSE_IS_ON, defusing + _jinja_output(prefix) + _clock(original))
        if restores_space and _starts_with_text(builder):
            opening += _jinja_output(" ")
        body = in_text.completed(original, builder.layout)
        # Under `tools`, a system and a user message are a log like any other, and not a task.
        if name == DEFAULT and policy != TOOLS_POLICY:
            body = _with_tasks(builder, body)
        templates[name] = opening + _KEEP_LINE_BREAK + body
    return templates


def _jinja_defusing(defuser: Defuser, around: tuple[str, str]) -> str:
    """Jinja that puts defused copies in place of `messages`, `tools` and `documents`."""
    constants = {
        TEMPLATE_MARK: defuser.groups,
        "dtjax_own_spellings": defuser.assistant_groups,
        "dtjax_around": around,
    }
    source = (importlib.resources.files("dtjax.export") / "defusing.jinja").read_text("utf-8")
    for size in (8, 64):
        entries = ", ".join(f"p[{index}][0]: p[{index}][1]" for index in range(size))
        source = source.replace(f"LITERAL_OF_{size}", "{" + entries + "}")
    lines = [f"{{%- set {name} = {_literal(value)} -%}}" for name, value in constants.items()]
    return "\n".join([*lines, source.strip()])


def _clock(original: str) -> str:
    """Jinja that gives a template the date of the measured prompts, if it asks for one."""
    clock = FIXED_CLOCK if "strftime_now" in original else ""
    return clock + _UNSET_DATE if "date_string" in original else clock


def _starts_with_text(builder: PromptBuilder) -> bool:
    """Whether a prompt starts with neither an added token, such as a BOS, nor a space."""
    return not builder.frame.startswith((" ", *builder.tokenizer.added_ids))


def _with_tasks(builder: PromptBuilder, body: str) -> str:
    """Jinja that writes a task's messages as measured, and any others as `body` does."""
    is_task = f"{_DEFENSE_IS_ON} and {_has_roles_of(builder.template)}"
    # With any other prompt template, the app has arranged its messages, and they stay as they are.
    trim = _jinja_if(is_task, _TRIM_TASK) if builder.template == SPLIT else ""
    if layout := LAYOUTS.get(builder.layout):
        nested = _KEEP_LINE_BREAK + body.removesuffix("\n")  # Jinja drops a template's last one
        return trim + _jinja_if(is_task, _jinja_layout(layout), nested)
    return trim + _KEEP_LINE_BREAK + body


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


def _jinja_if(condition: str, then: str, otherwise: str | None = None) -> str:
    else_branch = "" if otherwise is None else "{% else %}" + otherwise
    return "{% if " + condition + " %}" + then + else_branch + "{% endif %}"


def _jinja_output(text: str) -> str:
    return "{{ " + _literal(text) + " }}"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
