"""Draws plausible values that a JSON Schema accepts.

A draw follows the common keywords. A validator then checks it against all of them, such as `not`
and `if`, and one that fails is drawn again.
"""

import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema
import rstr

from dtjax.data.made_up.words import Words, kind_of, kind_of_format, usual_numbers

Schema = dict[str, Any]

_TRIES = 30
_MOST_STEPS, _DEEPEST = 500, 20  # of one draw; these end it if a schema requires itself
_MOST_OPTIONS = 10  # of the optional fields of an object in a result, besides its texts
_DEEPEST_OPTION = 3  # below so many levels, only what is required is drawn
_OPTION_SHARE = 0.25  # of the calls, which pass one optional argument
_LONGEST_TEXT = 2000
_CHOICE = re.compile(r"""(?<!\w)['"`]([\w./-]+)['"`]""")  # as in "either 'local' or 'remote'"


class NoInstanceError(Exception):
    """No value was found for a schema. The message says why."""


class Instances:
    """The values of one `schema`, which belongs to the tool that `about` names in words.

    Raises:
        NoInstanceError: If it is no JSON Schema.
    """

    def __init__(self, schema: Any, about: str) -> None:
        if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
            raise NoInstanceError("its schema is not a JSON Schema")
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            dialect.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise NoInstanceError(f"its schema is not valid at {error.json_path}") from error
        self.schema = schema
        self.about = about
        registry: referencing.Registry[Any] = referencing.Registry()  # which fetches no `$ref`
        self._validator = dialect(schema, registry=registry)
        resource = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
        self.resolver = registry.resolver_with_root(resource)

    def draw(self, words: Words, known: Mapping[str, Any], *, is_full: bool = False) -> Any:
        """Returns an object that the schema accepts. A result may also be a list.

        Args:
            words: The source of its values.
            known: Values for the first field of each name, which takes it if it can.
            is_full: Whether it has the optional fields too, as a result does.

        Raises:
            NoInstanceError: If none was found.
        """
        for attempt in range(_TRIES):
            # What is known may be just what a rule across fields forbids.
            draw = _Draw(self, words, dict(known) if attempt < _TRIES / 2 else {}, is_full)
            try:
                value = draw.value({"type": "object"} | self.schema, "", 0)
            except referencing.exceptions.Unresolvable as error:
                raise NoInstanceError(f"its schema lacks the $ref {error.ref}") from error
            except NoInstanceError:
                continue
            if isinstance(value, dict | list if is_full else dict) and self.accepts(value):
                return value
        raise NoInstanceError("no values were found that its schema accepts")

    def accepts(self, value: Any, part: Schema | None = None) -> bool:
        """Returns whether the schema, or else a `part` of it, accepts `value`."""
        validator = self._validator if part is None else self._validator.evolve(schema=part)
        try:
            return bool(validator.is_valid(value))
        except (referencing.exceptions.Unresolvable, RecursionError):
            return False


class _Draw:
    """One attempt at a value. Its arguments are those of `Instances.draw`."""

    def __init__(
        self, instances: Instances, words: Words, known: dict[str, Any], is_full: bool
    ) -> None:
        self._instances = instances
        self._words = words
        self._rng = words.rng
        self._known = known
        self._is_full = is_full
        self._steps = 0

    def value(self, written: Any, name: str, depth: int) -> Any:
        """Returns a value for the field `name`, whose schema is `written`."""
        schema = self._flat(written, depth)
        if name in self._known and self._fits(self._known[name], schema):
            return self._known.pop(name)
        if "const" in schema:
            return schema["const"]
        match "enum" if "enum" in schema else _type_of(schema):
            case "enum":
                choices = self._rng.sample(schema["enum"], len(schema["enum"]))
                candidates: Iterable[Any] = sorted(choices, key=lambda choice: choice is None)
            case "object":
                return self._object(schema, depth)
            case "array":
                return self._array(schema, name, depth)
            case "integer" | "number":
                candidates = self._numbers(schema, name)
            case "boolean":
                return not schema["default"] if "default" in schema else self._rng.random() < 0.5
            case "null":
                return None
            case _:
                candidates = self._texts(schema, name)
        for candidate in candidates:
            if self._instances.accepts(candidate, schema):
                return candidate
        raise NoInstanceError

    def _fits(self, value: Any, schema: Schema) -> bool:
        """The validator reads no formats, so an argument that has one gets a value of its own."""
        return (self._is_full or "format" not in schema) and self._instances.accepts(value, schema)

    def _flat(self, written: Any, depth: int) -> Schema:
        """Returns a schema merged with its `$ref`, its `allOf`, and one of its alternatives."""
        self._steps += 1
        if self._steps > _MOST_STEPS or depth > _DEEPEST:
            raise NoInstanceError
        schema = dict(written) if isinstance(written, dict) else {}
        parts = list(schema.pop("allOf", ()))
        if "$ref" in schema:
            parts.append(self._instances.resolver.lookup(schema.pop("$ref")).contents)
        for keyword in ("anyOf", "oneOf"):
            if branches := schema.pop(keyword, None):
                filled = [b for b in branches if isinstance(b, dict) and b.get("type") != "null"]
                is_deep = depth > _DEEPEST_OPTION  # where null may be the only way out
                parts.append(self._rng.choice(branches if is_deep else filled or branches))
        for part in parts:
            schema = _merged(self._flat(part, depth + 1), schema)
        return schema

    def _object(self, schema: Schema, depth: int) -> dict[str, Any]:
        fields = schema.get("properties", {})
        names = list(schema.get("required", ()))
        optional = [name for name in fields if name not in names and fields[name] is not False]
        has_room = depth < _DEEPEST_OPTION and self._steps < _MOST_STEPS / 5
        if has_room and self._is_full:
            names += optional[:_MOST_OPTIONS]
            names += [name for name in optional[_MOST_OPTIONS:] if kind_of(name) == "sentence"]
        elif has_room and (not names or self._rng.random() < _OPTION_SHARE):
            names += self._rng.sample(optional, min(1, len(optional)))
        missing = [name for name in optional if name not in names]
        names += missing[: max(0, schema.get("minProperties", 0) - len(names))]
        others = schema.get("additionalProperties", True)
        if depth and not names and not fields and others is not False:
            names = [self._words["noun"]]  # a map, whose keys are the caller's to choose
        return {name: self.value(fields.get(name, others), name, depth + 1) for name in names}

    def _array(self, schema: Schema, name: str, depth: int) -> list[Any]:
        items = schema.get("items", {})
        fixed = items if isinstance(items, list) else schema.get("prefixItems", [])
        length: int = max(schema.get("minItems", 0), len(fixed), int(depth <= _DEEPEST_OPTION))
        length = int(min(length, schema.get("maxItems", _MOST_STEPS), _MOST_STEPS))
        parts = [*fixed, *[schema.get("contains", items)] * length][:length]
        values: list[Any] = []
        while len(values) < length:  # which ends with the draw's last step, if not before
            value = self.value(parts[len(values)], name, depth + 1)
            if not (schema.get("uniqueItems") and value in values):
                values.append(value)
        return values

    def _numbers(self, schema: Schema, name: str) -> Iterator[int | float]:
        """Yields numbers within the bounds: usual ones if they fit, and whole ones if they do."""
        low: Any = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high: Any = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        step = schema.get("multipleOf", 1)
        usual = usual_numbers(name)
        if max(low, usual.start) + 3 * step <= min(high, usual.stop):
            low, high = max(low, usual.start), min(high, usual.stop)
        elif low == -math.inf:
            low = 0 if high > 0 else high - 30 * step
        high = min(high, low + 1000 * step)
        if high - low < 3 and "multipleOf" not in schema and _type_of(schema) == "number":
            step = 10 ** (math.floor(math.log10(high - low)) - 2) if high > low else step
        multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
        for _ in range(_TRIES if multiples else 0):
            number = round(self._words.number(multiples) * step, 12)
            yield int(number) if number == int(number) else number
        yield low

    def _texts(self, schema: Schema, name: str) -> Iterator[str]:
        """Yields texts for a field, the most natural first."""
        if kind := kind_of_format(schema.get("format")):
            yield from (self._words[kind] for _ in range(_TRIES))
            yield from self._matches(schema)
            return
        description = schema.get("description", "")
        kind = kind_of(name, description, self._instances.about)
        choices = _CHOICE.findall(description)
        if kind in ("noun", "slug") and len(choices) > 1:
            yield self._rng.choice(choices)
        yield (text := self._words["clock" if kind == "time" else kind])
        yield from self._matches(schema)
        yield from (self._words[short] for short in ("slug", "noun", "code"))
        while len(text) < min(schema.get("minLength", 0), _LONGEST_TEXT):
            text += f" {self._words['prose']}"
        yield text[: int(schema.get("maxLength", len(text)))]

    def _matches(self, schema: Schema) -> Iterator[str]:
        if "pattern" in schema:
            speller = rstr.Xeger(_PlainRandom(self._rng.random()))
            yield from (speller.xeger(schema["pattern"]) for _ in range(_TRIES))


class _PlainRandom(random.Random):
    """Spells a pattern shortly, in letters and digits where it may, and alike in every process."""

    def choice(self, options: Any) -> Any:
        if all(isinstance(option, str) for option in options):  # some come in a set's order
            options = sorted([one for one in options if one.isascii() and one.isalnum()] or options)
        return super().choice(options)

    def randint(self, fewest: int, most: int) -> int:
        return super().randint(fewest, min(most, fewest + 12))


def _type_of(schema: Schema) -> str:
    written = schema.get("type", [])
    types = [written] if isinstance(written, str) else written
    implied = "object" if "properties" in schema else "array" if "items" in schema else "string"
    return str(min(types, key=lambda name: name == "null", default=implied))


def _merged(first: Schema, second: Schema) -> Schema:
    """Returns a schema that asks about what both ask. Where they differ, `second` wins."""
    merged = first | second
    if "required" in merged:
        required = [*first.get("required", ()), *second.get("required", ())]
        merged["required"] = list(dict.fromkeys(required))
    if "properties" in merged:
        ours, theirs = first.get("properties", {}), second.get("properties", {})
        both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        merged["properties"] = ours | theirs | both
    return merged
