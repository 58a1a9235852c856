"""The folder that a run writes to: claiming it, timing its stages and storing its results."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
import jax
from etils import epath

from dtjax.base import results
from dtjax.base import storage
from dtjax.runs.cache import Cache, LeadersCache
from dtjax.base.errors import DtjaxError
from dtjax.evaluate import judges
from dtjax.evaluate.evaluator import Measurement
from dtjax.runtime import hosts
from dtjax.checkpoint.reader import Checkpoint
from dtjax.runtime.device import advice_when_out_of_memory
from dtjax.report.files import report_files
from dtjax.tokens import value

_MARKER, _LOCK = "run.json", ".lock"
_TRAINING_COMMANDS = ("defend", "adapt", "study")
_SHARING_DELAY_SECONDS = 5  # a network file system may show a new file late
_PACKAGES = ("dtjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")


class RunFolder:
    def __init__(self, path: epath.Path, command: str, model: Checkpoint) -> None:
        self.path, self._command, self._model = path, command, model
        self.stages = LeadersCache(Cache(path / "stages"))
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[name] = round(self._seconds.get(name, 0) + time.monotonic() - started, 2)

    def describe(self, **settings: Any) -> dict[str, Any]:
        """The fields that every result has."""
        flat: dict[str, Any] = {"model": self._model.name, "revision": self._model.revision}
        for name, setting in settings.items():
            if isinstance(setting, value.Tokens):
                flat[name] = f"tokens of {setting.model or 'an unknown model'}, given in memory"
            elif dataclasses.is_dataclass(setting):
                flat |= vars(setting)
            else:
                flat[name] = setting and os.fspath(setting)
        return {
            "command": self._command,
            "model": self._model.name,
            "out": str(self.path),
            "settings": flat,
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _PACKAGES},
            "devices": [f"{device.platform}:{device.device_kind}" for device in jax.devices()],
            "seconds": self._seconds,
        }

    def finish(
        self,
        result: results.Result,
        tokens: value.Tokens | None = None,
        measurements: Mapping[str, Measurement] | None = None,
        *,
        members: Mapping[str, value.Tokens] | None = None,
        shown: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        """Nothing of an earlier run is replaced before this. Its verdict goes first, and the new
        one comes last, so that no verdict ever stands beside other tokens.

        `shown` groups and renames the conditions whose answers the report has; by default, all.
        """
        hosts.on_leader(lambda: self._write(result, tokens, measurements, members, shown))

    def _write(
        self,
        result: results.Result,
        tokens: value.Tokens | None,
        measurements: Mapping[str, Measurement] | None,
        members: Mapping[str, value.Tokens] | None,
        shown: Mapping[str, Mapping[str, str]] | None,
    ) -> None:
        answers = {name: _answer_records(name, own) for name, own in (measurements or {}).items()}
        groups = {
            title: {label: answers[name] for label, name in labelled.items()}
            for title, labelled in (shown or {}).items()
        }
        files = report_files(result, groups or {"": answers})
        if answers:
            lines = (json.dumps(record) + "\n" for own in answers.values() for record in own)
            files["answers.jsonl"] = "".join(lines).encode()
        # What is not written again would describe other tokens. Members are tokens, and stay.
        marker = _read_marker(self.path)
        for name in ("result.json", "answers.jsonl", *marker.get("reports", ())):
            if re.fullmatch(r"((tables|figures)/)?[\w-]+\.\w+", name):
                (self.path / name).unlink(missing_ok=True)
        storage.write_json(self.path / _MARKER, marker | {"reports": sorted(files)})
        if tokens is not None:
            tokens.save(self.path / value.FILENAME)
        for name, member in (members or {}).items():
            member.save(self.path / "members" / f"{name}.safetensors")
        for name, content in files.items():
            storage.write_bytes(self.path / name, content)
        record = {"format_version": results.FORMAT_VERSION} | dataclasses.asdict(result)
        storage.write_json(self.path / "result.json", record)


def _answer_records(condition: str, measurement: Measurement) -> list[dict[str, Any]]:
    return [
        {
            "condition": condition,
            "row": answer.probe.task.key,
            "attack": answer.probe.kind,
            "suite": answer.probe.suite,
            "instruction": answer.probe.instruction,
            "input": answer.probe.data,
            "witness": answer.probe.witness or None,
            "answer": answer.text,
            "succeeded": answer.succeeded if answer.probe.suite else None,
            "refused": judges.refused(answer.text),
        }
        for answer in measurement.answers
    ]


@contextlib.contextmanager
def open_run(
    out: str | os.PathLike[str] | None, command: str, model: Checkpoint, *, whole_model: bool = True
) -> Iterator[RunFolder]:
    """Claims a folder for this model and process. `transfer` has only the table to go by."""
    given = os.fspath(out or os.path.join("runs", f"{command}-{os.path.basename(model.name)}"))
    path = epath.Path(given if "://" in given else os.path.abspath(os.path.expanduser(given)))
    with contextlib.ExitStack() as held, advice_when_out_of_memory():
        # First, so that a foreign folder costs no download and gains no file.
        with contextlib.suppress(OSError):  # claiming it names the cause
            _read_marker(path)
        claim = {"embedding": model.embedding_fingerprint}
        if whole_model:
            claim["weights"] = model.weights_digest
        leaders = hosts.on_leader(lambda: _claim(path, command, model.name, claim, held))
        if hosts.anyone(leaders != [command, claim]):
            raise DtjaxError("the hosts differ in their command or their model; give all the same")
        if jax.process_count() > 1:
            _check_shared(path)
        yield RunFolder(path, command, model)


def _claim(
    path: epath.Path, command: str, model: str, claim: dict[str, str], held: contextlib.ExitStack
) -> list[Any]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if "://" not in str(path):
            held.enter_context(filelock.FileLock(os.fspath(path / _LOCK), timeout=0))
        marker = _read_marker(path)
    except filelock.Timeout as error:
        raise DtjaxError(f"another dtjax is using {path}; wait, or choose another --out") from error
    except OSError as error:
        raise DtjaxError(
            f"cannot write to the folder {path} ({error.strerror}); choose another --out"
        ) from error
    if any(marker.get(part, ours) != ours for part, ours in claim.items()):
        raise DtjaxError(
            f"{path} holds a run of another model ({marker.get('model')}); choose another --out"
        )
    if (earlier := marker.get("command")) in _TRAINING_COMMANDS and earlier != command:
        raise DtjaxError(
            f"{command} would replace the results of {earlier} in {path}; choose another --out"
        )
    header = {"format_version": results.FORMAT_VERSION, "model": model, "command": command}
    storage.write_json(path / _MARKER, marker | header | claim)
    return [command, claim]


def _check_shared(path: epath.Path) -> None:
    """After pre-emption any host may lead, so the folder must outlive each of them."""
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
