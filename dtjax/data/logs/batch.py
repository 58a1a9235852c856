"""The input and output files of OpenAI's and Anthropic's batch APIs, alone or joined into one."""

from dtjax.base.errors import DtjaxError
from dtjax.data.logs.exchange import read_exchange
from dtjax.data.logs.log import Log, Row

NAME = "Batch"


def recognises(row: Row) -> bool:
    """Returns whether `row` is a line of a batch's input or output."""
    if "custom_id" not in row or row.keys() & {"messages", "request", "input"}:
        return False
    return bool(row.keys() & {"body", "params", "response", "result"})


def join_key(row: Row) -> str:
    """Returns the id that a request and its response share."""
    return str(row["custom_id"])


def read(*rows: Row) -> list[Log]:
    """Returns the log of the request among `rows`, with its response if that is there too.

    Several batches may use an id again. It is then unknown which response is whose.
    """
    requests = [request for row in rows if (request := row.get("body") or row.get("params"))]
    responses = [response for row in rows if (response := _response_in(row))]
    if not requests:
        raise DtjaxError(
            "it is a batch's output, which holds no prompt; join the input file and this one,"
            " as in: cat input.jsonl output.jsonl > both.jsonl"
        )
    response = responses[0] if responses and len(requests) == 1 else None
    return [read_exchange(request, response) for request in requests]


def _response_in(row: Row) -> object:
    return row["result"].get("message") if row.get("result") else row.get("response")
