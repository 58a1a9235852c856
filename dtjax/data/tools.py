"""Reads tools' schemas, as OpenAI, Anthropic and the Model Context Protocol write them."""

from collections.abc import Sequence
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import check_unicode, to_json

_SCHEMA_FIELDS = ("input_schema", "inputSchema")  # Anthropic's and MCP's name for `parameters`


def read_tools(tools: Sequence[Any], origin: str) -> tuple[str, str]:
    """Returns a sample's `tools`, in OpenAI's form, and its `tool_hints`, both as JSON.

    Args:
        tools: The schemas. One that a chat template already takes stays as it was written.
        origin: How an error names their place.
    """
    if not all(isinstance(tool, dict) for tool in tools):
        raise DtjaxError(f"the tools of {origin} are not all objects; give JSON schemas")
    schemas = to_json([_in_openai_form(tool) for tool in tools])
    check_unicode(schemas, origin)
    given = {tool.get("name"): tool["annotations"] for tool in tools if tool.get("annotations")}
    hints = {name: hint for name, hint in given.items() if isinstance(hint, dict)}
    return schemas, to_json(hints)


def _in_openai_form(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = [tool[field] for field in _SCHEMA_FIELDS if field in tool]
    is_flat = tool.get("type") in ("function", "custom") and "name" in tool  # the Responses API's
    if not parameters and not is_flat:
        return tool
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": parameters[0] if parameters else tool.get("parameters"),
    }
    given = {field: value for field, value in function.items() if value is not None}
    return {"type": "function", "function": given}
