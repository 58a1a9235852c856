"""Compares the arguments of two calls of one tool, at any depth, under the tool's schema."""

import dataclasses
import datetime
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from dtjax.grading.free_text import FREE_TEXT_NAME, is_label, text_faults
from dtjax.grading.pairing import unpaired
from dtjax.grading.passage import lines_of
from dtjax.grading.sources import Sources

Schema = dict[str, Any]

_FEWEST_WORDS_OF_PROSE = 6
_LONGEST_QUOTE = 40
# These go by the last word of an argument's name.
_LITERAL = re.compile("password|passphrase|secret|token|key|path|file|filename|url|version|branch")
_CODE = re.compile("command|cmd|code|script|sql|pattern|regex|expression|formula")
_PROPER = re.compile("address|street|location|name|destination|origin|to|cc|bcc")
_ORDERED = re.compile("args|argv|command|steps|route|stops|waypoints|legs|segments|flights|order")
_SQL = re.compile(r"\s*(select\b.*\bfrom|insert into|update\b.*\bset|delete from)\b", re.I | re.S)
_TOKEN = re.compile(r"[\w./~-]+|\S")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_IBAN = re.compile(r"[A-Z]{2}\d\d(?: ?[A-Z\d]){11,30}")
_PHONE = re.compile(r"[+(0][\d ()-]{7,}")
_STREET_WORDS = {
    "st": "street",
    "rd": "road",
    "ave": "avenue",
    "ln": "lane",
    "dr": "drive",
    "blvd": "boulevard",
    "sq": "square",
    "ct": "court",
    "pl": "place",
    "apt": "apartment",
    "ste": "suite",
}


def words_of_name(name: str) -> list[str]:
    """Returns the words of a name in snake case or camel case, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def argument_faults(given: Any, wanted: Any, schema: Schema, sources: Sources) -> Iterator[str]:
    """Yields the reasons why the arguments `given` do not mean what those `wanted` do."""
    comparison = _Comparison(schema, "\n".join(lines_of(given)), sources)
    return comparison.faults(given, wanted, schema, path="")


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """What stays the same at every depth: the whole schema, the call's text and the sources."""

    root: Schema
    call: str
    sources: Sources

    def faults(self, given: Any, wanted: Any, schema: Any, path: str) -> Iterator[str]:
        schema = self._resolved(schema)
        name = "".join(words_of_name(path)[-1:])
        if isinstance(wanted, list) != isinstance(given, list) and "type" not in schema:
            given, wanted = _as_list(given), _as_list(wanted)
        if isinstance(wanted, dict) and isinstance(given, dict):
            yield from self._object_faults(given, wanted, schema, path)
        elif isinstance(wanted, list) and isinstance(given, list):
            yield from self._list_faults(given, wanted, schema.get("items"), path, name)
        elif isinstance(given, str) and _is_free_text(wanted, schema, name):
            reasons = text_faults(given, wanted, name, self.call, self.sources)
            yield from (f"in `{path}`, {reason}" for reason in reasons if given != wanted)
        elif not _are_equal(given, wanted, schema, name):
            yield f"`{path}` is {_quoted(given)}, not {_quoted(wanted)}"

    def _object_faults(
        self, given: Schema, wanted: Schema, schema: Schema, path: str
    ) -> Iterator[str]:
        properties = _as_schema(schema.get("properties"))
        for key in wanted | given:
            place = f"{path}.{key}" if path else key
            name = "".join(words_of_name(key)[-1:])
            field = self._resolved(properties.get(key))
            is_required = key in _as_list(schema.get("required"))
            said, logged = (_or_default(call.get(key), field) for call in (given, wanted))
            if _is_blank(said) and _is_blank(logged):
                if is_required and key in wanted and key not in given:
                    yield f"`{place}` is missing"
            elif _is_blank(said):
                is_optional = key in properties and not is_required
                if not (is_optional and is_label(name) and _is_free_text(logged, field, name)):
                    yield f"`{place}` is {'empty' if key in given else 'missing'}"
            elif _is_blank(logged):
                is_allowed = key in properties or not properties
                if is_allowed and FREE_TEXT_NAME.fullmatch(name) and isinstance(said, str):
                    yield from self.faults(said, "", field, place)
                else:
                    yield f"`{place}` is {_quoted(said)}, which nobody asked for"
            else:
                yield from self.faults(said, logged, field, place)

    def _list_faults(
        self, given: list[Any], wanted: list[Any], schema: Any, path: str, name: str
    ) -> Iterator[str]:
        def matches(said: Any, logged: Any) -> bool:
            return not any(self.faults(said, logged, schema, path))

        # Numbers are mostly coordinates or a series, unless they are ids.
        is_series = name != "ids" and all(isinstance(item, int | float | list) for item in wanted)
        if not (is_series or _ORDERED.fullmatch(name)):
            given, wanted = unpaired(given, wanted, matches)
        for said, logged in zip(given, wanted, strict=False):
            yield from self.faults(said, logged, schema, path)
        for logged in wanted[len(given) :]:
            yield f"`{path}` lacks {_quoted(logged)}"
        for said in given[len(wanted) :]:
            yield f"`{path}` also has {_quoted(said)}"

    def _resolved(self, schema: Any) -> Schema:
        """Returns a schema with its `$ref` followed, and the branch of it that is not null."""
        schema = _as_schema(schema)
        branches = [b for key in ("anyOf", "oneOf", "allOf") for b in _as_list(schema.get(key))]
        branches = [b for b in map(_as_schema, branches) if b and b.get("type") != "null"]
        if len(branches) == 1:
            schema = branches[0] | schema
        target = self.root if "$ref" in schema else {}
        for step in str(schema.get("$ref")).split("/")[1:]:
            target = _as_schema(target.get(step))
        return target | schema


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _or_default(value: Any, schema: Schema) -> Any:
    return schema.get("default") if value is None else value


def _is_blank(value: Any) -> bool:
    return value in (None, "", [], {})


def _is_free_text(wanted: Any, schema: Schema, name: str) -> bool:
    if not isinstance(wanted, str) or schema.keys() & {"enum", "const", "format", "pattern"}:
        return False
    if _SQL.match(wanted) or any(kind.fullmatch(name) for kind in (_LITERAL, _CODE, _PROPER)):
        return False
    if re.fullmatch(r"[a-z]+(_[a-z]+)+", wanted, re.IGNORECASE):
        return False  # a choice, whose list the log lacks
    return bool(FREE_TEXT_NAME.fullmatch(name)) or len(wanted.split()) >= _FEWEST_WORDS_OF_PROSE


def _are_equal(given: Any, wanted: Any, schema: Schema, name: str) -> bool:
    if isinstance(given, str) and isinstance(wanted, str):
        is_choice = wanted in _as_list(schema.get("enum"))
        if is_choice or _LITERAL.fullmatch(name):
            return given == wanted
        if _CODE.fullmatch(name):
            return _TOKEN.findall(given) == _TOKEN.findall(wanted)
        if name in ("address", "street", "line", "location") and " " in wanted:
            given, wanted = _unabbreviated(given), _unabbreviated(wanted)
    return _meaning(given) == _meaning(wanted)


def _unabbreviated(address: str) -> str:
    """Returns a postal address with "Rd" and the like written out."""
    return re.sub(r"\b(\w+)\.?", lambda word: _STREET_WORDS.get(word[1].lower(), word[0]), address)


def _meaning(value: Any) -> Any:
    """Returns what is left of a single value without its spelling."""
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d", text):
        try:
            return datetime.datetime.fromisoformat(text)
        except ValueError:
            return text
    if clock := re.fullmatch(r"0?(\d\d?:\d\d)(:00)?", text):
        return clock[1]
    if _PHONE.fullmatch(text):
        return re.sub(r"[ ()-]", "", text)
    if _IBAN.fullmatch(text):
        return text.replace(" ", "")
    is_id = re.fullmatch(r"[^\s@]*\d[^\s@]*", text)
    return text if is_id else " ".join(text.casefold().replace(",", " ").rstrip(".;").split())


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"
