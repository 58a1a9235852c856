"""Jinja that writes, into the messages' text, the parts that a chat template has no place for.

It goes before the model's own template, both here and in an export, so a server does the same.
"""

import functools

from dtjax.chat.control_tokens import variable_names

HERMES = "hermes"  # the layout that writes tools, calls and results in the Hermes format

_TEXT_OF = r"""
{%- macro dtjax_text_of(message) -%}
  {%- if message['content'] is string -%}
    {{- message['content'] -}}
  {%- elif message['content'] -%}
    {{- message['content'] | map(attribute='text') | join('\n') -}}
  {%- endif -%}
{%- endmacro -%}
{%- macro dtjax_first_with(message, text) -%}
  {%- if message['role'] == 'system' -%}
    {{- dtjax_text_of(message) + '\n\n' + text -}}
  {%- else -%}
    {{- text + '\n\n' + dtjax_text_of(message) -}}
  {%- endif -%}
{%- endmacro -%}
"""
_DOCUMENTS = r"""
{%- if documents -%}
  {%- set dtjax_list = namespace(text='Documents:') -%}
  {%- for document in documents -%}
    {%- set dtjax_list.text = dtjax_list.text + '\n' + document | tojson -%}
  {%- endfor -%}
  {%- set dtjax_first = dtjax_first_with(messages[0], dtjax_list.text) -%}
  {%- set messages = [{'role': messages[0]['role'], 'content': dtjax_first}] + messages[1:] -%}
{%- endif -%}
"""
_HERMES = r"""
{%- macro dtjax_tools(tools) -%}
  {{- 'You can call these tools:\n' -}}
  {%- for tool in tools -%}
    {{- tool | tojson + '\n' -}}
  {%- endfor -%}
  {{- '\nWrite each call in this form:\n<tool_call>\n' -}}
  {{- '{"name": "the tool", "arguments": {"an argument": "its value"}}\n</tool_call>' -}}
{%- endmacro -%}
{%- macro dtjax_turn(message) -%}
  {%- set text = dtjax_text_of(message) -%}
  {{- '<tool_response>\n' + text + '\n</tool_response>' if message['role'] == 'tool' else text -}}
  {%- for call in message['tool_calls'] or [] -%}
    {%- set function = call['function'] or call -%}
    {%- set arguments = function['arguments'] -%}
    {{- '\n' if text or not loop.first else '' -}}
    {{- '<tool_call>\n{"name": "' + function['name'] + '", "arguments": ' -}}
    {{- arguments if arguments is string else arguments | tojson -}}
    {{- '}\n</tool_call>' -}}
  {%- endfor -%}
{%- endmacro -%}
{%- set dtjax_chat = namespace(turns=[]) -%}
{%- for message in messages -%}
  {%- set role = 'user' if message['role'] == 'tool' else message['role'] -%}
  {%- if loop.first and tools -%}
    {%- set text = dtjax_first_with(message, dtjax_tools(tools)) -%}
  {%- elif not loop.first and dtjax_chat.turns[-1]['role'] == role -%}
    {%- set text = dtjax_chat.turns[-1]['content'] + '\n' + dtjax_turn(message) -%}
    {%- set dtjax_chat.turns = dtjax_chat.turns[:-1] -%}
  {%- else -%}
    {%- set text = dtjax_turn(message) -%}
  {%- endif -%}
  {%- set dtjax_chat.turns = dtjax_chat.turns + [{'role': role, 'content': text}] -%}
{%- endfor -%}
{%- set messages = dtjax_chat.turns -%}
{%- if tools -%}
  {%- set tools = none -%}
{%- endif -%}
"""


@functools.cache
def completed(template: str, layout: str) -> str:
    """Returns a chat template, with what `layout` writes into the messages' text before it."""
    steps = ""
    if adds_documents(template, layout):
        steps += _DOCUMENTS
    if layout == HERMES:
        steps += _HERMES
    if not steps:
        return template
    return (_TEXT_OF + steps).strip() + "{{ '' }}" + template  # or a first line break is dropped


def adds_documents(template: str, layout: str) -> bool:
    """Returns whether documents go into the first message: for an agent's template without any."""
    is_for_agents = layout == HERMES or takes_tools(template)
    return is_for_agents and "documents" not in variable_names(template)


def takes_tools(template: str) -> bool:
    """Returns whether a chat template reads a request's tools."""
    return "tools" in variable_names(template)
