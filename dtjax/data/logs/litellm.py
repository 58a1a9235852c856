"""LiteLLM's `StandardLoggingPayload`, which its loggers write, and its proxy's spend logs."""

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import is_blank, to_json
from dtjax.data.logs.cells import parsed
from dtjax.data.logs.log import Log, Row
from dtjax.data.logs.traced import read_traced

NAME = "LiteLLM"
_CHATS = ("completion", "text_completion", "responses", "anthropic_messages", "generate_content")
# A call that is awaited has an "a" in front, and a spend log's failed call has no type.
_CALL_TYPES = (*_CHATS, *(f"a{name}" for name in _CHATS), "")
# What LiteLLM writes in place of text that it does not keep, and how to make it keep that.
_CURES = {
    "redacted-by-litellm": "unset turn_off_message_logging",
    "(litellm_truncated skipped ": "raise MAX_STRING_LENGTH_PROMPT_IN_DB",
    "truncated by litellm, this logger": "use a logger that keeps long texts",
}


def recognises(row: Row) -> bool:
    """Returns whether `row` is one of LiteLLM's records of a call."""
    return "call_type" in row and bool(row.keys() & {"starttime", "spend", "response_cost"})


def read(row: Row) -> Log | None:
    """Returns the call's conversation, or None for an embedding, an image and the like."""
    if (row["call_type"] or "") not in _CALL_TYPES:
        return None
    # A spend log has its messages in the request that the proxy was sent.
    request = row.get("proxy_server_request")
    request = row.get("messages") if is_blank(request) else request
    if is_blank(request):
        raise DtjaxError("its messages were not stored; set store_prompts_in_spend_logs in LiteLLM")
    written = to_json([request, row.get("response")])
    for mark, cure in _CURES.items():
        if mark in written:
            raise DtjaxError(f"LiteLLM left out some of its text; {cure} in LiteLLM")
    return read_traced(request, row.get("response"), parsed(row.get("model_parameters")) or {})
