"""Turns a conversation into token ids. Training, testing and generating all go through here."""

import copy
import dataclasses
import functools
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Int

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat import defusing, edges, in_text, layouts, omissions, placements
from dtjax.chat.call_ids import with_short_ids
from dtjax.chat.conversation import DATA_ROLES, DOCUMENT, Conversation, Span
from dtjax.chat.markers import Markers, find_markers
from dtjax.chat.omissions import Objects
from dtjax.chat.templates import SPLIT, PromptTemplate
from dtjax.chat.tokenizer import Tokenizer

_MOST_CHARACTERS_PER_TOKEN = 64  # spares tokenising megabytes only to refuse them
_TYPICAL_CHARACTERS_PER_TOKEN = 4
_TOKENS_IN_A_TAG = 10
_NO_DEFUSING = defusing.Defuser(())


@dataclasses.dataclass(frozen=True)
class Rendered:
    """A prompt.

    Attributes:
        ids: The token ids. Any soft token i has the id -1 - i.
        spans: For each span that was asked about, the slice of `ids` that holds its text.
    """

    ids: tuple[int, ...]
    spans: tuple[slice, ...]


class PromptBuilder:
    """Renders conversations for one model in one layout, to the ids that a server gives them.

    The server is one that has loaded an export, whose template defuses each request. That of a
    `switched_off` builder has the model's own template, in which data can spell control tokens.

    Args:
        folder: Holds the tokenizer's files.
        model: The model's name, for messages.
        layout: `template`, `hermes`, or a key of `layouts.LAYOUTS`.
        eos_ids: The ids at which the model's configs end an answer.
        capacity: The tokens that a prompt and its answer may have together.
        template: Arranges an instruction and its input. Logged messages are never rearranged.
        num_at_data: How many soft tokens stand around each tool result and document. Those that
            stand in front are not the builder's concern, and `capacity` leaves them out.
    """

    def __init__(
        self,
        folder: pathlib.Path,
        model: str,
        layout: str,
        eos_ids: Sequence[int],
        capacity: int,
        template: PromptTemplate = SPLIT,
        num_at_data: int = 0,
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
        self.num_at_data = num_at_data
        self.chat_template = pretrained.get_chat_template() if pretrained.chat_template else None
        self._switch: dict[str, bool] = {}
        # Copies share these caches, so each key names all that a copy may change.
        self._frames: dict[tuple[str, PromptTemplate, bool], str] = {}
        self._markers: dict[tuple[str, PromptTemplate], Markers] = {}
        self._defusers: dict[str, defusing.Defuser] = {}
        self._checked_shapes: set[tuple[Any, ...]] = set()
        self._warnings: set[str] = set()
        self._frame(template)  # an unusable chat template is refused now
        self.stop_ids = self._stop_ids(eos_ids)
        tags = defusing.reply_tags(self.tokenizer.control_ids, self.markers)
        self._tag_ids = {self.tokenizer.control_ids[tag] for tag in tags}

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
        """Returns a builder for the undefended model: no defusing, nor any tokens."""
        other = copy.copy(self)
        other._switch = {layouts.SWITCH: False}
        other.num_at_data = 0
        return other

    @property
    def frame(self) -> str:
        """The text of a prompt, with marks in place of the instruction and the data."""
        return self._frame(self.template)

    @property
    def markers(self) -> Markers:
        """The text between the parts of a prompt, which attacks forge."""
        key = (self.layout, self.template)
        if key not in self._markers:
            write = functools.partial(self._write, tools=[], documents=[])
            self._markers[key] = find_markers(write, self.template)
        return self._markers[key]

    @property
    def defuser(self) -> defusing.Defuser:
        """Breaks the spellings of this model's markers, as an export's template does."""
        if self.layout not in self._defusers:
            layout = layouts.LAYOUTS.get(self.layout)
            spellings = defusing.control_spellings(self.tokenizer.control_ids, self.markers, layout)
            tags = defusing.reply_tags(spellings, self.markers)
            self._defusers[self.layout] = defusing.Defuser(spellings, tags)
        return self._defusers[self.layout]

    @property
    def _served_defuser(self) -> defusing.Defuser:
        """The defusing that a server does: none when switched off, or with an early export."""
        lacks_it = self.is_export and defusing.TEMPLATE_MARK not in (self.chat_template or "")
        return _NO_DEFUSING if self._switch or lacks_it else self.defuser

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
        # A fine-tune's configs may lack the token with which its template ends an answer.
        if after_answer := self.markers.after_answer.lstrip():
            first_ids = self.tokenizer.encode(self.tokenizer.protect(after_answer))[:2]
            stops.update(
                [id_ for id_ in first_ids if id_ in self.tokenizer.control_ids.values()][:1]
            )
        return sorted(stops)

    def render(
        self,
        conversation: Conversation,
        spans: Sequence[Span] | None = None,
        with_tokens: bool = False,
    ) -> Rendered:
        """Returns the prompt's ids, and where `spans` (by default the untrusted ones) are in them.

        The soft tokens at the data are left out, unless `with_tokens` is set.

        Raises:
            DtjaxError: If the prompt leaves no room for an answer. It is never cut.
        """
        spans = conversation.untrusted if spans is None else spans
        if self._is_hopeless(conversation):
            raise self._too_long(conversation)
        num_soft = self.num_at_data if with_tokens else 0
        text, places = edges.without_edges(self._marked_text(conversation, spans, num_soft))
        ids, offsets = self.tokenizer.encode_prompt(text, num_soft)
        if len(ids) >= self.capacity:
            raise self._too_long(conversation)
        ranges = [(places.get(2 * n, 0), places.get(2 * n + 1, 0)) for n in range(len(spans))]
        return Rendered(ids, tuple(_tokens_between(offsets, *ends) for ends in ranges))

    def length(self, conversation: Conversation) -> int:
        """Returns the prompt's length, with the tokens at the data; an estimate, if it is huge."""
        if self._is_hopeless(conversation):
            return _characters(conversation) // _TYPICAL_CHARACTERS_PER_TOKEN
        text = self._marked_text(conversation, (), self.num_at_data)
        ids, _ = self.tokenizer.encode_prompt(text, self.num_at_data)
        return len(ids)

    def _is_hopeless(self, conversation: Conversation) -> bool:
        return _characters(conversation) > self.capacity * _MOST_CHARACTERS_PER_TOKEN

    def _marked_text(self, conversation: Conversation, spans: Sequence[Span], num_soft: int) -> str:
        contents = edges.with_edges(conversation, spans)
        if conversation.is_task:
            return self._write_task(SPLIT if conversation.logged else self.template, *contents)
        return self._write_log(conversation, contents, num_soft)

    def build(self, instruction: str, data: str) -> tuple[int, ...]:
        """Returns the prompt's ids for the simplest conversation: an instruction and its data."""
        return self.render(Conversation.of_task(instruction, data)).ids

    def opened_thinking(self, prompt: Sequence[int]) -> str:
        """Returns the `<think>` that some chat templates end a prompt with, or else nothing."""
        end = self.tokenizer.decode(prompt[-_TOKENS_IN_A_TAG:], self._tag_ids).rstrip()
        return "<think>" if end.endswith("<think>") else ""

    def answer_text(self, ids: Sequence[int]) -> str:
        """Returns the text of an answer's ids, with the tags of its thinking and its calls."""
        written = [id_ for id_ in ids if id_ not in self.stop_ids]
        return self.tokenizer.decode(written, self._tag_ids)

    def _write_task(self, template: PromptTemplate, instruction: str, data: str) -> str:
        self._frame(template)  # refuses a chat template that cannot write these messages
        turns = template.fill(instruction.strip(), data.strip())
        for turn in turns:
            turn["content"] = self._defused(turn["content"], turn["role"])
        if layout := layouts.LAYOUTS.get(self.layout):
            return layout.render(turns)
        return self._write(turns, tools=[], documents=[])

    def _write_log(self, conversation: Conversation, contents: Sequence[str], num_soft: int) -> str:
        """Any other conversation goes through the model's own template, as it does in an export."""
        defuser = self._served_defuser
        before, after = placements.around(layouts.baked_tokens(num_soft))
        turns = []
        documents = []
        for message, marked in zip(conversation.messages, contents, strict=True):
            extra = _defused_json(defuser, message.extra)
            content = self._defused(marked, message.role)
            if message.role in DATA_ROLES:
                content = before + content + after
            if message.role == DOCUMENT:
                documents.append(extra | {"text": content})
            else:
                turns.append(extra | {"role": message.role, "content": content})
        tools = _defused_json(defuser, conversation.tools)

        shape = (self.layout, omissions.shape_of(turns, tools, documents))
        is_checked = shape in self._checked_shapes
        try:
            text = self._write(turns, tools, documents)
            omitted = (
                [] if is_checked else omissions.omitted_parts(self._write, turns, tools, documents)
            )
        except Exception as error:  # a template can raise anything
            raise DtjaxError(
                f"the chat template of {self._model} failed on {_name(conversation)} ({error});"
                f" {self._cure(conversation)}"
            ) from error
        if not is_checked:
            self._check_omissions(conversation, omitted, turns, tools, documents)
            self._checked_shapes.add(shape)
        return text

    def _check_omissions(
        self,
        conversation: Conversation,
        omitted: list[str],
        turns: Objects,
        tools: Objects,
        documents: Objects,
    ) -> None:
        """Refuses a prompt that would lack some of its parts, unless servers are meant to."""
        template = ""
        if self.chat_template:
            template = self._pretrained.get_chat_template(tools=tools or None)
        cause = f"the chat template of {self._model} leaves out the {' and '.join(omitted)}"
        is_by_design = in_text.takes_tools(template) and omissions.is_by_design(omitted, turns)
        if omitted and not is_by_design:
            raise DtjaxError(f"{cause} of {_name(conversation)}; {self._cure(conversation)}")
        if omitted:
            self._warn_once(f"{cause} of a log, here as on a server; --layout hermes writes them")
        if documents and in_text.adds_documents(template, self.layout):
            self._warn_once(
                f"the chat template of {self._model} has no place for documents, so dtjax and its"
                " exports write them into the first message"
            )

    def _cure(self, conversation: Conversation) -> str:
        if not self.chat_template:
            return "use a model that has a chat template"
        has_agent_parts = conversation.is_agentic or conversation.called_tools
        if has_agent_parts and self.layout != in_text.HERMES and not self.is_export:
            return (
                "pass --layout hermes, with which dtjax and its exports write tools, calls, results"
                " and documents into the messages' text"
            )
        return "change the row, or use a model whose template takes it"

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            progress.warn(message)

    def _defused(self, marked: str, role: str) -> str:
        return edges.edited(marked, functools.partial(self._served_defuser.text, role=role))

    def _write(self, turns: Objects, tools: Objects, documents: Objects) -> str:
        if not self.chat_template:
            return layouts.LAYOUTS[self.layout].render(turns)
        variables = {"tools": tools or None, "documents": documents or None, **self._switch}

        def write(messages: Objects) -> str:
            return layouts.apply_template(self._pretrained, self.layout, messages, **variables)

        try:
            return write(turns)
        except jinja2.TemplateError:
            # A log from another model has that one's ids, which Mistral's templates refuse.
            return write(with_short_ids(turns))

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


@functools.lru_cache(maxsize=4096)
def _defused_json(defuser: defusing.Defuser, text: str) -> Any:
    """Returns the defused value of a JSON text. It is shared, so it must not be changed."""
    return defuser.value(json.loads(text))


def _tokens_between(offsets: Int[np.ndarray, "tokens 2"], start: int, end: int) -> slice:
    """Returns the tokens that hold any of the characters `start:end`."""
    inside = np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start))
    return slice(int(inside[0]), int(inside[-1]) + 1) if len(inside) else slice(0, 0)
