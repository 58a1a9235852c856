"""The folder of an export, whose files are replaced only once the new ones are whole."""

import contextlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import safetensors

from dtjax.base.errors import DtjaxError
from dtjax.base.results import FORMAT_VERSION
from dtjax.base.storage import Path

_MANIFEST = "dtjax_export.json"  # lists the files that the last export wrote
TEMPLATE_FOLDER = "additional_chat_templates"  # the only folder within an export


def export_path(out: Path | None, export_format: str, model: str) -> pathlib.Path:
    """Returns the absolute path of the local folder `out`, by default `runs/FORMAT-MODEL`."""
    path = os.fspath(out or f"runs/{export_format}-{os.path.basename(model)}")
    if "://" in path:
        raise DtjaxError(f"cannot export to {path}; give a local --out, and copy it afterwards")
    return pathlib.Path(path).expanduser().absolute()


def write_json(path: pathlib.Path, content: Any) -> None:
    """Writes one of an export's JSON files."""
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")


def file_names(path: pathlib.Path) -> list[str]:
    """Returns the files of the export in `path`, as sorted paths within it."""
    files = [*path.iterdir(), *path.glob(f"{TEMPLATE_FOLDER}/*")]
    return sorted(file.relative_to(path).as_posix() for file in files if file.is_file())


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a staging folder, whose files then replace those of an earlier export in `path`.

    Nothing is replaced if the block raises. Files that no export wrote, such as a GGUF made from
    one, are left alone.

    Raises:
        DtjaxError: `path` holds something other than an export, or cannot be written.
    """
    try:
        old_names = _exported_names(path)
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as temporary:
            staging = pathlib.Path(temporary)
            yield staging
            _swap_in(staging, path, old_names)
    except (OSError, safetensors.SafetensorError) as error:
        raise DtjaxError(
            f"cannot write {path} ({error}); free some space or choose another --out"
        ) from error


def _swap_in(staging: pathlib.Path, path: pathlib.Path, old_names: list[str]) -> None:
    new_names = file_names(staging)
    _write_manifest(path, [*old_names, *new_names])  # so that a killed swap can be done again
    for name in old_names:
        (path / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it may be absent, or hold the user's files
        (path / TEMPLATE_FOLDER).rmdir()
    for name in new_names:
        (path / name).parent.mkdir(exist_ok=True)
        # safetensors writes for its owner alone, and a server is often another user.
        shutil.copymode(path / _MANIFEST, staging / name)
        (staging / name).replace(path / name)
    _write_manifest(path, new_names)


def _write_manifest(path: pathlib.Path, names: list[str]) -> None:
    (path / _MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": names}))


def _exported_names(path: pathlib.Path) -> list[str]:
    """The files in `path` that an earlier export wrote."""
    present = [file.name for file in path.iterdir()] if path.exists() else []
    if all(name.startswith(".") for name in present):
        return []
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        listed = json.loads((path / _MANIFEST).read_bytes())["files"]
        return [name for name in file_names(path) if name in listed]
    raise DtjaxError(f"{path} holds files but is not a dtjax export; choose an empty or new --out")
