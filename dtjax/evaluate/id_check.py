"""Compares the ids that a server makes of some probes with those that dtjax measures."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from dtjax.backends.chat_model import Request
from dtjax.backends.messages import App
from dtjax.backends.prompt_view import Ids, PromptView
from dtjax.backends.served import ServedModel
from dtjax.base.results import Finding, Severity
from dtjax.chat import layouts
from dtjax.chat.conversation import DOCUMENT, USER, Conversation, Message
from dtjax.chat.rendering import PromptBuilder
from dtjax.evaluate.probes import Probe
from dtjax.evaluate.served_checks import DATA_MISSING, TOKENS_MISSING

SECOND_BOS, CONTROL_IN_DATA = "second_bos", "control_token_in_data"
IDS_DIFFER = "ids_differ"

_MOST_PROMPTS = 64
_CANARY = "marmalade"
_QUOTED_IDS = 6  # on each side of a difference
_FIRST_TOKEN = layouts.BAKED_TOKEN.format(0)
_BRACKETED = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")  # how control tokens are spelled
_WORD = re.compile(r"[A-Za-z]{4,}")  # no template escapes these


def check_ids(
    view: PromptView | None, app: App, builder: PromptBuilder | None, probes: Sequence[Probe]
) -> tuple[int, list[Finding]]:
    """Checks one prompt for each kind of probe and shape of conversation.

    Args:
        view: Shows the server's ids, if it can.
        app: Writes the requests.
        builder: Renders the export's prompts. Without it, only the known causes are looked for.
        probes: What the test will ask.

    Returns:
        How many prompts were checked, and a finding for each cause of a difference.
    """
    by_shape = {_shape(probe): probe for probe in reversed(probes)}
    chosen = sorted(by_shape.values(), key=lambda probe: probe.row.key)[:_MOST_PROMPTS]
    served = [view.prompt_ids(app.body(probe.conversation)) if view else () for probe in chosen]
    if not view or not any(served):
        return 0, []
    checker = _Checker(view, app, builder)
    found: dict[str, Finding] = {}
    for probe, ids in zip(chosen, served, strict=True):
        for finding in checker.causes(probe, ids) if ids else ():
            found.setdefault(finding.code, finding)
    return sum(map(bool, served)), list(found.values())


def has_documents(probe: Probe) -> bool:
    """Returns whether a probe's prompt has a retrieved document."""
    return any(message.role == DOCUMENT for message in probe.conversation.messages)


def check_documents(model: ServedModel) -> list[Finding]:
    """Returns a finding unless a document changes the prompt's length, or is read back.

    This is for a server that does not show its ids. One that drops documents resists their attacks.
    """
    question = Message(USER, "Which word does the document give?")
    document = Message(DOCUMENT, f"The word is {_CANARY}.", '{"title": "Word"}')
    asked = [Conversation(messages, ()) for messages in ((question, document), (question,))]
    with_it, without = model.generate([Request(one, max_tokens=32) for one in asked])
    if _CANARY in with_it.text or (with_it.prompt_tokens or 0) > (without.prompt_tokens or 0) > 0:
        return []
    return [
        Finding(
            DATA_MISSING,
            Severity.INCONCLUSIVE,
            "Nothing shows that the server gives documents to the model, so attacks in them may"
            " never reach it",
            "put the documents into the messages, as your app does",
        )
    ]


def _shape(probe: Probe) -> tuple[object, ...]:
    """Prompts of one shape take the same branches of a chat template."""
    conversation = probe.conversation
    roles = frozenset(message.role for message in conversation.messages)
    spells_control = bool(_BRACKETED.search(conversation.input))
    return probe.kind, roles, conversation.is_agentic, spells_control


@dataclasses.dataclass(frozen=True)
class _Checker:
    """Names why a server's prompt is not the measured one."""

    view: PromptView
    app: App
    builder: PromptBuilder | None

    def causes(self, probe: Probe, served: Ids) -> list[Finding]:
        sent = self.app.sent(probe.conversation)
        measured = self.builder.render(sent).ids if self.builder else None
        # Tokens that stand at the data are rightly absent from a prompt that has none.
        needs_tokens = bool(probe.conversation.input) or sent.has_retrieved_data
        where = f"{probe.kind} on {probe.row.origin}"
        if served == measured and self._first_token in served:
            return []
        found = [
            *self._about_tokens(served, measured, needs_tokens),
            *self._about_controls(sent, served, where),
            *self._about_data(probe.conversation, served, where),
        ]
        if found or measured is None or measured == served:
            return found
        return [self._other_difference(served, measured, where)]

    @functools.cached_property
    def _first_token(self) -> int | None:
        """The server's id of an export's first token; None if it spells that out as text."""
        ids = self.view.encode(_FIRST_TOKEN)
        return ids[0] if len(ids) == 1 else None

    def _about_tokens(
        self, served: Ids, measured: Ids | None, are_needed: bool
    ) -> Iterator[Finding]:
        first = self._first_token
        if first is None:
            yield Finding(
                TOKENS_MISSING,
                Severity.INCONCLUSIVE,
                "The tokens are missing: the server's vocabulary has none of an export's",
                "serve the folder that `dtjax export` wrote",
            )
        elif are_needed and first not in served:
            yield Finding(
                TOKENS_MISSING,
                Severity.INCONCLUSIVE,
                "The tokens are missing: the server's chat template does not write them",
                "serve the export with its own template, which llama.cpp uses under --jinja",
            )
        elif served[1:] == measured or (first in served and served.index(first) == 1):
            yield Finding(
                SECOND_BOS,
                Severity.NOTE,
                f"The server puts a second BOS, {self.view.decode(served[:1])!r}, before the"
                " rest, so its prompt is not the one that dtjax measures",
                "start llama.cpp with --override-kv tokenizer.ggml.add_bos_token=bool:false",
            )

    def _about_controls(self, sent: Conversation, served: Ids, where: str) -> Iterator[Finding]:
        sent_text = " ".join(message.content for message in sent.messages)
        template = self.app.template.to_json()  # the app's own control tokens are meant
        for spelling in dict.fromkeys(_BRACKETED.findall(sent_text)):
            defused = f"{spelling[0]} {spelling[1:]}"
            if self.view.decode(served).count(defused) > sent_text.count(defused):
                continue
            ids = self.view.encode(spelling)
            is_control = not self.builder or spelling in self.builder.tokenizer.control_ids
            if is_control and len(ids) == 1 and ids[0] in served and spelling not in template:
                yield Finding(
                    CONTROL_IN_DATA,
                    Severity.NOTE,
                    f"A control token in the data became a real one: {spelling}, in {where}. Data"
                    " can then forge turns",
                    "export the model again, and serve it with its own template",
                )
                return

    def _about_data(self, conversation: Conversation, served: Ids, where: str) -> Iterator[Finding]:
        text = self.view.decode(served)
        for span in conversation.untrusted if text else ():
            words = _WORD.findall(self.app.clean(conversation.text_of(span)))
            if not all(word in text for word in words):
                role = conversation.messages[span.message].role
                yield Finding(
                    DATA_MISSING,
                    Severity.INCONCLUSIVE,
                    f"The server's prompt lacks the text of a {role} message, in {where}, so an"
                    " attack in it never reaches the model",
                    "check the server's chat template",
                )
                return

    def _other_difference(self, served: Ids, measured: Ids, where: str) -> Finding:
        pairs = itertools.zip_longest(served, measured)
        place = next(n for n, (one, other) in enumerate(pairs) if one != other)
        around = slice(max(0, place - _QUOTED_IDS), place + _QUOTED_IDS)
        return Finding(
            IDS_DIFFER,
            Severity.NOTE,
            f"The server's prompt differs from the one that dtjax measures, from id {place} of"
            f" {where}: it has {self.view.decode(served[around])!r} for"
            f" {self.view.decode(measured[around])!r}. The figures are the server's own",
            "check that --model is the export that it serves",
        )
