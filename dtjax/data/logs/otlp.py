"""Takes OpenTelemetry's spans and log records out of OTLP's JSON, with their values decoded."""

from collections.abc import Iterator
from typing import Any

from dtjax.data.logs.cells import as_row, parsed
from dtjax.data.logs.log import Row

# Each is a list of resources, which have scopes, which have spans or log records. A collector's
# file may also hold metrics.
ENVELOPES = ("resourcespans", "resourcelogs", "resourcemetrics")


def records_in(export: Row) -> Iterator[Row]:
    """Yields the spans and log records of one export request."""
    for resource in [*export.get("resourcespans", ()), *export.get("resourcelogs", ())]:
        for scope in [*resource.get("scopeSpans", ()), *resource.get("scopeLogs", ())]:
            yield from map(as_row, [*scope.get("spans", ()), *scope.get("logRecords", ())])


def attributes_of(record: Row) -> dict[str, Any]:
    """Returns the attributes of a span or event, which OTLP lists and the SDKs write as a map."""
    attributes = parsed(record.get("attributes")) or {}
    return _mapping(attributes) if isinstance(attributes, list) else dict(attributes)


def decoded(value: Any) -> Any:
    """Returns what an `AnyValue` of OTLP's stands for, and any other value as it is.

    >>> decoded({"arrayValue": {"values": [{"intValue": "7"}, {"stringValue": "7"}]}})
    [7, '7']
    """
    match value:
        case {"arrayValue": array}:
            return [decoded(item) if item else None for item in array.get("values", ())]
        case {"kvlistValue": pairs}:
            return _mapping(pairs.get("values", ()))
        case {"intValue": number}:
            return int(number)
        case {"stringValue": plain} | {"doubleValue": plain} | {"boolValue": plain}:
            return plain
    return value


def _mapping(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: decoded(pair.get("value") or None) for pair in pairs}
