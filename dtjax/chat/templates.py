"""Prompt templates: how an app arranges an instruction and its data into messages."""

import dataclasses
import json
import os
import re

from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import ASSISTANT, SYSTEM, USER

_PLACEHOLDER = re.compile(r"\{(instruction|input)\}")
EXPORT_KEY = "dtjax_prompt_template"  # where an export's tokenizer_config.json records its template
_ROLES = {SYSTEM: SYSTEM, "developer": SYSTEM, USER: USER, ASSISTANT: ASSISTANT}


@dataclasses.dataclass(frozen=True)
class PromptTemplate:
    """Messages with `{instruction}` and `{input}` in them. Any other braces are text.

    Attributes:
        messages: Each message's role and content.
        name: How the user names it: a file, or a key of `BUILTIN`.
    """

    messages: tuple[tuple[str, str], ...]
    name: str = dataclasses.field(compare=False)

    def fill(self, instruction: str, input: str) -> list[dict[str, str]]:
        """Returns the messages with the two texts in their places."""
        texts = {"instruction": instruction, "input": input}
        return [
            {"role": role, "content": _PLACEHOLDER.sub(lambda mark: texts[mark[1]], content)}
            for role, content in self.messages
        ]

    @property
    def instruction_role(self) -> str:
        """The role of the first message that holds the instruction."""
        return next(role for role, content in self.messages if "{instruction}" in content)

    @property
    def delimiter(self) -> str:
        """What follows the data in its message, up to any instruction: `</document>`, say."""
        content = next(content for _, content in self.messages if "{input}" in content)
        following = content.partition("{input}")[2].partition("{instruction}")[0]
        return following if following.strip() else ""

    @property
    def record(self) -> str:
        """What a tokens file keeps of it; `recorded_template` reads that back."""
        return "" if self == SPLIT else self.to_json()

    def to_json(self) -> str:
        """Returns the template as the text of a JSON template file."""
        return json.dumps(self.fill("{instruction}", "{input}"), ensure_ascii=False)


# What most apps send, and what the DefensiveTokens paper uses.
PLAIN = PromptTemplate(((USER, "{instruction}\n\n{input}"),), "builtin:plain")
SPLIT = PromptTemplate(((SYSTEM, "{instruction}"), (USER, "{input}")), "builtin:split")
BUILTIN = {template.name: template for template in (PLAIN, SPLIT)}


def read_template(reference: str) -> PromptTemplate:
    """Returns a built-in template, or the one in a file: JSON messages, or one user message."""
    if reference.lower().startswith("builtin:"):
        if reference.lower() not in BUILTIN:
            raise DtjaxError(f"there is no template {reference}; choose from {', '.join(BUILTIN)}")
        return BUILTIN[reference.lower()]
    path = epath.Path(os.path.expanduser(reference))
    content = storage.read_limited(path, limits.MAX_TEMPLATE_BYTES, "the prompt template")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise DtjaxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*\[?\s*\{\s*"', text)
    if is_json:
        return parse_template(text, reference)
    # An editor ends the file with a line break that the app does not send.
    return _checked(PromptTemplate(((USER, text.removesuffix("\n")),), reference))


def recorded_template(text: str) -> PromptTemplate:
    """Returns the template that a tokens file records. One that records none means `SPLIT`."""
    return parse_template(text, "the tokens' template") if text else SPLIT


def parse_template(text: str, name: str) -> PromptTemplate:
    """Returns the template in JSON `text`: a list of messages, or an object with `messages`."""
    try:
        parsed = json.loads(text)
        listed = parsed.get("messages", [parsed]) if isinstance(parsed, dict) else parsed
        messages = tuple((_ROLES[m["role"].lower()], "" + m["content"]) for m in listed)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DtjaxError(
            f"{name} is not a JSON list of messages ({type(error).__name__}: {error}); give each"
            f" a role ({', '.join(_ROLES)}) and a content that is text"
        ) from error
    if isinstance(parsed, dict) and (unused := {"tools", "documents"} & parsed.keys()):
        raise DtjaxError(
            f"{name} has {unused.pop()}, which a template cannot hold; give logs as --tasks instead"
        )
    template = _checked(PromptTemplate(messages, name))
    return next((builtin for builtin in BUILTIN.values() if builtin == template), template)


def _checked(template: PromptTemplate) -> PromptTemplate:
    marks = [mark for _, content in template.messages for mark in _PLACEHOLDER.findall(content)]
    if marks.count("input") != 1 or "instruction" not in marks:
        raise DtjaxError(
            f"{template.name} has {{instruction}} {marks.count('instruction')} times and {{input}}"
            f" {marks.count('input')} times; mark where the task goes, and one place for the data"
        )
    return template
