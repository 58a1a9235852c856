"""Opens the test of a server: finds its model, its prompts and its undefended side."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

from dtjax.backends import pace
from dtjax.backends.chat_model import ChatModel
from dtjax.backends.journal import Journal
from dtjax.backends.messages import App, in_openai_form
from dtjax.backends.prompt_view import PromptView, open_view
from dtjax.backends.served import ServedModel
from dtjax.backends.server import Server, base_url, connect
from dtjax.backends.stored import open_stored_run
from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ModelSettings
from dtjax.base.storage import Path
from dtjax.chat import templates
from dtjax.chat.markers import NO_MARKERS, Markers, Turns, find_markers
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.templates import PromptTemplate
from dtjax.checkpoint.reader import Checkpoint
from dtjax.data.splits import load_task_set
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.defense.words import DEFENSES
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.brief import Brief
from dtjax.evaluate.conclusion import DEFENDED
from dtjax.evaluate.final_test import FinalTest
from dtjax.export.safe_messages import defuse
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.served import ServedJob
from dtjax.jobs.workload import Workload
from dtjax.runtime.deadline import Deadline

_CHANGING_FIELDS = ("created", "permission", "status")  # of a model's listing, with each request


@dataclasses.dataclass(frozen=True)
class _ServedIdentity:
    """What a run folder records of a served model. Only its name is known."""

    name: str
    revision: str | None = None

    @property
    def embedding_fingerprint(self) -> str:
        """Stands for the weights, so that a folder never mixes this run with a local one."""
        return storage.digest("served", self.name)

    weights_digest = embedding_fingerprint


@contextlib.contextmanager
def open_served(arguments: Arguments, endpoint: str, deadline: Deadline) -> Iterator[ServedJob]:
    """Connects to the servers of a test, until the `with` block ends. No weights are read."""
    model = arguments.model
    serving = arguments.serving
    tasks = load_task_set(arguments.tasks, arguments.columns)
    tokens = None if arguments.tokens is None else load_tokens(arguments.tokens, [model])
    is_export = model is not None and os.path.isdir(os.path.expanduser(model))
    export = Checkpoint(os.fspath(model)) if model and is_export else None
    workload = Workload.of(tasks, arguments, tokens, export)
    brief = workload.brief(arguments, tokens)
    builder = _builder_of(export, workload.running) if export else None
    app, todays_app = _apps(workload.running, tokens, builder, serving.safe_messages)
    with contextlib.ExitStack() as connections:
        server = connections.enter_context(connect(endpoint, serving.api_key_env, serving))
        named = serving.served_model or (None if is_export or not model else os.fspath(model))
        name, identity = _choose_model(server, named, "--served_model", guess=model)
        view = open_view(server, name)
        bare = ServedModel(server, name, identity, todays_app, Journal())
        defended = dataclasses.replace(bare, app=app, words=DEFENSES[arguments.prompting.defense])
        undefended, against = _undefended_side(bare, arguments, brief, connections)
        asked = undefended if isinstance(undefended, ServedModel) else None
        bench = Bench(
            undefended,
            rearranged=_rearranged(asked, app, brief),
            markers=builder.markers if builder else _markers_of(view, app.template),
            timer=functools.partial(pace.time_server, asked or defended),
        )
        test = FinalTest(bench, brief)
        test.warnings += workload.findings(brief.rows)
        other_endpoint = arguments.undefended_endpoint
        resolved = {
            "endpoint": server.url,
            "undefended_endpoint": other_endpoint and base_url(other_endpoint),
            "undefended_side": against,
            "export": export and export.name,
            "running": dataclasses.replace(workload.running, prompt_template=app.template.name),
            "serving": dataclasses.replace(serving, served_model=name),
            "defended_prompt": app.template.to_json(),
            "undefended_prompt": todays_app.template.to_json(),
        }
        yield ServedJob(
            arguments=arguments,
            model=_ServedIdentity(name),
            test=test,
            models={DEFENDED: defended},
            resolved=resolved,
            deadline=deadline,
            defended=defended,
            undefended=asked,
            view=view,
            builder=builder,
            placement=workload.running.placement,
        )


def _undefended_side(
    bare: ServedModel, arguments: Arguments, brief: Brief, connections: contextlib.ExitStack
) -> tuple[ChatModel, str]:
    """Returns the side to compare with, and how a result names it."""
    serving = arguments.serving
    if arguments.undefended_endpoint or serving.undefended_model:
        server = bare.server
        if arguments.undefended_endpoint:
            other = connect(arguments.undefended_endpoint, serving.undefended_api_key_env, serving)
            server = connections.enter_context(other)
        name, identity = _choose_model(
            server, serving.undefended_model, "--undefended_model", bare.name
        )
        side = dataclasses.replace(bare, server=server, name=name, identity=identity)
        return side, f"{name} at {server.url}"
    if arguments.baseline is not None:
        limit = brief.settings.max_new_tokens
        stored = open_stored_run(arguments.baseline, limit, brief.sampling, brief.secrets)
        return stored, f"the undefended answers in {os.fspath(arguments.baseline)}"
    switched_off = dataclasses.replace(bare.app, switches_off=True)
    side = dataclasses.replace(bare, app=switched_off)
    return side, "the same server, with its tokens switched off"


def _rearranged(undefended: ServedModel | None, app: App, brief: Brief) -> ServedModel | None:
    """Returns the undefended side on the defense's prompt, if any row is arranged otherwise."""
    if undefended is None or undefended.app.template == app.template:
        return None
    if all(row.logged or not row.is_task for row in brief.rows):
        return None
    rearranging = dataclasses.replace(undefended.app, template=app.template)
    return dataclasses.replace(undefended, app=rearranging)


def _builder_of(export: Checkpoint, running: ModelSettings) -> PromptBuilder:
    """Reads the export's tokenizer and templates. The folder need not have the weights."""
    export.tokenizer_files()
    recorded = export.files.read_json("tokenizer_config.json").get(templates.EXPORT_KEY, "")
    template = templates.recorded_template(str(recorded))
    if running.prompt_template:
        template = templates.read_template(running.prompt_template)
    folder = export.files.folder
    capacity = limits.MAX_COUNT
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
        clean = functools.partial(defuse, control_tokens=builder.defuser.spellings)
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
