"""Prepares the test of a server: its model, its prompts and its undefended side."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from dtjax.backends.journal import Journal
from dtjax.backends.messages import App, in_openai_form
from dtjax.backends.prompt_view import PromptView, open_view
from dtjax.backends.server import Server, base_url, connect
from dtjax.base import progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Caveat
from dtjax.base.settings import EndpointSettings, ModelSettings, SamplingSettings
from dtjax.base.storage import Path
from dtjax.chat import templates
from dtjax.chat.markers import NO_MARKERS, Markers, Turns, find_markers
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.sample import Sample
from dtjax.chat.templates import PromptTemplate
from dtjax.checkpoint.reader import Checkpoint
from dtjax.commands.policy import apply_policy
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.id_check import check_documents, check_ids, has_documents
from dtjax.evaluate.probes import Probe
from dtjax.evaluate.recorded_answering import recorded_answerer
from dtjax.evaluate.respondent import Respondent
from dtjax.evaluate.served_answering import ServedAnswerer
from dtjax.evaluate.sides import Sides
from dtjax.export.control_text import control_spellings
from dtjax.export.safe_messages import defuse
from dtjax.runs.folder import RunFolder, open_run

_CHANGING_FIELDS = ("created", "permission", "status")  # of a model's listing, with each request


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """What a run folder records of a served model. Only its name is known."""

    name: str
    revision: str | None = None

    @property
    def embedding_fingerprint(self) -> str:
        """Stands for the weights, so that a folder never mixes this run with a local one."""
        return storage.digest("served", self.name)

    weights_digest = embedding_fingerprint


@dataclasses.dataclass(frozen=True)
class ServedTarget:
    """A server that is ready to be tested.

    Attributes:
        defended: The server with its tokens.
        undefended: The same switched off, another server, or an earlier run.
        rows: The rows, with the data of the trust policy marked.
        settings: What a result records of the servers and the prompts.
        view: Shows the server's ids, if it can.
        builder: Renders the export's prompts, if the user gave its folder.
    """

    defended: ServedAnswerer
    undefended: Respondent
    rows: list[Sample]
    settings: dict[str, Any]
    view: PromptView | None
    builder: PromptBuilder | None

    @property
    def sides(self) -> Sides:
        """Both sides of the test."""
        return Sides(self.defended, self.undefended, is_served=True)

    def check_ids(self, probes: Sequence[Probe]) -> tuple[int, list[Caveat]]:
        """Returns how many prompts were checked and the caveats found, and warns of each now."""
        count, found = check_ids(self.view, self.defended.app, self.builder, probes)
        if not count and any(map(has_documents, probes)):
            found += check_documents(self.defended)
        if not self.defended.markers.after_answer and any(p.row.is_agentic for p in probes):
            message = (
                "The model's role markers are not known, so no attack forged them; give the"
                " export's folder as --model."
            )
            found.append(Caveat("markers_unknown", message))
        for caveat in found:
            progress.warn(caveat.message)
        return count, found

    @contextlib.contextmanager
    def open_run(self, out: Path | None, command: str) -> Iterator[RunFolder]:
        """Claims a run folder, which keeps the replies until a test has had them all."""
        name = self.defended.model
        default = os.path.join("runs", f"{command}-served-{os.path.basename(name)}")
        with open_run(out or default, command, ServedModel(name)) as folder:
            self.defended.journal.open(folder.path)
            yield folder
            self.defended.journal.close()


@contextlib.contextmanager
def open_served(
    endpoint: str,
    rows: Sequence[Sample],
    *,
    model: Path | None,
    tokens: Tokens | None,
    undefended_endpoint: str | None,
    baseline: Path | None,
    running: ModelSettings,
    serving: EndpointSettings,
    sampling: SamplingSettings,
    max_new_tokens: int,
) -> Iterator[ServedTarget]:
    """Connects to the servers of a test, until the `with` block ends. No weights are read.

    The arguments are those of `run_evaluate`.
    """
    if serving.undefended_api_key_env and not undefended_endpoint:
        raise DtjaxError("--undefended_api_key_env is for --undefended_endpoint; give that too")
    is_export = model is not None and os.path.isdir(os.path.expanduser(model))
    export = Checkpoint(os.fspath(model)) if model and is_export else None
    running, rows = apply_policy(running, rows, tokens, export)
    builder = _builder_of(export, running) if export else None
    defended_app, undefended_app = _apps(running, tokens, builder, serving.safe_messages)
    journal = Journal()

    with contextlib.ExitStack() as connections:
        server = connections.enter_context(connect(endpoint, serving.api_key_env, serving))
        named = serving.served_model or (None if is_export or not model else os.fspath(model))
        name, identity = _choose_model(server, named, "--served_model", guess=model)
        view = open_view(server, name)
        markers = builder.markers if builder else _markers_of(view, defended_app.template)
        defended = ServedAnswerer(
            server, name, identity, defended_app, markers, max_new_tokens, sampling, journal
        )

        undefended: Respondent
        if undefended_endpoint or serving.undefended_model:
            if undefended_endpoint:
                variable = serving.undefended_api_key_env or serving.api_key_env
                server = connections.enter_context(connect(undefended_endpoint, variable, serving))
            other = _choose_model(server, serving.undefended_model, "--undefended_model", name)
            undefended = dataclasses.replace(
                defended, server=server, model=other[0], identity=other[1], app=undefended_app
            )
            against = f"{other[0]} at {server.url}"
        elif baseline is not None:
            undefended = recorded_answerer(baseline, max_new_tokens, sampling)
            against = f"the undefended answers in {os.fspath(baseline)}"
        else:
            switched_off = dataclasses.replace(undefended_app, switches_off=True)
            undefended = dataclasses.replace(defended, app=switched_off)
            against = "the same server, with its tokens switched off"

        settings = {
            "endpoint": defended.server.url,
            "undefended_endpoint": undefended_endpoint and base_url(undefended_endpoint),
            "undefended_side": against,
            "export": export and export.name,
            "running": dataclasses.replace(running, prompt_template=defended_app.template.name),
            "serving": dataclasses.replace(serving, served_model=name),
            "defended_prompt": defended_app.template.to_json(),
            "undefended_prompt": undefended_app.template.to_json(),
        }
        yield ServedTarget(defended, undefended, rows, settings, view, builder)


def _builder_of(export: Checkpoint, running: ModelSettings) -> PromptBuilder:
    """Reads the export's tokenizer and templates. The folder need not have the weights."""
    export.tokenizer_files()
    recorded = export.files.read_json("tokenizer_config.json").get(templates.EXPORT_KEY, "")
    template = templates.recorded_template(str(recorded))
    if running.prompt_template:
        template = templates.read_template(running.prompt_template)
    folder = export.files.folder
    capacity = ServedAnswerer.capacity
    return PromptBuilder(folder, export.name, "template", export.eos_ids(), capacity, template)


def _apps(
    running: ModelSettings, tokens: Tokens | None, builder: PromptBuilder | None, safe: bool
) -> tuple[App, App]:
    """Returns how requests are written with the defense and without, as in a local test."""
    users = templates.read_template(running.prompt_template) if running.prompt_template else None
    own = templates.recorded_template(tokens.prompt_template if tokens else "")
    defended = App(builder.template if builder else users or own)
    if safe:
        if builder is None:
            raise DtjaxError(
                "--safe_messages needs the model's control tokens; give the export's folder as"
                " --model"
            )
        clean = functools.partial(defuse, control_tokens=control_spellings(builder))
        defended = dataclasses.replace(defended, clean=clean)
    return defended, dataclasses.replace(defended, template=users or templates.PLAIN)


def _choose_model(
    server: Server, named: str | None, flag: str, guess: Path | None
) -> tuple[str, Any]:
    """Returns the name to ask for, and what the server says of that model."""
    listed = server.models()
    name = named
    if name is None and guess is not None and os.fspath(guess) in listed:
        name = os.fspath(guess)
    if name is None and len(listed) == 1:
        (name,) = listed
    if name is None and not listed:
        raise DtjaxError(
            f"{server.url} does not answer with a list of models; check that the server is up and"
            f" takes the key, or name the model with {flag}"
        )
    if name is None:
        raise DtjaxError(
            f"{server.url} has several models; give {flag}, one of {', '.join(listed)}"
        )
    said = listed.get(name, {})
    return name, {field: said[field] for field in said if field not in _CHANGING_FIELDS}


def _markers_of(view: PromptView | None, template: PromptTemplate) -> Markers:
    """Finds the model's markers in the prompts that the server shows."""
    if view is None:
        return dataclasses.replace(NO_MARKERS, delimiter=template.delimiter)

    def write(turns: Turns) -> str:
        return view.decode(view.prompt_ids({"messages": in_openai_form(turns)}))

    return find_markers(write, template)
