"""`dtjax export`: a folder that other runtimes load."""

import contextlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import safetensors

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import FORMAT_VERSION, ExportResult
from dtjax.base.settings import ExportSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import open_model, open_target
from dtjax.checkpoint.token_fit import check_fit
from dtjax.export import baked, card
from dtjax.export.prompt_adapter import write_adapter
from dtjax.tokens import value
from dtjax.tokens.loading import load_tokens
from dtjax.tokens.value import Tokens

_MANIFEST = "dtjax_export.json"


def run_export(
    model: Path,
    *,
    tokens: Tokens | Path,
    result: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    export: ExportSettings = ExportSettings(),
) -> ExportResult:
    """Writes `model` with `tokens` baked in, or the tokens as an adapter, and a model card.

    The card's figures are those of the run folder `result`, or else of the one that `tokens` names.
    """
    checkpoint = open_model(model)
    defence = load_tokens(tokens, [checkpoint.name])
    check_fit(defence, checkpoint)
    builder = open_target(checkpoint, running, defence.layout, len(defence.values)).builder
    baked.check_unbaked(checkpoint, builder)
    figures = _figures(result, tokens, defence, checkpoint, builder.layout)
    if figures and not figures["passed"]:
        progress.warn("these tokens failed their test, and the card says so")
    given = os.fspath(out or f"runs/{export.format}-{os.path.basename(checkpoint.name)}")
    if "://" in given:
        raise DtjaxError(f"cannot export to {given}; give a local --out, and copy it afterwards")
    path = pathlib.Path(given).expanduser().absolute()

    with _replacing(path) as folder:
        if export.format == "hf":
            baked.write_baked(folder, checkpoint, builder, defence.values, running.dtype)
            added = baked.spellings(len(defence.values))
            if licence := checkpoint.files.find("LICENSE"):
                shutil.copyfile(licence, folder / licence.name)
        else:
            write_adapter(folder, checkpoint, builder, defence.values)
            added = []
        source = card.message_builder([*builder.tokenizer.added_ids, *added])
        (folder / "safe_messages.py").write_text(source, "utf-8")
        text = card.model_card(
            checkpoint.name, export.format, defence, figures, checkpoint.is_merged
        )
        (folder / "README.md").write_text(text, "utf-8")
        files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    return ExportResult(
        model=checkpoint.name,
        out=str(path),
        format=export.format,
        files=files,
        measured=bool(figures),
    )


def _figures(
    named: Path | None, reference: Tokens | Path, tokens: Tokens, model: Checkpoint, layout: str
) -> dict[str, Any] | None:
    """A test's result.json, only if it is of these tokens, these weights and this prompt."""
    if named is None and isinstance(reference, Tokens):
        return None
    folder = pathlib.Path(named or reference).expanduser()  # type: ignore[arg-type]
    folder = folder if folder.is_dir() else folder.parent
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, DtjaxError):
        result, marker = (
            json.loads((folder / n).read_bytes()) for n in ("result.json", "run.json")
        )
        settings = result["settings"]
        if result["command"] == "defend":
            tested = Tokens.load(folder / value.FILENAME).digest
        else:
            tested = settings["defense"] == "none" and settings["tokens_digest"]
        if (tested, settings["layout"], marker["weights"]) == (
            tokens.digest,
            layout,
            model.weights_digest,
        ):
            return dict(result)
    if named:
        raise DtjaxError(
            f"{named} holds no test of these tokens on this model; give the folder of their"
            " `dtjax defend` or `dtjax evaluate`"
        )
    progress.warn("no test of these tokens on this model was found, so the card has no figures")
    return None


@contextlib.contextmanager
def _replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a folder to write in. Once that is whole, it replaces an earlier export's files, and
    leaves any others, such as a GGUF made from them.
    """
    try:
        earlier = _earlier_files(path)
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as partial:
            yield pathlib.Path(partial)
            names = sorted(os.listdir(partial))
            _write_manifest(path, [*earlier, *names])  # so that a killed swap can be done again
            for name in earlier:
                (path / name).unlink(missing_ok=True)
            for name in names:
                # safetensors writes for its owner alone, and a server is often another user.
                shutil.copymode(path / _MANIFEST, pathlib.Path(partial, name))
                pathlib.Path(partial, name).replace(path / name)
            _write_manifest(path, names)
    except (OSError, safetensors.SafetensorError) as error:
        raise DtjaxError(
            f"cannot write {path} ({error}); free some space or choose another --out"
        ) from error


def _write_manifest(path: pathlib.Path, names: list[str]) -> None:
    (path / _MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": names}))


def _earlier_files(path: pathlib.Path) -> list[str]:
    present = [file.name for file in path.iterdir()] if path.exists() else []
    if all(name.startswith(".") for name in present):
        return []
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        listed = json.loads((path / _MANIFEST).read_bytes())["files"]
        return [name for name in present if name in listed]
    raise DtjaxError(f"{path} holds files but is not a dtjax export; choose an empty or new --out")
