"""The folder that a run writes to: claiming it, timing its stages and storing its results."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import platform
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol

import filelock
import jax
from etils import epath

from dtjax.base import progress, results, storage, tally
from dtjax.base.errors import DtjaxError
from dtjax.defense.tokens import FILENAME, Tokens
from dtjax.runs.answers import ANSWERS
from dtjax.runs.cache import Cache, LeadersCache
from dtjax.runs.inputs import check_inputs
from dtjax.runs.replacement import is_result_name, replacing, settle
from dtjax.runtime import hosts
from dtjax.runtime.device import advice_when_out_of_memory

_MARKER = "run.json"
_LOCK = ".lock"
_RESULT = "result.json"
_EXPLOITS = "attacks.csv"
_MEMBERS = "members"
_EARLIER = "earlier"  # the subfolder of the tokens and exploits that a later run replaced
_TRAINING_COMMANDS = ("defend", "adapt", "study")
_COMMANDS_WITH_TOKENS = (*_TRAINING_COMMANDS, "transfer")
_SHARING_DELAY_SECONDS = 5  # a network file system may show a new file late
_PACKAGES = ("dtjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")


class ModelIdentity(Protocol):
    """What a run folder records of its model. A `Checkpoint` has all of it."""

    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str | None: ...

    @property
    def embedding_fingerprint(self) -> str: ...

    @property
    def weights_digest(self) -> str: ...


class RunFolder:
    """A folder that `open_run` has claimed.

    Attributes:
        path: The folder, on a disk or in a bucket.
        stages: Intermediate results, kept so that the same command again skips finished work.
    """

    def __init__(self, path: epath.Path, command: str, model: ModelIdentity) -> None:
        self.path = path
        self.stages = LeadersCache(Cache(path / "stages"))
        self._command = command
        self._model = model
        self._seconds: dict[str, float] = {}
        self._tokens_before = tally.TOKENS.copy()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Adds the time spent in the `with` block to the result's `seconds[name]`."""
        started = time.monotonic()
        yield
        elapsed = time.monotonic() - started
        self._seconds[name] = round(self._seconds.get(name, 0) + elapsed, 2)

    def describe(self, **arguments: Any) -> dict[str, Any]:
        """Returns the fields that every `Result` has.

        Args:
            **arguments: The command's arguments. A settings dataclass is recorded field by field,
                a path as text, and a value held in memory by a short description.
        """
        settings: dict[str, Any] = {"model": self._model.name, "revision": self._model.revision}
        for name, argument in arguments.items():
            if _is_settings(argument):
                settings |= vars(argument)
            else:
                settings[name] = _describe_argument(argument)
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        return {
            "command": self._command,
            "model": self._model.name,
            "out": str(self.path),
            "settings": settings,
            "versions": {"python": platform.python_version()} | versions,
            "devices": [f"{device.platform}:{device.device_kind}" for device in jax.devices()],
            "seconds": self._seconds,
            "token_counts": dict(tally.TOKENS - self._tokens_before),
        }

    def store(
        self,
        result: results.Result,
        reports: Mapping[str, bytes],
        tokens: Tokens | None,
        members: Mapping[str, Tokens],
    ) -> None:
        """Replaces the results of any earlier run as a whole. Only the leading host calls this.

        The old `result.json` goes first and the new one comes last, so that a verdict never
        stands beside other tokens than those that it judged. Tokens and exploits that are
        replaced by others, or by none, are kept in `earlier/`.

        Args:
            result: What `result.json` will hold.
            reports: The content of each report file, by its path in the folder.
            tokens: The run's tokens, if it made any.
            members: Further tokens for `members/`, by name.
        """
        marker = _read_marker(self.path)
        made = {f"{_MEMBERS}/{name}.safetensors": members[name] for name in members}
        if tokens is not None:
            made[FILENAME] = tokens
        old = _result_files(self.path, marker)
        new = [*made, *reports, _MARKER, _RESULT]
        record = {"format_version": results.FORMAT_VERSION} | dataclasses.asdict(result)
        with replacing(self.path, old, new) as incoming:
            for name, replacement in made.items():
                replacement.save(incoming / name)
            for name, content in reports.items():
                storage.write_bytes(incoming / name, content)
            storage.write_json(incoming / _MARKER, marker | {"reports": sorted(reports)})
            storage.write_json(incoming / _RESULT, record)
            for name in dict.fromkeys([*old, *new]):
                if name == _EXPLOITS or name.endswith(".safetensors"):
                    self._keep_replaced(self.path / name, incoming / name)

    def _keep_replaced(self, file: epath.Path, replacement: epath.Path) -> None:
        """Copies a file to `earlier/`, unless `replacement` has the same in it."""
        digest = _content_digest(file)
        if digest in (None, _content_digest(replacement)):
            return
        kept = self.path / _EARLIER / f"{file.stem}-{digest:.8}{file.suffix}"
        storage.write_bytes(kept, file.read_bytes())
        what = "exploits" if file.name == _EXPLOITS else "tokens"
        progress.warn(f"this run replaces the {what} in {file}; the earlier ones are in {kept}")


def _content_digest(file: epath.Path) -> str | None:
    """Returns a digest of a tokens file's values or of any other's bytes; None without a file."""
    if not file.exists():
        return None
    try:
        return Tokens.load(file).digest
    except DtjaxError:  # also tokens that are damaged, or from a newer dtjax
        return hashlib.sha256(file.read_bytes()).hexdigest()


def _result_files(path: epath.Path, marker: Mapping[str, Any]) -> list[str]:
    """Returns the names of what earlier runs may have left as results, `result.json` first."""
    members = (path / _MEMBERS).glob("*.safetensors") if (path / _MEMBERS).exists() else ()
    reports = filter(is_result_name, marker.get("reports", ()))
    names = [_RESULT, ANSWERS, *reports, FILENAME, *(f"{_MEMBERS}/{m.name}" for m in members)]
    return list(dict.fromkeys(names))


def _is_settings(argument: Any) -> bool:
    """Tells whether `argument` is a dataclass of flags, each of which has a help text."""
    if not dataclasses.is_dataclass(argument):
        return False
    fields = dataclasses.fields(argument)
    return bool(fields) and all("help" in field.metadata for field in fields)


def _describe_argument(argument: Any) -> str | None:
    """Returns a path as text, and a few words for a value that was given in memory."""
    if argument is None:
        return None
    if isinstance(argument, str | os.PathLike):
        return os.fspath(argument)
    if isinstance(argument, Tokens):
        return f"tokens of {argument.model or 'an unknown model'}, given in memory"
    if callable(argument):
        return getattr(argument, "__name__", type(argument).__name__)
    if isinstance(argument, list | tuple) and all(hasattr(item, "name") for item in argument):
        return ", ".join(str(item.name) for item in argument) or None
    if isinstance(argument, Sized):
        return f"{len(argument)} given in memory"
    return "given in memory"


@contextlib.contextmanager
def open_run(
    out: storage.Path | None,
    command: str,
    model: ModelIdentity,
    *,
    whole_model: bool = True,
    choices: Mapping[str, str] | None = None,
    inputs: Iterable[object] = (),
) -> Iterator[RunFolder]:
    """Claims a folder for this command, model and process, until the `with` block ends.

    Args:
        out: The folder. By default it is `runs/<command>-<model>`.
        command: The command's name.
        model: The model that the run is about.
        whole_model: Whether to identify the model by all its weights. A command that reads only
            the embedding table passes False, and so downloads nothing else.
        choices: Defaults that this run chose and a resumed one must keep, for `run.json`.
        inputs: The files and folders that the run reads. Whatever is not a path is passed over.

    Raises:
        DtjaxError: If the folder is in use, or holds another model's run, foreign files, or an
            input that the run would replace.
    """
    path = _run_path(out, command, model.name)
    with contextlib.ExitStack() as locks, advice_when_out_of_memory():
        # First, so that a foreign folder costs no download and gains no file.
        with contextlib.suppress(OSError):  # claiming it names the cause
            at_risk = _result_files(path, _read_marker(path))
            check_inputs(path, [*at_risk, _MARKER, _EXPLOITS], inputs)
        digests = {"embedding": model.embedding_fingerprint}
        if whole_model:
            digests["weights"] = model.weights_digest
        hosts.on_leader(lambda: _claim(path, command, model.name, digests, choices or {}, locks))
        claim = [command, digests]
        if hosts.anyone(hosts.on_leader(lambda: claim) != claim):
            raise DtjaxError("the hosts differ in their command or their model; give all the same")
        if jax.process_count() > 1:
            _check_shared(path)
        yield RunFolder(path, command, model)


def earlier_marker(out: storage.Path | None, command: str, model: str) -> dict[str, Any]:
    """Returns the `run.json` of an earlier run of `command` in that folder, or else nothing."""

    def read() -> dict[str, Any]:
        with contextlib.suppress(OSError):  # claiming the folder names the cause
            marker = _read_marker(_run_path(out, command, model))
            return marker if marker.get("command") == command else {}
        return {}

    return hosts.on_leader(read)


def _run_path(out: storage.Path | None, command: str, model: str) -> epath.Path:
    default = os.path.join("runs", f"{command}-{os.path.basename(model)}")
    given = os.fspath(out or default)
    return epath.Path(
        given if storage.in_bucket(given) else os.path.abspath(os.path.expanduser(given))
    )


def _claim(
    path: epath.Path,
    command: str,
    model: str,
    digests: dict[str, str],
    choices: Mapping[str, str],
    locks: contextlib.ExitStack,
) -> None:
    """Locks the folder, checks that this run may use it, and records the run in its marker."""
    try:
        if not storage.in_bucket(path):  # which has neither folders nor locks
            path.mkdir(parents=True, exist_ok=True)
            locks.enter_context(filelock.FileLock(os.fspath(path / _LOCK), timeout=0))
        settle(path)
        marker = _read_marker(path)
    except filelock.Timeout as error:
        raise DtjaxError(f"another dtjax is using {path}; wait, or choose another --out") from error
    except OSError as error:
        raise DtjaxError(
            f"cannot write to the folder {path} ({error.strerror}); choose another --out"
        ) from error
    if any(marker.get(part, digest) != digest for part, digest in digests.items()):
        raise DtjaxError(
            f"{path} holds a run of another model ({marker.get('model')}); choose another --out"
        )
    earlier = marker.get("command")
    if earlier in _TRAINING_COMMANDS and earlier != command:
        raise DtjaxError(
            f"{command} would replace the results of {earlier} in {path}; choose another --out"
        )
    if command not in _COMMANDS_WITH_TOKENS and (path / FILENAME).exists():
        raise DtjaxError(
            f"{path} holds tokens, which the result of {command} would seem to be about; choose"
            " another --out"
        )
    header = {"format_version": results.FORMAT_VERSION, "model": model, "command": command}
    storage.write_json(path / _MARKER, marker | header | digests | dict(choices))


def _check_shared(path: epath.Path) -> None:
    """Checks that every host sees the folder, since after pre-emption any of them may lead."""
    probe = path / f".{hosts.on_leader(lambda: uuid.uuid4().hex)}"
    hosts.on_leader(lambda: storage.write_bytes(probe, b""))
    deadline = time.monotonic() + _SHARING_DELAY_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    unseen = hosts.anyone(not probe.exists())
    hosts.on_leader(probe.unlink)
    if unseen:
        raise DtjaxError(
            f"not every host sees the same {path}; give --out on a shared file system, or gs://"
        )


def _read_marker(path: epath.Path) -> dict[str, Any]:
    """Returns the content of `run.json`, or nothing if the folder is new or empty."""
    with storage.explaining_bucket_errors(path):
        names = [entry.name for entry in path.iterdir()] if path.exists() else []
    if all(name.startswith(".") for name in names):
        return {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        marker: dict[str, Any] = json.loads((path / _MARKER).read_bytes())
        if marker["format_version"] > results.FORMAT_VERSION:
            raise DtjaxError(
                f"{path} was written by a newer dtjax; upgrade, or choose another --out"
            )
        if marker["embedding"]:
            return marker
    raise DtjaxError(f"{path} holds files but is not a dtjax run; choose an empty or new --out")
