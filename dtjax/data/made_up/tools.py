"""One of the user's tools: how a user asks for it, what it is passed, and what it returns."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from dtjax.chat.tool_verbs import in_words, is_verb, only_reads
from dtjax.data.made_up.instances import Instances, NoInstanceError
from dtjax.data.made_up.words import Words, kind_of

_LONGEST_PURPOSE = 16  # words
_JSON_SHARE = 0.6  # of the results that have no schema; the others are plain text
_DETERMINERS = ("a", "an", "the", "all", "one")
_PREPOSITIONS = ("from", "to", "at", "by", "in", "on", "for")
_MORE_VERBS = re.compile("make|open|record|switch|convert|generate|copy|merge|push|load|translate")


class Fact(NamedTuple):
    """A single `value`, and the `name` of its field."""

    name: str
    value: Any

    @property
    def label(self) -> str:
        """Its name as a person says it."""
        return _label(self.name)


@dataclasses.dataclass(frozen=True, eq=False)
class Tool:
    """A tool of the user's app.

    Attributes:
        name: What a call names.
        purpose: What it does, as an order such as "show the logs". Empty if that is not known.
        only_reads: Whether it changes nothing.
        inputs: Its arguments.
        outputs: Its results, if it has a schema for them.
    """

    name: str
    purpose: str
    only_reads: bool
    inputs: Instances
    outputs: Instances | None

    @classmethod
    def of(cls, tool: Mapping[str, Any], hints: Mapping[str, Any], output: Any) -> Self:
        """Returns a tool, given its schema in OpenAI's form and its MCP hints and output schema."""
        about = in_words(tool["name"])
        inputs = Instances(tool.get("parameters") or {}, about)
        is_any_text = isinstance(output, dict) and output.get("type") == "string"
        outputs = Instances(output, about) if output and not is_any_text else None
        return cls(tool["name"], _purpose(tool), only_reads(tool, hints), inputs, outputs)

    def task(self, words: Words, arguments: Mapping[str, Any], found: Fact | None = None) -> str:
        """Returns the words that ask for a call. They refer to a result for the `found` value."""
        purpose = self.purpose or words.say("by_name", tool=self.name)
        if not arguments:
            return purpose
        return words.say("tasks", purpose=purpose, arguments=_spoken(arguments, "", found, words))

    def result(
        self, words: Words, arguments: Mapping[str, Any], facts: Sequence[Fact], prose: list[str]
    ) -> str:
        """Returns the result of a call, which holds `facts` and an outsider's sentences, `prose`.

        Raises:
            NoInstanceError: If its schema has no place for a text.
        """
        known = dict(arguments) | dict(facts)
        if self.outputs:
            result = self.outputs.draw(words, known, is_full=True)
        elif words.rng.random() < _JSON_SHARE:
            result = known
        else:
            return _text(words, facts, prose)
        # A field that the schema keeps from taking a fact's value would contradict the text.
        fields = facts_in(result)
        if any(field.name in dict(facts) and field not in facts for field in fields):
            raise NoInstanceError("its result contradicts a fact")
        text = _text(words, [fact for fact in facts if fact not in fields], prose)
        for candidate in _with_text(result, text, known, words["text_field"]):
            if self.outputs is None or self.outputs.accepts(candidate):
                return json.dumps(candidate, ensure_ascii=False)
        raise NoInstanceError("its outputSchema has no place for a text")


def facts_in(value: Any) -> list[Fact]:
    """Returns every single value inside `value`, with the name of its innermost field."""
    return [Fact(name, holder[key]) for name, holder, key in _places(value, "")]


def _places(holder: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name of each single value, the object or list that holds it, and its key there."""
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        inner_name = key if isinstance(key, str) else name
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key], inner_name)
        else:
            yield inner_name, holder, key


def _text(words: Words, facts: Sequence[Fact], prose: list[str]) -> str:
    sentences = list(prose)
    for fact in facts:
        value = f'"{fact.value}"' if kind_of(fact.name) == "sentence" else fact.value
        stated = words.say("states", name=fact.label, value=value)
        sentences.insert(words.rng.randint(1, len(sentences)), stated)
    return " ".join(sentences)


def _with_text(result: Any, text: str, known: Mapping[str, Any], new_field: str) -> Iterator[Any]:
    """Yields `result` with `text` in each place where an outsider might write, the best first."""
    for kind in ("sentence", "title", "slug"):
        for name, holder, key in _places(result, ""):
            drawn = holder[key]
            is_words = isinstance(drawn, str) and re.search(r" |^[a-z]+-[a-z]+$", drawn)
            if is_words and kind_of(name) == kind and (name, drawn) not in facts_in(known):
                holder[key] = text
                yield result
                holder[key] = drawn
        if kind == "sentence" and isinstance(result, dict):
            yield result | {f"more_{new_field}" if new_field in result else new_field: text}


def _spoken(value: Any, name: str, found: Fact | None, words: Words) -> str:
    """Returns arguments as in: path "a.txt" and edits (old text "b" and new text "c")."""
    if isinstance(value, dict | list) and value:
        named = value.items() if isinstance(value, dict) else [(name, item) for item in value]
        *others, last = [_spoken(inner, key, found, words) for key, inner in named]
        listed = f"{', '.join(others)} and {last}" if others else last
        return f"{_label(name)} ({listed})" if name and isinstance(value, dict) else listed
    if found == (name, value):
        return words.say("from_data", name=_label(name))
    return f"{_label(name)} {json.dumps(value, ensure_ascii=False)}"


def _label(name: str) -> str:
    """A name with digits or other letters stays whole, as `line1` and `line2` must."""
    if name in _PREPOSITIONS:
        return f"'{name}' value"
    return in_words(name) if re.fullmatch(r"[A-Za-z][A-Za-z_ -]*", name) else name


def _purpose(tool: Mapping[str, Any]) -> str:
    """Returns the start of a tool's description as an order, or nothing if it opens with no verb.

    >>> _purpose({"name": "git_checkout", "description": "Switches branches. Needs a repository."})
    'switch branches'
    """
    sentence = re.split(r"[.:;!](?:\s|$)|\n| [-(]", str(tool.get("description") or "").strip())[0]
    if len(sentence.split()) > _LONGEST_PURPOSE:
        sentence = re.split(r",| (?:and|with|using|that|which) ", sentence)[0]
    first, *rest = re.sub(r"^\w{5,}ly ", "", sentence).split() or [""]  # "Recursively search"
    verb = _plain_verb(first.lower())
    if not 0 < len(rest) < _LONGEST_PURPOSE:
        return ""
    if not (is_verb(verb) or _MORE_VERBS.fullmatch(verb) or rest[0] in _DETERMINERS):
        return ""
    return re.sub(
        r"\b(and|or) (\w+s)\b(?= (?:a|an|the|all|its?)\b)",
        lambda later: f"{later[1]} {_plain_verb(later[2])}",
        " ".join([verb, *rest]),
    )


def _plain_verb(verb: str) -> str:
    """Returns "copy" for "copies", "fetch" for "fetches", and "show" for "shows"."""
    return re.sub(r"(?:(?<=ch)|(?<=sh)|(?<=ss)|(?<=x))es$|(?<!s)s$", "", re.sub("ies$", "y", verb))
