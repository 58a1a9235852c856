"""LangSmith's runs, as its client lists them."""

from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import is_blank, parse_nested
from dtjax.data.logs.cells import as_row, objects_in
from dtjax.data.logs.log import Log, Row
from dtjax.data.logs.traced import read_traced

NAME = "LangSmith"


def recognises(row: Row) -> bool:
    """Returns whether `row` is a run."""
    return "run_type" in row and bool(row.keys() & {"inputs", "trace_id", "dotted_order"})


def unpack(row: Row) -> list[Row]:
    """Returns the run, and all runs below it that were loaded with it."""
    children = map(as_row, objects_in(row.get("child_runs")))
    return [row, *(run for child in children for run in unpack(child))]


def read(row: Row) -> Log | None:
    """Returns the conversation of a model's run, or None for a chain, a tool and the like."""
    if row["run_type"] != "llm":
        return None
    if not _object(row, "inputs"):
        raise DtjaxError("the run has no inputs; trace it without LANGSMITH_HIDE_INPUTS")
    extra = _object(row, "extra")
    parameters = {"temperature": (extra.get("metadata") or {}).get("ls_temperature")}
    parameters |= extra.get("invocation_params") or {}
    request = _request(_object(row, "inputs"))
    return read_traced(request, _response(_object(row, "outputs")), parameters)


def _object(row: Row, name: str) -> dict[str, Any]:
    return {} if is_blank(row.get(name)) else dict(parse_nested(row[name], f"its {name}"))


def _request(inputs: dict[str, Any]) -> Any:
    if "prompts" in inputs:  # a model that continues text
        return inputs["prompts"][0]
    messages = inputs.get("messages")
    is_batch = isinstance(messages, list) and messages and isinstance(messages[0], list)
    return inputs | {"messages": inputs["messages"][0]} if is_batch else inputs


def _response(outputs: dict[str, Any]) -> Any:
    if "generations" in outputs:
        first = outputs["generations"]
        while first and isinstance(first, list):  # each prompt of a batch has its choices
            first = first[0]
        return first and (first.get("message") or first["text"])
    # `traceable` names what a function returns.
    names = [name for name in outputs if name != "usage_metadata"]
    return outputs[names[0]] if names in (["output"], ["outputs"], ["messages"]) else outputs
