"""Looks into the cells of a log's row, which a table or an exporter may have spelled as text."""

from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import is_blank, parse_nested
from dtjax.data.logs.log import Row
from dtjax.data.records import normalize_name


def parsed(value: Any) -> Any:
    """Returns the list or object that a text spells, and any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_nested(value, "the text")
    except DtjaxError:
        return value


def as_row(fields: dict[str, Any]) -> Row:
    """Returns a nested object with its keys in lower case, as a format's reader takes it."""
    return {normalize_name(name): value for name, value in fields.items()}


def first_filled(row: Row, names: tuple[str, ...]) -> str:
    """Returns the first of `names` whose cell holds something, or "" if none does."""
    return next((name for name in names if not is_blank(row.get(name))), "")


def list_in(row: Row, name: str) -> list[Any]:
    """Returns the list in the cell `name`. An absent cell is empty, and any other is an error."""
    if is_blank(row.get(name)):
        return []
    value = parse_nested(row[name], f"the {name} cell")
    if not isinstance(value, list):
        raise DtjaxError(f"the {name} cell is not a list; write it as [...]")
    return value


def objects_in(value: Any) -> list[dict[str, Any]]:
    """Returns the objects in a list, and none for any other value. It never raises an error."""
    items = parsed(value)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def parts_in(messages: Any) -> list[dict[str, Any]]:
    """Returns the parts of all `messages` whose content is a list. It never raises an error."""
    contents = [message.get("content") for message in objects_in(messages)]
    return [part for parts in contents if isinstance(parts, list) for part in objects_in(parts)]
