"""A tool's result, which a framework may log as any value."""

from typing import Any

from dtjax.data.json_values import to_json
from dtjax.data.logs.cells import objects_in


def result_block(call_id: str | None, result: Any) -> dict[str, Any]:
    """Returns Anthropic's block for a `result`: a text, parts of text, or else a value for JSON."""
    parts = objects_in(result)
    is_parts = parts and parts == result and all(part.get("type") == "text" for part in parts)
    content = result if is_parts or isinstance(result, str) else to_json(result)
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}
