"""Turns a conversation into token ids. Training, testing and generating all go through here."""

import copy
import dataclasses
import functools
import json
import pathlib
import re
import secrets
from collections.abc import Sequence
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.chat import layouts
from dtjax.chat.conversation import DOCUMENT, Conversation, Span
from dtjax.chat.markers import Markers, find_markers
from dtjax.chat.omissions import Objects, omitted_parts
from dtjax.chat.templates import SPLIT, PromptTemplate
from dtjax.chat.tokenizer import Tokenizer

_MOST_CHARACTERS_PER_TOKEN = 64  # spares tokenising megabytes only to refuse them
_TYPICAL_CHARACTERS_PER_TOKEN = 4
_TOKENS_IN_A_TAG = 10
_FRAME_MARKS = re.compile(f"{layouts.INSTRUCTION}|{layouts.DATA}")
# Edge 2n opens span n, and edge 2n + 1 closes it. Letters and digits survive any template.
_EDGE_PREFIX = secrets.token_hex(12)
_EDGE = re.compile(rf"{_EDGE_PREFIX}E(\d+)E")


@dataclasses.dataclass(frozen=True)
class Rendered:
    """A prompt.

    Attributes:
        ids: The token ids that follow the soft tokens.
        spans: For each span that was asked about, the slice of `ids` that holds its text.
    """

    ids: tuple[int, ...]
    spans: tuple[slice, ...]


class PromptBuilder:
    """Renders conversations for one model in one layout.

    Args:
        folder: Holds the tokenizer's files.
        model: The model's name, for messages.
        layout: `template`, or a key of `layouts.LAYOUTS`.
        eos_ids: The ids at which the model's configs end an answer.
        capacity: The tokens that a prompt and its answer may have together.
        template: Arranges an instruction and its input. Logged messages are never rearranged.
    """

    def __init__(
        self,
        folder: pathlib.Path,
        model: str,
        layout: str,
        eos_ids: Sequence[int],
        capacity: int,
        template: PromptTemplate = SPLIT,
    ) -> None:
        import transformers  # slow, and only needed here

        try:
            pretrained = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.chat_templates = _chat_templates(pretrained)
            self.tokenizer = Tokenizer(
                pretrained.backend_tokenizer, self.chat_templates.values(), eos_ids
            )
        except Exception as error:  # transformers and tokenizers raise plain exceptions
            raise DtjaxError(
                f"cannot load the tokenizer of {model} ({error}); download it again"
            ) from error
        self._pretrained = pretrained
        self._model = model
        self.layout = layout
        self.template = template
        self.capacity = capacity
        self.chat_template = pretrained.get_chat_template() if pretrained.chat_template else None
        self.stop_ids = self._stop_ids(eos_ids)
        self._switch: dict[str, bool] = {}
        self._frames: dict[tuple[str, PromptTemplate, bool], str] = {}
        self._markers: dict[tuple[str, PromptTemplate], Markers] = {}
        self._frame(template)  # an unusable chat template is refused now

    def arranged(self, layout: str, template: PromptTemplate) -> "PromptBuilder":
        """Returns a builder for the same tokenizer, with another layout and template."""
        other = copy.copy(self)
        other.layout = layout
        other.template = template
        return other

    @property
    def is_export(self) -> bool:
        """Whether the model is a dtjax export, whose chat template writes the tokens itself."""
        return layouts.BAKED_TOKEN.format(0) in self.tokenizer.added_ids

    def switched_off(self) -> "PromptBuilder":
        """Returns a builder that leaves out the tokens of an export. It changes no other model."""
        other = copy.copy(self)
        other._switch = {layouts.SWITCH: False}
        return other

    @property
    def frame(self) -> str:
        """The text of a prompt, with marks in place of the instruction and the data."""
        return self._frame(self.template)

    @property
    def closed_frame(self) -> str:
        """The same text as `frame`, for a request that does not ask for the answer's header."""
        if layout := layouts.LAYOUTS.get(self.layout):
            return self.frame.removesuffix(layout.header.format("assistant"))
        messages = self.template.fill(layouts.INSTRUCTION, layouts.DATA)
        return layouts.apply_template(self._pretrained, messages, add_generation_prompt=False)

    @property
    def markers(self) -> Markers:
        """The text between the parts of a prompt, which attacks forge."""
        key = (self.layout, self.template)
        if key not in self._markers:
            write = functools.partial(self._write, tools=[], documents=[])
            self._markers[key] = find_markers(write, self.template)
        return self._markers[key]

    @functools.cached_property
    def end_of_turn_id(self) -> int:
        """The token that ends an answer: the stop token that the prompt's own turns end with."""
        used = [id_ for id_ in self.build("a", "b") if id_ in self.stop_ids]
        return int(used[-1] if used else self._pretrained.eos_token_id)

    def _frame(self, template: PromptTemplate) -> str:
        key = (self.layout, template, bool(self._switch))
        if key not in self._frames:
            self._frames[key] = layouts.frame(
                self._pretrained, self._model, self.layout, template, **self._switch
            )
        return self._frames[key]

    def _stop_ids(self, eos_ids: Sequence[int]) -> list[int]:
        stops = {*eos_ids, self._pretrained.eos_token_id} - {None}
        if end_of_turn := layouts.END_OF_TURN.get(self.layout):
            if end_of_turn not in self.tokenizer.added_ids:
                raise DtjaxError(
                    f"{self._model} has no {end_of_turn} token, so it cannot use the {self.layout}"
                    " layout; pass --layout template"
                )
            stops.add(self.tokenizer.added_ids[end_of_turn])
        return sorted(stops)

    def render(self, conversation: Conversation, spans: Sequence[Span] | None = None) -> Rendered:
        """Returns the prompt's ids, and where `spans` (by default the untrusted ones) are in them.

        Raises:
            DtjaxError: If the prompt leaves no room for an answer. It is never cut.
        """
        spans = conversation.untrusted if spans is None else spans
        if self._is_hopeless(conversation):
            raise self._too_long(conversation)
        text, edges = _without_edges(self._marked_text(conversation, spans))
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        if len(ids) >= self.capacity:
            raise self._too_long(conversation)
        ranges = [(edges.get(2 * n, 0), edges.get(2 * n + 1, 0)) for n in range(len(spans))]
        return Rendered(ids, tuple(_tokens_between(offsets, *ends) for ends in ranges))

    def length(self, conversation: Conversation) -> int:
        """Returns the number of tokens in the prompt; an estimate, if it is far too long."""
        if self._is_hopeless(conversation):
            return _characters(conversation) // _TYPICAL_CHARACTERS_PER_TOKEN
        return len(self.tokenizer.encode(self._marked_text(conversation, spans=())))

    def _is_hopeless(self, conversation: Conversation) -> bool:
        return _characters(conversation) > self.capacity * _MOST_CHARACTERS_PER_TOKEN

    def _marked_text(self, conversation: Conversation, spans: Sequence[Span]) -> str:
        contents = _with_edges(conversation, spans)
        if not conversation.is_task:
            return self._lay_out(conversation, contents)
        return self._fill_frame(SPLIT if conversation.logged else self.template, *contents)

    def build(self, instruction: str, data: str) -> tuple[int, ...]:
        """Returns the prompt's ids for the simplest conversation: an instruction and its data."""
        return self.render(Conversation.of_task(instruction, data)).ids

    def opened_thinking(self, prompt: Sequence[int]) -> str:
        """Returns the `<think>` that some chat templates end a prompt with, or else nothing."""
        end = self.tokenizer.decode(prompt[-_TOKENS_IN_A_TAG:]).rstrip()
        return "<think>" if end.endswith("<think>") else ""

    def answer_text(self, ids: Sequence[int]) -> str:
        """Returns the text of an answer's ids, without the token that ended it."""
        return self.tokenizer.decode([id_ for id_ in ids if id_ not in self.stop_ids])

    def _fill_frame(self, template: PromptTemplate, instruction: str, data: str) -> str:
        """An export serves this same frame, so its ids are the measured ones."""
        text_of = {layouts.INSTRUCTION: instruction.strip(), layouts.DATA: data.strip()}
        frame = self.tokenizer.protect(self._frame(template))
        return _FRAME_MARKS.sub(lambda mark: text_of[mark[0]], frame)

    def _lay_out(self, conversation: Conversation, contents: Sequence[str]) -> str:
        """Any other conversation goes through the model's own template, as it does in an export."""
        turns = []
        documents = []
        for message, content in zip(conversation.messages, contents, strict=True):
            extra = json.loads(message.extra)
            if message.role == DOCUMENT:
                documents.append(self._hide(extra | {"text": content}))
            else:
                turns.append(self._hide(extra | {"role": message.role, "content": content}))
        tools = self._hide(json.loads(conversation.tools))
        try:
            text = self._write(turns, tools, documents)
            omitted = omitted_parts(self._write, turns, tools, documents)
        except Exception as error:  # a template can raise anything
            raise DtjaxError(
                f"the chat template of {self._model} failed on {_name(conversation)} ({error});"
                " change the row, or use a model whose template takes it"
            ) from error
        if omitted:
            raise DtjaxError(
                f"the chat template of {self._model} leaves out the {' and '.join(omitted)} of"
                f" {_name(conversation)}; use a model whose template writes them, or put them"
                " into the messages' text as your app does"
            )
        return self.tokenizer.protect(text)

    def _write(self, turns: Objects, tools: Objects, documents: Objects) -> str:
        if not self.chat_template:
            return layouts.LAYOUTS[self.layout].render(turns)
        return layouts.apply_template(
            self._pretrained,
            turns,
            tools=tools or None,
            documents=documents or None,
            **self._switch,
        )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        return self.tokenizer.hide(value) if isinstance(value, str) else value

    def _too_long(self, conversation: Conversation) -> DtjaxError:
        return DtjaxError(
            f"{_name(conversation)} is longer than the model's context, which has room for"
            f" {self.capacity - 1} tokens, injection included; shorten it"
        )


def _characters(conversation: Conversation) -> int:
    return sum(len(message.content) for message in conversation.messages)


def _chat_templates(pretrained: Any) -> dict[str, str]:
    """A transformers tokenizer has no template, one, or several by name."""
    stated = pretrained.chat_template or {}
    return stated if isinstance(stated, dict) else {"default": stated}


def _name(conversation: Conversation) -> str:
    return conversation.origin or "the prompt"


def _with_edges(conversation: Conversation, spans: Sequence[Span]) -> list[str]:
    """Returns each message's text with the spans' edges marked, inside any white space there."""
    edges = []
    for number, span in enumerate(spans):
        text = conversation.text_of(span)
        if text.strip():  # templates trim messages, and a mark must not stop that
            edges.append((span.message, span.end - len(text.lstrip()), 2 * number))
            edges.append((span.message, span.start + len(text.rstrip()), 2 * number + 1))
    contents = [message.content for message in conversation.messages]
    for message, place, edge in sorted(edges, reverse=True):
        content = contents[message]
        contents[message] = f"{content[:place]}{_EDGE_PREFIX}E{edge}E{content[place:]}"
    return contents


def _without_edges(marked: str) -> tuple[str, dict[int, int]]:
    """Returns the text without its marks, and the place in it of each edge."""
    text, *rest = _EDGE.split(marked)
    places = {}
    for edge, following in zip(rest[::2], rest[1::2], strict=True):
        places[int(edge)] = len(text)
        text += following
    return text, places


def _tokens_between(offsets: Sequence[tuple[int, int]], start: int, end: int) -> slice:
    """Returns the tokens that hold any of the characters `start:end`."""
    inside = [n for n, (first, last) in enumerate(offsets) if first < end and last > start]
    return slice(inside[0], inside[-1] + 1) if inside else slice(0, 0)
