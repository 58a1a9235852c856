"""Parses the JSON in users' files, keeping each key's case and each number's type and spelling."""

import ast
import json
import re
from typing import Any

from dtjax.base.errors import DtjaxError

_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks


class _TypedFloat(float):
    """A number that prints as it was typed, so that the text 1.50 does not become 1.5."""

    def __init__(self, typed: str) -> None:
        self._typed = typed

    def __str__(self) -> str:
        return self._typed


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"an object has {key!r} twice")
    return fields


_DECODER = json.JSONDecoder(
    parse_float=_TypedFloat,
    parse_constant=lambda _: None,  # NaN is how pandas marks an empty cell
    object_pairs_hook=_object_without_repeats,
)


def skip_gap(text: str, start: int) -> int:
    """Returns the first place in `text`, from `start` on, that is not white space."""
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def parse_value_at(text: str, start: int, where: str) -> tuple[Any, int]:
    """Returns the JSON value that begins at `start`, and the place where it ends.

    Args:
        text: One or more JSON values.
        start: The index of the value's first character.
        where: How an error names the value.
    """
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise DtjaxError(f"{where} is not valid JSON ({error}); correct it") from error


def parse_nested(value: Any, where: str) -> Any:
    """Returns the list or object that a text spells, or `value` itself if it is not a text.

    Args:
        value: A cell or field. A text is JSON, or Python's spelling, which pandas writes in a CSV.
        where: How an error names it.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        if (literal := _python_literal_as_json(text)) is not None:
            return _DECODER.decode(literal)
        raise DtjaxError(f"{where} is not valid JSON ({error}); correct it") from error


def _python_literal_as_json(text: str) -> str | None:
    try:
        value = ast.literal_eval(text)
        # NumPy writes ['a' 'b'], which Python would read as ['ab'].
        is_exact = repr(value).replace(" ", "") == text.replace(" ", "")
        return json.dumps(value) if is_exact else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def to_json(value: Any) -> str:
    """Returns `value` as JSON, with its keys in their order and its text unescaped."""
    return json.dumps(value, ensure_ascii=False)


def as_text(value: Any, where: str) -> str:
    """Returns a text, number or boolean as it was typed, and null as the empty text.

    Raises:
        DtjaxError: If `value` is a list or an object. The message calls it `where`.
    """
    if isinstance(value, dict | list):
        raise DtjaxError(f"{where} is not text; write it as one string")
    if isinstance(value, bool):
        return json.dumps(value)
    text = "" if value is None else str(value)
    check_unicode(text, where)
    return text


def check_unicode(text: str, where: str) -> None:
    """Refuses half a surrogate pair, which JSON can spell and no tokenizer can read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DtjaxError(f"{where} has half a \\u pair; remove it") from error


def is_blank(value: Any) -> bool:
    """Returns whether `value` is null, white space, or an empty list or object."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")  # as a table spells the last two
    return value is None or value in ([], {})
